"""Photoshop image resource blocks, and the IPTC data that they hold."""

import struct
from collections.abc import Collection, Iterator

from .exif import erase_jpeg_streams, sanitize_exif
from .omissions import Omission, Sanitizer
from .xmp import sanitize_xmp

SIGNATURE = b"8BIM"
IPTC_ID, ICC_PROFILE_ID, IPTC_DIGEST_ID = 0x0404, 0x040F, 0x0425
THUMBNAIL_IDS = (0x0409, 0x040C)
NESTED_SANITIZERS: dict[int, Sanitizer] = {
    0x0422: sanitize_exif,
    0x0423: sanitize_exif,
    0x0424: sanitize_xmp,
}
IPTC_MARKER, IPTC_EXTENDED_LENGTH = 0x1C, 0x8000


def sanitize_photoshop_resources(blocks: bytes, omissions: set[Omission]) -> bytes:
    """Return `blocks` up to the first damaged one, without previews. Updates `omissions`."""
    return b"".join(_pack_block(head, data) for _, head, data in _read_blocks(blocks, omissions))


def read_photoshop_resources(blocks: bytes, omissions: set[Omission]) -> dict[int, bytes]:
    """Return the sanitized data by resource ID, without copies of the file's other blocks."""
    copies = {*NESTED_SANITIZERS, ICC_PROFILE_ID, IPTC_DIGEST_ID}
    return {key: data for key, _, data in _read_blocks(blocks, omissions) if key not in copies}


def serialize_photoshop_resources(resources: dict[int, bytes]) -> bytes:
    return b"".join(
        _pack_block(struct.pack(">4sH2x", SIGNATURE, key), data) for key, data in resources.items()
    )


def remove_iptc_datasets(iptc: bytes, removed: Collection[tuple[int, int]]) -> bytes:
    """Return `iptc` up to the first damaged dataset, without the (record, number) in `removed`."""
    kept, offset = [], 0
    while offset + 5 <= len(iptc) and iptc[offset] == IPTC_MARKER:
        record, number, length = struct.unpack_from(">xBBH", iptc, offset)
        end = offset + 5 + length % IPTC_EXTENDED_LENGTH
        if length >= IPTC_EXTENDED_LENGTH:  # the field gave the length of the length
            end += int.from_bytes(iptc[offset + 5 : end])
        if (record, number) not in removed and end <= len(iptc):
            kept.append(iptc[offset:end])
        offset = end
    return b"".join(kept)


def _read_blocks(blocks: bytes, omissions: set[Omission]) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield (resource ID, the bytes before the size field, sanitized data)."""
    offset, end = 0, len(blocks.rstrip(b"\0"))
    while offset < end:
        try:
            resource_id, name_length = struct.unpack_from(">4xHB", blocks, offset)
            size_offset = offset + 6 + (name_length + 2) // 2 * 2  # the name is padded to even
            (size,) = struct.unpack_from(">I", blocks, size_offset)
            (data,) = struct.unpack_from(f"{size}s", blocks, size_offset + 4)
        except struct.error:
            omissions.add(Omission.DAMAGED_METADATA)
            break
        if resource_id in THUMBNAIL_IDS:
            omissions.add(Omission.PREVIEW)
        else:
            data = NESTED_SANITIZERS.get(resource_id, erase_jpeg_streams)(data, omissions)
            yield resource_id, blocks[offset:size_offset], data
        offset = size_offset + 4 + size + size % 2


def _pack_block(header: bytes, data: bytes) -> bytes:
    return header + struct.pack(">I", len(data)) + data + bytes(len(data) % 2)
