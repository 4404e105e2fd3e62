"""JPEG and MPO. Metadata segments are copied around libvips, which would rewrite EXIF."""

import hashlib
import re
import struct
from collections.abc import Iterator

from ..image import DecodedImage, EncodedImage
from ..metadata.blocks import COMMENT_KEYWORD, Metadata
from ..metadata.exif import (
    EXIF_PREFIX,
    get_declared_profile,
    get_orientation,
    read_exif,
    sanitize_exif,
    serialize_exif,
)
from ..metadata.export import keep_standard_tags
from ..metadata.omissions import Omission
from ..metadata.photoshop import (
    read_photoshop_resources,
    sanitize_photoshop_resources,
    serialize_photoshop_resources,
)
from ..metadata.xmp import NOTE_NAMESPACE, RDF_NAMESPACE, merge_xmp, sanitize_xmp
from .vips import decode_vips_image, get_vips_field, open_vips_image, to_vips_image

APP0, APP1, APP2, APP11, APP13, APP14, APP15 = 0xE0, 0xE1, 0xE2, 0xEB, 0xED, 0xEE, 0xEF
SOS, COMMENT = 0xDA, 0xFE
SOI, EOI = b"\xff\xd8", b"\xff\xd9"
MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # those that have a length field
SHRINK_FACTORS = (8, 4, 2)  # at which libjpeg decodes faster
MAX_PAYLOAD_LENGTH = 65533
JFIF_PREFIX, JFIF_VERSION = b"JFIF\0", b"\x01\x02"
JFIF_HEADER = struct.Struct(">7sBHH2x")  # prefix and version, unit, densities, an empty thumbnail
JFIF_UNITS_PER_INCH = {1: 1.0, 2: 2.54}
ICC_PREFIX = b"ICC_PROFILE\0"
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
EXTENSION_LINK = (
    f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF_NAMESPACE}"><rdf:Description '
    f'rdf:about="" xmlns:xmpNote="{NOTE_NAMESPACE}" xmpNote:HasExtendedXMP="0"/></rdf:RDF>'
    "</x:xmpmeta>"
).encode()
# By (marker, payload prefix). Any other application segment is dropped as vendor data.
DROPPED_SEGMENTS = {
    (APP0, b"JFXX\0"): Omission.PREVIEW,
    (APP2, b"MPF\0"): Omission.SECONDARY_IMAGES,
    (APP2, b"urn:iso:std:iso:ts:21496"): Omission.GAIN_MAP,
    (APP11, b"JP"): Omission.CONTENT_CREDENTIALS,
}
# Segments that are rebuilt, or written by the encoder.
REBUILT_SEGMENTS = (
    *((APP1, XMP_PREFIX), (APP1, EXTENDED_XMP_PREFIX), (APP2, ICC_PREFIX)),
    *((APP13, PHOTOSHOP_PREFIX), (APP14, b"Adobe")),
)
TRAILER_SIGNATURES = {
    b"ftypmp4": Omission.MOTION_CLIP,
    b"ftypisom": Omission.MOTION_CLIP,
    b"hdr-gain-map": Omission.GAIN_MAP,
    b"HDRGainMap": Omission.GAIN_MAP,
}

type Segment = tuple[int, bytes]  # marker, payload


def decode_jpeg(content: bytes, min_side_px: int | None = None) -> DecodedImage:
    """With `min_side_px`, decode at the smallest scale whose shorter side is at least that."""
    image = open_vips_image("jpegload", content, unlimited=True)
    max_shrink = min(image.width, image.height) // min_side_px if min_side_px else 1
    if shrink := next((factor for factor in SHRINK_FACTORS if factor <= max_shrink), None):
        image = open_vips_image("jpegload", content, unlimited=True, shrink=shrink)
    segments, _ = _read_segments(content)
    exif = read_exif(next(iter(_find_payloads(segments, APP1, EXIF_PREFIX)), b""))
    has_profile = image.get_typeof("icc-profile-data")
    return decode_vips_image(
        image,
        content,
        orientation=get_orientation(exif),
        declared_profile=None if has_profile else get_declared_profile(exif),
    )


