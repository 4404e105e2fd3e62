"""Conversion between tensors and Pillow images."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def to_pil(images: Tensor) -> Image.Image:
    """Return the first image of (count, channels, height, width) in 0..1, in 8 bits."""
    levels = images[0].clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(levels.movedim(0, -1).cpu().numpy())


def from_pil(image: Image.Image) -> Tensor:
    """Return an 8-bit RGB or RGBA image as (1, channels, height, width) in 0..1."""
    return torch.from_numpy(np.array(image)).movedim(-1, 0)[None] / 255
