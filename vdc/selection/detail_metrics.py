"""High-frequency measurements on tiles. Each reads only the afters of one split."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..data.splits import Split
from ..data.tiles import PairTile, compute_mse
from ..ops.color import compute_luma
from ..ops.filters import masked_blur

ERROR_SIGMA_PX = 3.0
ENERGY_SIGMA_PX = 1.0
SAME_ENERGY_RATIO = 0.95


def compute_detail_mse(tiles: Sequence[PairTile], split: Split, uses_luma: bool = False) -> float:
    """Return the MSE of the high-pass filtered residual."""
    filtered = []
    for tile in tiles:
        residual = tile.before - tile.after
        residual = compute_luma(residual) if uses_luma else residual
        blurred = masked_blur(residual, tile.get_split_weight(split), ERROR_SIGMA_PX)
        filtered.append(replace(tile, before=residual, after=blurred))
    return compute_mse(filtered, split)


def measure_detail_energy(tiles: Sequence[PairTile], split: Split) -> tuple[float, float]:
    """Return the sum of squares of the finest band in the befores, and in the afters."""
    energies = []
    for tile in tiles:
        images, weight = torch.cat([tile.before, tile.after]), tile.get_split_weight(split)
        band = images - masked_blur(images, weight, ENERGY_SIGMA_PX)
        energies.append((band.square() * weight).sum((1, 2, 3)))
    before_energy, after_energy = torch.stack(energies).sum(0).tolist()
    return before_energy, after_energy


def classify_effect(tiles: Sequence[PairTile]) -> str:
    """Return the `DetailStage.effect` that the tiles show."""
    before_energy, after_energy = measure_detail_energy(tiles, Split.TRAIN)
    if after_energy < SAME_ENERGY_RATIO * before_energy:
        return "cleaned"
    return "sharpened" if before_energy < SAME_ENERGY_RATIO * after_energy else "changed"
