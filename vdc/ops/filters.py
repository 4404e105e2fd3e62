"""Linear filters on images of shape (count, channels, height, width)."""

import math
from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

BAND_SIGMAS_PX = (0.8, 1.6, 3.2, 6.4)
MAX_MATRIX_LENGTH_PER_TAP = 16  # up to which a CPU multiplies by a dense matrix faster


def compute_blur_radius(sigma_px: float) -> int:
    """Return the number of pixels that `gaussian_blur` reads on each side."""
    return math.ceil(2.5 * sigma_px)


def gaussian_blur(image: Tensor, sigma_px: float) -> Tensor:
    """Blur with replicated edges. Unlike kornia's, it accepts tiny images and is fast on a CPU."""
    radius = compute_blur_radius(sigma_px)
    image = F.pad(image, (radius,) * 4, mode="replicate")
    return _convolve_axis(_convolve_axis(image, sigma_px, -2), sigma_px, -1)


def blur_small_maps(maps: Tensor, sigma_px: float) -> Tensor:
    """`gaussian_blur` to rounding, as two matrix products if the sides are short enough.

    That takes 2 operator calls instead of 4 per tap, but spreads a NaN over the whole map.
    """
    max_length = MAX_MATRIX_LENGTH_PER_TAP * (2 * compute_blur_radius(sigma_px) + 1)
    height, width = maps.shape[-2:]
    if max(height, width) > max_length:
        return gaussian_blur(maps, sigma_px)
    rows, columns = (_build_blur_matrix(n, sigma_px, maps.device) for n in (height, width))
    return rows @ maps @ columns.T


@lru_cache(maxsize=128)
def _build_blur_matrix(length: int, sigma_px: float, device: torch.device) -> Tensor:
    radius = compute_blur_radius(sigma_px)
    padded_identity = torch.eye(length)[torch.arange(-radius, length + radius).clamp(0, length - 1)]
    return _convolve_axis(padded_identity, sigma_px, 0).to(device)


def _convolve_axis(image: Tensor, sigma_px: float, axis: int) -> Tensor:
    """Convolve with a Gaussian, which shortens `axis` by twice its radius."""
    radius = compute_blur_radius(sigma_px)
    taps = torch.arange(-radius, radius + 1).div(sigma_px).square().mul(-0.5).softmax(0).tolist()
    length = image.shape[axis] - 2 * radius
    total = image.narrow(axis, 0, length) * taps[0]
    for start, tap in enumerate(taps[1:], 1):
        total.add_(image.narrow(axis, start, length), alpha=tap)
    return total


def masked_blur(image: Tensor, weight: Tensor, sigma_px: float) -> Tensor:
    """Normalized convolution: pixels whose one-channel `weight` is 0 contribute nothing."""
    return gaussian_blur(weight * image, sigma_px) / gaussian_blur(weight, sigma_px).clamp_min(1e-3)


def split_frequency_bands(image: Tensor) -> list[Tensor]:
    """Return 4 difference-of-Gaussians bands, finest first, and the low-pass residual."""
    levels = [image, *(gaussian_blur(image, sigma_px) for sigma_px in BAND_SIGMAS_PX)]
    return [fine - coarse for fine, coarse in pairwise(levels)] + levels[-1:]
