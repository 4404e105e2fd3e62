"""Image file decoding, encoding, color management and metadata. See docs/image-files.md."""

from .errors import ImageFileError, MissingLibraryError
from .export import ExportSettings, encode_image
from .files import read_image, read_pixels, read_reduced_pixels
from .image import DecodedImage, EncodedImage

__all__ = [
    "DecodedImage",
    "EncodedImage",
    "ExportSettings",
    "ImageFileError",
    "MissingLibraryError",
    "encode_image",
    "read_image",
    "read_pixels",
    "read_reduced_pixels",
]