def encode_jpeg(image: DecodedImage, quality: int) -> EncodedImage:
    segments, scan_offset = _read_segments(image.content)
    omissions = _classify_trailer(image.content, scan_offset)
    packets, extension = _read_xmp(segments, omissions)
    resources = b"".join(_find_payloads(segments, APP13, PHOTOSHOP_PREFIX))
    kept = [
        *_sanitize_segments(segments, omissions),
        *_build_xmp_segments(packets, extension, omissions),
        *_build_icc_segments(image.embedded_profile or b""),
        *_build_photoshop_segments(sanitize_photoshop_resources(resources, omissions)),
    ]
    return EncodedImage(_build_jpeg(image, quality, kept), omissions)


def read_metadata(content: bytes) -> Metadata:
    segments, scan_offset = _read_segments(content)
    metadata = Metadata(omissions=(omissions := _classify_trailer(content, scan_offset)))
    for marker, data in _sanitize_segments(segments, omissions):
        if marker == COMMENT:
            metadata.texts.append((COMMENT_KEYWORD, data))
        elif marker == APP1:
            metadata.exif = metadata.exif or data.removeprefix(EXIF_PREFIX)
        elif len(data) == JFIF_HEADER.size and data[7] in JFIF_UNITS_PER_INCH:
            _, unit, horizontal, vertical = JFIF_HEADER.unpack(data)
            scale = JFIF_UNITS_PER_INCH[unit]
            metadata.pixels_per_inch = horizontal * scale, vertical * scale
    packets, extension = _read_xmp(segments, omissions)
    packet = sanitize_xmp(packets[0], omissions) if packets else b""
    metadata.xmp = merge_xmp(packet, extension, omissions)
    resources = b"".join(_find_payloads(segments, APP13, PHOTOSHOP_PREFIX))
    metadata.resources = read_photoshop_resources(resources, omissions)
    return metadata


