"""Reads display properties from EXIF, erases its previews, and rebuilds it."""

import re

from PIL.ExifTags import IFD, Interop
from PIL.ExifTags import Base as Tag

from ..color.declarations import ADOBE_RGB_PROFILE
from .ifd import Directory, read_directories, serialize_directory
from .omissions import Omission

EXIF_PREFIX = b"Exif\0\0"
TIFF_HEADER = b"II*\0\x08\0\0\0"  # little-endian, with IFD0 next
ADOBE_RGB_COLOR_SPACE = 2  # not in the standard, but written by several cameras
SRGB_COLOR_SPACE = 1
THUMBNAIL_RANGE_TAGS = (
    (Tag.JpegIFOffset, Tag.JpegIFByteCount),
    (Tag.StripOffsets, Tag.StripByteCounts),
)
# SOI and the next marker. Some maker notes overwrite SOI's first byte.
JPEG_START = re.compile(rb".\xd8\xff[\xc0\xc4\xdb\xe0-\xef\xfe]", re.DOTALL)
JPEG_SCAN_HEADER = re.compile(rb"\xff\xda\x00(\x08\x01|\x0c\x03)")


def read_exif(block: bytes | bytearray) -> Directory:
    """Return IFD0 of an EXIF block. It is empty if the block is empty or damaged."""
    stream = block[len(EXIF_PREFIX) :] if block.startswith(EXIF_PREFIX) else block
    return next(iter(read_directories(stream)), Directory())


def serialize_exif(directory: Directory) -> bytes:
    """Return a TIFF stream, or b"" if `directory` is empty. A maker note's offsets go stale."""
    if not (directory.entries or directory.children):
        return b""
    return TIFF_HEADER + serialize_directory(directory, len(TIFF_HEADER))


def get_orientation(directory: Directory) -> int:
    return directory.get_integer(Tag.Orientation, 1)


def get_declared_profile(directory: Directory) -> bytes | None:
    """Return Adobe RGB for a DCF option file, which declares it without an ICC profile."""
    exif = directory.get_child(IFD.Exif)
    color_space = exif.get_integer(Tag.ColorSpace)
    is_option_file = exif.get_child(IFD.Interop).get_bytes(Interop.InteropIndex)[:3] == b"R03"
    if color_space == ADOBE_RGB_COLOR_SPACE or (is_option_file and color_space != SRGB_COLOR_SPACE):
        return ADOBE_RGB_PROFILE
    return None


def sanitize_exif(block: bytes, omissions: set[Omission]) -> bytes:
    """Zero every preview in place, so that the offsets in maker notes stay valid.

    Returns b"" for a damaged block. Adds what was removed to `omissions`.
    """
    stream = block.removeprefix(EXIF_PREFIX)
    directories = read_directories(stream)
    if not directories:
        omissions.add(Omission.DAMAGED_METADATA)
        return b""
    sanitized = bytearray(erase_jpeg_streams(stream, omissions))
    _zero_range(sanitized, directories[0].link_offset, 4)
    for thumbnail in directories[1:]:
        for offset_tag, length_tag in THUMBNAIL_RANGE_TAGS:
            offsets, lengths = map(thumbnail.get_integers, (offset_tag, length_tag))
            for offset, length in zip(offsets, lengths, strict=False):
                if offset > directories[0].link_offset:  # damaged files point at IFD0
                    _zero_range(sanitized, offset, length)
                    omissions.add(Omission.PREVIEW)
    return block.removesuffix(stream) + sanitized


def erase_jpeg_streams(data: bytes, omissions: set[Omission]) -> bytes:
    """Zero the JPEG streams in opaque `data`, such as a maker note."""
    erased, position = bytearray(data), 0
    while (start := JPEG_START.search(data, position)) and (
        scan := JPEG_SCAN_HEADER.search(data, start.end())
    ):
        # Without a leading 0xFF the match may be chance, so only the scan is erased.
        first = start.start() if start[0][0] == 0xFF else scan.start()
        end = data.find(b"\xff\xd9", scan.end())
        position = end + 2 if end >= 0 else len(data)
        _zero_range(erased, first, position - first)
        omissions.add(Omission.PREVIEW)
    return bytes(erased)


def _zero_range(data: bytearray, offset: int, length: int) -> None:
    data[offset : offset + length] = bytes(len(data[offset : offset + length]))
