"""The masks of one image's regions, which each tile evaluates at its own resolution."""

import math

import torch
from torch import Tensor

from ...ops.geometry import NormalizedBox
from ...ops.pooling import pool_max
from .guided_filter import evaluate_masks

BOUNDS_SIDE = 128  # cells


class RegionMasks:
    """One mask for each branch. Branch 0 is the base: it takes what the regions leave."""

    def __init__(self, coefficients: Tensor | None, supplied: Tensor | None) -> None:
        """`coefficients` is (regions, 4, height, width), from `compute_mask_coefficients`.

        `supplied` is (1, 1, height, width) in 0..1, at any size, and replaces the union of the
        regions. `coefficients` then only divide it among them, and are None for one region.
        """
        self._coefficients, self._supplied = coefficients, supplied
        if supplied is not None:
            region_count = 1 if coefficients is None else len(coefficients)
            low, high = (x.expand(region_count, -1, -1) for x in (supplied[0], supplied[0]))
        else:
            assert coefficients is not None
            slopes, offsets = coefficients[:, :3], coefficients[:, 3]
            low, high = offsets + slopes.clamp(max=0).sum(1), offsets + slopes.clamp(min=0).sum(1)
        # The most that each mask can be in each cell, for any color. It is read on the CPU.
        size = [min(BOUNDS_SIDE, side) for side in high.shape[1:]]
        bounds = torch.cat([1 - low.amax(0, keepdim=True), high])
        self._is_present = (pool_max(bounds, size) > 0).cpu()

    def list_present_branches(self, box: NormalizedBox) -> list[int]:
        """Return the indices of the branches whose masks may exceed 0 in `box`."""
        row_count, column_count = self._is_present.shape[1:]
        rows, columns = (
            slice(max(0, math.floor(start * count) - 1), math.ceil((start + length) * count) + 1)
            for start, length, count in (
                (box.top, box.height, row_count),
                (box.left, box.width, column_count),
            )
        )
        is_present = self._is_present[:, rows, columns].flatten(1).any(1).tolist()
        return [index for index, value in enumerate(is_present) if value]

    def render_masks(self, tile: Tensor, box: NormalizedBox) -> Tensor:
        """Return (1, branches, height, width), summing to 1, for the pixels of `tile`."""
        if self._coefficients is None:
            regions = torch.ones_like(tile[:, :1])
        else:
            regions = evaluate_masks(box.sample_maps(self._coefficients, tile), tile)
        if self._supplied is not None:
            regions = (regions + 1e-6) / (regions + 1e-6).sum(1, keepdim=True)
            regions = regions * box.sample_maps(self._supplied, tile)
        elif regions.shape[1] > 1:
            regions = regions / regions.sum(1, keepdim=True).clamp_min(1)
        return torch.cat([1 - regions.sum(1, keepdim=True), regions], 1).clamp_min_(0)

    def evaluate_union(self, tile: Tensor, box: NormalizedBox) -> Tensor:
        """Return (1, 1, height, width): the sum of every mask but the base's."""
        present = self.list_present_branches(box)
        if len(present) == 1:
            return torch.full_like(tile[:, :1], float(present != [0]))
        return 1 - self.render_masks(tile, box)[:, :1]
