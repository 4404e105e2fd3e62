"""Writes one reference image in the encodings that cameras, phones and editors use."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pyvips
import tifffile
import torch
from camera_files import DISPLAY_P3, XMP
from PIL import Image, ImageCms
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from devkit import samples
from vdc.image_io import encode_image, read_image
from vdc.ops.color import decode_srgb
from vdc.ops.conversion import from_pil, to_pil

REFERENCE = to_pil(samples.load_photo("coffee", 48, 64))
REFERENCE_PIXELS = from_pil(REFERENCE)
SAMPLES_8BIT = np.array(REFERENCE)
SAMPLES_16BIT = SAMPLES_8BIT.astype(np.uint16) * 257
LINEAR = decode_srgb(torch.from_numpy(SAMPLES_8BIT) / 255).numpy()
SRGB_PROFILE = ImageCms.createProfile("sRGB")
# Published matrix from linear sRGB; independent of the pack's chromaticity tables.
SRGB_TO_ADOBE_RGB = np.array([[0.71513, 0.28487, 0], [0, 1, 0], [0, 0.04116, 0.95884]])
ADOBE_RGB_CHRM = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
COPYRIGHT = "© Estudio Añil".encode()


def convert_to_profile(image, profile):
    """Return the samples alone: Pillow's encoders would embed a profile that is in `info`."""
    converted = ImageCms.profileToProfile(image, SRGB_PROFILE, io.BytesIO(profile))
    return Image.fromarray(np.array(converted))


def quantize_samples(values):
    return Image.fromarray((values * 255).round().astype(np.uint8))


P3_IMAGE = convert_to_profile(REFERENCE, DISPLAY_P3)
ADOBE_RGB_IMAGE = quantize_samples((LINEAR @ SRGB_TO_ADOBE_RGB.T) ** (256 / 563))


def build_exif(tags=(), exif_tags=()):
    exif = Image.Exif()
    exif.update(tags)
    if exif_tags:
        exif[IFD.Exif] = dict(exif_tags)
    return exif.tobytes()


ADOBE_RGB_EXIF = build_exif(exif_tags={Tag.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}})


def write_png(path, image, **chunks):
    """Insert `chunks`, by type, after IHDR."""
    image.save(file := io.BytesIO(), "PNG")
    packed = b"".join(
        struct.pack(">I4s", len(data), name.encode())
        + data
        + struct.pack(">I", zlib.crc32(name.encode() + data))
        for name, data in chunks.items()
    )
    path.write_bytes(file.getvalue()[:33] + packed + file.getvalue()[33:])


def write_heic(path, image=P3_IMAGE, **options):
    pillow_heif.encode("RGB", image.size, image.tobytes(), path, quality=95, chroma=444, **options)


def write_10bit_heic(path, transfer=13):
    deep = (np.array(P3_IMAGE) * (1023 / 255)).round().astype("<u2")
    nclx = {"color_primaries": 12, "transfer_characteristics": transfer}
    pillow_heif.encode(
        "RGB;10", P3_IMAGE.size, deep.tobytes(), path, quality=95, chroma=444, **nclx
    )


def write_10bit_avif(path):
    deep = (np.array(P3_IMAGE) * (1023 / 255)).round().astype(np.uint16) << 6
    image = pyvips.Image.new_from_array(deep, interpretation="rgb16").copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", DISPLAY_P3)
    image.heifsave(path, compression="av1", bitdepth=10, Q=95, effort=0, subsample_mode="off")


def write_nclx_avif(path, transfer=13):
    P3_IMAGE.save(file := io.BytesIO(), "AVIF", quality=100, subsampling="4:4:4", speed=10)
    head, _, tail = file.getvalue().partition(b"colrnclx")
    path.write_bytes(head + b"colrnclx" + struct.pack(">HH", 12, transfer) + tail[4:])


