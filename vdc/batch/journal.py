"""The journal of an output directory: its job's digest, then one JSON line for each result.

A line is appended before its result is written, so a result is complete if its file exists.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from ..edit import Edit
from ..image_io.export import KEEP_EVERYTHING, ExportSettings
from ..image_io.metadata.omissions import Omission
from ..models.encoder import EncoderProvider
from ..planning import ApplyOptions
from ..serialization.atomic import replace_file, report_write_errors
from ..serialization.condition import compute_edit_digest
from ..serialization.container import compute_checksum
from ..statistics import DistributionShift

JOURNAL_NAME = ".vdc-journal"


def compute_job_digest(
    edit: Edit,
    source_directory: Path,
    options: ApplyOptions,
    quality: int,
    model_fingerprint: str,
    encoder: EncoderProvider,
    export: ExportSettings,
    region: Tensor | None,
) -> str:
    """Hash everything that determines the results, other than the source files.

    Journals store the hash, so the text must not change. A new option is appended only when it
    differs from its default.
    """
    path_type = "WindowsPath" if os.name == "nt" else "PosixPath"
    text = (
        f"({compute_edit_digest(edit)!r}, {path_type}({source_directory.resolve().as_posix()!r}), "
        f"Options(strength={options.strength!r}, stages={options.stages!r}, "
        f"inversion_correction={options.inversion_correction!r}, match={options.match!r}), "
        f"{quality!r}, {model_fingerprint!r})"
    )
    if options.is_matching:
        text += _describe_matching(edit, options, encoder)
    if export != KEEP_EVERYTHING:
        text += f" export={astuple(export)!r}"
    if region is not None:
        text += f" region={compute_checksum('', {'region': region})}"
    return hashlib.sha256(text.encode()).hexdigest()


def _describe_matching(edit: Edit, options: ApplyOptions, encoder: EncoderProvider) -> str:
    """Return a text that differs if the target or the encoder does."""
    tensors = {}
    if options.reference is not None:
        tensors["reference"] = options.reference
    elif statistics := edit.statistics:
        tensors["light"] = statistics.normalization.light_target
        tensors |= statistics.match_target.get_stored_tensors() if statistics.match_target else {}
    encoder_sha256 = encoder.get_sha256() if encoder.is_available else ""
    return f" matching={compute_checksum(encoder_sha256, tensors)}"


@dataclass(frozen=True)
class SourceVersion:
    """Identifies the content of a source file."""

    status: list[int]  # size, mtime_ns, ctime_ns and inode; format 1 has the first two
    sha256: str = ""  # format 1 has none

    def matches_file(self, path: Path) -> bool:
        """Compare by status, and by content if the status differs but the size does not."""
        status = read_file_status(path)
        if status[: len(self.status)] == self.status:
            return True
        if status[0] != self.status[0] or not self.sha256:
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


def read_file_status(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


@dataclass(frozen=True)
class JournalRecord:
    """Names are POSIX paths, relative to the source directory or to the output directory."""

    source_name: str
    result_name: str
    version: SourceVersion | None = None
    shifts: Sequence[DistributionShift] = ()
    omissions: Sequence[Omission] = ()


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        lines = (directory / JOURNAL_NAME).read_text("ascii", "replace").splitlines()
        self.job_digest = lines[0] if lines else ""
        self._source_names: dict[str, str] = {}  # by result name
        self._folded_result_names: set[str] = set()  # a file system may ignore case
        self._records: dict[str, JournalRecord] = {}  # by source name
        for line in lines[1:]:
            try:
                self._add_record(_parse_line(line))
            except (ValueError, LookupError, TypeError):  # empty, or truncated by a kill
                continue

    @classmethod
    def create(cls, directory: Path, job_digest: str) -> Self:
        replace_file(directory / JOURNAL_NAME, f"{job_digest}\n".encode())
        return cls(directory)

    @property
    def is_valid(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{64}", self.job_digest))

    def list_records(self) -> list[JournalRecord]:
        """Return the records whose results exist."""
        return list(filter(self._has_result, self._records.values()))

    def find_record(self, source_name: str, source_path: Path) -> JournalRecord | None:
        """Return that of the result made from the current content of `source_path`, if any."""
        record = self._records.get(source_name)
        # Format 1 appended the line after writing, so a kill could leave a result without one.
        if record is None and source_name.casefold() not in self._folded_result_names:
            record = JournalRecord(source_name, source_name)
        if record is None or not self._has_result(record):
            return None
        return (
            record if record.version is None or record.version.matches_file(source_path) else None
        )

    def is_occupied(self, source_name: str) -> bool:
        """Return whether a result of `source_name` exists, from whatever content."""
        return source_name in self._records and self._has_result(self._records[source_name])

    def append_record(self, record: JournalRecord) -> None:
        assert record.version
        values = {
            "source": record.source_name,
            "result": record.result_name,
            "status": record.version.status,
            "sha256": record.version.sha256,
            "shifts": [shift.name for shift in record.shifts],
            "omissions": [omission.name for omission in record.omissions],
        }
        with (
            report_write_errors(self.directory),
            (self.directory / JOURNAL_NAME).open("a", encoding="ascii") as file,
        ):
            file.write(f"\n{json.dumps(values)}")
        self._add_record(record)

    def _add_record(self, record: JournalRecord) -> None:
        self._source_names[record.result_name] = record.source_name
        self._folded_result_names.add(record.result_name.casefold())
        self._records[record.source_name] = record

    def _has_result(self, record: JournalRecord) -> bool:
        owner = self._source_names.get(record.result_name, record.source_name)
        return owner == record.source_name and (self.directory / record.result_name).is_file()


def _parse_line(line: str) -> JournalRecord:
    values = json.loads(line)
    if isinstance(values, list):  # format 1: [name, [source status, result status]]
        values = {"source": values[0], "result": values[0], "status": values[1][0], "sha256": ""}
    for path in map(Path, (values["source"], values["result"])):
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{path} leaves its directory")
    return JournalRecord(
        values["source"],
        values["result"],
        SourceVersion(values["status"], values["sha256"]),
        [shift for shift in DistributionShift if shift.name in values.get("shifts", ())],
        [omission for omission in Omission if omission.name in values.get("omissions", ())],
    )
