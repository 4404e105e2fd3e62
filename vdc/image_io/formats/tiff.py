"""TIFF and BigTIFF. libvips codes the pixels; the source's tags are merged into its IFD."""

import struct

import numpy as np
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from ..color.declarations import PROPHOTO_PROFILE
from ..errors import UnsupportedImageError
from ..image import DecodedImage, EncodedImage
from ..libraries import import_pyvips
from ..metadata.blocks import Metadata
from ..metadata.exif import (
    erase_jpeg_streams,
    get_declared_profile,
    get_orientation,
    read_exif,
    serialize_exif,
)
from ..metadata.ifd import (
    BYTE,
    LONG,
    RATIONAL,
    SHORT,
    UNDEFINED,
    Directory,
    Entry,
    read_directories,
    serialize_directory,
)
from ..metadata.omissions import Omission, Sanitizer
from ..metadata.photoshop import (
    IPTC_ID,
    read_photoshop_resources,
    remove_iptc_datasets,
    sanitize_photoshop_resources,
    serialize_photoshop_resources,
)
from ..metadata.xmp import sanitize_xmp
from .vips import MULTIPLE_FRAMES_MESSAGE, decode_vips_image, open_vips_image, to_vips_image

UNCOMPRESSED = 1
DEFLATE_LEVEL = 3
INCH_UNIT, DEFAULT_PIXELS_PER_INCH = 2, 300
REDUCED_OR_MASK = 0b101  # NewSubfileType bits
UNASSOCIATED_ALPHA = 2  # an ExtraSamples value
LAB_PHOTOMETRIC = 8
MAX_CLASSIC_FIELD_TYPE = 12  # the higher ones are IFD pointers and 64-bit integers
UTF8_FIELD_TYPE = 129
# Tags that describe the pixel encoding. Their values come from the encoder, never the source.
LAYOUT_TAGS = {
    *(Tag.NewSubfileType, Tag.SubfileType, Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample),
    *(Tag.Compression, Tag.PhotometricInterpretation, Tag.FillOrder, Tag.SamplesPerPixel),
    *(Tag.StripOffsets, Tag.RowsPerStrip, Tag.StripByteCounts, Tag.PlanarConfiguration),
    *(Tag.MinSampleValue, Tag.MaxSampleValue, Tag.SMinSampleValue, Tag.SMaxSampleValue),
    *(Tag.FreeOffsets, Tag.FreeByteCounts, Tag.T4Options, Tag.T6Options, Tag.Predictor),
    *(Tag.TileWidth, Tag.TileLength, Tag.TileOffsets, Tag.TileByteCounts, Tag.ColorMap),
    *(Tag.InkSet, Tag.ExtraSamples, Tag.SampleFormat, Tag.JPEGTables, Tag.InterColorProfile),
    *range(Tag.JPEGProc, Tag.ReferenceBlackWhite + 1),  # old-style JPEG and YCbCr
}
DROPPED_TAGS = {
    Tag.SubIFDs: Omission.PREVIEW,
    37724: Omission.LAYERS,  # Photoshop ImageSourceData
    52545: Omission.CONTENT_CREDENTIALS,
}
SANITIZERS: dict[int, Sanitizer] = {
    Tag.XMLPacket: sanitize_xmp,
    Tag.ImageResources: sanitize_photoshop_resources,
}


def decode_tiff(content: bytes) -> DecodedImage:
    directories = read_directories(content)
    page_index = _find_page_index(directories)
    directory = directories[page_index]
    # Without `unlimited`, libtiff refuses strips above 50 MB.
    image = open_vips_image("tiffload", content, page=page_index, unlimited=True)
    if directory.get_integer(Tag.PhotometricInterpretation) == LAB_PHOTOMETRIC:
        image = image.colourspace("lab").copy()
        image.set_type(import_pyvips().GValue.blob_type, "icc-profile-data", PROPHOTO_PROFILE)
        image = image.icc_export(depth=16, intent="relative")
    has_profile = image.get_typeof("icc-profile-data")
    # An extra sample of type 0 is a saved selection or a spot color, not transparency.
    is_opaque = directory.get_integers(Tag.ExtraSamples)[:1] == [0]
    return decode_vips_image(
        image,
        content,
        orientation=get_orientation(directory),
        declared_profile=None if has_profile else get_declared_profile(directory),
        **({"has_alpha": False} if is_opaque else {}),
    )


def encode_tiff(image: DecodedImage, quality: int) -> EncodedImage:
    tags, is_compressed, omissions = _read_tags(image.content)
    return EncodedImage(_build_tiff(image, tags, is_compressed), omissions)


def read_metadata(content: bytes) -> Metadata:
    tags, _, omissions = _read_tags(content)
    resources = read_photoshop_resources(tags.get_bytes(Tag.ImageResources), omissions)
    if iptc := tags.get_bytes(Tag.IPTCNAA):
        resources[IPTC_ID] = remove_iptc_datasets(iptc, ())  # drops the padding
    xmp = tags.get_bytes(Tag.XMLPacket)
    for tag in (Tag.ImageResources, Tag.IPTCNAA, Tag.XMLPacket):
        tags.entries.pop(tag, None)
    return Metadata(serialize_exif(tags), xmp, resources, omissions=omissions)


