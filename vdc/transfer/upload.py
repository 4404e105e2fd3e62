"""Receives a directory in chunks. It gets its name only when complete, and replaces nothing."""

import filecmp
import os
import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import VDCError
from ..image_io.listing import IGNORED_NAME, has_image_suffix, has_sidecar_suffix, list_files
from ..serialization.atomic import report_write_errors
from .portable_names import iterate_numbered_names, make_portable_component, make_portable_names

STAGING_PREFIX = ".vdc-upload-"
ABANDONED_AFTER_S = 24 * 3600
_commit_lock = threading.Lock()


class DirectoryUpload:
    """`files` holds each file's POSIX path and size. Only images and sidecars are accepted."""

    def __init__(self, parent: Path, name: str, files: Sequence[tuple[str, int]]) -> None:
        self.id = uuid.uuid4().hex
        self._name = make_portable_component(name.strip().lstrip(". ") or "upload")
        self._staging_directory = parent / f"{STAGING_PREFIX}{self.id}"
        for path, size in files:
            if size < 0 or {"", ".", ".."} & set(path.split("/")):
                raise VDCError(f"{path!r} must be a path inside the folder, of 0 bytes or more.")
        visible = {
            index: path
            for index, (path, _) in enumerate(files)
            if not any(map(IGNORED_NAME.match, path.split("/")))
        }
        accepted = {
            index: path
            for index, path in visible.items()
            if has_image_suffix(Path(path)) or has_sidecar_suffix(Path(path))
        }
        if not any(has_image_suffix(Path(path)) for path in accepted.values()):
            raise VDCError(
                f"{name!r} has no JPEG, PNG, TIFF, WebP, HEIC, AVIF, BMP or GIF image: "
                "choose another folder, or export your RAW files first."
            )
        self._names = dict(zip(accepted, make_portable_names(accepted.values()), strict=True))
        self._sizes = {index: files[index][1] for index in accepted}
        self.accepted_indices = list(accepted)
        self.skipped_names = [path for index, path in visible.items() if index not in accepted]
        self.renamed_count = sum(self._names[index] != path for index, path in accepted.items())
        _remove_abandoned_uploads(parent)
        with report_write_errors(parent):
            _require_free_space(parent, sum(self._sizes.values()))
            self._staging_directory.mkdir()

    def write_chunk(self, index: int, offset: int, content: bytes) -> None:
        """Write `content` at `offset` of file `index`. A chunk may be sent again."""
        if index not in self._names:
            raise VDCError(f"File index {index} is not among the accepted indices.")
        path = self._staging_directory / self._names[index]
        with report_write_errors(path.parent):
            max_offset = min(_get_file_size(path) or 0, self._sizes[index] - len(content))
            if not 0 <= offset <= max_offset:
                raise VDCError(f"offset {offset} leaves a gap in {path.name}, or exceeds its size.")
            path.touch()
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(content)
            os.utime(self._staging_directory)  # marks the upload as active

    def commit_directory(self, reserved_names: Sequence[str] = ()) -> tuple[str, bool]:
        """Return the directory's final name, and whether an identical directory already had it."""
        parent = self._staging_directory.parent
        with _commit_lock, report_write_errors(parent):
            for index, name in self._names.items():
                if _get_file_size(self._staging_directory / name) != self._sizes[index]:
                    raise VDCError(f"{name} is incomplete: upload the folder again.")
            names = iterate_numbered_names(self._name)
            candidates = (parent / name for name in names if name.casefold() not in reserved_names)
            while os.path.lexists(target := next(candidates)):
                if self._is_identical(target):
                    self.discard_files()
                    return target.name, True
            self._staging_directory.rename(target)
        return target.name, False

    def discard_files(self) -> None:
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _is_identical(self, directory: Path) -> bool:
        names = set(self._names.values())
        if set(list_files(directory, recursive=True)) != {directory / name for name in names}:
            return False
        equal_names, _, _ = filecmp.cmpfiles(self._staging_directory, directory, names, False)
        return len(equal_names) == len(names)


def _get_file_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _require_free_space(directory: Path, byte_count: int) -> None:
    if byte_count > (free_byte_count := shutil.disk_usage(directory).free):
        raise VDCError(
            f"The upload needs {byte_count // 10**6:,} MB, and {directory} has "
            f"{free_byte_count // 10**6:,} MB free: free some space, or upload fewer images."
        )


def _remove_abandoned_uploads(parent: Path) -> None:
    for directory in parent.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > ABANDONED_AFTER_S:
                shutil.rmtree(directory)
