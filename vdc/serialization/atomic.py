"""Writes files atomically: each is complete or absent."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from ..errors import VDCError
from .file_names import split_prefix

PARTIAL = ".partial"


def write_numbered_file(
    directory: Path, prefix: str, suffix: str, content: bytes, search_path: Sequence[Path] = ()
) -> Path:
    """Write `directory/prefix_NNNNN.suffix`, with the first number that is free.

    It must also be free in each directory of `search_path`, so that no name becomes ambiguous.
    """
    *subdirectories, name = split_prefix(prefix, suffix)
    parent = directory.joinpath(*subdirectories)
    with report_write_errors(parent):
        for number in count(1):
            target = parent / f"{name}_{number:05}{suffix}"
            # Exclusive creation of the partial file reserves the number across processes.
            partial = parent / f".{target.name}{PARTIAL}"
            try:
                file = partial.open("xb")
            except FileExistsError:
                continue
            relative_path = target.relative_to(directory)
            if not any((each / relative_path).exists() for each in (directory, *search_path)):
                break
            file.close()
            partial.unlink()
        _commit_file(file, partial, content, target)
    return target


def replace_file(path: Path, content: bytes) -> None:
    """Write `path`, replacing any existing file."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    with report_write_errors(path.parent):
        _commit_file(partial.open("xb"), partial, content, path)


def require_writable(path: Path, overwrite: bool) -> None:
    """Raise unless `path` is free, or is a file and `overwrite` is set."""
    if path.is_dir():
        raise VDCError(f"{path} is a directory: give the path of a file.")
    if path.exists() and not overwrite:
        raise VDCError(f"{path} already exists: give another path, or set overwrite.")


@contextmanager
def report_write_errors(directory: Path) -> Iterator[None]:
    """Create `directory`, and convert an OSError in the block to a VDCError."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise VDCError(
            f"Could not save in {directory} ({error.strerror}): "
            "free some space or allow writing there, and run it again."
        ) from error


def _commit_file(file: BinaryIO, partial: Path, content: bytes, target: Path) -> None:
    try:
        with file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
