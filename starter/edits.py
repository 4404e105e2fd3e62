"""Generates the edits that train and evaluate the small prompt model.

`python -m starter.edits WALLPAPER_DIRECTORY OUTPUT_DIRECTORY` writes them for train.py.
"""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import adjust_hue

from devkit.incontext import CELL_PX
from vdc.ops.color import compute_luma
from vdc.ops.conversion import to_pil

from . import transforms
from .photos import open_wallpapers, sample_crop

PAIRS_PER_EDIT = 4
# The order fixes which edits a seed draws, and so the benchmark's cases.
SAMPLERS = (
    transforms.sample_tint,
    transforms.sample_hue_rotation,
    transforms.sample_saturation,
    transforms.sample_gamma,
    transforms.sample_haze,
    transforms.sample_duotone,
    transforms.sample_blur,
    transforms.sample_outline,
    transforms.sample_negative,
)
INVERTIBLE_SAMPLERS = {
    transforms.sample_tint,
    transforms.sample_saturation,
    transforms.sample_gamma,
    transforms.sample_haze,
    transforms.sample_blur,
}
SPATIAL_SAMPLERS = {transforms.sample_blur, transforms.sample_outline}


class SyntheticEdit(NamedTuple):
    steps: list[transforms.Transform]
    mask: Tensor | None  # (1, 1, CELL_PX, CELL_PX): 1 where the steps apply
    is_inverse: bool  # the transformed image is the before
    is_spatial: bool  # it depends on position or neighbors, so no color transform equals it

    def create_pair(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return (before, after) for a (1, 3, CELL_PX, CELL_PX) `image` in 0..1."""
        transformed = image
        for transform in self.steps:
            transformed = transform(transformed).clamp(0, 1)
        if self.mask is not None:
            transformed = image.lerp(transformed, self.mask)
        return (transformed, image) if self.is_inverse else (image, transformed)


def sample_edit(rng: random.Random) -> SyntheticEdit:
    samplers = rng.sample(SAMPLERS, rng.choice((1, 1, 2)))
    mask = None
    if rng.random() < 0.2:
        height, width = (rng.randint(CELL_PX // 2, CELL_PX * 7 // 8) for _ in range(2))
        top, left = rng.randint(0, CELL_PX - height), rng.randint(0, CELL_PX - width)
        mask = torch.zeros(1, 1, CELL_PX, CELL_PX)
        mask[..., top : top + height, left : left + width] = 1
    is_inverse = INVERTIBLE_SAMPLERS.issuperset(samplers) and rng.random() < 0.4
    is_spatial = mask is not None or not SPATIAL_SAMPLERS.isdisjoint(samplers)
    return SyntheticEdit([sampler(rng) for sampler in samplers], mask, is_inverse, is_spatial)


@cache
def _load_photos(wallpaper_directory: Path) -> list[Image.Image]:
    wallpapers = [ImageOps.contain(x, (1024, 1024)) for x in open_wallpapers(wallpaper_directory)]
    arrays = (skimage.data.astronaut(), skimage.data.astronaut(), skimage.data.rocket())
    return [photo.convert("RGB") for photo in (*wallpapers, *map(Image.fromarray, arrays))]


def write_edit(wallpaper_directory: Path, output_directory: Path, edit_index: int) -> None:
    rng = random.Random(f"training {edit_index}")
    edit = sample_edit(rng)
    photos = rng.sample(_load_photos(wallpaper_directory), PAIRS_PER_EDIT)
    for pair_index, photo in enumerate(photos):
        crop = sample_crop(rng, photo, 0.2, CELL_PX).rot90(rng.randrange(4), (2, 3))
        # Color augmentation, since a dozen photos cover few hues.
        crop = adjust_hue(crop, rng.uniform(-0.5, 0.5)) if rng.random() < 0.5 else crop
        crop = compute_luma(crop).lerp(crop, rng.uniform(0.8, 1.8)).clamp(0, 1)
        images = dict(zip(("before", "after"), edit.create_pair(crop), strict=True))
        if edit.mask is not None:
            images["mask"] = edit.mask.expand_as(crop)
        for name, image in images.items():
            directory = output_directory / str(edit_index) / name
            directory.mkdir(parents=True, exist_ok=True)
            to_pil(image).save(directory / f"{pair_index}.png", compress_level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wallpaper_directory", type=Path, help="of lomiri-wallpapers-16.04")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--edits", type=int, default=6000, help="the number of edits")
    options = parser.parse_args()
    with ProcessPoolExecutor(initializer=partial(torch.set_num_threads, 1)) as pool:
        write = partial(write_edit, options.wallpaper_directory, options.output_directory)
        list(pool.map(write, range(options.edits), chunksize=20))


if __name__ == "__main__":
    main()
