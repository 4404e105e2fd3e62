"""Applies an edit to a directory of image files. Needs no ComfyUI."""

from .job import edit_directory
from .result import BatchResult

__all__ = ["BatchResult", "edit_directory"]