def write_jpeg(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    segments: list[Segment] = []
    if metadata.pixels_per_inch and image.samples.shape[2] < 4:  # JFIF excludes CMYK
        densities = (min(round(value), 0xFFFF) for value in metadata.pixels_per_inch)
        segments.append((APP0, JFIF_HEADER.pack(JFIF_PREFIX + JFIF_VERSION, 1, *densities)))
    exif = metadata.exif
    if len(EXIF_PREFIX + exif) > MAX_PAYLOAD_LENGTH:
        metadata.report_unsupported(exif)
        exif = serialize_exif(keep_standard_tags(read_exif(exif), keeps_gps=True))
    segments += [(APP1, EXIF_PREFIX + exif)] if exif else []
    if len(XMP_PREFIX + metadata.xmp) > MAX_PAYLOAD_LENGTH:
        segments += _build_xmp_segments([EXTENSION_LINK], metadata.xmp, metadata.omissions)
    elif metadata.xmp:
        segments.append((APP1, XMP_PREFIX + metadata.xmp))
    segments += _build_icc_segments(image.embedded_profile or b"")
    segments += _build_photoshop_segments(serialize_photoshop_resources(metadata.resources))
    segments += [(COMMENT, text) for keyword, text in metadata.texts if keyword == COMMENT_KEYWORD]
    kept = [segment for segment in segments if len(segment[1]) <= MAX_PAYLOAD_LENGTH]
    other_texts = [text for keyword, text in metadata.texts if keyword != COMMENT_KEYWORD]
    metadata.report_unsupported(len(segments) - len(kept), other_texts)
    return _build_jpeg(image, quality, kept)


def _build_jpeg(image: DecodedImage, quality: int, segments: list[Segment]) -> bytes:
    """Return a JPEG file of the samples and `segments`: 4:2:0 if the source is, else 4:4:4."""
    is_subsampled = False
    if image.content.startswith(SOI):
        source = open_vips_image("jpegload", image.content, unlimited=True)
        is_subsampled = get_vips_field(source, "jpeg-chroma-subsample") == "4:2:0"
    encoded = to_vips_image(image).jpegsave_buffer(
        Q=quality, subsample_mode="on" if is_subsampled else "off", keep="none"
    )
    header = [struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data for marker, data in segments]
    return b"".join([SOI, *header, memoryview(encoded)[len(SOI) :]])


def _read_segments(content: bytes) -> tuple[list[Segment], int]:
    """Return the application and comment segments, and the offset of the first scan."""
    segments, offset = [], len(SOI)
    while (match := MARKER.search(content, offset)) and (marker := match[0][1]) != SOS:
        offset = match.end() + struct.unpack_from(">H", content, match.end())[0]
        if APP0 <= marker <= APP15 or marker == COMMENT:
            segments.append((marker, content[match.end() + 2 : offset]))
    return segments, offset


def _find_payloads(segments: list[Segment], marker: int, prefix: bytes) -> list[bytes]:
    """Return the payloads of the matching segments, without `prefix`."""
    return [
        data.removeprefix(prefix)
        for segment_marker, data in segments
        if segment_marker == marker and data.startswith(prefix)
    ]


def _classify_trailer(content: bytes, scan_offset: int) -> set[Omission]:
    """Name what follows the primary image."""
    end = content.find(EOI, scan_offset)
    trailer = content[end + len(EOI) :].strip(b"\0\xff") if end >= 0 else b""
    omissions = {kind for signature, kind in TRAILER_SIGNATURES.items() if signature in trailer}
    if trailer and not omissions:
        return {Omission.SECONDARY_IMAGES if b"\xd8\xff" in trailer else Omission.VENDOR_DATA}
    return omissions


def _sanitize_segments(segments: list[Segment], omissions: set[Omission]) -> Iterator[Segment]:
    for marker, data in segments:
        known = (*DROPPED_SEGMENTS, *REBUILT_SEGMENTS)
        key = next((key for key in known if marker == key[0] and data.startswith(key[1])), None)
        if marker == COMMENT:
            yield marker, data
        elif marker == APP0 and data.startswith(JFIF_PREFIX):
            yield marker, data[:12] + bytes(2)  # the density, and a thumbnail of 0x0
            omissions.update([Omission.PREVIEW] if any(data[12:14]) else [])
        elif marker == APP1 and data.startswith(EXIF_PREFIX):
            if sanitized := sanitize_exif(data, omissions):
                yield marker, sanitized
        elif key not in REBUILT_SEGMENTS:
            omissions.add(DROPPED_SEGMENTS[key] if key else Omission.VENDOR_DATA)


def _read_xmp(segments: list[Segment], omissions: set[Omission]) -> tuple[list[bytes], bytes]:
    """Return the main packets, and the sanitized extension.

    An extension chunk starts with a 32-digit MD5 GUID, the total length and its own offset.
    """
    chunks = _find_payloads(segments, APP1, EXTENDED_XMP_PREFIX)
    extension = b"".join(chunk[40:] for chunk in sorted(chunks, key=lambda chunk: chunk[:40]))
    packets = _find_payloads(segments, APP1, XMP_PREFIX)
    return packets, extension and sanitize_xmp(extension, omissions)


def _build_xmp_segments(
    packets: list[bytes], extension: bytes, omissions: set[Omission]
) -> Iterator[Segment]:
    guid = hashlib.md5(extension, usedforsecurity=False).hexdigest().upper() if extension else ""
    for packet in packets:
        sanitized = sanitize_xmp(packet, omissions, guid)
        if len(XMP_PREFIX + sanitized) > MAX_PAYLOAD_LENGTH:  # escaping can lengthen a packet
            omissions.add(Omission.DAMAGED_METADATA)
        elif sanitized:
            yield APP1, XMP_PREFIX + sanitized
    prefix = EXTENDED_XMP_PREFIX + guid.encode() + struct.pack(">I", len(extension))
    for offset, chunk in _split_payload(extension, len(prefix) + 4):
        yield APP1, prefix + struct.pack(">I", offset) + chunk


def _build_icc_segments(profile: bytes) -> Iterator[Segment]:
    chunks = _split_payload(profile, len(ICC_PREFIX) + 2)
    for number, (_, chunk) in enumerate(chunks, 1):
        yield APP2, ICC_PREFIX + bytes([number, len(chunks)]) + chunk


def _build_photoshop_segments(resources: bytes) -> Iterator[Segment]:
    for _, chunk in _split_payload(resources, len(PHOTOSHOP_PREFIX)):
        yield APP13, PHOTOSHOP_PREFIX + chunk


def _split_payload(data: bytes, header_length: int) -> list[tuple[int, bytes]]:
    """Return (offset, chunk) pairs that each fit in a segment after `header_length` bytes."""
    step = MAX_PAYLOAD_LENGTH - header_length
    return [(offset, data[offset : offset + step]) for offset in range(0, len(data), step)]
