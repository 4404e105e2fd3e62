"""The guided filter (He et al. 2013): each mask as a local linear function of color."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.filters import gaussian_blur

CONTRAST = 1.1  # makes the filter's faint halos exactly 0 or 1

type LocalMean = Callable[[Tensor], Tensor]  # of (count, channels, height, width)


class LocalRegression(NamedTuple):
    """Tensors are (masks, channels, height, width)."""

    coefficients: Tensor  # each mask's weights for red, green, blue and 1
    covariance: Tensor  # of each mask with red, green and blue


def regress_masks(
    guide: Tensor, masks: Tensor, compute_mean: LocalMean, ridge: float
) -> LocalRegression:
    """Regress `masks`, (1, masks, height, width), on the colors of `guide` in every window."""
    colors, values = guide[0], torch.cat([guide, masks], 1)[0]
    means = compute_mean(values[None])[0]
    covariance = compute_mean(values[:, None] * colors) - means[:, None] * means[:3]
    matrix = covariance[:3] + ridge * torch.eye(3, device=guide.device)[..., None, None]
    # Cramer's rule, since there is one 3x3 system for each pixel.
    cofactors = torch.linalg.cross(matrix.roll(-1, 0), matrix.roll(-2, 0), dim=1)
    slopes = (covariance[3:, None] * cofactors).sum(2) / (matrix[0] * cofactors[0]).sum(0)
    offsets = means[3:, None] - (slopes * means[:3]).sum(1, keepdim=True)
    return LocalRegression(torch.cat([slopes, offsets], 1), covariance[3:])


def fit_guided_filter(guide: Tensor, masks: Tensor, sigma_px: float, ridge: float) -> Tensor:
    """Return coefficients (masks, 4, height, width), averaged over the windows of each pixel."""
    regression = regress_masks(guide, masks, lambda x: gaussian_blur(x, sigma_px), ridge)
    return stretch_coefficients(gaussian_blur(regression.coefficients, sigma_px), CONTRAST)


def stretch_coefficients(coefficients: Tensor, contrast: Tensor | float) -> Tensor:
    """Return coefficients whose masks are `contrast` times as far from 0.5."""
    stretched = coefficients * contrast
    stretched[:, 3:] -= (contrast - 1) / 2
    return stretched


def evaluate_masks(coefficients: Tensor, image: Tensor) -> Tensor:
    """Return (1, masks, height, width) in 0..1, for `coefficients` of the size of `image`."""
    masks = coefficients[:, 3].clone()
    for index in range(3):
        masks.addcmul_(coefficients[:, index], image[:, index].clamp(0, 1))
    return masks.clamp_(0, 1)[None]
