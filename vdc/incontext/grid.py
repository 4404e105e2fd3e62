"""The grid: a row for each example pair, and a last row for the query and its target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

import torch
from torch import Tensor

from ..data.loading import MIN_SIDE_PX, require_pair_count
from ..data.registration.align import align_pair
from ..errors import VDCError
from ..ops.geometry import PixelBox, crop_reflected, resize_image

TargetFill = Literal["query", "grey", "black"]
MAX_EXAMPLE_COUNT = 8
MAX_BATCH_PIXELS = 1 << 28
CELL_MULTIPLE_PX = 64  # each cell then has whole tokens at a UNet's deepest level
# Absolute log ratios between the aspect ratios of a before and its after.
MAX_UNREGISTERED_ASPECT_ERROR = 0.005
MAX_STRETCHED_ASPECT_ERROR = 0.05  # applies if registration fails
MAX_EXAMPLE_SIDE_PX = 2048


@dataclass(frozen=True)
class GridLayout:
    """All sizes are (height, width) in pixels."""

    cell_size: tuple[int, int]
    image_boxes: tuple[PixelBox, ...]  # of each row's images inside their cells
    query_size: tuple[int, int]

    @property
    def row_count(self) -> int:
        return len(self.image_boxes)

    @property
    def size(self) -> tuple[int, int]:
        return self.row_count * self.cell_size[0], 2 * self.cell_size[1]

    def require_size(self, height: int, width: int, input_name: str) -> None:
        if (height, width) != self.size:
            raise VDCError(
                f"{input_name} is {width}x{height} and the layout is for "
                f"{self.size[1]}x{self.size[0]}: connect the layout of the grid that it came "
                "from, and do not resize the grid."
            )

    def restore_query_frame(self, target_cells: Tensor) -> Tensor:
        """Crop and resize (batch, channels, *cell_size) to (batch, channels, *query_size)."""
        return resize_image(self.image_boxes[-1].crop(target_cells), *self.query_size)


def split_cells(grids: Tensor, row_count: int) -> Tensor:
    """Reshape (batch, channels, height, width) to (batch, cells, channels, h, w), row-major."""
    cells = grids.unflatten(2, (row_count, -1)).unflatten(4, (2, -1))
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def join_cells(cells: Tensor) -> Tensor:
    """Invert `split_cells`."""
    return cells.unflatten(1, (-1, 2)).permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


def build_target_mask(grids: Tensor, row_count: int) -> Tensor:
    """Return (batch, 1, height, width): 1 in the target cell of `grids`, and 0 elsewhere."""
    mask = torch.zeros_like(grids[:, :1])
    mask[..., -(grids.shape[2] // row_count) :, grids.shape[3] // 2 :] = 1
    return mask


def build_grids(
    befores: Sequence[Tensor],
    afters: Sequence[Tensor],
    queries: Tensor,
    cell_px: int,
    border_px: int,
    target_fill: TargetFill,
) -> tuple[Tensor, Tensor, GridLayout]:
    """Return grids (queries, 3, height, width) in 0..1, masks (queries, height, width) and layout.

    Cells have the queries' aspect ratio, limited to 4:1, and an area of about `cell_px` squared.
    """
    require_pair_count(befores, afters, MAX_EXAMPLE_COUNT)
    befores, afters = zip(*map(_match_framing, befores, afters, count(1)), strict=True)
    height, width = queries.shape[-2:]
    stretch = min(max(math.sqrt(height / width), 0.5), 2.0)
    cell_height, cell_width = (
        max(1, round(cell_px * factor / CELL_MULTIPLE_PX)) * CELL_MULTIPLE_PX
        for factor in (stretch, 1 / stretch)
    )
    inner = PixelBox(border_px, border_px, cell_height - 2 * border_px, cell_width - 2 * border_px)
    image_boxes = tuple(_fit_centered(image, inner) for image in (*befores, queries))
    layout = GridLayout((cell_height, cell_width), image_boxes, (height, width))
    if len(queries) * math.prod(layout.size) > MAX_BATCH_PIXELS:
        raise VDCError(
            f"{len(queries)} grids of {layout.size[1]}x{layout.size[0]} are over "
            f"{MAX_BATCH_PIXELS // 10**6} megapixels: give fewer images at once, or a cell_size "
            f"below {cell_px}."
        )
    cells = torch.ones(len(queries), 2 * layout.row_count, 3, *layout.cell_size)
    example_images = [image for pair in zip(befores, afters, strict=True) for image in pair]
    for index, image in enumerate([*example_images, queries]):
        top, left, *size = image_boxes[index // 2]
        # Reflection padding, since a model would treat letterbox bars as part of the edit.
        inner.crop(cells[:, index])[:] = crop_reflected(
            resize_image(image, *size), border_px - top, border_px - left, inner.height, inner.width
        )
    fills = {"query": inner.crop(cells[:, -2]), "grey": 0.5, "black": 0.0}
    inner.crop(cells[:, -1])[:] = fills[target_fill]  # type: ignore[assignment]
    masks = torch.zeros_like(cells[:, :, :1])
    inner.crop(masks[:, -1]).fill_(1)
    return join_cells(cells), join_cells(masks)[:, 0], layout


def extract_target(layout: GridLayout, grids: Tensor) -> Tensor:
    """Return the target cells of `grids` (batch, channels, *layout.size) at the query's size."""
    layout.require_size(grids.shape[2], grids.shape[3], "image")
    cell_height, cell_width = layout.cell_size
    return layout.restore_query_frame(grids[..., -cell_height:, -cell_width:])


def _match_framing(before: Tensor, after: Tensor, pair_number: int) -> tuple[Tensor, Tensor]:
    """Register a pair only if its aspect ratios differ, since an after may be a redrawn image."""
    before, after = before[:, :3].float(), after[:, :3].float()
    (before_height, before_width), (after_height, after_width) = before.shape[2:], after.shape[2:]
    aspect_error = abs(math.log(before_height * after_width / (before_width * after_height)))
    is_registrable = min(*before.shape[2:], *after.shape[2:]) >= MIN_SIDE_PX
    if aspect_error > MAX_UNREGISTERED_ASPECT_ERROR and is_registrable:
        pair = align_pair(before, after, lambda: None)
        if pair and pair.registration.is_moved:
            return pair.read_pixels(step=max(1, max(pair.size) // MAX_EXAMPLE_SIDE_PX))[:2]
    if aspect_error > MAX_STRETCHED_ASPECT_ERROR:
        raise VDCError(
            f"The images of pair {pair_number} differ in shape (before is {before_width}x"
            f"{before_height}, after is {after_width}x{after_height}), and registration failed: "
            "crop them to one framing."
        )
    return before, after


def _fit_centered(image: Tensor, bounds: PixelBox) -> PixelBox:
    """Return the largest box with the aspect ratio of `image` that is centered in `bounds`."""
    scale = min(bounds.height / image.shape[2], bounds.width / image.shape[3])
    height, width = (max(1, round(scale * side)) for side in image.shape[2:])
    top = bounds.top + (bounds.height - height) // 2
    return PixelBox(top, bounds.left + (bounds.width - width) // 2, height, width)
