"""Reads and writes TIFF image file directories (IFDs), which EXIF also uses.

Values are never decoded as text, so they are copied byte for byte. Pillow replaces non-ASCII
characters, and libvips carries only a few TIFF tags.
"""

import struct
from dataclasses import dataclass, field

import numpy as np
from PIL.ExifTags import IFD

BYTE, SHORT, LONG, RATIONAL, UNDEFINED = 1, 3, 4, 5, 7
# By field type: (element dtype, elements in one value). Rationals are two integers.
FIELD_TYPES = {
    **dict.fromkeys((1, 2, 6, 7, 129), ("u1", 1)),
    **dict.fromkeys((3, 8), ("u2", 1)),
    **dict.fromkeys((4, 9, 11, 13), ("u4", 1)),
    **dict.fromkeys((5, 10), ("u4", 2)),
    **dict.fromkeys((12, 16, 17, 18), ("u8", 1)),
}
CHILD_TAGS = (IFD.Exif, IFD.GPSInfo, IFD.Interop)
MAX_DEPTH = 2  # IFD0, Exif, Interop
MAX_CHAIN_LENGTH = 64
MAX_ENTRY_COUNT = 4096


@dataclass(frozen=True)
class Entry:
    field_type: int
    elements: np.ndarray  # unsigned integers that hold the value's bit pattern

    @classmethod
    def from_bytes(cls, data: bytes, field_type: int = UNDEFINED) -> "Entry":
        return cls(field_type, np.frombuffer(data, np.uint8))


@dataclass
class Directory:
    entries: dict[int, Entry] = field(default_factory=dict)
    children: dict[int, "Directory"] = field(default_factory=dict)  # by pointer tag
    link_offset: int = 0  # of the pointer to the next IFD

    def get_integers(self, tag: int) -> list[int]:
        return self.entries[tag].elements.tolist() if tag in self.entries else []

    def get_integer(self, tag: int, default: int = 0) -> int:
        return next(iter(self.get_integers(tag)), default)

    def get_bytes(self, tag: int) -> bytes:
        return self.entries[tag].elements.tobytes() if tag in self.entries else b""

    def get_child(self, tag: int) -> "Directory":
        return self.children.get(tag, Directory())


def read_directories(content: bytes | bytearray) -> list[Directory]:
    """Return the IFD chain of a TIFF or BigTIFF stream, up to the first damaged IFD.

    Entries whose values lie outside `content` are skipped. The others are views of it.
    """
    directories: list[Directory] = []
    try:
        reader = _Reader(content)
        offsets = [reader.read_offset(reader.offset_size)]
        while offsets[-1] and offsets[-1] not in offsets[:-1] and len(offsets) <= MAX_CHAIN_LENGTH:
            directories.append(reader.read_directory(offsets[-1]))
            offsets.append(reader.read_offset(directories[-1].link_offset))
    except (struct.error, KeyError, OverflowError):
        pass
    return directories


def serialize_directory(directory: Directory, offset: int) -> bytes:
    """Return a little-endian classic IFD, then its values and children, to place at `offset`."""
    tags = sorted(directory.entries.keys() | directory.children.keys())
    table, values = struct.pack("<H", len(tags)), bytearray()
    values_offset = offset + 2 + 12 * len(tags) + 4
    for tag in tags:
        position = values_offset + len(values)
        if tag in directory.children:
            table += struct.pack("<HHII", tag, LONG, 1, position)
            values += serialize_directory(directory.children[tag], position)
            continue
        entry = directory.entries[tag]
        dtype, element_count = FIELD_TYPES[entry.field_type]
        data = entry.elements.astype(f"<{dtype}").tobytes()
        table += struct.pack("<HHI", tag, entry.field_type, len(entry.elements) // element_count)
        if len(data) <= 4:
            table += data.ljust(4, b"\0")
        else:
            table += struct.pack("<I", position)
            values += data + bytes(len(data) % 2)
    return table + bytes(4) + values


class _Reader:
    def __init__(self, content: bytes | bytearray) -> None:
        self._content = content
        self._order = {b"II": "<", b"MM": ">"}[bytes(content[:2])]
        is_bigtiff = b"+" in content[2:4]
        self._count_format, self._offset_format = ("Q", "Q") if is_bigtiff else ("H", "I")
        self.offset_size = 8 if is_bigtiff else 4

    def read_offset(self, position: int) -> int:
        return self._unpack_values(self._offset_format, position)[0]

    def read_directory(self, offset: int, depth: int = 0) -> Directory:
        (entry_count,) = self._unpack_values(self._count_format, offset)
        if entry_count > MAX_ENTRY_COUNT:
            raise struct.error(f"an IFD has {entry_count} entries")
        start, entry_size = offset + struct.calcsize(self._count_format), 4 + 2 * self.offset_size
        directory = Directory(link_offset=start + entry_count * entry_size)
        for position in range(start, directory.link_offset, entry_size):
            tag, field_type, count = self._unpack_values(f"HH{self._offset_format}", position)
            try:
                entry = self._read_entry(field_type, count, position + 4 + self.offset_size)
                if tag not in CHILD_TAGS:
                    directory.entries[tag] = entry
                elif depth < MAX_DEPTH and tag not in directory.children:
                    directory.children[tag] = self.read_directory(int(entry.elements[0]), depth + 1)
            except (struct.error, LookupError, ValueError, OverflowError):
                continue
        return directory

    def _read_entry(self, field_type: int, count: int, position: int) -> Entry:
        name, element_count = FIELD_TYPES[field_type]
        dtype = np.dtype(self._order + name)
        if count * element_count * dtype.itemsize > self.offset_size:
            position = self.read_offset(position)
        elements = np.frombuffer(self._content, dtype, count * element_count, position)
        return Entry(field_type, elements)

    def _unpack_values(self, layout: str, position: int) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, self._content, position)
