"""Names the results of a job, so that no two sources share one on any file system."""

import os
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import PurePosixPath

from ..image_io.export import WRITERS, ExportSettings
from .journal import Journal


class ResultNames:
    """Names are POSIX paths, and are compared without case."""

    def __init__(self, source_names: Iterable[str], export: ExportSettings, journal: Journal):
        self._export, self._journal = export, journal
        # Of a.jpg and a.png as JPEG, the source that keeps its extension gets a.jpg.
        by_priority = sorted(source_names, key=lambda name: not self._keeps_extension(name))
        self._owners: dict[str, str] = {}
        for name in by_priority:
            self._owners.setdefault(self.get_preferred_name(name).casefold(), name)
        self._owners |= {r.result_name.casefold(): r.source_name for r in journal.list_records()}

    def get_preferred_name(self, source_name: str, converted_suffix: str = "") -> str:
        path = PurePosixPath(source_name)
        extension = self._get_extension(source_name) + converted_suffix
        return str(path.with_name(path.stem + self._export.name_suffix + extension))

    def reserve_name(self, source_name: str, converted_suffix: str) -> str:
        """Return the first candidate that is neither another source's nor an existing file's."""
        name = next(
            name
            for name in self._iterate_candidates(source_name, converted_suffix)
            if (name == source_name or self._owners.get(name.casefold()) in (None, source_name))
            and not os.path.lexists(self._journal.directory / name)
        )
        self._owners[name.casefold()] = source_name
        return name

    def _iterate_candidates(self, source_name: str, converted_suffix: str) -> Iterator[str]:
        preferred = PurePosixPath(self.get_preferred_name(source_name, converted_suffix))
        yield str(preferred)
        if not self._keeps_extension(source_name):
            yield source_name + self._export.name_suffix + preferred.suffix
        for number in count(2):
            yield str(preferred.with_stem(f"{preferred.stem}-{number}"))

    def _get_extension(self, source_name: str) -> str:
        if self._export.format == "original":
            return PurePosixPath(source_name).suffix
        return WRITERS[self._export.format].suffix

    def _keeps_extension(self, source_name: str) -> bool:
        return source_name.casefold().endswith(self._get_extension(source_name).casefold())