def write_tiff(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    tags = read_exif(metadata.exif)
    # Its offsets would be stale in the new file.
    metadata.report_unsupported(tags.get_child(IFD.Exif).entries.pop(Tag.MakerNote, None))
    metadata.report_unsupported(metadata.texts)
    resources = dict(metadata.resources)
    iptc, blocks = resources.pop(IPTC_ID, b""), serialize_photoshop_resources(resources)
    for tag, data in ((Tag.XMLPacket, metadata.xmp), (Tag.ImageResources, blocks)):
        tags.entries |= {tag: Entry.from_bytes(data, BYTE)} if data else {}
    if iptc:
        tags.entries[Tag.IPTCNAA] = Entry(LONG, np.frombuffer(iptc + bytes(-len(iptc) % 4), "<u4"))
    if Tag.XResolution not in tags.entries:  # a baseline reader requires it
        densities = metadata.pixels_per_inch or (DEFAULT_PIXELS_PER_INCH,) * 2
        for tag, density in zip((Tag.XResolution, Tag.YResolution), densities, strict=True):
            tags.entries[tag] = Entry(RATIONAL, np.array([round(density), 1]))
        tags.entries[Tag.ResolutionUnit] = Entry(SHORT, np.array([INCH_UNIT]))
    return _build_tiff(image, tags, is_compressed=True)


def _read_tags(content: bytes) -> tuple[Directory, bool, set[Omission]]:
    """Return the sanitized tags outside LAYOUT_TAGS, and whether the pixels are compressed."""
    directories = read_directories(content)
    source = directories[_find_page_index(directories)]
    omissions = {Omission.PREVIEW} if len(directories) > 1 else set()
    if source.get_integer(Tag.PhotometricInterpretation) == LAB_PHOTOMETRIC:
        omissions.add(Omission.LAB_ENCODING)
    is_compressed = source.get_integer(Tag.Compression, UNCOMPRESSED) != UNCOMPRESSED
    return _remove_layout_tags(_sanitize_directory(source, omissions)), is_compressed, omissions


def _remove_layout_tags(tags: Directory) -> Directory:
    entries = {tag: entry for tag, entry in tags.entries.items() if tag not in LAYOUT_TAGS}
    return Directory(entries, tags.children)


def _build_tiff(image: DecodedImage, tags: Directory, is_compressed: bool) -> bytes:
    encoded = to_vips_image(image).tiffsave_buffer(
        compression="deflate" if is_compressed else "none", level=DEFLATE_LEVEL, keep="none"
    )
    merged, layout = _remove_layout_tags(tags), read_directories(encoded)[0].entries
    merged.entries |= {tag: entry for tag, entry in layout.items() if tag in LAYOUT_TAGS}
    if image.embedded_profile:
        merged.entries[Tag.InterColorProfile] = Entry.from_bytes(image.embedded_profile)
    if extra_count := image.extra_samples.shape[2]:
        types = [UNASSOCIATED_ALPHA * image.has_alpha] + [0] * (extra_count - 1)
        merged.entries[Tag.ExtraSamples] = Entry(SHORT, np.array(types))
    # The merged IFD is appended and the header is pointed at it, so strip offsets stay valid.
    padding = bytes(len(encoded) % 2)
    offset = len(encoded) + len(padding)
    header, appended = struct.pack("<4sI", b"II*\0", offset), serialize_directory(merged, offset)
    return b"".join([header, memoryview(encoded)[len(header) :], padding, appended])


def _find_page_index(directories: list[Directory]) -> int:
    """Return the index of the only full-resolution image."""
    indices = [
        index
        for index, directory in enumerate(directories)
        if not directory.get_integer(Tag.NewSubfileType) & REDUCED_OR_MASK
    ]
    if len(indices) > 1:
        raise UnsupportedImageError(MULTIPLE_FRAMES_MESSAGE)
    if not indices:
        raise ValueError("no full-resolution TIFF directory")
    return indices[0]


def _sanitize_directory(source: Directory, omissions: set[Omission]) -> Directory:
    children = {tag: _sanitize_directory(ifd, omissions) for tag, ifd in source.children.items()}
    sanitized = Directory(children=children)
    for tag, entry in source.entries.items():
        if tag in DROPPED_TAGS:
            omissions.add(DROPPED_TAGS[tag])
        elif tag == Tag.IPTCNAA:  # bytes that are often typed LONG, and must not be byte-swapped
            sanitized.entries[tag] = Entry(
                entry.field_type, entry.elements.view(entry.elements.dtype.newbyteorder("<"))
            )
        elif tag in SANITIZERS or entry.field_type == UNDEFINED:
            if data := SANITIZERS.get(tag, erase_jpeg_streams)(source.get_bytes(tag), omissions):
                field_type = entry.field_type if entry.elements.itemsize == 1 else UNDEFINED
                sanitized.entries[tag] = Entry.from_bytes(data, field_type)
        elif entry.field_type <= MAX_CLASSIC_FIELD_TYPE or entry.field_type == UTF8_FIELD_TYPE:
            sanitized.entries[tag] = entry
        elif tag not in LAYOUT_TAGS:
            omissions.add(Omission.VENDOR_DATA)
    return sanitized
