"""Results keep the source's metadata, except what shows or describes the unedited pixels."""

import base64
import hashlib
import io
import struct

import pillow_heif
import pytest
import tifffile
from image_variants import (
    COPYRIGHT,
    REFERENCE,
    SAMPLES_8BIT,
    build_exif,
    reencode_file,
    write_heic,
    write_png,
)
from PIL import Image, PngImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from vdc.image_io.metadata.omissions import Omission

REFERENCE.resize((16, 12)).save(_file := io.BytesIO(), "JPEG")
THUMBNAIL = _file.getvalue()
THUMBNAIL_SCAN = THUMBNAIL[-40:-2]
THUMBNAIL_BASE64 = base64.b64encode(THUMBNAIL).decode()
IPTC = b"".join(
    struct.pack(">BBBH", 0x1C, record, dataset, len(value)) + value
    for record, dataset, value in [
        (1, 90, b"\x1b%G"),
        (2, 25, "café".encode()),
        (2, 120, COPYRIGHT),
    ]
).ljust(48, b"\0")
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
EXTENSION_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "dcterms": "http://purl.org/dc/terms/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "img": "http://ns.adobe.com/xap/1.0/g/img/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "GCamera": "http://ns.google.com/photos/1.0/camera/",
    "GImage": "http://ns.google.com/photos/1.0/image/",
    "Container": "http://ns.google.com/photos/1.0/container/",
}


def build_xmp(attributes="", elements=""):
    namespaces = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {namespaces}><rdf:Description {attributes}>'
        f"<dc:rights>{COPYRIGHT.decode()}</dc:rights>{elements}</rdf:Description></rdf:RDF>"
        "</x:xmpmeta>"
    ).encode()


def build_resource(resource_id, data):
    return struct.pack(">4sH2xI", b"8BIM", resource_id, len(data)) + data + bytes(len(data) % 2)


def build_exif_with_thumbnail():
    """IFD0 with a copyright, then IFD1 with a JPEG thumbnail."""
    text = COPYRIGHT + b"\0\0"
    ifd0 = struct.pack("<HHHIII", 1, Tag.Copyright, 2, len(text) - 1, 26, 26 + len(text))
    offset = 26 + len(text) + 30
    ifd1 = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, offset, 514, 4, 1, len(THUMBNAIL), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + ifd0 + text + ifd1 + THUMBNAIL


def write_jpeg(path, *segments, trailer=b""):
    extra = b"".join(struct.pack(">BBH", 0xFF, m, len(data) + 2) + data for m, data in segments)
    REFERENCE.save(file := io.BytesIO(), "JPEG", extra=extra)
    path.write_bytes(file.getvalue() + trailer)
    return path


XMP_WITH_THUMBNAIL = build_xmp(
    elements='<xmp:Thumbnails><rdf:Alt><rdf:li rdf:parseType="Resource">'
    f"<img:image>{THUMBNAIL_BASE64}</img:image></rdf:li></rdf:Alt></xmp:Thumbnails>"
)
RESOURCES = build_resource(0x0404, IPTC) + build_resource(0x040C, bytes(28) + THUMBNAIL)
EXIF_WITH_THUMBNAIL = build_exif_with_thumbnail()
MAKER_NOTE = b"OLYMP\0" + THUMBNAIL + COPYRIGHT
JPEG_PREVIEWS = {
    "EXIF": (0xE1, EXIF_WITH_THUMBNAIL),
    "maker note": (0xE1, build_exif(exif_tags={Tag.MakerNote: MAKER_NOTE})),
    "XMP": (0xE1, XMP_PREFIX + XMP_WITH_THUMBNAIL),
    "Photoshop": (0xED, b"Photoshop 3.0\0" + RESOURCES),
}


def assert_has_no_preview(content):
    assert THUMBNAIL_SCAN not in content
    assert THUMBNAIL_BASE64[-60:].encode() not in content


@pytest.mark.parametrize("location", JPEG_PREVIEWS)
def test_jpeg_preview_is_removed_and_its_neighbors_are_kept(tmp_path, location):
    _, encoded = reencode_file(write_jpeg(tmp_path / "a.jpg", JPEG_PREVIEWS[location]))
    assert_has_no_preview(encoded.content)
    assert COPYRIGHT in encoded.content
    assert encoded.omissions == {Omission.PREVIEW}
    assert not Image.open(io.BytesIO(encoded.content)).getexif().get_ifd(IFD.IFD1)


def test_unknown_segments_and_trailers_are_removed_and_reported(tmp_path):
    segments = [(0xE2, b"FPXR\0" + THUMBNAIL), (0xE0, b"JFXX\0\x10" + THUMBNAIL), (0xFE, b"note")]
    _, encoded = reencode_file(write_jpeg(tmp_path / "a.jpg", *segments, trailer=THUMBNAIL))
    assert_has_no_preview(encoded.content)
    assert Image.open(io.BytesIO(encoded.content)).info["comment"] == b"note"
    assert encoded.omissions == {Omission.VENDOR_DATA, Omission.PREVIEW, Omission.SECONDARY_IMAGES}


