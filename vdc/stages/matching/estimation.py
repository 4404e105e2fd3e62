"""Estimates the gain between two images from the patches that show the same things.

Weights are soft, so that similar frames get similar gains.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import encode_srgb
from ...ops.ramp import apply_ramp
from .config import EstimationConfig
from .patches import PatchGrid, PatchSet
from .refinement import measure_covariances, refine_gain

EPSILON = 1e-9


class GainEstimate(NamedTuple):
    stops: Tensor  # (3,): the target's light over the image's
    evidence: Tensor  # scalar, from 0: that both show one scene


def estimate_gain(
    targets: Sequence[PatchSet], patches: PatchGrid, config: EstimationConfig
) -> GainEstimate:
    """Return the gain from `patches` to those of `targets` that share their scene."""
    estimates = [_estimate_pair(target, patches, config) for target in targets]
    stops, evidence = (torch.stack(values) for values in zip(*estimates, strict=True))
    weights = (config.evidence_exponent * (evidence + EPSILON).log()).softmax(0)
    return GainEstimate(weights @ stops, evidence.amax())


def _estimate_pair(target: PatchSet, patches: PatchGrid, config: EstimationConfig) -> GainEstimate:
    """Start from the match that most others agree with, then reweight iteratively."""
    weights, target_stops, positions = _match_patches(target, patches, config)
    image_stops = patches.measure_stops(positions)
    ratios = target_stops - image_stops
    validity = _compute_validity(target_stops, config) * _compute_validity(image_stops, config)
    valid_weights = weights * validity.mean(1)
    support = _compute_agreement(ratios - ratios[:, None], validity, config) @ valid_weights
    stops = ratios[support.argmax(0, keepdim=True)][0]
    for _ in range(config.iteration_count):
        inliers = (weights * _compute_agreement(ratios - stops, validity, config))[:, None]
        stops = _average_channels(ratios, inliers * validity, config)

    # Sky or pavement matches between any two scenes. One gain for many tones does not.
    inliers = valid_weights * _compute_agreement(ratios - stops, validity, config)
    channel_weights = inliers[:, None] * validity
    deviations = target_stops - _average_channels(target_stops, channel_weights, config)
    variance = (channel_weights * deviations.square()).sum() / (channel_weights.sum() + EPSILON)
    overlap = weights.sum() / config.typical_match_weight
    evidence = inliers.sum() * variance.sqrt() * overlap.square()

    covariances = measure_covariances(patches, positions, config.refinement)
    stops = refine_gain(stops, ratios, covariances, validity, weights, config.refinement)
    return GainEstimate(stops, evidence)


def _match_patches(
    target: PatchSet, patches: PatchGrid, config: EstimationConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the soft mutual nearest neighbors' weights, target stops and image positions."""
    similarities = F.normalize(target.descriptors.float()) @ patches.descriptors.T
    logits = similarities / config.temperature
    mutual = logits.softmax(0) * logits.softmax(1)
    weights = (mutual * apply_ramp(similarities, config.similarity_ramp)).flatten()
    weights, indices = weights.topk(min(config.match_count, len(weights)))
    target_indices, image_indices = indices // logits.shape[1], indices % logits.shape[1]

    # The two grids are offset by up to half a patch, which would bias every ratio on a gradient.
    offsets = patches.positions - patches.positions[image_indices, None]
    locality = offsets.square().sum(2) / (2 * config.localization_sigma_patches**2)
    local_logits = similarities[target_indices] / config.localization_temperature - locality
    positions = local_logits.softmax(1) @ patches.positions
    return weights, target.stops[target_indices], positions


def _compute_validity(stops: Tensor, config: EstimationConfig) -> Tensor:
    levels = encode_srgb(stops.exp2())
    return apply_ramp(levels, config.clipping_ramp) * apply_ramp(levels, config.shadow_ramp)


def _compute_agreement(residuals: Tensor, validity: Tensor, config: EstimationConfig) -> Tensor:
    """Return a heavy-tailed kernel in 0..1 of `residuals`, (..., matches, 3) in stops.

    Shading moves a patch's exposure more than its tint, so the two have separate scales.
    """
    exposure = (validity * residuals).sum(-1) / (validity.sum(-1) + EPSILON)
    tint = (residuals - exposure[..., None]) / config.tint_scale_stops
    distance = (exposure / config.exposure_scale_stops).square() + (validity * tint**2).sum(-1)
    return (1 + distance) ** -3


def _average_channels(values: Tensor, weights: Tensor, config: EstimationConfig) -> Tensor:
    """Return the (3,) weighted means of `values`, (matches, 3)."""
    sums, totals = (weights * values).sum(0), weights.sum(0)
    neutral_weight = config.neutral_fraction * totals.sum() + EPSILON
    neutral = sums.sum() / (totals.sum() + EPSILON)
    return (sums + neutral_weight * neutral) / (totals + neutral_weight)
