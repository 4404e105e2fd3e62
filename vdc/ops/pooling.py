"""Adaptive pooling for every device. On MPS, torch's own needs sizes that divide."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pool_mean(image: Tensor, size: Sequence[int]) -> Tensor:
    """Equivalent to adaptive_avg_pool2d(image, size)."""

    def build_averaging_matrix(length: int, count: int) -> Tensor:
        starts, ends = _compute_windows(length, count, image.device)
        indices = torch.arange(length, device=image.device)
        return ((indices >= starts) & (indices < ends)).to(image.dtype) / (ends - starts)

    rows, columns = map(build_averaging_matrix, image.shape[-2:], size)
    return rows @ image @ columns.T


def pool_max(image: Tensor, size: Sequence[int]) -> Tensor:
    """Equivalent to adaptive_max_pool2d(image, size)."""
    for axis, count in zip((image.ndim - 2, image.ndim - 1), size, strict=True):
        length = image.shape[axis]
        starts, ends = _compute_windows(length, count, image.device)
        indices = (starts + torch.arange(length // count + 2, device=image.device)).minimum(
            ends - 1
        )
        image = image.index_select(axis, indices.flatten()).unflatten(axis, (count, -1))
        image = image.amax(axis + 1)
    return image


def _compute_windows(length: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the start and exclusive end of each of `count` windows, each as (count, 1)."""
    indices = torch.arange(count, device=device)[:, None]
    return indices * length // count, ((indices + 1) * length + count - 1) // count
