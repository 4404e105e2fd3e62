"""Measures whether two images show the same content at the same position, under any edit."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ...ops.color import compute_luma
from ...ops.filters import gaussian_blur
from ...ops.geometry import downsample_image, trim_border
from .config import DEFAULT_CONFIG, RegistrationConfig

DESCRIPTOR_SIDES_PX = (24, 48, 96, 192)


def compute_registration_luma(image: Tensor) -> Tensor:
    """Return (1, 1, height, width). Negative channels, outside the sRGB gamut, count as 0."""
    rgb = image[:, :3]
    return compute_luma(rgb.clamp_min(0) if rgb.amin() < 0 else rgb)


def compute_similarity(before: Tensor, after: Tensor) -> float:
    """Return the correlation of two luma images, as a multiple of that of unrelated ones."""
    scores = [0.0]
    for side_px in DESCRIPTOR_SIDES_PX:
        if side_px <= min(*before.shape[2:], *after.shape[2:]):
            products = _compute_descriptors(before, side_px) * _compute_descriptors(after, side_px)
            detail_correlation, activity_correlation = products.sum(1).tolist()
            chance_correlation = 2.4 / side_px + 0.012  # measured on unrelated photographs
            scores.append(max(abs(detail_correlation), activity_correlation) / chance_correlation)
    return max(scores)


def match_by_content(
    befores: Sequence[Tensor], afters: Sequence[Tensor], config: RegistrationConfig = DEFAULT_CONFIG
) -> list[int]:
    """Return the index of each before's after. The given order stays unless it is clearly worse."""
    given_order = list(range(len(befores)))
    if len(befores) == 1:
        return given_order

    def stack_descriptors(images: Sequence[Tensor]) -> Tensor:
        lumas = (compute_registration_luma(downsample_image(image[:, :3])) for image in images)
        return torch.stack([_compute_descriptors(x, DESCRIPTOR_SIDES_PX[-1]) for x in lumas], 1)

    correlations = (stack_descriptors(befores) @ stack_descriptors(afters).mT).abs().amax(0)
    costs = (1 - correlations + config.cost_floor).cpu().numpy()
    rows, order = linear_sum_assignment(costs)
    is_moved = order != rows
    reordered_cost, given_cost = (costs[rows, each][is_moved].sum() for each in (order, rows))
    is_better = reordered_cost < config.max_reordered_cost_ratio * given_cost
    return list(order.tolist()) if is_better else given_order


def _compute_descriptors(luma: Tensor, side_px: int) -> Tensor:
    """Return (2, pixels), each of unit length: the band-pass detail, and its local magnitude."""
    small = F.interpolate(luma, (side_px, side_px), mode="bilinear", antialias=True)
    detail = gaussian_blur(small, 0.6) - gaussian_blur(small, 1.6)
    activity = gaussian_blur(detail.abs(), 0.9)
    mean_activity = gaussian_blur(activity, 3.0)
    scale = mean_activity + 0.3 * activity.mean() + 1e-4
    maps = torch.cat([detail, activity - mean_activity], 1) / scale
    descriptors = trim_border(maps, 2)[0].flatten(1)
    return F.normalize(descriptors - descriptors.mean(1, keepdim=True), eps=1e-3)
