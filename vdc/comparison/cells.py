"""Renders an edit on a large image as an overview and a crop at 100%, never at full size."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adjustment.tree import filter_leaves
from ..apply import HALO_ALIGNMENT_PX
from ..errors import compute_finite_range
from ..execution import ExecutionContext
from ..ops.geometry import (
    NormalizedBox,
    PixelBox,
    downsample_image,
    get_mean_side,
    resize_image,
    round_up,
)
from ..stages.base import LARGE_SIDE_PX, ImageContext, Stage
from ..stages.sequence import StageSequence

CROP_ASPECT_RATIO = 2
ROUNDING_TOLERANCE = 1e-4  # of downsampling
SEARCH_CELL_COUNT = 8  # per side of the frame


@dataclass(frozen=True)
class Cell:
    overview: Tensor  # (1, 3, height, width)
    crop: Tensor | None  # None if the overview is at full size already


@dataclass(frozen=True)
class CellRenderer:
    """Renders the cells of one image."""

    image: Tensor  # (1, 3, height, width), on the CPU
    overview: Tensor  # on the device
    context: ImageContext
    crop_box: PixelBox | None

    @classmethod
    def from_image(
        cls, image: Tensor, size: tuple[int, int], crop_width_px: int, execution: ExecutionContext
    ) -> Self:
        """`size` is the overview's (height, width). A `crop_width_px` of 0 omits the crop."""
        height, width = image.shape[2:]
        side_px = max(LARGE_SIDE_PX, *size)
        medium = downsample_image(image, side_px).to(execution.device)
        low, high = compute_finite_range(medium, "the input image")
        context = ImageContext(
            height,
            width,
            downsample=lambda: downsample_image(medium),
            downsample_large=lambda: downsample_image(medium, LARGE_SIDE_PX),
            is_out_of_range=low < -ROUNDING_TOLERANCE or high > 1 + ROUNDING_TOLERANCE,
            encoder=execution.encoder.with_cache(),
        )
        overview = resize_image(medium, *size)
        has_crop = crop_width_px and size != (height, width)
        crop_box = _select_crop(overview, height, width, crop_width_px) if has_crop else None
        return cls(image, overview, context, crop_box)

    def render_cell(self, stages: Sequence[Stage]) -> Cell:
        """`stages` are on the CPU."""
        overview = self._render_overview(stages)
        if self.crop_box is None:
            return Cell(overview, None)
        crop = self._render_crop(stages, self.crop_box)
        if not StageSequence(stages).capabilities.halo_px:
            return Cell(overview, crop)
        # A filter works in pixels, so the overview exaggerates it. The crop shows how much of its
        # effect really survives downsampling: little of a sharpening, and most of a drawing style.
        unfiltered = filter_leaves(stages, lambda stage: not stage.capabilities.halo_px)
        plain_overview = self._render_overview(unfiltered)
        scale = get_mean_side(self.overview) / get_mean_side(self.image)
        crop_change = crop - self._render_crop(unfiltered, self.crop_box)
        expected = downsample_image(crop_change, scale * get_mean_side(crop)).abs().mean()
        box = NormalizedBox.from_pixels(self.crop_box, *self.image.shape[2:])
        actual = box.sample_maps(overview - plain_overview, crop).abs().mean()
        weight = (expected / actual.clamp_min(1e-6)).clamp_max(1)
        return Cell(plain_overview.lerp(overview, weight), crop)

    def _copy_to_device(self, stages: Sequence[Stage]) -> StageSequence:
        return copy.deepcopy(StageSequence(stages)).to(self.overview.device)

    def _render_overview(self, stages: Sequence[Stage]) -> Tensor:
        height, width = self.overview.shape[2:]
        context = replace(self.context, height=height, width=width)
        return self._copy_to_device(stages).build_tile_transform(context)(
            self.overview, NormalizedBox()
        )

    def _render_crop(self, stages: Sequence[Stage], box: PixelBox) -> Tensor:
        sequence, (height, width) = self._copy_to_device(stages), self.image.shape[2:]
        halo_px = round_up(sequence.capabilities.halo_px, HALO_ALIGNMENT_PX)
        padded = box.dilate(halo_px, height, width)
        tile = padded.crop(self.image).to(self.overview.device, torch.float32).contiguous()
        transform = sequence.build_tile_transform(self.context)
        result = transform(tile, NormalizedBox.from_pixels(padded, height, width))
        return box.relative_to(padded).crop(result)


def _select_crop(overview: Tensor, height: int, width: int, crop_width_px: int) -> PixelBox:
    """Return a box on the networks' grid, in the inner cell of the frame with the most texture."""
    overview = overview.cpu()
    texture = (overview - F.avg_pool2d(overview, 3, 1, 1, count_include_pad=False)).abs().mean(1)
    scores = F.adaptive_avg_pool2d(texture, SEARCH_CELL_COUNT)[0, 1:-1, 1:-1]
    row, column = divmod(int(scores.argmax()), SEARCH_CELL_COUNT - 2)

    def center_span(index: int, length: int, max_extent: int) -> tuple[int, int]:
        extent, center = min(max_extent, length), (index + 1.5) * length / SEARCH_CELL_COUNT
        start = max(0, min(round(center - extent / 2), length - extent))
        return start - start % HALO_ALIGNMENT_PX, extent

    top, crop_height = center_span(row, height, crop_width_px // CROP_ASPECT_RATIO)
    left, crop_width = center_span(column, width, crop_width_px)
    return PixelBox(top, left, crop_height, crop_width)
