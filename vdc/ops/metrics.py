"""Image quality metrics, for images of shape (count, channels, height, width) in 0..1."""

import math
from dataclasses import dataclass
from statistics import fmean

import kornia.metrics
from torch import Tensor

from ..errors import VDCError
from .geometry import pad_reflected
from .tiling import compute_tiles

SSIM_RADIUS_PX = 5
SSIM_TILE_PX = 512
DIFFERENCE_GAIN = 4


@dataclass(frozen=True)
class Score:
    psnr: float  # dB
    ssim: float
    difference: Tensor  # absolute, times DIFFERENCE_GAIN


def compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    """Return the scalar mean of `values` under a one-channel `weight`."""
    return (values.mean(1, keepdim=True) * weight).sum() / weight.sum().clamp_min(1e-6)


def mse_to_psnr(mse: float) -> float:
    """Return the PSNR in dB, capped at 100 so that equal images give a finite value."""
    return -10 * math.log10(max(mse, 1e-10))


def compute_psnr(image: Tensor, reference: Tensor) -> float:
    return mse_to_psnr((image - reference).float().square().mean().item())


def score_images(images: Tensor, references: Tensor) -> Score:
    """Return means over the batch. `references` holds one image, or one per image."""
    if images.shape[-2:] != references.shape[-2:] or len(references) not in (1, len(images)):
        sizes = [f"{len(x)} of {x.shape[-1]}x{x.shape[-2]}" for x in (images, references)]
        raise VDCError(
            f"image has {sizes[0]} and reference has {sizes[1]}: "
            "give images of one size, with one reference or one each."
        )
    pairs = list(zip(images.split(1), references.expand_as(images).split(1), strict=True))
    return Score(
        fmean(compute_psnr(*pair) for pair in pairs),
        fmean(_compute_ssim(*pair) for pair in pairs),
        (images - references).abs_().mul_(DIFFERENCE_GAIN).clamp_(max=1),
    )


def _compute_ssim(image: Tensor, reference: Tensor) -> float:
    """Return the SSIM (Wang et al. 2004) over every complete 11x11 window."""
    margin = 2 * SSIM_RADIUS_PX
    if min(image.shape[-2:]) <= margin:
        image, reference = (pad_reflected(x, SSIM_RADIUS_PX) for x in (image, reference))
    height, width = (side - margin for side in image.shape[-2:])
    total = 0.0
    for box, _, _ in compute_tiles(height, width, SSIM_TILE_PX, 0):
        box = box._replace(height=box.height + margin, width=box.width + margin)
        tiles = (box.crop(x).float().contiguous() for x in (image, reference))
        total += kornia.metrics.ssim(*tiles, margin + 1, eps=0.0, padding="valid").sum()
    return float(total) / (3 * height * width)
