"""Renders one restored image: the original under the edit's tone, or else the edited pixels."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ..data.registration.warp import PolynomialWarp, compute_axes
from ..ops.color import compand_negatives, expand_negatives
from ..ops.geometry import NormalizedBox
from ..stages.base import Capabilities, ImageContext, Stage, TileTransform
from .guided_filter import LocalAffineMaps

NEUTRAL_CHROMA = 0.03  # a color with less has no hue to preserve


@dataclass(frozen=True)
class RestorationMaps:
    """Whole-frame maps of any resolution, (1, channels, height, width)."""

    local_affine: LocalAffineMaps  # follows the look
    residual: Tensor  # added to the toned original
    change_mask: Tensor  # 0 keeps the original's exact values
    replacement_mask: Tensor  # 1 takes the edited image's pixels
    replacement_detail: Tensor | None = None  # added to those pixels


class RestorationStage(Stage):
    """The edit of one image, on the device of `edited`. It is never saved."""

    def __init__(
        self, look: TileTransform, maps: RestorationMaps, edited: Tensor, warp: PolynomialWarp
    ) -> None:
        super().__init__()
        self._look, self._maps, self._edited, self._warp = look, maps, edited, warp
        self._edited_range = edited.amin().clamp(max=0), edited.amax().clamp(min=1)
        # On the CPU, so that skipping a tile does not synchronize the device.
        self._is_replaced = (maps.replacement_mask[0, 0] > 0).cpu()

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        maps = self._maps

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            clipped = tile.clamp(0, 1) if context.is_out_of_range else tile
            toned = maps.local_affine.transform_tile(self._look(clipped, box), box)
            toned = toned.add_(box.sample_maps(maps.residual, tile)).clamp_(0, 1)
            if context.is_out_of_range:
                toned = _restore_excess(tile, clipped, toned)
            result = tile.lerp(toned, box.sample_maps(maps.change_mask, tile))
            if not self._has_replacement(box):
                return result
            edited, _ = warp_image(self._edited, self._warp, box, tile)
            if maps.replacement_detail is not None:
                edited += box.sample_maps(maps.replacement_detail, tile)
            replacement = edited.clamp_(*self._edited_range)
            return result.lerp_(replacement, box.sample_maps(maps.replacement_mask, tile))

        return transform_tile

    def _has_replacement(self, box: NormalizedBox) -> bool:
        rows, columns = (
            slice(max(0, math.floor(start * length) - 1), math.ceil((start + extent) * length) + 1)
            for start, extent, length in zip(box[:2], box[2:], self._is_replaced.shape, strict=True)
        )
        return bool(self._is_replaced[rows, columns].any())


def warp_image(
    edited: Tensor, warp: PolynomialWarp, box: NormalizedBox, tile: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `edited` on the pixels of the original's `tile` at `box`, and the sampling grid."""
    grid = warp.compute_grid(*compute_axes(box, tile))[None]
    return F.grid_sample(edited, grid, "bicubic", "border", align_corners=False), grid


def _restore_excess(original: Tensor, clipped: Tensor, toned: Tensor) -> Tensor:
    """Add what `original` has outside 0..1, which a model never sees, to the `toned` result.

    It is scaled by how much of the color's chroma the edit kept, so a gray result stays gray.
    """
    old_chroma, new_chroma = (image - image.mean(1, keepdim=True) for image in (clipped, toned))
    projection, squared_length = (
        (old_chroma * chroma).sum(1, keepdim=True) + NEUTRAL_CHROMA**2
        for chroma in (new_chroma, old_chroma)
    )
    excess = compand_negatives(original) - clipped
    return expand_negatives(toned + excess * (projection / squared_length).clamp(0, 1))
