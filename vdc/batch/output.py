"""The numbered output directories of a job. No file in them is ever overwritten."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ..errors import VDCError
from ..image_io import ImageFileError
from ..serialization.atomic import PARTIAL, replace_file, report_write_errors
from .journal import JOURNAL_NAME, Journal, JournalRecord

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class OutputDirectories:
    """The directories `<prefix>_00001`, `<prefix>_00002`, ..., and those among them of one job.

    `preferred_path` precedes them, if it is empty or holds this job's results.
    """

    def __init__(self, prefix: Path, job_digest: str, preferred_path: Path | None = None) -> None:
        self._prefix, self._job_digest, self._preferred_path = prefix, job_digest, preferred_path
        pattern = re.compile(rf"{re.escape(prefix.name)}_\d{{5}}")
        journal_paths = sorted(prefix.parent.glob(f"*/{JOURNAL_NAME}"))
        self.paths = [path.parent for path in journal_paths if pattern.fullmatch(path.parent.name)]
        if preferred_path and (preferred_path / JOURNAL_NAME).is_file():
            self.paths.insert(0, preferred_path)
        self._journals = [j for j in map(Journal, self.paths) if j.job_digest == job_digest]

    def find_result(self, source_name: str, source_path: Path) -> tuple[Path, JournalRecord] | None:
        """Return the directory and record of the newest result for the content of `source_path`."""
        for journal in reversed(self._journals):
            with suppress(OSError):  # an unreadable source is reported when it is edited
                if record := journal.find_record(source_name, source_path):
                    return journal.directory, record
        return None

    def open_journal(self, pending_names: Iterable[str]) -> Journal:
        """Continue the job's newest directory, unless it has other results under these names."""
        if not self._journals or any(map(self._journals[-1].is_occupied, pending_names)):
            self._journals.append(Journal.create(self._create_directory(), self._job_digest))
        for path in self._journals[-1].directory.rglob(f".*{PARTIAL}"):
            with suppress(OSError):  # locked by another program; the next run removes it
                path.unlink()
        return self._journals[-1]

    def _create_directory(self) -> Path:
        if self._preferred_path and not any(self._preferred_path.glob("*")):
            return self._preferred_path
        numbered = [j.directory for j in self._journals if j.directory != self._preferred_path]
        last_number = int(numbered[-1].name[-5:]) if numbered else 0
        with report_write_errors(self._prefix.parent):
            for number in count(last_number + 1):
                path = self._prefix.with_name(f"{self._prefix.name}_{number:05}")
                with suppress(FileExistsError):
                    path.mkdir()
                    break
        return path


def write_file(path: Path, content: bytes) -> None:
    """Write atomically. Raises VDCError on a full disk, and ImageFileError on other failures."""
    with _translate_write_errors(path):
        replace_file(path, content)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, VDCError) as error:
        cause = error.__cause__ or error
        if not isinstance(cause, OSError) or cause.errno in DISK_FULL_ERRNOS:
            raise
        raise ImageFileError(
            path,
            f"cannot be written ({cause.strerror}): close the program that uses it, or allow "
            "writing there, and run again",
        ) from error
