"""Export settings: every source variant keeps its appearance, and metadata follows the mode."""

import io
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from camera_files import DISPLAY_P3, write_camera_files
from image_variants import ADOBE_RGB_EXIF, REFERENCE, VARIANTS, build_exif, write_heic
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from vdc.errors import VDCError
from vdc.image_io import ExportSettings, encode_image, read_image, read_pixels
from vdc.image_io.conversion import convert_bit_depth, reduce_image
from vdc.image_io.metadata.omissions import Omission
from vdc.ops.metrics import compute_psnr

FORMATS = ("original", "jpeg", "png", "tiff", "webp", "avif")
GPS_MARKER, MAKER_NOTE = "GPS-AREA", b"maker note with LANDMARK"
EXIF = build_exif(
    {Tag.Copyright: "EXIF-OWNER", Tag.Orientation: 6, IFD.GPSInfo: {18: GPS_MARKER}},
    {Tag.MakerNote: MAKER_NOTE, Tag.ExifImageWidth: 64, Tag.ExifImageHeight: 48},
)
XMP = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
xmlns:e="http://ns.adobe.com/exif/1.0/" xmlns:p="http://ns.adobe.com/photoshop/1.0/"
xmlns:t="http://ns.adobe.com/tiff/1.0/" t:Orientation="6" p:Credit="XMP-OWNER"
e:GPSLatitude="XMP-LATITUDE"><p:City>XMP-CITY</p:City></rdf:Description></rdf:RDF></x:xmpmeta>"""
IPTC = b"".join(
    struct.pack(">BBBH", 0x1C, 2, number, len(text)) + text
    for number, text in ((90, b"IPTC-CITY"), (116, b"IPTC-OWNER."))
)
IPTC_RESOURCE = struct.pack(">4sH2xI", b"8BIM", 0x404, len(IPTC)) + IPTC
LOCATIONS = (GPS_MARKER.encode(), b"XMP-LATITUDE", b"XMP-CITY")
OWNERS = (b"EXIF-OWNER", b"XMP-OWNER")


def export_file(path, **settings):
    """Return the path of the result, and its omissions."""
    image = read_image(path)
    reduced = convert_bit_depth(
        reduce_image(image, settings.get("long_edge_px", 0)), image.bit_depth
    )
    encoded = encode_image(reduced, path, 100, ExportSettings(**settings))
    (result_path := path.with_name("result")).write_bytes(encoded.content)
    return result_path, encoded.omissions


def write_jpeg_with_iptc(path):
    resource = b"Photoshop 3.0\0" + IPTC_RESOURCE
    segment = struct.pack(">HH", 0xFFED, len(resource) + 2) + resource
    REFERENCE.save(path, exif=EXIF, xmp=XMP, extra=segment, dpi=(240, 240))


def write_png_with_text(path):
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    info.add_text("exif:GPSLatitude", GPS_MARKER)
    REFERENCE.save(path, exif=EXIF, pnginfo=info)


def write_tiff_with_xmp(path):
    (exif := Image.Exif()).load(EXIF)
    exif.update({tag: exif.get_ifd(tag) for tag in (IFD.Exif, IFD.GPSInfo)} | {Tag.XMLPacket: XMP})
    REFERENCE.save(path, exif=exif)


TAGGED_SOURCES = {
    "a.jpg": write_jpeg_with_iptc,
    "a.png": write_png_with_text,
    "a.tif": write_tiff_with_xmp,
    "a.webp": lambda path: REFERENCE.save(path, exif=EXIF, xmp=XMP),
    "a.heic": lambda path: write_heic(path, REFERENCE, exif=EXIF, xmp=XMP),
}


def test_every_variant_looks_the_same_without_metadata(tmp_path):
    for name, (write_variant, _, _) in VARIANTS.items():
        write_variant(tmp_path / name)
    names = [*VARIANTS, *write_camera_files(tmp_path)]
    for index, name in enumerate(names):
        expected = read_pixels(tmp_path / name)
        for format_name in ("png", FORMATS[index % len(FORMATS)]):
            settings = {"format": format_name, "color_space": ("original", "srgb")[index // 6 % 2]}
            actual = read_pixels(export_file(tmp_path / name, metadata="remove all", **settings)[0])
            if expected.shape[1] == 4 and format_name == "jpeg":
                expected = torch.ones(1).lerp(expected[:, :3], expected[:, 3:])
            min_psnr = 45 if format_name in ("png", "tiff") else 30
            assert compute_psnr(actual, expected) > min_psnr, (name, settings)


@pytest.mark.parametrize("name", TAGGED_SOURCES)
def test_metadata_follows_the_mode_in_every_format(tmp_path, name):
    TAGGED_SOURCES[name](path := tmp_path / name)
    for format_name in FORMATS:
        kept, no_location, removed = (
            export_file(path, format=format_name, metadata=mode, long_edge_px=32)[0].read_bytes()
            for mode in ("keep all", "remove location", "remove all")
        )
        assert all(text in kept for text in LOCATIONS + OWNERS), format_name
        assert all(text in no_location for text in OWNERS), format_name
        for text in (*LOCATIONS, MAKER_NOTE, b"IPTC-CITY", b"IPTC-CITY".hex().encode()):
            assert text not in no_location + removed, format_name
        assert not any(text in removed for text in OWNERS), format_name
        assert b'Orientation="6"' not in kept


def test_reduced_jpeg_is_upright_and_keeps_its_maker_note_iptc_and_resolution(tmp_path):
    write_jpeg_with_iptc(path := tmp_path / "a.jpg")
    content = export_file(path, long_edge_px=32)[0].read_bytes()
    with Image.open(io.BytesIO(content)) as result:
        tags = result.getexif().get_ifd(IFD.Exif)
        assert result.size == (tags[Tag.ExifImageWidth], tags[Tag.ExifImageHeight]) == (24, 32)
        assert (result.getexif()[Tag.Orientation], result.info["dpi"]) == (1, (240, 240))
    assert IPTC in content
    assert content.index(MAKER_NOTE) == path.read_bytes().index(MAKER_NOTE)
    assert b"IPTC-OWNER" in export_file(path, metadata="remove location")[0].read_bytes()
    assert export_file(path, format="webp")[1] == {Omission.UNSUPPORTED_METADATA}


def test_iptc_that_exiftool_writes_in_a_png_is_filtered(tmp_path):
    text = f"\nIPTC profile\n{len(IPTC_RESOURCE):8}\n{IPTC_RESOURCE.hex()}\n"
    (info := PngImagePlugin.PngInfo()).add_text("Raw profile type iptc", text, zip=True)
    REFERENCE.save(path := tmp_path / "a.png", pnginfo=info)
    content = export_file(path, format="jpeg", metadata="remove location")[0].read_bytes()
    assert (b"IPTC-OWNER" in content, b"IPTC-CITY" in content) == (True, False)


def test_xmp_larger_than_a_jpeg_segment_survives_two_exports(tmp_path):
    packet = XMP.replace(b"XMP-OWNER", b"x" * 70_000 + b"XMP-OWNER")
    REFERENCE.save(path := tmp_path / "a.webp", xmp=packet)
    jpeg_path, omissions = export_file(path, format="jpeg")
    content = export_file(jpeg_path, format="png", metadata="remove location")[0].read_bytes()
    assert (omissions, b"XMP-OWNER" in content, b"XMP-CITY" in content) == (set(), True, False)


def test_srgb_conversion_agrees_with_littlecms_and_resets_the_exif_color_space(tmp_path):
    REFERENCE.save(path := tmp_path / "a.png", icc_profile=DISPLAY_P3, exif=ADOBE_RGB_EXIF)
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(REFERENCE, io.BytesIO(DISPLAY_P3), srgb)
    with Image.open(export_file(path, color_space="srgb")[0]) as result:
        managed = ImageCms.profileToProfile(result, io.BytesIO(result.info["icc_profile"]), srgb)
        for actual in (result, managed):
            assert np.abs(np.asarray(actual, int) - np.asarray(expected)).max() <= 1
        assert result.getexif().get_ifd(IFD.Exif)[Tag.ColorSpace] == 1
        assert result.getexif().get_ifd(IFD.Interop) == {1: "R98"}


def test_transparent_colors_do_not_bleed_and_become_white_in_jpeg(tmp_path):
    image = Image.new("RGBA", (64, 64), (255, 0, 0, 0))
    image.paste((0, 0, 255, 255), (0, 0, 31, 64))
    image.save(path := tmp_path / "a.png")
    pixels = read_pixels(export_file(path, long_edge_px=16)[0])[0]
    assert pixels[0][pixels[3] > 0].max() < 0.01
    result_path, omissions = export_file(path, format="jpeg")
    assert omissions == {Omission.TRANSPARENCY}
    assert read_pixels(result_path)[..., 40:].min() > 0.99


@pytest.mark.parametrize(
    ("size", "long_edge_px", "expected"),
    [((48, 64), 500, (48, 64)), ((301, 451), 100, (67, 100)), ((900, 2), 9, (9, 1))],
)
def test_long_edge_is_exact_and_never_enlarges(tmp_path, size, long_edge_px, expected):
    Image.new("L", size[::-1], 200).save(path := tmp_path / "a.png")
    result = read_image(export_file(path, long_edge_px=long_edge_px)[0])
    assert (result.size, np.unique(result.samples).tolist()) == (expected, [200])


def test_16_bits_are_rounded_to_8(tmp_path):
    REFERENCE.save(path := tmp_path / "a.png")
    samples = np.array([[[128, 129, 65535]]], np.uint16)
    image = replace(read_image(path), samples=samples, bit_depth=16)
    assert convert_bit_depth(image, 8).samples.tolist() == [[[0, 1, 255]]]


@pytest.mark.parametrize(
    "settings",
    [{"name_suffix": "/../a"}, {"name_suffix": "a\\b"}, {"long_edge_px": -1}, {"format": "gif"}],
)
def test_invalid_settings_are_refused(settings):
    with pytest.raises(VDCError, match="give"):
        ExportSettings(**settings)
