"""Adapts metadata to an exported image: upright, resized, converted or without its location."""

import re
from dataclasses import replace

from PIL.ExifTags import IFD, Interop
from PIL.ExifTags import Base as Tag

from .blocks import Metadata
from .exif import SRGB_COLOR_SPACE, read_exif, serialize_exif
from .ifd import Directory
from .omissions import Omission
from .photoshop import IPTC_ID, remove_iptc_datasets
from .xmp import remove_xmp_properties

# Matched against XMP property names, with their namespaces, and PNG text keywords.
LOCATION_NAME = re.compile(
    r"(gps|geotag|latitude|longt?itude|altitude|location|makernote)[^/]*$"
    r"|(^|[/:#])(city|(province)?state|country(code|name)?)$",
    re.IGNORECASE,
)
# Content location code and name, city, sub-location, state, country code and country.
IPTC_LOCATION_DATASETS = {(2, number) for number in (26, 27, 90, 92, 95, 100, 101)}
# Tags that can hold a location. Those that Pillow does not know, such as GeoTIFF's, go too.
OPAQUE_TAGS = {Tag.MakerNote, Tag.DNGPrivateData, Tag.XMLPacket, Tag.IPTCNAA, Tag.ImageResources}
STALE_GEOMETRY = re.compile(
    r"http://ns\.adobe\.com/(tiff|exif)/1\.0/(Orientation|Image(Width|Length)|Pixel[XY]Dimension)$"
)
STALE_COLOR = re.compile(
    r"http://ns\.adobe\.com/(photoshop|exif)/1\.0/(ICCProfile|ColorMode|ColorSpace)$"
)


def update_metadata(metadata: Metadata, size: tuple[int, int], is_srgb: bool) -> Metadata:
    """Describe an upright image of `size`, (height, width). `is_srgb`: it was converted."""
    # Values are overwritten in place, so that the offsets in maker notes stay valid.
    directory = read_exif(stream := bytearray(metadata.exif))
    exif, (height, width) = directory.get_child(IFD.Exif), size
    _overwrite_entries(
        directory, {Tag.Orientation: 1, Tag.ImageWidth: width, Tag.ImageLength: height}
    )
    _overwrite_entries(exif, {Tag.ExifImageWidth: width, Tag.ExifImageHeight: height})
    if is_srgb:
        _overwrite_entries(exif, {Tag.ColorSpace: SRGB_COLOR_SPACE})
        interoperability = exif.get_child(IFD.Interop)
        if interoperability.get_bytes(Interop.InteropIndex)[:3] == b"R03":
            interoperability.entries[Interop.InteropIndex].elements[:3] = list(b"R98")
    xmp = update_xmp(metadata.xmp, is_srgb, metadata.omissions)
    return replace(metadata, exif=bytes(stream), xmp=xmp)


def update_xmp(packet: bytes, is_srgb: bool, omissions: set[Omission]) -> bytes:
    """Remove the properties that describe the source file's geometry, and color if `is_srgb`."""
    patterns = [STALE_GEOMETRY, STALE_COLOR] if is_srgb else [STALE_GEOMETRY]
    return remove_xmp_properties(packet, patterns, omissions)


def remove_location(metadata: Metadata) -> Metadata:
    """Remove coordinates and place names, and the proprietary blocks that can hold them."""
    iptc = remove_iptc_datasets(metadata.resources.get(IPTC_ID, b""), IPTC_LOCATION_DATASETS)
    return replace(
        metadata,
        exif=serialize_exif(keep_standard_tags(read_exif(metadata.exif), keeps_gps=False)),
        xmp=remove_xmp_properties(metadata.xmp, [LOCATION_NAME], metadata.omissions),
        resources={IPTC_ID: iptc} if iptc else {},
        texts=[text for text in metadata.texts if not LOCATION_NAME.search(text[0])],
    )


def keep_standard_tags(directory: Directory, keeps_gps: bool) -> Directory:
    """Return IFD0 or one of its children without proprietary tags and nested blocks."""
    tags = set(Tag) - OPAQUE_TAGS
    children = {
        tag: keep_standard_tags(child, keeps_gps) if tag == IFD.Exif else child
        for tag, child in directory.children.items()
        if keeps_gps or tag != IFD.GPSInfo
    }
    return Directory({tag: e for tag, e in directory.entries.items() if tag in tags}, children)


def _overwrite_entries(directory: Directory, values: dict[int, int]) -> None:
    for tag in values.keys() & directory.entries.keys():
        elements = directory.entries[tag].elements
        elements[:] = min(values[tag], (1 << 8 * elements.itemsize) - 1)
