"""Files are read as they display, at their own bit depth, or are refused by name."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from camera_files import DISPLAY_P3, build_icc_profile
from image_variants import (
    ADOBE_RGB_EXIF,
    JPEG_OPTIONS,
    REFERENCE,
    REFERENCE_PIXELS,
    SAMPLES_8BIT,
    SRGB_PROFILE,
    VARIANTS,
    build_exif,
    convert_to_profile,
    reencode_file,
    write_10bit_heic,
    write_heic,
    write_nclx_avif,
    write_png,
)
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

from devkit import paths
from vdc.image_io import ImageFileError, MissingLibraryError, read_image, read_pixels
from vdc.image_io.color.declarations import SRGB_CHROMATICITIES, build_profile
from vdc.ops.color import compute_luma
from vdc.ops.conversion import from_pil
from vdc.ops.metrics import compute_psnr


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_shows_the_reference_before_and_after_reencoding(tmp_path, name):
    write_variant, bit_depth, min_psnr = VARIANTS[name]
    write_variant(path := tmp_path / name)
    output_path, encoded = reencode_file(path)
    assert encoded.converted_suffix == (".png" if name.endswith(".gif") else "")
    assert read_image(path).bit_depth == read_image(output_path).bit_depth == bit_depth
    assert compute_psnr(read_pixels(path)[:, :3], REFERENCE_PIXELS) > min_psnr
    assert compute_psnr(read_pixels(output_path)[:, :3], REFERENCE_PIXELS) > min_psnr - 2
    assert torch.equal(read_pixels(output_path)[:, 3:], read_pixels(path)[:, 3:])


@pytest.mark.parametrize("curve", ["srgb", "gamma", "table"])
def test_matrix_profile_agrees_with_littlecms(tmp_path, curve):
    profile = build_icc_profile(curve)
    stored = convert_to_profile(REFERENCE, profile)
    stored.save(tmp_path / "wide.png", icc_profile=profile)
    expected = from_pil(ImageCms.profileToProfile(stored, io.BytesIO(profile), SRGB_PROFILE))
    assert compute_psnr(read_pixels(tmp_path / "wide.png"), expected) > 54
    assert compute_psnr(from_pil(stored), REFERENCE_PIXELS) < 36


def test_lut_profile_agrees_with_littlecms(tmp_path):
    VARIANTS["profiled cmyk.tif"][0](path := tmp_path / "cmyk.tif")
    image = read_image(path)
    stored = Image.frombytes("CMYK", REFERENCE.size, (image.samples >> 8).astype("u1").tobytes())
    expected = ImageCms.profileToProfile(
        *(stored, io.BytesIO(image.embedded_profile), SRGB_PROFILE),
        renderingIntent=ImageCms.Intent.RELATIVE_COLORIMETRIC,
        outputMode="RGB",
        flags=ImageCms.Flags.BLACKPOINTCOMPENSATION | ImageCms.Flags.NOOPTIMIZE,
    )
    assert compute_psnr(read_pixels(path), from_pil(expected)) > 42


def test_colors_outside_srgb_are_neither_clipped_on_reading_nor_on_writing(tmp_path):
    patch = Image.new("RGB", (16, 16), (40, 200, 60))
    patch.save(path := tmp_path / "adobe.jpg", exif=ADOBE_RGB_EXIF, **JPEG_OPTIONS)
    red, green, _ = read_image(path).to_pixels()[0, :, 0, 0]
    assert red < 0
    assert green * 255 == pytest.approx(201, abs=1.5)
    unchanged = read_image(reencode_file(path)[0]).samples[0, 0]
    assert unchanged.tolist() == pytest.approx([40, 200, 60], abs=1)


@pytest.mark.parametrize("profile", [None, DISPLAY_P3])
def test_16_bit_samples_survive_a_round_trip(tmp_path, profile):
    samples = np.random.default_rng(0).integers(65536, size=(9, 7, 3), dtype=np.uint16)
    path = tmp_path / "deep.tif"
    tifffile.imwrite(path, samples, byteorder=">", compression="zlib", iccprofile=profile)
    error = np.abs(tifffile.imread(reencode_file(path)[0]).astype(int) - samples).max()
    assert error <= (2 if profile else 0)


def test_16_bit_gray_matches_8_bit_gray(tmp_path):
    gray = REFERENCE.convert("L")
    Image.fromarray(np.array(gray).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert compute_psnr(read_pixels(tmp_path / "deep.png"), from_pil(gray.convert("RGB"))) > 90


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_gray_profile_is_replaced_only_when_the_result_has_color(tmp_path, suffix):
    rgb_profile = build_profile("gray", SRGB_CHROMATICITIES, (1.8,))
    gray_profile = rgb_profile.replace(b"mntrRGB ", b"mntrGRAY").replace(b"rTRC", b"kTRC")
    Image.new("L", (16, 16), 100).save(path := tmp_path / f"a{suffix}", icc_profile=gray_profile)
    pixels = read_pixels(path)
    assert pixels.mean() * 255 == pytest.approx(119.2, abs=0.5)
    with Image.open(reencode_file(path, lambda x: compute_luma(x).expand_as(x))[0]) as neutral:
        assert (neutral.mode, neutral.info["icc_profile"]) == ("L", gray_profile)
    tint = torch.tensor([1.2, 1.0, 0.7]).view(3, 1, 1)
    with Image.open(reencode_file(path, lambda x: x * tint)[0]) as tinted:
        shown = ImageCms.profileToProfile(
            tinted, io.BytesIO(tinted.info["icc_profile"]), SRGB_PROFILE
        )
    assert compute_psnr(from_pil(shown), pixels * tint) > 44


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow(tmp_path, orientation):
    REFERENCE.save(path := tmp_path / "a.png", exif=build_exif({Tag.Orientation: orientation}))
    with Image.open(path) as image:
        assert torch.equal(read_pixels(path), from_pil(ImageOps.exif_transpose(image)))
    assert np.array_equal(read_image(reencode_file(path)[0]).samples, SAMPLES_8BIT)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_container_rotation_is_applied_once(tmp_path, suffix):
    path, exif = tmp_path / f"a{suffix}", build_exif({Tag.Orientation: 6})
    if suffix == ".heic":
        write_heic(path, REFERENCE, exif=exif)
    else:
        REFERENCE.save(path, exif=exif, quality=100, subsampling="4:4:4", speed=10)
    for each in (path, reencode_file(path)[0]):
        assert compute_psnr(read_pixels(each), REFERENCE_PIXELS.rot90(-1, (2, 3))) > 33


def test_unspecified_tiff_channels_are_kept_and_are_not_alpha(tmp_path):
    samples = np.dstack([SAMPLES_8BIT, SAMPLES_8BIT[..., :2]])
    tifffile.imwrite(path := tmp_path / "a.tif", samples, photometric="rgb", extrasamples=[0, 0])
    assert torch.equal(read_pixels(path), REFERENCE_PIXELS)
    assert np.array_equal(tifffile.imread(reencode_file(path)[0]), samples)


def write_frames(path):
    REFERENCE.save(path, save_all=True, append_images=[REFERENCE.rotate(180)])


def write_truncated(path):
    REFERENCE.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def write_jpeg_header(path, side):
    REFERENCE.save(file := io.BytesIO(), "JPEG")
    size = struct.pack(">HH", REFERENCE.height, REFERENCE.width)
    path.write_bytes(file.getvalue().replace(b"\x08" + size, struct.pack(">BHH", 8, side, side)))


PQ_PROFILE = build_profile("Rec. ITU-R BT.2100 PQ", SRGB_CHROMATICITIES, (2.2,))
SUFFIXES = (".jpg", ".png", ".tif", ".webp", ".avif", ".bmp")
REFUSED = {
    "float.tif": (
        lambda p: tifffile.imwrite(p, np.ones((8, 8, 3), "f4"), photometric="rgb"),
        "16 bits",
    ),
    "gray float.tif": (lambda p: tifffile.imwrite(p, np.ones((8, 8), "f4")), "16 bits"),
    "uint32.tif": (lambda p: tifffile.imwrite(p, np.ones((8, 8), "u4")), "16 bits"),
    "pq.png": (lambda p: write_png(p, REFERENCE, cICP=bytes([9, 16, 0, 1])), "HDR"),
    "pq.avif": (lambda p: write_nclx_avif(p, transfer=16), "HDR"),
    "pq.jpg": (lambda p: REFERENCE.save(p, icc_profile=PQ_PROFILE), "HDR"),
    "hlg.heic": (lambda p: write_10bit_heic(p, transfer=18), "HDR"),
    "huge.jpg": (lambda p: write_jpeg_header(p, 16001), "limit of 256 megapixels"),
    "empty.png": (lambda p: p.touch(), "cannot be read as an image"),
    "header.heic": (lambda p: p.write_bytes(b"\0\0\0\x08ftyp"), "cannot be read as an image"),
    "missing.png": (lambda p: None, "is missing"),
    **{f"frames{s}": (write_frames, "several frames") for s in (*SUFFIXES[1:5], ".gif")},
    **{f"truncated{s}": (write_truncated, "cannot be read as an image") for s in SUFFIXES},
}


@pytest.mark.parametrize("name", REFUSED)
def test_unsupported_file_is_refused_by_name(tmp_path, name):
    write_file, expected_message = REFUSED[name]
    write_file(tmp_path / name)
    with pytest.raises(ImageFileError, match=f"{name} .*{expected_message}"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("library", ["pyvips", "pillow_heif"])
def test_missing_library_names_the_install_command(tmp_path, monkeypatch, library):
    REFERENCE.save(tmp_path / "a.png")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MissingLibraryError, match=rf"{library}.* -m pip install -r .*requirements"):
        read_image(tmp_path / "a.png")


def test_libraries_are_imported_on_first_use_and_register_no_pillow_plugin(tmp_path):
    write_heic(tmp_path / "a.heic")
    code = """
import pathlib, sys, PIL.Image, vdc.batch, vdc.data.pairing, vdc.image_io
assert not sys.modules.keys() & {"pyvips", "pillow_heif", "comfy"}
vdc.image_io.read_image(pathlib.Path(sys.argv[1]))
assert ".heic" not in PIL.Image.registered_extensions()
"""
    assert subprocess.call([sys.executable, "-c", code, tmp_path / "a.heic"], cwd=paths.PACK) == 0
