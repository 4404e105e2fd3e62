"""Turns the classifier's coarse scores into masks that follow an image's edges at any size.

A conditional random field moves the boundaries onto color edges at low resolution. A guided filter
then expresses each mask as a local linear function of color, which a tile evaluates on its own
pixels. Every step is continuous in the image, so video does not flicker.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.geometry import downsample_image
from .guided_filter import fit_guided_filter

FIELD_SIDE_PX = 256
SCORE_GAIN = 3.5  # logits per unit of score
NEIGHBOR_DISTANCES_PX = (1, 2, 4, 8, 14, 24)  # 8 neighbors at each
COLOR_SCALE, CHROMA_GAIN = 0.04, 1.5
NEIGHBOR_GAIN = 6.0  # logits
FIELD_ITERATIONS = 5
TEMPERATURE = 1.4
DIFFUSION_COLOR_SCALE, DIFFUSION_ITERATIONS = 0.015, 10
BOUNDARY_SIGMA_PX = 4.0
MIN_CONFIDENCE = 0.05  # of a pixel's own score, relative to one neighbor of equal color
GUIDE_SIGMA_PX, GUIDE_RIDGE = 1.5, 1e-3


def compute_probabilities(image: Tensor, scores: Tensor) -> Tensor:
    """Return (1, branches, height, width), summing to 1, with a mean side of FIELD_SIDE_PX.

    `image` is (1, 3, height, width) in 0..1, and `scores` is (1, branches, rows, columns).
    """
    return _run_mean_field(downsample_image(image, FIELD_SIDE_PX), scores)


def compute_mask_coefficients(image: Tensor, probabilities: Tensor) -> Tensor:
    """Return (branches, 4, height, width): each mask's weights for red, green, blue and 1."""
    guide = downsample_image(image, FIELD_SIDE_PX)
    return fit_guided_filter(guide, probabilities, GUIDE_SIGMA_PX, GUIDE_RIDGE)


def _run_mean_field(image: Tensor, scores: Tensor) -> Tensor:
    """Return probabilities (1, branches, height, width) that agree among similar neighbors."""
    red, green, blue = ((image + 0.01) ** 0.75).split(1, 1)
    chroma = CHROMA_GAIN * torch.cat([red - green, blue - green], 1)
    colors = torch.cat([(red + green + blue) / 3, chroma], 1)
    distances = torch.stack(
        [(x - colors).square_().sum(1) for x in _list_neighbors(colors)]
    ).sqrt_()

    scores = F.interpolate(scores, image.shape[2:], mode="bicubic").clamp_(-0.1, 1.1)
    unary = SCORE_GAIN * _diffuse_scores(scores, distances)
    affinities = (distances / -COLOR_SCALE).softmax(0) * NEIGHBOR_GAIN
    logits = unary
    for _ in range(FIELD_ITERATIONS):
        logits = _add_neighbors(unary, logits.softmax(1), affinities)
    return (logits / TEMPERATURE).softmax(1)


def _diffuse_scores(scores: Tensor, distances: Tensor) -> Tensor:
    """Average `scores` within areas of smooth color, where a boundary would show as a halo.

    Patches next to a boundary mix both sides, so they yield most to their neighbors.
    """
    affinities = (distances / -DIFFUSION_COLOR_SCALE).exp_()
    purity = 2 * gaussian_blur(scores, BOUNDARY_SIGMA_PX).amax(1, keepdim=True) - 1
    confidence = MIN_CONFIDENCE + purity.clamp(0, 1) ** 4
    total, diffused = confidence + affinities.sum(0), scores
    for _ in range(DIFFUSION_ITERATIONS):
        diffused = _add_neighbors(confidence * scores, diffused, affinities) / total
    return diffused


def _add_neighbors(start: Tensor, values: Tensor, affinities: Tensor) -> Tensor:
    """Return `start` plus each pixel's sum of its neighbors' `values`, weighted by `affinities`."""
    total = start.clone()
    for affinity, neighbor in zip(affinities, _list_neighbors(values), strict=True):
        total.addcmul_(affinity, neighbor)
    return total


def _list_neighbors(image: Tensor) -> list[Tensor]:
    """Return shifted views of `image`. Alternate rings are rotated, to cover more directions."""
    margin, (height, width) = max(NEIGHBOR_DISTANCES_PX), image.shape[2:]
    padded, views = F.pad(image, (margin,) * 4, mode="replicate"), []
    for ring, distance in enumerate(NEIGHBOR_DISTANCES_PX):
        for direction in range(8):
            angle = (direction + ring % 2 / 2) * math.pi / 4
            top, left = (margin + round(distance * f(angle)) for f in (math.sin, math.cos))
            views.append(padded[..., top : top + height, left : left + width])
    return views
