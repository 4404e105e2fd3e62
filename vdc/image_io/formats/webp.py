"""WebP. libvips codes the pixels; metadata chunks are copied around it, as it rewrites EXIF."""

import struct
from collections.abc import Iterator

from ..errors import UnsupportedImageError
from ..image import DecodedImage, EncodedImage
from ..metadata.blocks import Metadata
from ..metadata.exif import EXIF_PREFIX, get_orientation, read_exif, sanitize_exif
from ..metadata.omissions import Omission
from ..metadata.photoshop import IPTC_ID
from ..metadata.xmp import sanitize_xmp
from .vips import MULTIPLE_FRAMES_MESSAGE, decode_vips_image, open_vips_image, to_vips_image

RIFF_HEADER_LENGTH = 12
PIXEL_CHUNK_TYPES = (b"ALPH", b"VP8 ", b"VP8L")
FEATURE_FLAGS = {b"ICCP": 0x20, b"EXIF": 0x08, b"XMP ": 0x04}  # in the VP8X chunk
ALPHA_FLAG = 0x10


def decode_webp(content: bytes) -> DecodedImage:
    image, chunks = open_vips_image("webpload", content), dict(_read_chunks(content))
    if image.get_n_pages() > 1:
        raise UnsupportedImageError(MULTIPLE_FRAMES_MESSAGE)
    orientation = get_orientation(read_exif(chunks.get(b"EXIF", b"")))
    return decode_vips_image(image, content, orientation=orientation)


def encode_webp(image: DecodedImage, quality: int) -> EncodedImage:
    metadata = read_metadata(image.content)
    return EncodedImage(write_webp(image, quality, metadata), metadata.omissions)


def read_metadata(content: bytes) -> Metadata:
    chunks = dict(_read_chunks(content))
    omissions = {
        Omission.CONTENT_CREDENTIALS if name == b"C2PA" else Omission.VENDOR_DATA
        for name in chunks.keys() - {b"VP8X", b"ANIM", b"ANMF", *PIXEL_CHUNK_TYPES, *FEATURE_FLAGS}
    }
    exif = sanitize_exif(chunks[b"EXIF"], omissions) if b"EXIF" in chunks else b""
    xmp = sanitize_xmp(chunks[b"XMP "], omissions) if b"XMP " in chunks else b""
    return Metadata(exif.removeprefix(EXIF_PREFIX), xmp, omissions=omissions)


def write_webp(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    """The result is lossless if the source is a lossless WebP."""
    metadata.report_unsupported(metadata.resources.get(IPTC_ID), metadata.texts)
    source = image.content
    is_lossless = source.startswith(b"RIFF") and b"VP8 " not in dict(_read_chunks(source))
    encoded = to_vips_image(image).webpsave_buffer(
        Q=quality, lossless=is_lossless, exact=True, keep="none"
    )
    chunks = {b"ICCP": image.embedded_profile or b""}
    chunks |= {name: data for name, data in _read_chunks(encoded) if name in PIXEL_CHUNK_TYPES}
    chunks |= {b"EXIF": metadata.exif, b"XMP ": metadata.xmp}
    flags = sum(flag for name, flag in FEATURE_FLAGS.items() if chunks[name])
    height, width = image.samples.shape[:2]
    canvas = b"".join((side - 1).to_bytes(3, "little") for side in (width, height))
    chunks = {b"VP8X": struct.pack("<I", flags | ALPHA_FLAG * image.has_alpha) + canvas} | chunks
    body = b"".join(_pack_chunk(name, data) for name, data in chunks.items() if data)
    return _pack_chunk(b"RIFF", b"WEBP" + body)


def _read_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = RIFF_HEADER_LENGTH
    while offset + 8 <= len(content):
        name, length = struct.unpack_from("<4sI", content, offset)
        yield name, content[offset + 8 : offset + 8 + length]
        offset += 8 + length + length % 2


def _pack_chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack("<4sI", name, len(data)) + data + bytes(len(data) % 2)
