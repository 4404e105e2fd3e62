"""Imports the codec libraries on first use, so that the pack loads without them."""

import importlib
import logging
import sys
from pathlib import Path
from typing import Any

from .errors import MissingLibraryError

REQUIREMENTS_PATH = Path(__file__).resolve().parents[2] / "requirements.txt"


def import_pyvips() -> Any:
    """Return the `pyvips` module."""
    # libvips logs several INFO records for each image, and ComfyUI prints that level.
    logging.getLogger("pyvips").setLevel(logging.ERROR)
    return _import_library("pyvips")


def import_pillow_heif() -> Any:
    """Return the `pillow_heif` module. It is not registered as a Pillow plugin."""
    return _import_library("pillow_heif")


def require_libraries() -> None:
    """Raise MissingLibraryError unless every codec library can be imported."""
    import_pyvips()
    import_pillow_heif()


def _import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:  # OSError: pyvips is installed without libvips
        raise MissingLibraryError(
            f"Reading image files requires {name}, which cannot be imported. Run "
            f'"{sys.executable}" -m pip install -r "{REQUIREMENTS_PATH}" and restart.'
        ) from error
