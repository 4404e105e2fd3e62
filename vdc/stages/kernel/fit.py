"""Solves for the kernel's taps by ridge regression on patches of the training split."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.augmentation import sample_crops
from ...data.splits import Split
from ...data.tiles import PairTile, compute_mse, filter_tiles
from ...ops.geometry import trim_border
from ...ops.least_squares import NormalEquations
from ...selection.candidates import Candidate, select_candidate
from .stage import RADIUS_PX, SIDE_PX, KernelStage, compute_local_rms


@dataclass(frozen=True)
class KernelConfig:
    batch_count: int = 4
    crops_per_batch: int = 64
    crop_side_px: int = 28
    ridges: tuple[float, ...] = (1e-7, 2e-6, 4e-5, 1e-3)  # per sample
    anisotropy_penalty: float = 1.1  # for taps that change under a flip or a quarter turn
    rms_limit_margin: float = 2.0  # times the largest local RMS in the training split
    min_rms_limit: float = 0.15


DEFAULT_CONFIG = KernelConfig()


def fit_kernel(
    tiles: Sequence[PairTile],
    scored_split: Split,
    check_cancelled: Callable[[], None],
    config: KernelConfig = DEFAULT_CONFIG,
) -> KernelStage:
    """Fit candidates to the training split, and return the best on `scored_split`."""
    scored_tiles = filter_tiles(tiles, scored_split)

    def fit_candidate(
        equations: NormalEquations, ridge: float, penalty_factor: float
    ) -> Candidate[KernelStage]:
        check_cancelled()
        taps = equations.solve(ridge).flatten()
        taps[len(taps) // 2] -= taps.sum()
        stage = KernelStage()
        stage.taps.copy_(taps.view(SIDE_PX, SIDE_PX))
        stage.to(tiles[0].before.device)
        results = [stage(tile.before).clamp(0, 1) for tile in scored_tiles]
        rmse = math.sqrt(compute_mse(scored_tiles, scored_split, results))
        return Candidate(stage, rmse, penalty_factor)

    stage = select_candidate(
        fit_candidate(variant, ridge, penalty_factor)
        for equations in _accumulate_equations(tiles, check_cancelled, config)
        for variant, penalty_factor in (
            (_symmetrize_equations(equations), 1.0),
            (equations, config.anisotropy_penalty),
        )
        for ridge in config.ridges
    ).value
    training_rms = [
        (compute_local_rms(stage.compute_residual(tile.before)) * (tile.train_weight > 0)).amax()
        for tile in tiles
    ]
    rms_limit = config.rms_limit_margin * torch.stack(training_rms).amax()
    stage.rms_limit.copy_(rms_limit.clamp_min(config.min_rms_limit))
    return stage


def _accumulate_equations(
    tiles: Sequence[PairTile], check_cancelled: Callable[[], None], config: KernelConfig
) -> list[NormalEquations]:
    """Return the mean equations of all samples, and of the unclipped ones if those differ.

    Samples whose after is 0 or 1 hide a filter's overshoot, but a page of text has no others.
    """
    unclipped: list[tuple[NormalEquations, int]] = []
    clipped: list[tuple[NormalEquations, int]] = []
    crop_size = (config.crop_side_px, config.crop_side_px)
    for _ in range(config.batch_count):
        check_cancelled()
        crops = sample_crops(tiles, config.crops_per_batch, crop_size, (), RADIUS_PX / crop_size[0])
        center, target, weight = (trim_border(tensor, RADIUS_PX) for tensor in crops)
        patches = crops.before.unfold(2, SIDE_PX, 1).unfold(3, SIDE_PX, 1)
        is_unclipped = (target > 0) & (target < 1)
        for batches, is_member in ((unclipped, is_unclipped), (clipped, ~is_unclipped)):
            indices = (is_member & (weight > 0)).nonzero(as_tuple=True)
            design = patches[indices] - center[indices][:, None, None]
            batches.append((_build_dct_equations(design, (target - center)[indices]), len(design)))
    has_clipped = any(sample_count for _, sample_count in clipped)
    groups = [unclipped + clipped, unclipped] if has_clipped else [unclipped]
    return [_merge_dct_equations(batches) for batches in groups]


def _build_dct_basis() -> Tensor:
    """Return the orthonormal DCT-II matrix, (frequencies, pixels), in float64."""
    indices = torch.arange(SIDE_PX, dtype=torch.float64)
    basis = (math.pi / SIDE_PX * indices[:, None] * (indices + 0.5)).cos()
    return F.normalize(basis)


def _build_dct_equations(patches: Tensor, residuals: Tensor) -> NormalEquations:
    """Return the equations from the DCT of `patches`, (samples, 21, 21), to `residuals`.

    In float32, the rounding error of the patches' own Gram matrix exceeds the energy of their
    high frequencies. In the DCT basis, each frequency's error is relative to its own energy.
    """
    basis = _build_dct_basis().float().to(patches.device)
    transposed_spectra = (patches @ basis.T).mT.contiguous() @ basis.T
    return NormalEquations.from_samples(transposed_spectra.flatten(1), residuals[:, None])


def _merge_dct_equations(batches: Sequence[tuple[NormalEquations, int]]) -> NormalEquations:
    """Return the per-sample mean of (equations, sample count) batches, in the basis of the taps."""
    total = sum((equations for equations, _ in batches[1:]), batches[0][0])
    sample_count = max(1, sum(count for _, count in batches))
    basis = _build_dct_basis()
    inverse_dct = torch.einsum("vy,ux->yxuv", basis, basis).reshape(SIDE_PX**2, -1)
    gram, moment = inverse_dct @ total.gram @ inverse_dct.T, inverse_dct @ total.moment
    return NormalEquations(gram / sample_count, moment / sample_count)


def _symmetrize_equations(equations: NormalEquations) -> NormalEquations:
    """Average over the 8 flips and quarter turns, which makes the solution invariant to them."""
    indices = torch.arange(SIDE_PX**2).view(SIDE_PX, SIDE_PX)
    rotations = [each.rot90(turns) for each in (indices, indices.T) for turns in range(4)]
    permutations = torch.stack(rotations).flatten(1)
    gram = equations.gram[permutations[:, :, None], permutations[:, None]].mean(0)
    return NormalEquations(gram, equations.moment[permutations].mean(0))
