"""The thumbnail that a saved edit carries."""

from dataclasses import replace
from pathlib import Path

from PIL import Image

from ..apply import apply_to_batch
from ..edit import Edit
from ..errors import VDCError
from ..execution import ExecutionContext
from ..ops.conversion import from_pil
from ..planning import ApplyOptions
from .report_image import draw_thumbnail

SAMPLE_PATH = Path(__file__).with_name("sample.jpg")  # NASA, public domain


def select_thumbnail(edit: Edit, include_example: bool, execution: ExecutionContext) -> Edit:
    """Return `edit` as it should be saved: with no pixels of the user's images by default.

    The thumbnail then shows the pixel-space stages on the pack's sample image. It is omitted
    if there are none, or if they cannot find their regions. With `include_example`, a stale
    thumbnail is drawn again from its own before.
    """
    example = edit.thumbnail if include_example else None
    if example is not None and not edit.is_thumbnail_stale:
        return edit
    has_pixel_stages = len(edit.list_stages()) > len(edit.list_steering_stages())
    if not has_pixel_stages:
        return replace(edit, thumbnail=None)
    try:
        for stage in edit.list_region_stages():
            stage.require_inputs(execution.encoder, has_region=False)
    except VDCError:
        return replace(edit, thumbnail=None)
    if example is not None:
        sample = example[None].chunk(2, -1)[0] / 255
    else:
        with Image.open(SAMPLE_PATH) as file:
            sample = from_pil(file)
    result = apply_to_batch(edit, sample, None, ApplyOptions(stages="finish alone"), execution)
    return replace(edit, thumbnail=draw_thumbnail(sample, result), is_thumbnail_stale=False)
