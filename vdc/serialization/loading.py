"""Opens an edit from any file that holds a complete one."""

from pathlib import Path

from ..edit import Edit
from .condition import load_condition
from .cube import CUBE_SUFFIX
from .cube_reader import load_cube


def load_edit_file(path: Path) -> Edit:
    return load_cube(path) if path.suffix.lower() == CUBE_SUFFIX else load_condition(path)