def write_tiff_with_thumbnail(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(SAMPLES_8BIT)
        writer.write(SAMPLES_8BIT[::4, ::4], subfiletype=1)


def write_premultiplied_tiff(path):
    alpha = np.full((*SAMPLES_16BIT.shape[:2], 1), 32768, np.uint16)
    tifffile.imwrite(path, np.dstack([SAMPLES_16BIT // 2, alpha]), extrasamples=["assocalpha"])


def write_profiled_cmyk_tiff(path):
    srgb = pyvips.Image.new_from_array(SAMPLES_8BIT, interpretation="srgb")
    options = {"intent": "relative", "black_point_compensation": True, "depth": 16}
    srgb.icc_transform("cmyk", input_profile="srgb", **options).tiffsave(path)


def write_lab_tiff(path):
    lab_profile = ImageCms.createProfile("LAB")
    ImageCms.profileToProfile(REFERENCE, SRGB_PROFILE, lab_profile, outputMode="LAB").save(path)


CMYK_16BIT = np.array(REFERENCE.convert("CMYK")).astype(np.uint16) * 257
JPEG_OPTIONS = {"format": "JPEG", "quality": 100, "subsampling": 0}
# By file name: (writer, bit depth, minimum PSNR in dB against the reference).
VARIANTS = {
    "tiled.tif": (lambda p: tifffile.imwrite(p, SAMPLES_16BIT, tile=(32, 32)), 16, 90),
    "bigtiff.tif": (lambda p: tifffile.imwrite(p, SAMPLES_16BIT, bigtiff=True), 16, 90),
    "planar.tif": (
        lambda p: tifffile.imwrite(
            p, SAMPLES_16BIT.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
        ),
        16,
        90,
    ),
    "premultiplied.tif": (write_premultiplied_tiff, 16, 80),
    "thumbnail.tif": (write_tiff_with_thumbnail, 8, 90),
    "cmyk.tif": (lambda p: tifffile.imwrite(p, CMYK_16BIT, photometric="separated"), 16, 90),
    "profiled cmyk.tif": (write_profiled_cmyk_tiff, 16, 28),  # inks have a smaller gamut
    "lab.tif": (write_lab_tiff, 16, 42),
    "icc.heic": (lambda p: write_heic(p, icc_profile=DISPLAY_P3, xmp=XMP), 8, 42),
    "nclx.hif": (write_10bit_heic, 10, 42),
    "icc.avif": (write_10bit_avif, 10, 40),
    "nclx.avif": (write_nclx_avif, 8, 40),
    "dcf.jpg": (lambda p: ADOBE_RGB_IMAGE.save(p, exif=ADOBE_RGB_EXIF, **JPEG_OPTIONS), 8, 42),
    "other.jpe": (lambda p: REFERENCE.save(p, **JPEG_OPTIONS), 8, 45),
    "stereo.mpo": (
        lambda p: REFERENCE.save(
            p, save_all=True, append_images=[REFERENCE], **JPEG_OPTIONS | {"format": "MPO"}
        ),
        8,
        45,
    ),
    "cicp.png": (lambda p: write_png(p, P3_IMAGE, cICP=bytes([12, 13, 0, 1])), 8, 48),
    "chrm.png": (
        lambda p: write_png(p, ADOBE_RGB_IMAGE, cHRM=ADOBE_RGB_CHRM, gAMA=(45471).to_bytes(4)),
        8,
        48,
    ),
    "gama.png": (
        lambda p: write_png(p, quantize_samples(LINEAR ** (1 / 1.8)), gAMA=(55556).to_bytes(4)),
        8,
        48,
    ),
    "srgb gama.png": (lambda p: write_png(p, REFERENCE, gAMA=(45455).to_bytes(4)), 8, 90),
    "damaged icc.png": (lambda p: REFERENCE.save(p, icc_profile=DISPLAY_P3[:150]), 8, 90),
    "still.gif": (lambda p: REFERENCE.save(p), 8, 32),
}


def reencode_file(path, transform=lambda pixels: pixels):
    """Write `transform` of the file beside it. Return the new path and the EncodedImage."""
    image = read_image(path)
    encoded = encode_image(image.with_pixels(transform(image.to_pixels())), path, 100)
    output_path = path.with_name(f"result {path.name}{encoded.converted_suffix}")
    output_path.write_bytes(encoded.content)
    return output_path, encoded
