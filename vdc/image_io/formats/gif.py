"""Single-frame GIF. Results are PNG, since a palette of 256 colors cannot hold an edit."""

from ..errors import UnsupportedImageError
from ..image import DecodedImage, EncodedImage
from .png import build_png
from .vips import MULTIPLE_FRAMES_MESSAGE, decode_vips_image, open_vips_image


def decode_gif(content: bytes) -> DecodedImage:
    image = open_vips_image("gifload", content)
    if image.get_n_pages() > 1:
        raise UnsupportedImageError(MULTIPLE_FRAMES_MESSAGE)
    return decode_vips_image(image, content)


def encode_gif(image: DecodedImage, quality: int) -> EncodedImage:
    return EncodedImage(build_png(image), converted_suffix=".png")
