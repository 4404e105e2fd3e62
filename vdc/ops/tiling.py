"""Divides an image into overlapping tiles whose weights sum to one."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from .geometry import PixelBox, round_up


def compute_tiles(
    height: int, width: int, side_px: int, overlap_px: int, device: torch.device | None = None
) -> list[tuple[PixelBox, Tensor, Tensor]]:
    """Return each tile's box, row weights (rows, 1) and column weights (columns,).

    Tiles start on the latent grid, so their sides can exceed `side_px` by less than one cell.
    """
    axes = (_divide_axis(length, side_px, overlap_px, device) for length in (height, width))
    return [
        (PixelBox(top, left, len(rows), len(columns)), rows[:, None], columns)
        for (top, rows), (left, columns) in product(*axes)
    ]


def _divide_axis(
    length: int, side_px: int, overlap_px: int, device: torch.device | None
) -> Iterator[tuple[int, Tensor]]:
    count = max(1, math.ceil((length - overlap_px) / (side_px - overlap_px)))
    starts = [round_up(index * (length - overlap_px) // count) for index in range(count)]
    phase = (torch.arange(overlap_px, device=device) + 0.5) / max(overlap_px, 1)
    ramp = torch.sin(phase * math.pi / 2) ** 2
    for index, start in enumerate(starts):
        is_last = index == count - 1
        end = length if is_last else starts[index + 1] + overlap_px
        weights = torch.ones(end - start, device=device)
        if index:
            weights[:overlap_px] = ramp
        if not is_last:
            weights[len(weights) - overlap_px :] = 1 - ramp
        yield start, weights
