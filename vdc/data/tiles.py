"""Full-resolution tiles of a pair: which ones to read, and the errors measured on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from ..ops.filters import gaussian_blur
from ..ops.geometry import LATENT_GRID_PX, NormalizedBox, PixelBox
from .splits import Split, match_splits, sample_splits

RESIDUAL_SIGMA_PX = 2.0
TILES_PER_HELD_OUT_TILE = 6


@dataclass(frozen=True)
class PairTile:
    """A rectangle of one pair at full resolution. Tensors are (1, channels, height, width)."""

    before: Tensor
    after: Tensor
    weight: Tensor  # one channel in 0..1: 1 where the pair shows the edit
    splits: Tensor  # one channel: each pixel's Split
    box: NormalizedBox
    pair_index: int

    @cached_property
    def train_weight(self) -> Tensor:
        return self.get_split_weight(Split.TRAIN)

    def get_split_weight(self, *splits: Split) -> Tensor:
        """Return `weight`, with 0 outside `splits`."""
        return self.weight * match_splits(self.splits, splits)

    def merge_into_train(self, *splits: Split) -> "PairTile":
        """Return this tile with the pixels of `splits` reassigned to TRAIN."""
        merged = self.splits.masked_fill(match_splits(self.splits, splits), int(Split.TRAIN))
        return replace(self, splits=merged)


def filter_tiles(tiles: Sequence[PairTile], split: Split) -> list[PairTile]:
    """Return the tiles that have weight in `split`. Synchronizes once."""
    if not tiles:
        return []
    has_weight = torch.stack([tile.get_split_weight(split).any() for tile in tiles]).tolist()
    return [tile for tile, is_kept in zip(tiles, has_weight, strict=True) if is_kept]


def compute_mse(
    tiles: Sequence[PairTile], split: Split, results: Sequence[Tensor] | None = None
) -> float:
    """Return the MSE on `split` of `results`, by default the befores. Synchronizes once."""
    sums = []
    for tile, result in zip(tiles, results or [tile.before for tile in tiles], strict=True):
        weight = tile.get_split_weight(split)
        squared_error = (result - tile.after).square().mean(1, keepdim=True)
        sums.append(torch.stack([(squared_error * weight).sum(), weight.sum()]))
    error_sum, weight_sum = torch.stack(sums).sum(0).tolist() if sums else (0.0, 0.0)
    return error_sum / max(weight_sum, 1e-6)


def compute_median_error(tiles: Sequence[PairTile]) -> float:
    """Return the median over weighted pixels of the low-frequency RMS error. Synchronizes once."""
    errors = [
        (x.before - x.after).square().mean(1, keepdim=True).where(x.weight > 0, math.nan).flatten()
        for x in map(blur_residual, tiles)
    ]
    return float(torch.cat(errors).nanmedian().sqrt())


def blur_residual(tile: PairTile) -> PairTile:
    """Return `tile` with only the low-frequency part of its error: tone and color."""
    residual = gaussian_blur((tile.before - tile.after) * tile.weight, RESIDUAL_SIGMA_PX)
    return replace(tile, before=tile.after + residual)


def erase_hidden_pixels(tile: PairTile) -> PairTile:
    """Copy the before over the after where the weight is 0, so that no filter can read it."""
    return replace(tile, after=tile.after.where(tile.weight > 0, tile.before))


def divide_frame(size: tuple[int, int], side_px: int) -> tuple[list[PixelBox], tuple[int, int]]:
    """Return a centered grid of equal boxes of at most `side_px`, row-major, and its shape."""

    def divide_axis(length: int) -> tuple[range, int]:
        count = max(1, math.ceil((length - LATENT_GRID_PX + 1) / side_px))
        tile_px = min(side_px, length // count // LATENT_GRID_PX * LATENT_GRID_PX)
        margin_px = (length - count * tile_px) // 2
        return range(margin_px, margin_px + count * tile_px, tile_px), tile_px

    (tops, height), (lefts, width) = map(divide_axis, size)
    boxes = [PixelBox(top, left, height, width) for top, left in product(tops, lefts)]
    return boxes, (len(tops), len(lefts))


def sample_boxes(
    boxes: Sequence[PixelBox], size: tuple[int, int], cells: Tensor, quota: int
) -> list[PixelBox]:
    """Return about `quota` of `boxes`, which are ranked by change, and at least one per split.

    Without stratification, the few tiles of a large image could all miss the held-out `cells`.
    """
    if len(boxes) <= quota:
        return list(boxes)
    groups: dict[int, list[PixelBox]] = {}
    for box in boxes:
        center_split = sample_splits(
            cells, NormalizedBox.from_pixels(box, *size), torch.empty(1, 1)
        )
        groups.setdefault(int(center_split), []).append(box)
    held_out_quota = max(1, quota // TILES_PER_HELD_OUT_TILE)
    train_quota = max(1, quota - held_out_quota * (len(groups) - 1))
    sampled = []
    for split, group in sorted(groups.items()):
        count = min(len(group), train_quota if split == Split.TRAIN else held_out_quota)
        span = max(len(group), 2 * count)  # evenly spaced over the more changed half
        sampled += [group[index * span // (2 * count)] for index in range(count)]
    return sampled
