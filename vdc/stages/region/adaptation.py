"""Adapts the scores for an object to one image. Every step is continuous in the scores."""

import torch
from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.least_squares import NormalEquations
from .morphology import dilate_mask

LABEL_GAIN = 6.0  # logits per unit of score
SELF_TRAINING_ITERATIONS, SELF_TRAINING_RIDGE, SELF_TRAINING_WEIGHT = 3, 2e-4, 0.9

# An island's peak, relative to the highest: it is dropped below the first, and kept above the last.
ISLAND_PEAK_RANGE = (0.7, 0.9)
ISLAND_SCORE_FRACTION = 0.3  # that a dropped island keeps
CONNECTION_LENGTH = 48  # patches
# The regions of an example form one object if they are connected and avoid the frame's border.
MIN_CONNECTED_FRACTION, MAX_BORDER_FRACTION = 0.9, 0.33


def adapt_object_scores(scores: Tensor, features: Tensor) -> Tensor:
    """Return sharper `scores`, (1, branches, rows, columns), by self-training on `features`.

    A part that is separate from the most certain one, and less certain, is dropped: a passer-by.
    """
    regions = _drop_islands(scores[:, 1:])
    initial = torch.cat([1 - regions.sum(1, keepdim=True), regions], 1)[0].flatten(1).T

    design, adapted = features.flatten(0, 1), initial
    system = NormalEquations.from_samples(design, initial)
    factor = torch.linalg.cholesky(system.regularize(SELF_TRAINING_RIDGE * len(design)))
    for _ in range(SELF_TRAINING_ITERATIONS):
        moment = design.T @ (LABEL_GAIN * adapted).softmax(1)
        weights = torch.cholesky_solve(moment.cpu().double(), factor).float().to(design.device)
        adapted = initial.lerp(design @ weights, SELF_TRAINING_WEIGHT)
    return adapted.T.reshape(scores.shape)


def is_single_object(scores: Tensor) -> bool:
    """Whether the regions in an example's `scores` form one object, unlike a sky or a crowd."""
    union = (scores[:, :1] < 0.5).float()
    density = gaussian_blur(union, 3.0) * union
    seeds = (density == density.amax()).float()
    connected = _reconstruct_mask(seeds, dilate_mask(union, 1)) * union
    border = torch.cat([union[0, 0, 0], union[0, 0, -1], union[0, 0, :, 0], union[0, 0, :, -1]])
    is_connected = connected.sum() > MIN_CONNECTED_FRACTION * union.sum()
    return bool(is_connected & (border.mean() < MAX_BORDER_FRACTION))


def _drop_islands(regions: Tensor) -> Tensor:
    union, (low, high) = regions.sum(1, keepdim=True).clamp_min(1e-3), ISLAND_PEAK_RANGE
    smoothed = gaussian_blur(union, 1.0)
    relative = smoothed / smoothed.amax().clamp_max(1)
    seeds, limit = ((relative - low) / (high - low)).clamp(0, 1), union.clamp_max(1)
    kept = regions * _reconstruct_mask(seeds, limit) / limit
    return kept.lerp(regions, ISLAND_SCORE_FRACTION)


def _reconstruct_mask(seeds: Tensor, limit: Tensor) -> Tensor:
    """Morphological reconstruction: spread `seeds` along paths, never exceeding `limit`."""
    result = seeds.minimum(limit)
    for _ in range(CONNECTION_LENGTH):
        result = dilate_mask(result, 1).minimum(limit)
    return result
