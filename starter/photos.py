"""The starter's training photos, and their latents. Credits are in starter/README.md."""

import math
import random
from collections.abc import Iterator
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from devkit import paths

WALLPAPER_NAMES = (
    "aitzgorri_by_Aitzol_Berasategi",
    "friends_by_Aitzol_Berasategi",
    "life_by_Aitzol_Berasategi",
    "picosdeeuropa_by_Aitzol_Berasategi",
    "sunset_by_Aitzol_Berasategi",
    "Picture_0B_by_freespace",
    "Picture_1A_by_freespace",
    "seeding_by_Clements_Engelhardt",
    "Wine_by_Jakkub_Mede",
)
SKIMAGE_NAMES = ("astronaut", "rocket", "camera", "brick", "grass", "gravel")
LATENT_SCALE = 0.18215


def open_wallpapers(wallpaper_directory: Path) -> list[Image.Image]:
    return [Image.open(wallpaper_directory / f"{name}.jpg") for name in WALLPAPER_NAMES]


def sample_crop(rng: random.Random, photo: Image.Image, min_scale: float, side_px: int) -> Tensor:
    """Return a (1, 3, side_px, side_px) crop in 0..1, of `min_scale` to 1 of the short side."""
    extent = min(photo.size) * min_scale ** rng.random()
    left, top = (rng.uniform(0, length - extent) for length in photo.size)
    box = (left, top, left + extent, top + extent)
    crop = photo.resize((side_px, side_px), Image.Resampling.LANCZOS, box)
    return pil_to_tensor(crop)[None] / 255


def generate_views(wallpaper_directory: Path) -> Iterator[Image.Image]:
    """Yield each photo at several scales, alternately mirrored: latents cannot be flipped."""
    photos: list[tuple[Image.Image, tuple[int, ...]]]  # with mean side lengths in pixels
    photos = [(photo, (256, 384, 512, 704)) for photo in open_wallpapers(wallpaper_directory)]
    for name in SKIMAGE_NAMES:
        photo = Image.fromarray(getattr(skimage.data, name)())
        photos.append((photo, (256, 320, 384, 448, 512) if photo.mode == "RGB" else (256, 384)))
    for photo, sides_px in photos:
        for index, side_px in enumerate(sides_px):
            scale = side_px / math.sqrt(photo.width * photo.height)
            size = (int(photo.width * scale) // 8 * 8, int(photo.height * scale) // 8 * 8)
            view = photo.convert("RGB").resize(size, Image.Resampling.LANCZOS)
            yield ImageOps.mirror(view) if index % 2 else view


@torch.no_grad()
def load_latents(wallpaper_directory: Path) -> list[Tensor]:
    """Return a (4, height, width) latent for each view, at the UNet's scale. Cached on disk."""
    cache_path = paths.CACHE / "starter-latents.pt"
    if not cache_path.exists():
        import comfy.sd
        import comfy.utils

        vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(paths.VAE))).first_stage_model
        vae.to(memory_format=torch.channels_last)
        latents = []
        for view in generate_views(wallpaper_directory):
            with torch.autocast("cpu", torch.bfloat16):
                latent = vae.encode(pil_to_tensor(view)[None] / 127.5 - 1)[0]
            latents.append(latent.float() * LATENT_SCALE)
        torch.save(latents, cache_path)
    return torch.load(cache_path)
