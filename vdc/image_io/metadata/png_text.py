"""PNG text chunks, and the XMP, EXIF and Photoshop data that they carry."""

import zlib

from .blocks import Metadata
from .exif import EXIF_PREFIX, erase_jpeg_streams, sanitize_exif
from .omissions import Omission, Sanitizer
from .photoshop import (
    IPTC_ID,
    SIGNATURE,
    read_photoshop_resources,
    sanitize_photoshop_resources,
    serialize_photoshop_resources,
)
from .xmp import sanitize_xmp

TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
XMP_KEYWORD = b"XML:com.adobe.xmp"
RAW_PROFILE_KEYWORD = b"Raw profile type "  # ImageMagick, GIMP and Exiv2 write these, in hex
EXIF_SIGNATURES = (EXIF_PREFIX, b"II*\0", b"MM\0*")
MAX_TEXT_LENGTH = 64 << 20  # bytes, after decompression
HEX_BYTES_PER_LINE = 36
PARSE_ERRORS = (zlib.error, IndexError, ValueError)


def sanitize_text_chunk(chunk_type: bytes, data: bytes, omissions: set[Omission]) -> bytes:
    """Return the chunk's data without previews, or b"" to drop it. Updates `omissions`."""
    keyword, _, body = data.partition(b"\0")
    sanitize: Sanitizer
    if keyword == XMP_KEYWORD:
        sanitize = sanitize_xmp
    elif keyword.startswith(RAW_PROFILE_KEYWORD):
        sanitize = _sanitize_raw_profile
    else:
        return data
    try:
        text, stored, is_compressed = _read_body(chunk_type, body)
        sanitized = sanitize(text, omissions)
    except PARSE_ERRORS:
        omissions.add(Omission.DAMAGED_METADATA)
        return b""
    header = data.removesuffix(stored)
    return sanitized and header + (zlib.compress(sanitized) if is_compressed else sanitized)


def read_text_chunk(chunk_type: bytes, data: bytes, metadata: Metadata) -> None:
    """Add a sanitized chunk to `metadata`."""
    keyword, _, body = data.partition(b"\0")
    try:
        text = _read_body(chunk_type, body)[0]
    except PARSE_ERRORS:
        metadata.omissions.add(Omission.DAMAGED_METADATA)
        return
    if keyword == XMP_KEYWORD:
        metadata.xmp = text
    elif keyword.startswith(RAW_PROFILE_KEYWORD):
        _add_raw_profile(*_parse_raw_profile(text), metadata)
    else:
        text = text if chunk_type == b"iTXt" else text.decode("latin-1").encode()
        metadata.texts.append((keyword.decode("latin-1"), text))


def build_text_chunks(metadata: Metadata) -> list[tuple[bytes, bytes]]:
    """Return (type, data) of the chunks for the texts, XMP and Photoshop resources."""
    texts = [(keyword.encode("latin-1"), text) for keyword, text in metadata.texts]
    if resources := serialize_photoshop_resources(metadata.resources):
        texts.append((RAW_PROFILE_KEYWORD + b"iptc", _format_raw_profile(b"iptc", resources)))
    if metadata.xmp:
        texts.append((XMP_KEYWORD, metadata.xmp))
    return [
        (b"tEXt", keyword + b"\0" + text)
        if text.isascii() and keyword != XMP_KEYWORD
        else (b"iTXt", keyword + bytes(5) + text)
        for keyword, text in texts
    ]


def _read_body(chunk_type: bytes, body: bytes) -> tuple[bytes, bytes, bool]:
    """Return the text, its stored form, and whether that is compressed."""
    if chunk_type == b"iTXt":  # compression flag and method, language, translated keyword
        is_compressed, stored = bool(body[0]), body[2:].split(b"\0", 2)[2]
    else:
        is_compressed = chunk_type == b"zTXt"
        stored = body[is_compressed:]
    text = zlib.decompressobj().decompress(stored, MAX_TEXT_LENGTH) if is_compressed else stored
    return text, stored, is_compressed


def _parse_raw_profile(text: bytes) -> tuple[bytes, bytes]:
    """The lines are a name, which can hold spaces, the length, and then hexadecimal digits."""
    name, _, digits = text.lstrip(b"\n").split(b"\n", 2)
    return name, bytes.fromhex(digits.decode("ascii"))


def _format_raw_profile(name: bytes, profile: bytes) -> bytes:
    lines = profile.hex("\n", -HEX_BYTES_PER_LINE).encode()
    return b"\n%s\n%8d\n%s\n" % (name, len(profile), lines)


def _is_xmp(name: bytes, profile: bytes) -> bool:
    return name.lower() == b"xmp" or profile.startswith((b"<?xpacket", b"<x:xmpmeta"))


def _sanitize_raw_profile(text: bytes, omissions: set[Omission]) -> bytes:
    name, profile = _parse_raw_profile(text)
    if profile.startswith(SIGNATURE):
        profile = sanitize_photoshop_resources(profile, omissions)
    elif profile.startswith(EXIF_SIGNATURES):
        profile = sanitize_exif(profile, omissions)
    elif _is_xmp(name, profile):
        profile = sanitize_xmp(profile, omissions)
    else:
        profile = erase_jpeg_streams(profile, omissions)
    return profile and _format_raw_profile(name, profile)


def _add_raw_profile(name: bytes, profile: bytes, metadata: Metadata) -> None:
    if profile.startswith(SIGNATURE):
        metadata.resources |= read_photoshop_resources(profile, metadata.omissions)
    elif profile.startswith(EXIF_SIGNATURES):
        metadata.exif = metadata.exif or profile.removeprefix(EXIF_PREFIX)
    elif _is_xmp(name, profile):
        metadata.xmp = metadata.xmp or profile
    elif name.lower().startswith(b"iptc"):
        metadata.resources[IPTC_ID] = profile
    else:
        metadata.omissions.add(Omission.VENDOR_DATA)
