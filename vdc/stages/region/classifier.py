"""Scores each patch of an image for each region, by a linear map of the encoder's tokens."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.encoder import CHANNEL_COUNT, EncoderProvider
from ...ops.geometry import get_mean_side
from ...ops.least_squares import NormalEquations
from ...ops.pooling import pool_mean

# Middle layers locate boundaries better than the last one, and transfer better between images.
DEPTHS = (6, 9, 11)
FEATURE_COUNT = len(DEPTHS) * CHANNEL_COUNT + 1
ENCODER_SIDE_PX, MIN_ENCODER_SIDE_PX, MAX_ENLARGEMENT = 728, 224, 2.0
RIDGE = 6e-4
BALANCE_EXPONENT = 0.5  # 0 weighs every token equally, and 1 every region

# Cluster centers of the tokens of varied photographs: what an image may hold beside the example.
PROTOTYPES_PATH = Path(__file__).parents[2] / "models" / "prototypes.safetensors"
PROTOTYPE_WEIGHT = 0.1  # of all prototypes, relative to the example
MAX_PROTOTYPE_SCORE = 0.4  # a prototype that scores more for the regions is left unlabeled
PROTOTYPE_ITERATIONS = 2


class LabeledFeatures(NamedTuple):
    """One image. Its masks and weight span the frame, at any resolution."""

    features: Tensor  # from `compute_features`
    masks: Tensor  # (1, branches, height, width), summing to 1
    weight: Tensor  # (1, 1, height, width)


def compute_features(
    encoder: EncoderProvider, image: Tensor, max_side_px: int = ENCODER_SIDE_PX
) -> Tensor:
    """Return (rows, columns, FEATURE_COUNT): a unit vector for each patch, and a constant 1."""
    side_px = min(max_side_px, max(MIN_ENCODER_SIDE_PX, MAX_ENLARGEMENT * get_mean_side(image)))
    tokens = encoder.encode_image(image, side_px, DEPTHS)[0].movedim(0, -1)
    vectors = F.normalize(tokens.unflatten(2, (len(DEPTHS), -1)), dim=3).flatten(2)
    return F.pad(vectors / len(DEPTHS) ** 0.5, (0, 1), value=1.0)


def compute_scores(weights: Tensor, features: Tensor) -> Tensor:
    """Return (1, branches, rows, columns): each branch's estimated coverage of each patch."""
    return (features @ weights).movedim(2, 0)[None]


@cache
def _load_prototypes() -> Tensor:
    with torch.inference_mode(False):
        return safetensors.torch.load(PROTOTYPES_PATH.read_bytes())["prototypes"].float()


def fit_classifier(images: Sequence[LabeledFeatures]) -> tuple[Tensor, int]:
    """Return the weights (FEATURE_COUNT, branches), and the branch that unfamiliar content gets.

    One example shows few of the things that are not its region. Prototypes unlike the region stand
    for the rest, so that a wall is not taken for sky because it is at the top of the frame.
    """
    features = torch.cat([image.features.flatten(0, 1) for image in images])
    pooled = torch.cat(
        [
            pool_mean(torch.cat([masks, weight], 1)[0], features.shape[:2]).flatten(1).T
            for features, masks, weight in images
        ]
    )
    labels, weight = pooled[:, :-1], pooled[:, -1]
    weight = weight * (labels @ (weight @ labels).clamp_min(1) ** -BALANCE_EXPONENT)
    example = NormalEquations.from_samples(features, labels, weight / weight.sum().clamp_min(1e-6))

    prototypes, precision = _load_prototypes(), torch.full((FEATURE_COUNT,), RIDGE)
    precision[-1] = 1e-6
    weights = example.solve(precision).float()
    default_index = int((prototypes @ weights).argmax(1).mode().values)
    targets = torch.eye(labels.shape[1])[default_index].expand(len(prototypes), -1)
    is_default = torch.ones(len(prototypes), dtype=torch.bool)
    for _ in range(PROTOTYPE_ITERATIONS + 1):
        prototype_weight = is_default * (PROTOTYPE_WEIGHT / len(prototypes))
        prior = NormalEquations.from_samples(prototypes, targets, prototype_weight)
        weights = (example + prior).solve(precision).float()
        is_default = 1 - prototypes @ weights[:, default_index] < MAX_PROTOTYPE_SCORE
    return weights.to(features.device), default_index
