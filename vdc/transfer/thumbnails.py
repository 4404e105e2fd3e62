"""Converts an image file of any supported format to one that a browser displays."""

import io
from pathlib import Path

from PIL import Image

from ..image_io import read_reduced_pixels
from ..ops.conversion import to_pil

QUALITY = 90


def encode_thumbnail(path: Path, max_side_px: int) -> bytes:
    """Return an upright sRGB WebP with the image's transparency and none of its metadata."""
    image = to_pil(read_reduced_pixels(path, max_side_px))
    image.thumbnail((max_side_px, max_side_px), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=QUALITY, method=0)
    return buffer.getvalue()
