"""Color operations. Values are sRGB, nominally 0..1; those outside the gamut are preserved."""

import torch
import torch.nn.functional as F
from torch import Tensor

KMEANS_ITERATIONS = 6


def compute_luma(image: Tensor) -> Tensor:
    """Return the Rec. 601 luma of (..., 3, height, width), with one channel."""
    red, green, blue = image.split(1, dim=-3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def decode_srgb(image: Tensor) -> Tensor:
    """Convert to linear light. The linear segment continues through negative values."""
    decoded = _raise_to_power((image.clamp_min(0) + 0.055) / 1.055, 2.4)
    return torch.where(image > 0.04045, decoded, image / 12.92)


def encode_srgb(linear: Tensor) -> Tensor:
    """The inverse of `decode_srgb`."""
    encoded = 1.055 * _raise_to_power(linear.clamp_min(1e-3), 1 / 2.4) - 0.055
    return torch.where(linear > 0.0031308, encoded, 12.92 * linear)


def compand_negatives(image: Tensor) -> Tensor:
    """Re-encode negative values with the mirrored sRGB curve, on the scale of positive ones.

    The red channel of Adobe RGB's green goes from -5.1 to -0.66.
    """
    return image.where(image >= 0, -encode_srgb(image / -12.92))


def expand_negatives(image: Tensor) -> Tensor:
    """The inverse of `compand_negatives`."""
    return image.where(image >= 0, -12.92 * decode_srgb(-image))


def _raise_to_power(base: Tensor, exponent: float) -> Tensor:
    """For a positive `base`. On a CPU it is several times faster than `torch.pow`."""
    return base.log().mul_(exponent).exp_()


def cluster_colors(colors: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Deterministic k-means of (pixels, 3). Return the centers and each pixel's cluster index."""
    centers = colors.median(0).values[None]
    while len(centers) < cluster_count:
        distances = torch.cdist(colors, centers).amin(1)
        # Farthest-point initialization, at the 98th percentile to ignore outliers.
        index = distances.kthvalue(max(1, round(0.98 * len(colors))), keepdim=True).indices
        centers = torch.cat([centers, colors[index]])
    for _ in range(KMEANS_ITERATIONS):
        members = F.one_hot(torch.cdist(colors, centers).argmin(1), cluster_count).T.to(colors)
        counts = members.sum(1, keepdim=True)
        centers = (members @ colors / counts).where(counts > 0, centers)
    return centers, torch.cdist(colors, centers).argmin(1)
