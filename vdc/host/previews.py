"""What Load Visual Condition shows for a name, without running a workflow."""

import io
from dataclasses import dataclass
from pathlib import Path

from ..edit import Edit
from ..execution import ExecutionContext
from ..ops.conversion import to_pil
from ..reporting.preview import select_thumbnail
from ..serialization import npy_condition
from ..serialization.cube import CUBE_SUFFIX
from ..serialization.loading import load_edit_file
from .directories import CONDITIONS


@dataclass(frozen=True)
class ConditionPreview:
    summary: str  # untrusted text from the file
    thumbnail_png: bytes | None  # before beside after


def load_with_thumbnail(path: Path) -> Edit:
    """A .cube file stores no thumbnail, so one is drawn."""
    edit = load_edit_file(path)
    is_cube = path.suffix.lower() == CUBE_SUFFIX
    return select_thumbnail(edit, False, ExecutionContext()) if is_cube else edit


def load_condition_preview(name: str) -> ConditionPreview:
    """Read the condition called `name`, on the CPU. Raise VDCError if it is missing or invalid."""
    path = CONDITIONS.resolve_path(name)
    if path.suffix.lower() == npy_condition.SUFFIX:
        contexts = npy_condition.load_contexts(path)
        return ConditionPreview(npy_condition.describe_contexts(contexts), None)
    edit = load_with_thumbnail(path)
    if edit.thumbnail is None:
        return ConditionPreview(edit.summary, None)
    buffer = io.BytesIO()
    to_pil(edit.thumbnail[None] / 255).save(buffer, "PNG")
    return ConditionPreview(edit.summary, buffer.getvalue())
