"""Generates a ZIP archive as a stream, with constant memory and no temporary file."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .portable_names import make_portable_names

CHUNK_BYTES = 1 << 20


class _ChunkBuffer:
    """An output that cannot seek, so zipfile writes each checksum after its file."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, content: bytes) -> int:
        self._chunks.append(content)
        return len(content)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def pop_content(self) -> bytes:
        content, self._chunks = b"".join(self._chunks), []
        return content


def generate_archive(paths: Mapping[str, Path]) -> Iterator[bytes]:
    """Yield the archive of `paths`, which are keyed by POSIX name. Files are not compressed."""
    buffer = _ChunkBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in zip(make_portable_names(paths), paths.values(), strict=True):
            header = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            with path.open("rb") as source, archive.open(header, "w") as member:
                while chunk := source.read(CHUNK_BYTES):
                    member.write(chunk)
                    yield buffer.pop_content()
    yield buffer.pop_content()
