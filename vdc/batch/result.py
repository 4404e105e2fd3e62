"""What a directory job did with each file. vdc/reporting/batch_report.py formats it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ..image_io.metadata.omissions import Omission
from ..models.encoder import NO_ENCODER, EncoderProvider
from ..planning import MatchFallback
from ..statistics import DistributionShift
from .journal import JournalRecord


@dataclass
class BatchResult:
    """Keys and list items are source paths."""

    output_directory: Path  # receives this run's results
    # Those that hold any result in `edited` or `already_done`.
    result_directories: set[Path] = field(default_factory=set)
    edited: dict[Path, Path] = field(default_factory=dict)  # to the result's path
    already_done: dict[Path, Path] = field(default_factory=dict)  # to an earlier run's result
    converted: list[Path] = field(default_factory=list)  # its own format cannot hold its result
    renamed: list[Path] = field(default_factory=list)  # another result has its preferred name
    skipped: list[Path] = field(default_factory=list)  # neither an image nor an image's sidecar
    failed: dict[Path, str] = field(default_factory=dict)  # to the error message
    omissions: dict[Omission, list[Path]] = field(default_factory=lambda: defaultdict(list))
    shifts: dict[DistributionShift, list[Path]] = field(default_factory=lambda: defaultdict(list))
    match_fallback: MatchFallback | None = None
    encoder: EncoderProvider = NO_ENCODER
    preview: Tensor | None = None  # (1, 3, height, width) sRGB, of the last edited image

    def add_result(self, source_path: Path, directory: Path, record: JournalRecord) -> Path:
        """Note the directory and the warnings of a result, and return its path."""
        self.result_directories.add(directory)
        for shift in record.shifts:
            self.shifts[shift].append(source_path)
        for omission in record.omissions:
            self.omissions[omission].append(source_path)
        return directory / record.result_name
