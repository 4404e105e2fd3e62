"""Reads image files. The format is identified by content, not by suffix."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from .errors import ImageFileError, UnsupportedImageError
from .formats import bmp, gif, heif, jpeg, png, tiff, webp
from .image import DecodedImage, EncodedImage
from .libraries import import_pyvips, require_libraries
from .metadata.blocks import Metadata

MAX_FILE_GIB = 4
SIGNATURE_LENGTH = 16  # bytes


class Codec(NamedTuple):
    name: str
    signature: bytes  # a regular expression for the start of the file
    decode: Callable[[bytes], DecodedImage]
    encode: Callable[[DecodedImage, int], EncodedImage]  # with the source's own metadata
    read_metadata: Callable[[bytes], Metadata] = lambda _: Metadata()
    decode_reduced: Callable[[bytes, int], DecodedImage] | None = None  # given a minimum side


HEIF_FUNCTIONS = heif.decode_heif, heif.encode_heif, heif.read_metadata
CODECS = (
    Codec(
        "jpeg",
        rb"\xff\xd8\xff",
        jpeg.decode_jpeg,
        jpeg.encode_jpeg,
        jpeg.read_metadata,
        jpeg.decode_jpeg,
    ),
    Codec("png", rb"\x89PNG\r\n\x1a\n", png.decode_png, png.encode_png, png.read_metadata),
    Codec("tiff", rb"II[*+]\0|MM\0[*+]", tiff.decode_tiff, tiff.encode_tiff, tiff.read_metadata),
    Codec("webp", rb"RIFF....WEBP", webp.decode_webp, webp.encode_webp, webp.read_metadata),
    Codec("avif", rb"....ftyp(....){0,8}avif", *HEIF_FUNCTIONS),
    Codec("heic", rb"....ftyp", *HEIF_FUNCTIONS),
    Codec("bmp", rb"BM", bmp.decode_bmp, bmp.encode_bmp),
    Codec("gif", rb"GIF8[79]a", gif.decode_gif, gif.encode_gif),
)


def read_image(path: Path, min_side_px: int | None = None) -> DecodedImage:
    """Decode one file. Raises ImageFileError if it is unreadable, damaged or unsupported.

    With `min_side_px`, a codec that can do so faster reduces the shorter side as far as that.
    """
    require_libraries()
    with translate_errors(path, "cannot be read as an image", "export it again"):
        if not path.is_file():
            raise UnsupportedImageError("is missing or is not a regular file")
        if path.stat().st_size > MAX_FILE_GIB << 30:
            raise UnsupportedImageError(f"exceeds the limit of {MAX_FILE_GIB} GiB: downscale it")
        with path.open("rb") as file:
            codec = find_codec(file.read(SIGNATURE_LENGTH))
        if min_side_px and codec.decode_reduced:
            return codec.decode_reduced(path.read_bytes(), min_side_px)
        return codec.decode(path.read_bytes())


def read_pixels(path: Path) -> Tensor:
    """Return (1, 3 | 4, height, width) float32 sRGB and alpha, clamped to 0..1."""
    return read_image(path).to_pixels().clamp_(0, 1)


def read_reduced_pixels(path: Path, min_side_px: int) -> Tensor:
    """As `read_pixels`, reduced by an integer factor to a shorter side near `min_side_px`."""
    image = read_image(path, min_side_px)
    step = max(1, min(image.size) // min_side_px)
    centers = (slice(step // 2, None, step),) * 2
    samples, extra_samples = image.samples[centers], image.extra_samples[centers]
    return replace(image, samples=samples, extra_samples=extra_samples).to_pixels().clamp_(0, 1)


def find_codec(content: bytes) -> Codec:
    for codec in CODECS:
        if re.match(codec.signature, content, re.DOTALL):
            return codec
    raise ValueError("not JPEG, PNG, TIFF, WebP, HEIF, AVIF, BMP or GIF data")


@contextmanager
def translate_errors(path: Path, failure: str, remediation_hint: str) -> Iterator[None]:
    codec_errors = (ValueError, LookupError, EOFError, SyntaxError, RuntimeError, OverflowError)
    try:
        yield
    except UnsupportedImageError as error:
        raise ImageFileError(path, str(error)) from error
    except (*codec_errors, OSError, struct.error, zlib.error, import_pyvips().Error) as error:
        if isinstance(error, OSError) and error.strerror:
            reason = f"cannot be opened ({error.strerror}): close other programs or allow access"
        else:
            detail = str(error).strip().rpartition("\n")[2].strip()
            reason = f"{failure} ({detail}): {remediation_hint}"
        raise ImageFileError(path, reason) from error
