"""The train, validation and test splits. No other module decides which pixels are held out.

A frame is a grid of cells, and each cell belongs to one split. The splits are stratified by how
much the edit changes each cell, once, when a pair is loaded.
"""

import math
from collections.abc import Iterable
from enum import IntEnum

import torch
from torch import Tensor

from ..ops.geometry import NormalizedBox
from ..ops.pooling import pool_mean


class Split(IntEnum):
    TRAIN = 0  # fits candidates
    VALIDATION = 1  # selects among them
    TEST = 2  # scores the selected edit, before the final refit on every split


CELLS_PER_SIDE = 6
# Repeated over the cells in descending order of change, so that every split samples the edit.
SPLIT_BY_RANK = (Split.TRAIN, Split.VALIDATION, Split.TRAIN, Split.TEST, *[Split.TRAIN] * 4)
MIN_CELL_COVERAGE = 0.25  # mean weight of a held-out cell, relative to the highest
MIN_TEST_CHANGE = 0.05  # mean squared change of the test cells, relative to that of all cells
MAX_PAIR_FOLDS = 4
MIN_PAIRS_FOR_PAIR_FOLDS = 3


def measure_cells(
    before: Tensor, after: Tensor, weight: Tensor, grid_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return each cell's mean squared change and mean weight, row-major and on the CPU."""
    change = (after - before).square().mean(1, keepdim=True) * weight
    pooled = pool_mean(torch.cat([change, weight]), grid_size).flatten(1).cpu()
    return pooled[0], pooled[1]


def assign_splits(before: Tensor, after: Tensor, weight: Tensor) -> Tensor:
    """Return each cell's Split, as (1, 1, CELLS_PER_SIDE, CELLS_PER_SIDE) on the CPU.

    Every cell is TRAIN if the edit is confined to too few cells to hold any out.
    """
    change, coverage = measure_cells(before, after, weight, (CELLS_PER_SIDE, CELLS_PER_SIDE))
    ranked = change.argsort(descending=True, stable=True)
    ranked = ranked[coverage[ranked] > MIN_CELL_COVERAGE * coverage.max()]
    pattern = SPLIT_BY_RANK * math.ceil(len(ranked) / len(SPLIT_BY_RANK))
    cells = torch.zeros(len(change), dtype=torch.uint8)
    cells[ranked] = torch.tensor(pattern[: len(ranked)], dtype=torch.uint8)
    test_change = change[cells == Split.TEST]
    if len(test_change) == 0 or test_change.mean() < MIN_TEST_CHANGE * change.mean():
        cells.fill_(Split.TRAIN)
    return cells.view(1, 1, CELLS_PER_SIDE, CELLS_PER_SIDE)


def sample_splits(cells: Tensor, box: NormalizedBox, tile: Tensor) -> Tensor:
    """Return the Split of each pixel of `tile`, which covers `box`, as (1, 1, height, width)."""
    rows, columns = (
        (coordinates * CELLS_PER_SIDE).long().clamp(max=CELLS_PER_SIDE - 1)
        for coordinates in box.compute_coordinates(tile)
    )
    return cells.to(tile.device).index_select(2, rows).index_select(3, columns)


def match_splits(splits: Tensor, expected: Iterable[Split]) -> Tensor:
    """Return a boolean tensor that is true where `splits` holds one of `expected`."""
    mask = torch.zeros_like(splits, dtype=torch.bool)
    for split in expected:
        mask |= splits == int(split)
    return mask


def assign_pair_folds(pair_count: int) -> list[list[int]]:
    """Return the pair indices of each cross-validation fold, or no fold for too few pairs."""
    if pair_count < MIN_PAIRS_FOR_PAIR_FOLDS:
        return []
    fold_count = min(pair_count, MAX_PAIR_FOLDS)
    return [list(range(fold, pair_count, fold_count)) for fold in range(fold_count)]
