"""PNG. libvips codes the pixels; ancillary chunks are read and copied here, as it drops most."""

import struct
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from ..color.declarations import SRGB_CHROMATICITIES, SRGB_CURVE, build_cicp_profile, build_profile
from ..errors import UnsupportedImageError
from ..image import DecodedImage, EncodedImage
from ..metadata.blocks import Metadata
from ..metadata.exif import EXIF_PREFIX, get_orientation, read_exif, sanitize_exif
from ..metadata.omissions import Omission
from ..metadata.png_text import (
    TEXT_CHUNK_TYPES,
    build_text_chunks,
    read_text_chunk,
    sanitize_text_chunk,
)
from .vips import MULTIPLE_FRAMES_MESSAGE, decode_vips_image, open_vips_image, to_vips_image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COMPRESSION_LEVEL = 3
FIXED_POINT_SCALE = 100_000  # of gAMA and cHRM
METER_UNIT, METERS_PER_INCH = b"\x01", 0.0254  # of pHYs
COPIED_CHUNK_TYPES = (b"cICP", b"cHRM", b"gAMA", b"sRGB", b"pHYs", b"oFFs", b"sCAL", b"tIME")
# These describe the old pixel encoding, or are rebuilt.
REPLACED_CHUNK_TYPES = (
    *(b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"iCCP"),
    *(b"bKGD", b"hIST", b"sBIT", b"sPLT", b"iDOT", b"acTL", b"fcTL"),
)
# Any other chunk is dropped as vendor data.
DROPPED_CHUNK_TYPES = {
    b"caBX": Omission.CONTENT_CREDENTIALS,
    b"gmAP": Omission.GAIN_MAP,
    b"gdAT": Omission.GAIN_MAP,
}

type Chunk = tuple[bytes, bytes | memoryview]  # type, data


def decode_png(content: bytes) -> DecodedImage:
    image = open_vips_image("pngload", content, unlimited=True)
    chunks = {name: bytes(data) for name, data in _read_chunks(content) if name != b"IDAT"}
    if b"fdAT" in chunks:
        raise UnsupportedImageError(MULTIPLE_FRAMES_MESSAGE)
    return decode_vips_image(
        image,
        content,
        orientation=get_orientation(read_exif(chunks.get(b"eXIf", b""))),
        declared_profile=_build_declared_profile(chunks),
    )


def encode_png(image: DecodedImage, quality: int) -> EncodedImage:
    omissions: set[Omission] = set()
    chunks = list(_sanitize_chunks(image.content, omissions))
    return EncodedImage(build_png(image, chunks), omissions)


def read_metadata(content: bytes) -> Metadata:
    metadata = Metadata()
    for name, data in _sanitize_chunks(content, metadata.omissions):
        if name == b"eXIf":
            metadata.exif = bytes(data).removeprefix(EXIF_PREFIX)
        elif name in TEXT_CHUNK_TYPES:
            read_text_chunk(name, bytes(data), metadata)
        elif name == b"pHYs" and data[8:] == METER_UNIT:
            horizontal, vertical = struct.unpack_from(">II", data)
            metadata.pixels_per_inch = horizontal * METERS_PER_INCH, vertical * METERS_PER_INCH
    return metadata


def write_png(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    chunks = build_text_chunks(metadata)
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    if metadata.pixels_per_inch:
        densities = (round(value / METERS_PER_INCH) for value in metadata.pixels_per_inch)
        chunks.append((b"pHYs", struct.pack(">II", *densities) + METER_UNIT))
    return build_png(image, chunks)


def build_png(image: DecodedImage, metadata_chunks: Iterable[Chunk] = ()) -> bytes:
    """Return a PNG file of the samples, the embedded profile and `metadata_chunks`."""
    encoded = to_vips_image(image).pngsave_buffer(
        compression=COMPRESSION_LEVEL, filter="up", keep="none"
    )
    header, *rest = _read_chunks(encoded)
    chunks = [header, *metadata_chunks, *(c for c in rest if c[0] in (b"IDAT", b"IEND"))]
    if image.embedded_profile:
        chunks.insert(1, (b"iCCP", b"ICC profile\0\0" + zlib.compress(image.embedded_profile)))
    parts: list[bytes | memoryview] = [SIGNATURE]
    for name, data in chunks:
        checksum = zlib.crc32(data, zlib.crc32(name))
        parts += [struct.pack(">I4s", len(data), name), data, struct.pack(">I", checksum)]
    return b"".join(parts)


def _read_chunks(content: bytes) -> Iterator[Chunk]:
    offset, name = len(SIGNATURE), b""
    while name != b"IEND" and offset + 12 <= len(content):
        length, name = struct.unpack_from(">I4s", content, offset)
        yield name, memoryview(content)[offset + 8 : offset + 8 + length]
        offset += length + 12


def _build_declared_profile(chunks: dict[bytes, bytes]) -> bytes | None:
    """Apply the precedence of PNG's third edition: cICP, iCCP, sRGB, then cHRM and gAMA."""
    if b"cICP" in chunks:
        primaries, transfer, _, is_full_range = chunks[b"cICP"]
        profile = build_cicp_profile(primaries, transfer)
        if not is_full_range:
            raise UnsupportedImageError("has narrow-range samples: export it in full range")
        return profile
    if chunks.keys() & {b"iCCP", b"sRGB"} or not chunks.keys() & {b"cHRM", b"gAMA"}:
        return None
    values = np.frombuffer(chunks.get(b"cHRM", b""), ">u4") / FIXED_POINT_SCALE
    chromaticities = values.tolist() if values.any() else SRGB_CHROMATICITIES
    gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / FIXED_POINT_SCALE
    # Encoders label sRGB with its primaries and a gamma of 1/2.2, as the standard advises.
    has_srgb_primaries = np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=0.001)
    has_srgb_curve = not gamma or (has_srgb_primaries and abs(2.2 * gamma - 1) < 0.015)
    return build_profile("PNG", chromaticities, SRGB_CURVE if has_srgb_curve else (1 / gamma,))


def _sanitize_chunks(content: bytes, omissions: set[Omission]) -> Iterator[Chunk]:
    for name, data in _read_chunks(content):
        if name in COPIED_CHUNK_TYPES:
            yield name, data
        elif name == b"eXIf":
            if exif := sanitize_exif(bytes(data), omissions):
                yield name, exif
        elif name in TEXT_CHUNK_TYPES:
            if text := sanitize_text_chunk(name, bytes(data), omissions):
                yield name, text
        elif name not in REPLACED_CHUNK_TYPES:
            omissions.add(DROPPED_CHUNK_TYPES.get(name, Omission.VENDOR_DATA))
