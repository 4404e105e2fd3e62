"""ImageBrush's metrics, on DINOv2-small's class token where the paper uses CLIP and Inception."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from devkit.setup import VIT_NAME
from vdc.incontext.vit import compute_hidden_states


@cache
def _load_vit() -> Any:
    import transformers

    return transformers.AutoModel.from_pretrained(VIT_NAME)


@torch.no_grad()
def _embed_image(image: Tensor) -> Tensor:
    return F.normalize(compute_hidden_states(_load_vit(), image)[:, 0])


def compute_image_similarity(first: Tensor, second: Tensor) -> float:
    return F.cosine_similarity(_embed_image(first), _embed_image(second)).item()


def compute_direction_similarity(
    before: Tensor, after: Tensor, query: Tensor, result: Tensor
) -> float:
    directions = (
        _embed_image(after) - _embed_image(before),
        _embed_image(result) - _embed_image(query),
    )
    return F.cosine_similarity(*directions).item()


def compute_feature_distance(images: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    return compute_frechet_distance(
        *(torch.cat([*map(_embed_image, side)]) for side in (images, references))
    )


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Compare Gaussians fitted to (count, width) rows. A nuclear norm replaces the matrix root."""
    a, b = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (first, second))
    covariance_term = (
        a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    )
    return float((first.mean(0) - second.mean(0)).square().sum() + covariance_term)
