"""Changes the size, orientation, color space, transparency and bit depth of a decoded image."""

from dataclasses import replace

import numpy as np

from .color.declarations import SRGB_PROFILE
from .color.icc import convert_gray_profile_to_rgb
from .image import DecodedImage, split_into_strips
from .libraries import import_pyvips

MAX_16_BIT_VALUE = 65535


def compute_reduced_size(size: tuple[int, int], long_edge_px: int) -> tuple[int, int]:
    """Return `size` with a longer side of at most `long_edge_px`; 0 sets no limit."""
    scale = min(1.0, long_edge_px / max(size)) or 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def reduce_image(image: DecodedImage, long_edge_px: int) -> DecodedImage:
    """Downsample with a Lanczos kernel, to 16 bits. A small enough `image` is returned as it is."""
    old_height, old_width, channel_count = image.samples.shape
    height, width = compute_reduced_size((old_height, old_width), long_edge_px)
    if (height, width) == (old_height, old_width):
        return image
    pixels = import_pyvips().Image.new_from_array(image.interleave_samples())
    pixels = pixels * (MAX_16_BIT_VALUE / image.color_converter.max_value)
    # Premultiplied, so that the colors of transparent pixels do not bleed into visible ones.
    if image.has_alpha:
        weights = pixels[channel_count] + 1
        pixels = (pixels[:channel_count] * weights).bandjoin(pixels[channel_count:])
    pixels = pixels.resize(width / old_width, vscale=height / old_height)
    if image.has_alpha:
        weights = (pixels[channel_count] + 1).abs()
        pixels = (pixels[:channel_count] / weights).bandjoin(pixels[channel_count:])
    samples = (pixels + 0.5).cast("ushort").numpy().reshape(height, width, -1)
    color, extra = samples[..., :channel_count], samples[..., channel_count:]
    return replace(image, samples=color, extra_samples=extra, bit_depth=16)


def convert_bit_depth(image: DecodedImage, bit_depth: int) -> DecodedImage:
    if bit_depth == image.bit_depth:
        return image
    levels = np.linspace(0, (1 << bit_depth) - 1, 1 << image.bit_depth)
    table = levels.round().astype(np.uint8 if bit_depth == 8 else np.uint16)
    samples, extra_samples = table[image.samples], table[image.extra_samples]
    return replace(image, samples=samples, extra_samples=extra_samples, bit_depth=bit_depth)


def convert_to_srgb(image: DecodedImage) -> DecodedImage:
    """Clip to the sRGB gamut. The result has three channels and an embedded profile."""
    result = replace(image, embedded_profile=SRGB_PROFILE, declared_profile=None)
    if image.samples.shape[2] == 3 and not image.color_converter.exceeds_srgb:
        return result
    result = replace(result, samples=np.empty((*image.samples.shape[:2], 3), image.samples.dtype))
    for rows in split_into_strips(image.samples):
        pixels = image.color_converter.to_srgb(image.samples[rows])
        result.samples[rows] = result.color_converter.from_srgb(pixels)
    return result


def embed_declared_profile(image: DecodedImage, keeps_gray: bool) -> DecodedImage:
    """Make the color space independent of metadata. A declared profile is RGB, even for gray."""
    samples, profile = image.samples, image.declared_profile or image.embedded_profile
    if samples.shape[2] == 1 and (image.declared_profile or not keeps_gray):
        samples, profile = samples.repeat(3, 2), profile and convert_gray_profile_to_rgb(profile)
    return replace(image, samples=samples, embedded_profile=profile, declared_profile=None)


def apply_orientation(image: DecodedImage) -> DecodedImage:
    samples, extra_samples = map(image.orient_samples, (image.samples, image.extra_samples))
    return replace(image, samples=samples, extra_samples=extra_samples, orientation=1)


def flatten_alpha(image: DecodedImage) -> DecodedImage:
    """Composite over white, and drop every extra channel."""
    max_value, samples = image.color_converter.max_value, np.empty_like(image.samples)
    white = 0 if samples.shape[2] == 4 else max_value  # CMYK: no ink
    for rows in split_into_strips(samples):
        alpha = image.extra_samples[rows, :, :1] / np.float32(max_value)
        samples[rows] = (alpha * image.samples[rows] + (1 - alpha) * white).round()
    return replace(image, samples=samples, extra_samples=samples[..., :0], has_alpha=False)