@pytest.mark.parametrize("suffix", [".png", ".webp", ".avif", ".heic"])
def test_other_formats_keep_text_and_lose_previews(tmp_path, suffix):
    path, metadata = (
        tmp_path / f"a{suffix}",
        {"exif": EXIF_WITH_THUMBNAIL, "xmp": XMP_WITH_THUMBNAIL},
    )
    if suffix == ".heic":
        write_heic(path, **metadata)
    else:
        (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", XMP_WITH_THUMBNAIL)
        REFERENCE.save(path, pnginfo=text, **metadata)
    output_path, encoded = reencode_file(path)
    assert_has_no_preview(encoded.content)
    info = (pillow_heif.open_heif if suffix == ".heic" else Image.open)(output_path).info
    assert COPYRIGHT in info["exif"]
    assert COPYRIGHT in info["xmp"]
    assert encoded.omissions == {Omission.PREVIEW}


def test_png_raw_profile_loses_its_preview(tmp_path):
    text = f"\nexif\n{len(EXIF_WITH_THUMBNAIL):8}\n{EXIF_WITH_THUMBNAIL.hex()}\n"
    (info := PngImagePlugin.PngInfo()).add_text("Raw profile type exif", text, zip=True)
    REFERENCE.save(tmp_path / "a.png", pnginfo=info)
    with Image.open(reencode_file(tmp_path / "a.png")[0]) as image:
        exif = bytes.fromhex(image.info["Raw profile type exif"].split(maxsplit=2)[2])
    assert_has_no_preview(exif)
    assert COPYRIGHT in exif


@pytest.mark.parametrize("layout", [{}, {"byteorder": ">"}, {"bigtiff": True}])
def test_tiff_keeps_iptc_and_utf8_text_and_loses_previews(tmp_path, layout):
    tags = [
        (Tag.Copyright, 2, 0, COPYRIGHT),
        (Tag.IPTCNAA, 4, len(IPTC) // 4, IPTC),  # typed LONG, as Photoshop writes it
        (Tag.XMLPacket, 1, len(XMP_WITH_THUMBNAIL), XMP_WITH_THUMBNAIL),
        (Tag.ImageResources, 1, len(RESOURCES), RESOURCES),
        (37724, 7, len(THUMBNAIL), THUMBNAIL),
    ]
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, SAMPLES_8BIT, extratags=tags, resolution=(300, 300), **layout)
    output_path, encoded = reencode_file(path)
    assert_has_no_preview(encoded.content)
    assert encoded.omissions == {Omission.PREVIEW, Omission.LAYERS}
    with tifffile.TiffFile(output_path) as file:
        page = file.pages[0]
        assert page.tags[Tag.Copyright].value == COPYRIGHT.decode()
        assert encoded.content[page.tags[Tag.IPTCNAA].valueoffset :].startswith(IPTC)
        assert COPYRIGHT in page.tags[Tag.XMLPacket].value
        assert page.resolution == (300, 300)


def test_phone_jpeg_has_no_tag_that_points_at_removed_data(tmp_path):
    xmp = build_xmp(
        'hdrgm:Version="1.0" GCamera:MotionPhoto="1" GCamera:BurstID="7" dcterms:provenance="a"',
        "<Container:Directory><rdf:Seq/></Container:Directory>",
    )
    segments = [(0xE1, XMP_PREFIX + xmp), (0xEB, b"JP\0\1jumbc2pa"), (0xE2, b"MPF\0" + bytes(8))]
    path = write_jpeg(tmp_path / "a.jpg", *segments, trailer=THUMBNAIL + b"\0\0\0\x18ftypmp42")
    _, encoded = reencode_file(path)
    for stale in (b"hdr-gain-map", b"MotionPhoto", b"Container", b"provenance", b"c2pa", b"MPF\0"):
        assert stale not in encoded.content
    assert b'GCamera:BurstID="7"' in encoded.content
    assert encoded.omissions == {
        *(Omission.GAIN_MAP, Omission.MOTION_CLIP),
        *(Omission.CONTENT_CREDENTIALS, Omission.SECONDARY_IMAGES),
    }


def test_png_loses_its_c2pa_manifest(tmp_path):
    write_png(tmp_path / "a.png", REFERENCE, caBX=b"jumbc2pa")
    _, encoded = reencode_file(tmp_path / "a.png")
    assert b"c2pa" not in encoded.content
    assert encoded.omissions == {Omission.CONTENT_CREDENTIALS}


def test_extended_xmp_loses_the_original_image_and_gets_a_matching_guid(tmp_path):
    extension = build_xmp(f'GImage:Data="{THUMBNAIL_BASE64}" xmp:Label="{"x" * 70000}"')
    guid = hashlib.md5(extension).hexdigest().upper()
    header = EXTENSION_PREFIX + guid.encode() + len(extension).to_bytes(4)
    segments = [(0xE1, XMP_PREFIX + build_xmp(f'xmpNote:HasExtendedXMP="{guid}"'))]
    segments += [(0xE1, header + n.to_bytes(4) + extension[n : n + 60000]) for n in (60000, 0)]
    output_path, encoded = reencode_file(write_jpeg(tmp_path / "a.jpg", *segments))
    assert_has_no_preview(encoded.content)
    with Image.open(output_path) as image:
        chunks = [data[35:] for _, data in image.applist if data.startswith(EXTENSION_PREFIX)]
        packet = b"".join(chunk[40:] for chunk in chunks)
        new_guid = hashlib.md5(packet).hexdigest().upper().encode()
        assert {chunk[:32] for chunk in chunks} == {new_guid}
        assert new_guid in image.info["xmp"]
    assert b"x" * 70000 in packet


@pytest.mark.parametrize(
    "segment",
    [
        (0xE1, b"Exif\0\0II*\0\xff\xff\0\0" + THUMBNAIL),
        (0xE1, XMP_PREFIX + XMP_WITH_THUMBNAIL[:-20]),
        (0xED, b"Photoshop 3.0\0" + RESOURCES[:-2]),
    ],
    ids=["EXIF", "XMP", "Photoshop"],
)
def test_damaged_metadata_is_dropped_and_reported(tmp_path, segment):
    _, encoded = reencode_file(write_jpeg(tmp_path / "a.jpg", segment))
    assert_has_no_preview(encoded.content)
    assert encoded.omissions == {Omission.DAMAGED_METADATA}
