"""The report image and thumbnails. Images are (1, 3, height, width) in 0..1."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from ..apply import RegionBuffers, apply_to_batch
from ..data.dataset import PairDataset
from ..edit import Edit
from ..execution import ExecutionContext
from ..ops.conversion import from_pil, to_pil
from ..ops.geometry import downsample_bicubic, downsample_image, resize_image
from ..planning import ApplyOptions
from ..stages.sequence import StageSequence
from .summary import Summary

PANEL_WIDTH_PX, MAX_PANEL_HEIGHT_PX = 600, 560
STEERED_SIDE_PX = 1024  # the largest mean side at which the report runs a diffusion model
GAP_PX = 12
THUMBNAIL_SIDE_PX = 128
# Large, since a workflow shows the report at less than half its size.
TEXT_SIZE_PX, STATISTICS_SIZE_PX = 32, 26
CHARACTER_WIDTH, LINE_HEIGHT = 0.49, 1.3  # relative to the font size
BACKGROUND_COLOR, ACCENT_COLOR = (32, 32, 36), (255, 190, 70)
TEXT_COLOR, SECONDARY_TEXT_COLOR = (240, 240, 240), (175, 175, 180)
SATURATING_RESIDUAL = 0.15  # drawn in the full accent color
RESIDUAL_BACKGROUND_GAIN = 0.3


class _TextLine(NamedTuple):
    text: str
    size_px: int
    color: tuple[int, int, int]

    @property
    def height_px(self) -> int:
        return round(LINE_HEIGHT * self.size_px)


def render_example(
    edit: Edit, dataset: PairDataset, execution: ExecutionContext
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first pair's before, result and after, as small as the edit's stages allow."""
    pair, capabilities = dataset.pairs[0], StageSequence(edit.stages).capabilities
    step = 1 if capabilities.halo_px else max(1, pair.subsampled.step // 2)
    before, after, weight = pair.load_aligned().read_pixels(step=step)
    if capabilities.needs_model or step > 1:
        side_px = STEERED_SIDE_PX if capabilities.needs_model else PANEL_WIDTH_PX
        before, after, weight = (downsample_bicubic(x, side_px) for x in (before, after, weight))
    if (
        capabilities.needs_encoder and not capabilities.halo_px
    ):  # the tokens of this size are cached
        before = pair.build_context().large_image
        after, weight = (resize_image(x, *before.shape[2:]) for x in (after, weight))
    masks = [weight[0, 0]] if dataset.has_mask else None
    regions = RegionBuffers(None if pair.region is None else [pair.region[0, 0]])
    result = apply_to_batch(edit, before, masks, ApplyOptions(), execution, regions)
    return before, result if masks else after.lerp(result, weight), after


def draw_thumbnail(left: Tensor, right: Tensor) -> Tensor:
    """Return square crops of two images side by side, as (3, height, width) uint8."""
    side_px = THUMBNAIL_SIDE_PX
    canvas = Image.new("RGB", (2 * side_px, side_px))
    for column, image in enumerate((left, right)):
        crop = ImageOps.fit(to_pil(downsample_image(image)), (side_px, side_px))
        canvas.paste(crop, (side_px * column, 0))
    return from_pil(canvas)[0].mul(255).round().byte()


def draw_report(
    before: Tensor,
    result: Tensor,
    after: Tensor,
    summary: Summary,
    extra_panels: Mapping[str, Tensor],
) -> Tensor:
    """Return the summary's text around a grid of the images, their residual and `extra_panels`."""
    images = {
        "Before": before,
        "Result": result,
        "Your after": after,
        "Where they still differ": _draw_residual(result, after),
        **extra_panels,
    }
    return draw_panels(list(images.items()), summary)


def draw_panels(
    images: Sequence[tuple[str, Tensor]], summary: Summary, column_count: int = 2
) -> Tensor:
    """Return the summary's text around a grid of titled images."""
    column_px = 2 * (PANEL_WIDTH_PX + GAP_PX) // column_count
    panel_size = column_px - GAP_PX, 2 * MAX_PANEL_HEIGHT_PX // column_count
    panels = [
        (title, ImageOps.contain(to_pil(downsample_image(image, PANEL_WIDTH_PX)), panel_size))
        for title, image in images
    ]
    header = _wrap_text([summary.verdict], TEXT_SIZE_PX, ACCENT_COLOR)
    header += _wrap_text(summary.notes, TEXT_SIZE_PX, TEXT_COLOR)
    footer = _wrap_text(summary.statistics, STATISTICS_SIZE_PX, SECONDARY_TEXT_COLOR)
    title_px = round(LINE_HEIGHT * TEXT_SIZE_PX)
    row_px = title_px + max(panel.height for _, panel in panels) + GAP_PX
    grid_px = math.ceil(len(panels) / column_count) * row_px
    header_px, footer_px = (
        2 * GAP_PX + sum(line.height_px for line in lines) for lines in (header, footer)
    )
    size = 2 * PANEL_WIDTH_PX + 3 * GAP_PX, header_px + grid_px + footer_px
    canvas = Image.new("RGB", size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(canvas)
    for top, lines in ((GAP_PX, header), (header_px + grid_px, footer)):
        for line in lines:
            draw.text((GAP_PX, top), line.text, line.color, font_size=line.size_px)
            top += line.height_px
    for index, (title, panel) in enumerate(panels):
        row, column = divmod(index, column_count)
        left, top = GAP_PX + column * column_px, header_px + row * row_px
        draw.text((left, top), title, SECONDARY_TEXT_COLOR, font_size=TEXT_SIZE_PX)
        canvas.paste(panel, (left, top + title_px))
    return from_pil(canvas)


def _wrap_text(
    paragraphs: Sequence[str], size_px: int, color: tuple[int, int, int]
) -> list[_TextLine]:
    column_count = int(2 * PANEL_WIDTH_PX / (CHARACTER_WIDTH * size_px))
    lines = (line for paragraph in paragraphs for line in textwrap.wrap(paragraph, column_count))
    return [_TextLine(line, size_px, color) for line in lines]


def _draw_residual(result: Tensor, after: Tensor) -> Tensor:
    """Return the after in dark gray, blended toward the accent color by the absolute residual."""
    residual = downsample_image((result - after).abs_().amax(1, keepdim=True), PANEL_WIDTH_PX)
    gray = downsample_image(after, PANEL_WIDTH_PX).mean(1, keepdim=True).clamp(0, 1)
    background = RESIDUAL_BACKGROUND_GAIN * gray.expand(-1, 3, -1, -1)
    accent = background.new_tensor(ACCENT_COLOR)[:, None, None] / 255
    return background.lerp(accent, (residual / SATURATING_RESIDUAL).clamp(0, 1))
