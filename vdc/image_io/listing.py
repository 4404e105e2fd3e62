"""Lists and classifies the files in a directory."""

import os
import re
from pathlib import Path

HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIC_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".jfi", ".mpo"),
    *(".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".dib", ".gif"),
}
SIDECAR_SUFFIX = ".xmp"
JOB_RECORD_NAME = "vdc-settings.txt"  # in each output directory
# Hidden files, job records, and the indexes and caches of operating systems and NAS devices.
IGNORED_NAME = re.compile(
    rf"\.|(__MACOSX|@eaDir|Thumbs\.db|desktop\.ini|{re.escape(JOB_RECORD_NAME)})$", re.IGNORECASE
)


def list_files(directory: Path, recursive: bool = False) -> list[Path]:
    """Return every file that is not hidden, in natural order. Links are followed.

    A subdirectory that cannot be listed is returned as a file, so that callers report it.
    """
    paths: list[Path] = []
    visited = set()
    tree = os.walk(directory, onerror=lambda e: paths.append(Path(e.filename)), followlinks=True)
    for parent, subdirectories, names in tree:
        if (resolved := Path(parent).resolve()) in visited:  # a cycle of links
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(
            name for name in subdirectories if recursive and not IGNORED_NAME.match(name)
        )
        paths += [Path(parent, name) for name in names if not IGNORED_NAME.match(name)]
    return sorted(paths, key=get_natural_sort_key)


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def has_sidecar_suffix(path: Path) -> bool:
    return path.suffix.lower() == SIDECAR_SUFFIX


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Order case-insensitively and with numbers by value: 2.jpg before 10.jpg."""
    parts = re.split(r"([0-9]+)", path.as_posix().casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
