"""Erosion and dilation of masks in 0..1, by a square."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_IMPURITY = 0.1  # the most by which a pixel of a mask's interior falls short of 1


def erode_mask(mask: Tensor, margin_px: int = 1) -> Tensor:
    """Return 1 where `mask` is nearly 1 within `margin_px`, and else 0."""
    return (dilate_mask(1 - mask, margin_px) < MAX_IMPURITY).float()


def dilate_mask(mask: Tensor, radius_px: int) -> Tensor:
    """Equivalent to max_pool2d for a non-negative `mask`, and several times faster on a CPU."""
    mask = F.pad(mask, (radius_px,) * 4)
    for axis in (-2, -1):
        length = mask.shape[axis] - 2 * radius_px
        views = (mask.narrow(axis, start, length) for start in range(2 * radius_px + 1))
        mask = reduce(torch.maximum, views)
    return mask
