"""Lays out the contact sheet: a row for each image, and a column for the original and each edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, batched

import torch
from PIL import Image
from torch import Tensor

from ..adjustment.tree import iterate_tree
from ..edit import Edit
from ..errors import VDCError
from ..execution import ExecutionContext
from ..ops.conversion import from_pil, to_pil
from ..ops.geometry import resize_image
from ..planning import ApplyOptions, join_pixel_stages, plan_passes, require_region_inputs
from ..reporting.descriptions import describe_effects
from ..reporting.labels import render_label
from ..reporting.report_image import BACKGROUND_COLOR, GAP_PX, TEXT_COLOR
from ..stages.base import Stage
from ..stages.grain import GrainStage
from .cells import CROP_ASPECT_RATIO, CellRenderer

COMPARING = "Comparing"
MAX_EDITS_PER_ROW = 6  # further edits go in another block, below
MAX_SHEET_MEGAPIXELS = 100
TEXT_SIZE_FRACTION, MIN_TEXT_SIZE_PX = 1 / 16, 12  # of a cell's width
MAX_LABEL_HEIGHT = 4  # in font sizes: three lines
CROP_GAP_PX = 4
CROP_NOTE = "The strip under an image is a part of it at 100%, where detail and grain show."


@dataclass(frozen=True)
class ContactSheet:
    image: Tensor  # (1, 3, height, width)
    notes: list[str]  # each edit's label in full, and how to read the sheet


@dataclass(frozen=True)
class _Column:
    label: str
    stages: list[Stage]


@torch.no_grad()
def draw_contact_sheet(
    edits: Sequence[Edit], images: Sequence[Tensor], cell_px: int, execution: ExecutionContext
) -> ContactSheet:
    """Each image is (1, 3 or 4, height, width), and is shown within a square of `cell_px`."""
    if not (edits and images):
        raise VDCError("image or condition is an empty list: give at least one of each.")
    columns = [_build_column(edit, number, execution) for number, edit in enumerate(edits, 1)]
    original = _Column("Original", [])
    blocks = [[original, *block] for block in batched(columns, MAX_EDITS_PER_ROW)]
    has_pixel_effects = any(
        stage.capabilities.halo_px or isinstance(stage, GrainStage)
        for column in columns
        for stage in iterate_tree(column.stages)
    )
    sizes = [_fit_size(image, cell_px) for image in images]
    width_px = max(cell_px // 2, *(width for _, width in sizes))
    crop_widths = [
        width_px if has_pixel_effects and size != image.shape[2:] else 0
        for image, size in zip(images, sizes, strict=True)
    ]
    text_px = max(MIN_TEXT_SIZE_PX, round(TEXT_SIZE_FRACTION * width_px))
    labels = [
        [render_label(each.label, text_px, width_px, MAX_LABEL_HEIGHT * text_px) for each in block]
        for block in blocks
    ]
    header_px = max(label.height for block in labels for label in block) + 2 * GAP_PX
    row_heights = [
        height + (crop_px and CROP_GAP_PX + crop_px // CROP_ASPECT_RATIO) + GAP_PX
        for (height, _), crop_px in zip(sizes, crop_widths, strict=True)
    ]
    *row_tops, block_px = accumulate(row_heights, initial=header_px)
    column_px = width_px + GAP_PX
    canvas = _create_canvas(len(blocks[0]) * column_px + GAP_PX, len(blocks) * block_px)

    for block_index, block_labels in enumerate(labels):
        for index, label in enumerate(block_labels):
            position = GAP_PX + index * column_px, block_index * block_px + GAP_PX
            canvas.paste(TEXT_COLOR, position, label)
    done_count, total_count = 0, len(images) * sum(map(len, blocks))
    for image, size, crop_px, row_top in zip(images, sizes, crop_widths, row_tops, strict=True):
        renderer = CellRenderer.from_image(image[:, :3], size, crop_px, execution)
        alpha = _convert_alpha(image, size)
        for block_index, block in enumerate(blocks):
            for index, column in enumerate(block):
                cell = renderer.render_cell(column.stages)
                center = GAP_PX + index * column_px + width_px // 2
                top = block_index * block_px + row_top
                _paste_centered(canvas, cell.overview, center, top, alpha)
                if cell.crop is not None:
                    _paste_centered(canvas, cell.crop, center, top + size[0] + CROP_GAP_PX)
                execution.progress(COMPARING, done_count := done_count + 1, total_count)
    notes = [column.label for column in columns] + [CROP_NOTE] * any(crop_widths)
    return ContactSheet(from_pil(canvas), notes)


def _build_column(edit: Edit, number: int, execution: ExecutionContext) -> _Column:
    passes = plan_passes(edit, ApplyOptions())
    label = f"{number}. {edit.name or describe_effects(edit)}"
    try:
        require_region_inputs(passes, execution.encoder)
    except VDCError as error:
        raise VDCError(f"Edit {label} cannot be compared. {error}") from error
    if any(each.steering for each in passes):
        label += " (without its diffusion model)"
    return _Column(label, list(join_pixel_stages(passes).iterate_stages()))


def _fit_size(image: Tensor, max_side_px: int) -> tuple[int, int]:
    height, width = image.shape[2:]
    scale = min(1.0, max_side_px / max(height, width))
    return max(1, round(scale * height)), max(1, round(scale * width))


def _create_canvas(width: int, height: int) -> Image.Image:
    if (megapixels := width * height / 1e6) > MAX_SHEET_MEGAPIXELS:
        raise VDCError(
            f"The sheet would have {megapixels:.0f} megapixels, and the limit is "
            f"{MAX_SHEET_MEGAPIXELS}: lower cell_size, or give fewer images or edits."
        )
    return Image.new("RGB", (width, height), BACKGROUND_COLOR)


def _convert_alpha(image: Tensor, size: tuple[int, int]) -> Image.Image | None:
    if image.shape[1] == 3:
        return None
    return to_pil(resize_image(image[:, 3:], *size).expand(-1, 3, -1, -1)).convert("L")


def _paste_centered(
    canvas: Image.Image, image: Tensor, center: int, top: int, alpha: Image.Image | None = None
) -> None:
    canvas.paste(to_pil(image), (center - image.shape[3] // 2, top), alpha)
