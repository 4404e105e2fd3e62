"""Learns an image edit from before/after pairs, and applies it at full size. See docs/api.md."""

from .api import adjust_edit, apply_edit, learn_edit, load_edit, save_edit
from .edit import Edit
from .errors import VDCError
from .image_io.export import ExportSettings

__all__ = [
    "Edit",
    "ExportSettings",
    "VDCError",
    "adjust_edit",
    "apply_edit",
    "learn_edit",
    "load_edit",
    "save_edit",
]
