"""Moves samples between libvips images and DecodedImage, and checks the limits on input."""

from typing import Any

import numpy as np

from ...ops.geometry import MAX_MEGAPIXELS
from ..color.declarations import HDR_MESSAGE
from ..color.icc import convert_gray_profile_to_rgb, is_hdr_profile
from ..errors import UnsupportedImageError
from ..image import DecodedImage
from ..libraries import import_pyvips

MULTIPLE_FRAMES_MESSAGE = "has several frames or pages: save each as a separate file"
# By (color channel count, bytes per sample).
INTERPRETATIONS = {
    (1, 1): "b-w",
    (1, 2): "grey16",
    (3, 1): "srgb",
    (3, 2): "rgb16",
    (4, 1): "cmyk",
    (4, 2): "cmyk",
}


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_MEGAPIXELS * 1e6:
        raise UnsupportedImageError(
            f"is {width}x{height}, over the limit of {MAX_MEGAPIXELS} megapixels: downscale it"
        )


def open_vips_image(loader: str, content: bytes, **options: Any) -> Any:
    """Parse the header with a libvips loader such as "jpegload". No pixel is decoded yet."""
    pyvips = import_pyvips()
    # Source loaders bypass libvips's operation cache; sequential access avoids temporary files.
    load = getattr(pyvips.Image, f"{loader}_source")
    image = load(
        pyvips.Source.new_from_memory(content), access="sequential", fail_on="error", **options
    )
    check_pixel_count(image.width, image.height)
    return image


def get_vips_field(image: Any, name: str, default: Any = None) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def decode_vips_image(image: Any, content: bytes, **fields: Any) -> DecodedImage:
    """Decode the pixels. `fields` are passed to DecodedImage."""
    if image.format not in ("uchar", "ushort"):
        raise UnsupportedImageError(
            "has signed, 32-bit or floating-point samples: save it with 8 or 16 bits"
        )
    fields.setdefault("embedded_profile", get_vips_field(image, "icc-profile-data"))
    is_gray = image.interpretation in ("b-w", "grey16") or image.bands < 3
    channel_count = 4 if image.interpretation == "cmyk" else 1 if is_gray else 3
    samples = image.numpy().reshape(image.height, image.width, image.bands)
    return build_decoded_image(content, samples, channel_count, **fields)


def build_decoded_image(
    content: bytes, samples: np.ndarray, channel_count: int, **fields: Any
) -> DecodedImage:
    """Split (height, width, channels) `samples` after `channel_count` color channels."""
    profile = fields.get("embedded_profile") or b""
    if is_hdr_profile(profile):
        raise UnsupportedImageError(HDR_MESSAGE)
    if channel_count == 3:  # some decoders expand gray to RGB, and leave the gray profile
        fields["embedded_profile"] = convert_gray_profile_to_rgb(profile)
    defaults = {"has_alpha": samples.shape[2] > channel_count, "bit_depth": 8 * samples.itemsize}
    # A copy, since even an empty view would keep all of `samples` alive after an edit.
    extra_samples = samples[..., channel_count:].copy()
    return DecodedImage(content, samples[..., :channel_count], extra_samples, **defaults | fields)


def to_vips_image(image: DecodedImage) -> Any:
    """Return the samples as a libvips image without metadata."""
    samples = image.interleave_samples()
    interpretation = INTERPRETATIONS[image.samples.shape[2], samples.itemsize]
    return import_pyvips().Image.new_from_array(samples, interpretation=interpretation)
