"""Lists the results in an output directory beside their sources, from its files alone."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import VDCError
from ..image_io.listing import JOB_RECORD_NAME, get_natural_sort_key, list_files
from ..reporting.warnings import SHIFT_WARNINGS
from ..serialization.atomic import replace_file
from .journal import JOURNAL_NAME, Journal
from .sidecars import match_sidecars


@dataclass(frozen=True)
class ReviewEntry:
    source_name: str  # a POSIX path inside the source directory; the file may be gone
    output_name: str  # a POSIX path inside the output directory
    warnings: tuple[str, ...]  # sentences


@dataclass(frozen=True)
class Review:
    source_directory: Path | None  # None if it was not recorded
    entries: tuple[ReviewEntry, ...]  # those with warnings first, then in natural order


def read_review(output_directory: Path) -> Review:
    """Return the results that exist. Raises VDCError unless a job wrote `output_directory`."""
    entries = [
        ReviewEntry(
            record.source_name,
            record.result_name,
            tuple(f"This image {SHIFT_WARNINGS[shift]}." for shift in record.shifts),
        )
        for record in _open_journal(output_directory).list_records()
    ]
    entries.sort(key=lambda e: (not e.warnings, get_natural_sort_key(Path(e.output_name))))
    source_directory = None
    with suppress(OSError):
        source_directory = Path(os.fsdecode(_get_pointer_path(output_directory).read_bytes()))
    return Review(source_directory, tuple(entries))


def list_delivered_names(output_directory: Path) -> list[str]:
    """Return the POSIX names of the results, their sidecars and the job record, for an archive."""
    results = {output_directory / e.output_name for e in read_review(output_directory).entries}
    paths = list_files(output_directory, recursive=True)
    sidecars = match_sidecars(paths)
    delivered = results.union(*(sidecars.get(path, []) for path in results))
    names = [path.relative_to(output_directory).as_posix() for path in paths if path in delivered]
    return names + [JOB_RECORD_NAME] * (output_directory / JOB_RECORD_NAME).is_file()


def record_source_directory(output_directory: Path, source_directory: Path) -> None:
    """Store the path beside `output_directory`, whose content may be sent to a client."""
    replace_file(_get_pointer_path(output_directory), os.fsencode(source_directory.absolute()))


def _get_pointer_path(output_directory: Path) -> Path:
    return output_directory.with_name(f".{output_directory.name}.vdc-source")


def _open_journal(output_directory: Path) -> Journal:
    with suppress(OSError, ValueError):  # ValueError: a null byte in the path
        if (journal := Journal(output_directory)).is_valid:
            return journal
    raise VDCError(
        f"{output_directory.name!r} has no readable {JOURNAL_NAME}, so it holds no results of "
        "Edit Folder: run Edit Folder again."
    )
