"""Color-line matting: near a boundary, a pixel mixes the colors of the interiors on both sides.

A wide guided filter that reads only those interiors recovers hair beyond the coarse mask.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.geometry import downsample_image
from .guided_filter import fit_guided_filter, regress_masks, stretch_coefficients

GUIDE_SIDE_PX, NARROW_SIGMA_PX, NARROW_RIDGE = 512, 3.0, 1e-3
# The window's statistics are computed at a quarter of the guide's size.
WINDOW_SIDE_PX, WINDOW_SIGMA_PX, WINDOW_RIDGE = 128, 6.0, 1e-4
INTERIOR_SIGMA_PX, INTERIOR_EXPONENT, MIN_WEIGHT = 2.0, 4, 1e-3
LABEL_CONTRAST = 3.0
# The model is used where color explains this much of a mask's variance, and both sides are near.
EXPLAINED_RANGE, MIN_VARIANCE = (0.8, 0.92), 0.007
MIN_CONTRAST, NOISE_MARGIN = 1.05, 3.0  # the margin is in standard deviations of the residual


def compute_object_coefficients(image: Tensor, probabilities: Tensor) -> Tensor:
    """Return (regions, 4, height, width): guided filter coefficients for every branch but 0.

    `probabilities` is (1, branches, height, width), at any size. The color line is used only
    outside the object, since texture inside it would be taken for gaps.
    """
    guide = downsample_image(image, GUIDE_SIDE_PX)
    regions = _resize_maps(probabilities[:, 1:], guide)
    narrow = fit_guided_filter(guide, regions, NARROW_SIGMA_PX, NARROW_RIDGE)
    wide, confidence = _fit_color_line(guide, probabilities)
    weight = confidence * _resize_maps(probabilities[:, :1], confidence)
    weighted = gaussian_blur(torch.cat([wide * weight, weight], 1), 0.7)
    wide, weight = _resize_maps(weighted, guide).split([4, 1], 1)
    return wide.addcmul(narrow, 1 - weight)


def _fit_color_line(guide: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return each region's coefficients, and their confidence in 0..1, at WINDOW_SIDE_PX."""
    labels = ((probabilities - 0.5) * LABEL_CONTRAST + 0.5).clamp(0, 1)
    coarse = downsample_image(labels, WINDOW_SIDE_PX)
    purity = 2 * gaussian_blur(coarse, INTERIOR_SIGMA_PX).amax(1, keepdim=True) - 1
    weight = _resize_maps(purity.clamp_min(0) ** INTERIOR_EXPONENT + MIN_WEIGHT, guide)
    total = gaussian_blur(_resize_maps(weight, coarse), WINDOW_SIGMA_PX)

    def compute_mean(values: Tensor) -> Tensor:
        return gaussian_blur(_resize_maps(values * weight, coarse), WINDOW_SIGMA_PX) / total

    regions = _resize_maps(labels[:, 1:], guide)
    coefficients, covariance = regress_masks(guide, regions, compute_mean, WINDOW_RIDGE)
    variance = compute_mean(regions.square()) - compute_mean(regions).square()
    variance = variance.transpose(0, 1).clamp_min(1e-6)
    explained = (coefficients[:, :3] * covariance).sum(1, keepdim=True)
    low, high = EXPLAINED_RANGE
    confidence = ((explained / variance - low) / (high - low)).clamp(0, 1)
    confidence *= (variance / MIN_VARIANCE).clamp_max(1)
    contrast = MIN_CONTRAST + NOISE_MARGIN * (variance - explained).clamp_min(0).sqrt()
    return stretch_coefficients(coefficients, contrast), confidence


def _resize_maps(maps: Tensor, like: Tensor) -> Tensor:
    is_reduced = like.shape[2] < maps.shape[2]
    return F.interpolate(maps, like.shape[2:], mode="bilinear", antialias=is_reduced)
