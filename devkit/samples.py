"""Edits of freely licensed photographs, made on the spot. Credits are in starter/README.md.

`python -m devkit.samples DIR` writes them in the layout that `bench quality` reads.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from vdc.ops.color import compute_luma, decode_srgb, encode_srgb
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.filters import gaussian_blur
from vdc.ops.geometry import NormalizedBox, downsample_image, resize_image
from vdc.seeding import fork_rng

Pair = tuple[Tensor, Tensor]


def load_photo(name: str, height: int = 256, width: int = 256) -> Tensor:
    image = ImageOps.fit(Image.fromarray(getattr(skimage.data, name)()), (width, height))
    return pil_to_tensor(image.convert("RGB"))[None] / 255


def change_exposure(image: Tensor, stops: float | Sequence[float]) -> Tensor:
    """Apply one gain, or one for each channel, in linear light. Clip and round to 8 bits."""
    gain = torch.tensor(stops).exp2().view(-1, 1, 1)
    return from_pil(to_pil(encode_srgb(decode_srgb(image) * gain)))


def apply_grade(image: Tensor) -> Tensor:
    """More contrast, teal shadows and warm highlights."""
    curved = torch.lerp(image, image * image * (3 - 2 * image), 0.6)
    return (
        curved + (compute_luma(image) - 0.45) * torch.tensor([0.22, 0.02, -0.22])[:, None, None]
    ).clamp(0, 1)


def apply_preset(image: Tensor) -> Tensor:
    """The grade, with more local contrast before it and a vignette after."""
    height, width = image.shape[2:]
    local_mean = resize_image(
        gaussian_blur(downsample_image(compute_luma(image), 100), 3.0), height, width
    )
    rows, columns = (2 * axis - 1 for axis in NormalizedBox().compute_coordinates(image))
    squared_radius = (rows[:, None] ** 2 + columns**2) / 2
    return apply_grade((image + 0.3 * (compute_luma(image) - local_mean)).clamp(0, 1)) * (
        1 - 0.5 * squared_radius**1.5
    )


def add_rain(image: Tensor) -> Tensor:
    height, width = image.shape[-2:]
    streaks = Image.new("L", (2 * width, 2 * height))
    draw = ImageDraw.Draw(streaks)
    for x, y, length, slant, brightness in torch.rand(height * width // 300, 5).tolist():
        x, y, length = 2 * x * width, 2 * y * height - 20, 20 + 50 * length
        draw.line(
            (x, y, x + length * (0.1 + 0.15 * slant), y + length), int(50 + 110 * brightness), 2
        )
    return (image + gaussian_blur(pil_to_tensor(streaks.reduce(2))[None] / 255, 0.5)).clamp(0, 1)


def draw_outlines(image: Tensor) -> Tensor:
    edges = (
        gaussian_blur(compute_luma(image), 0.7) - gaussian_blur(compute_luma(image), 1.6)
    ).abs()
    return (1 - 12 * edges).clamp(0, 1).expand_as(image)


EDITS: dict[str, Callable[[Tensor], Pair]] = {
    "rain and grade": lambda image: (add_rain(image), apply_grade(image)),
    "rain": lambda image: (add_rain(image), image),
    "noise": lambda image: ((image + 0.08 * torch.randn_like(image)).clamp(0, 1), image),
    "blur": lambda image: (gaussian_blur(image, 2.0), image),
    "outline": lambda image: (image, draw_outlines(image)),
    "grade": lambda image: (image, apply_grade(image)),
}


def create_pair(edit: str, name: str, height: int = 256, width: int = 256) -> Pair:
    """(before, after), in 8 bits."""
    with fork_rng(sum(name.encode())):
        before, after = EDITS[edit](load_photo(name, height, width))
    return before.mul(255).round() / 255, after.mul(255).round() / 255


def write_pairs(directory: Path, size: int = 256) -> None:
    for edit in EDITS:
        for split, names in (("example", ["astronaut"]), ("test", ["coffee", "chelsea"])):
            for index, name in enumerate(names):
                images = create_pair(edit, name, size, size)
                for side, image in zip(("before", "after"), images, strict=True):
                    path = directory / edit / split / side / f"{index}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    to_pil(image).save(path)


if __name__ == "__main__":
    write_pairs(Path(sys.argv[1]))
