"""Resolves the names in a request to files that the pack's nodes wrote, and to their sources."""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..batch.journal import JOURNAL_NAME, read_file_status
from ..batch.review import ReviewEntry, list_delivered_names, read_review
from ..errors import VDCError
from ..serialization.cube import CUBE_SUFFIX
from ..serialization.file_names import split_relative_path
from .directories import CONDITIONS, SAMPLES, get_output_directory
from .input_directories import get_input_directory

DOWNLOAD_SUFFIXES = {"condition": ".safetensors", "output": CUBE_SUFFIX}


def resolve_download(kind: str, name: str) -> Path:
    """Return the file that Save Visual Condition or Export Colour LUT reported."""
    if Path(name).suffix != DOWNLOAD_SUFFIXES.get(kind):
        raise VDCError(f"{name!r} of kind {kind!r} is neither a saved edit nor an exported LUT.")
    path = CONDITIONS.resolve_path(name) if kind == "condition" else _resolve_output_path(name)
    if not _is_regular_file(path):
        raise VDCError(f"{name!r} was moved or deleted: run the workflow again.")
    return path


def list_review_entries(directory_names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the results in the output directories, those with warnings first."""
    entries = [
        {
            "directory": name,
            "id": _compute_entry_id(entry),
            "name": entry.output_name,
            "warnings": entry.warnings,
        }
        for name in directory_names
        for entry in read_review(_resolve_output_path(name)).entries
    ]
    return sorted(entries, key=lambda entry: not entry["warnings"])


def resolve_review_image(directory_name: str, entry_id: str, side: str) -> Path:
    """Return the source of a result if `side` is "before", and the result if it is "after"."""
    directory = _resolve_output_path(directory_name)
    # A page of thumbnails would otherwise parse a journal of thousands of lines for each image.
    version = tuple(read_file_status(directory / JOURNAL_NAME))
    source_directory, entries = _index_review(directory, version)
    if (entry := entries.get(entry_id)) is None:
        raise VDCError(f"{directory_name!r} has no result with id {entry_id!r}.")
    if side == "after" and _is_inside(path := directory / entry.output_name, directory):
        return path
    if side == "before" and source_directory and _is_input_directory(source_directory):
        return source_directory / entry.source_name
    raise VDCError(f"{entry.output_name!r} has no {side!r} image inside ComfyUI's folders.")


def list_archive_files(directory_names: Sequence[str]) -> dict[str, Path]:
    """Return the files to deliver by their names in an archive, under their directory's name."""
    return {
        f"{directory.name}/{name}": directory / name
        for directory in map(_resolve_output_path, directory_names)
        for name in list_delivered_names(directory)
        if _is_inside(directory / name, directory)
    }


@lru_cache(maxsize=8)
def _index_review(directory: Path, _version: object) -> tuple[Path | None, dict[str, ReviewEntry]]:
    review = read_review(directory)
    return review.source_directory, {_compute_entry_id(entry): entry for entry in review.entries}


def _compute_entry_id(entry: ReviewEntry) -> str:
    """Return an id for URLs, which cannot hold a file name that is not valid Unicode."""
    return hashlib.sha256(entry.output_name.encode(errors="surrogatepass")).hexdigest()[:16]


def _resolve_output_path(name: str) -> Path:
    parts = split_relative_path(name, f"The name {name!r}", "a name inside the output folder")
    return get_output_directory().joinpath(*parts)


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_inside(path: Path, directory: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))


def _is_input_directory(directory: Path) -> bool:
    """Compare lexically: a link in the input directory is how users add a directory to it."""
    return any(
        directory.is_relative_to(root) and ".." not in directory.relative_to(root).parts
        for root in (get_input_directory().absolute(), SAMPLES.absolute())
    )
