"""BMP, through Pillow, since libvips has no BMP codec."""

import io

import numpy as np
from PIL import BmpImagePlugin, Image

from ..image import DecodedImage, EncodedImage
from ..metadata.blocks import Metadata
from .png import build_png
from .vips import build_decoded_image, check_pixel_count


def decode_bmp(content: bytes) -> DecodedImage:
    # Image.open would apply Pillow's own pixel limit, which is lower than the pack's.
    image = BmpImagePlugin.BmpImageFile(io.BytesIO(content))
    check_pixel_count(*image.size)
    samples = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    return build_decoded_image(content, samples, 3)


def encode_bmp(image: DecodedImage, quality: int) -> EncodedImage:
    if image.has_alpha:  # Pillow writes a header that does not declare alpha
        return EncodedImage(build_png(image), converted_suffix=".png")
    return EncodedImage(write_bmp(image, quality, Metadata()))


def write_bmp(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    """The source is a BMP too."""
    dpi = BmpImagePlugin.BmpImageFile(io.BytesIO(image.content)).info.get("dpi", (96, 96))
    Image.fromarray(image.interleave_samples()).save(file := io.BytesIO(), "BMP", dpi=dpi)
    return file.getvalue()
