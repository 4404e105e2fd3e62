"""Files as cameras, phones and editors save them."""

import io
import struct

import numpy as np
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from devkit import samples
from vdc.ops.conversion import to_pil

P3 = ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407))
D50 = (0.96420, 1.0, 0.82491)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"/></rdf:RDF></x:xmpmeta>'  # noqa: E501


def _pack_fixed_point(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def build_icc_profile(curve):
    """Display P3's primaries, with one of the three ways to write a curve."""
    levels = (np.linspace(0, 1, 1024) ** 1.8 * 65535).round().astype(">u2")
    tone = {
        "srgb": b"para"
        + struct.pack(">4xH2x", 3)
        + _pack_fixed_point(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
        "gamma": b"curv" + struct.pack(">4xIH2x", 1, 563),
        "table": b"curv" + struct.pack(">4xI", len(levels)) + levels.tobytes(),
    }[curve]
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(*D50)}
    for name, primary in zip((b"r", b"g", b"b"), P3, strict=True):
        tags |= {name + b"XYZ": b"XYZ \0\0\0\0" + _pack_fixed_point(*primary), name + b"TRC": tone}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table, body = table + struct.pack(">4sII", name, start + len(body), len(data)), body + data
    header = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()[4:128]
    return struct.pack(">I", start + len(body)) + header + table + body


DISPLAY_P3 = build_icc_profile("srgb")


def build_exif(orientation=1):
    tags = Image.Exif()
    tags.update({Tag.Make: "Maker", Tag.Model: "One", Tag.Orientation: orientation})
    tags.get_ifd(IFD.Exif).update(
        {Tag.DateTimeOriginal: "2026:05:04 03:02:01", Tag.ISOSpeedRatings: 400}
    )
    tags.get_ifd(IFD.GPSInfo).update({1: "N", 2: (48.0, 51.0, 24.0)})
    return tags.tobytes()


def write_camera_files(directory, height=60, width=90):
    """One file of each kind. Returns their names."""
    image_rgb = to_pil(samples.load_photo("coffee", height, width))
    image_rgba = image_rgb.convert("RGBA")
    image_rgba.putalpha(ImageOps.mirror(image_rgb.convert("L")))
    (text := PngImagePlugin.PngInfo()).add_text("Comment", "kept")
    files = {
        "camera.JPG": (
            image_rgb,
            {"exif": build_exif(), "xmp": XMP, "quality": 95, "dpi": (300, 300)},
        ),
        "day 2/upright phone.jpeg": (image_rgb, {"exif": build_exif(6), "icc_profile": DISPLAY_P3}),
        "day 2/two frames.jpg": (
            image_rgb,
            {
                "format": "MPO",
                "save_all": True,
                "append_images": [image_rgb],
                "exif": build_exif(3),
            },
        ),
        "mirrored.jpg": (image_rgb, {"exif": build_exif(5), "progressive": True}),
        "grey.jpg": (image_rgb.convert("L"), {}),
        "print.jpg": (image_rgb.convert("CMYK"), {"quality": 98}),
        "снимок.png": (
            image_rgba,
            {"exif": build_exif(8), "pnginfo": text, "icc_profile": DISPLAY_P3},
        ),
        "palette.png": (image_rgb.quantize(), {}),
        "deep grey.png": (
            Image.fromarray(np.array(image_rgb.convert("L")).astype(np.uint16) * 257),
            {},
        ),
        "lossless.webp": (image_rgba, {"lossless": True, "exif": build_exif(6)}),
        "web.webp": (image_rgb, {"quality": 90, "icc_profile": DISPLAY_P3}),
        "scan.tif": (image_rgb, {"exif": build_exif(6), "icc_profile": DISPLAY_P3}),
        "packed.tiff": (image_rgba, {"compression": "tiff_lzw"}),
        "old.bmp": (image_rgb, {}),
    }
    for name, (image, options) in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name, **options)
    samples_16_bit = np.array(image_rgb).astype(np.uint16) * 256 + 77
    tifffile.imwrite(
        directory / "deep.tif",
        samples_16_bit,
        compression="zlib",
        iccprofile=DISPLAY_P3,
        extratags=[(274, 3, 1, 8)],
    )
    return [*files, "deep.tif"]


def read_properties(file):
    """Return the properties that an edited copy must share with its source."""
    image = Image.open(io.BytesIO(file.read_bytes()))
    tags = image.getexif()
    tag_ids = (Tag.Make, Tag.Model, Tag.Orientation)
    return {
        "format": image.format.replace("MPO", "JPEG"),
        "size": image.size,
        "alpha": image.has_transparency_data,
        "tags": [tags.get(tag) for tag in tag_ids],
        "directories": [dict(tags.get_ifd(name)) for name in (IFD.Exif, IFD.GPSInfo)],
        "info": [image.info.get(name) for name in ("icc_profile", "xmp", "Comment")],
    }
