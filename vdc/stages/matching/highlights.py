"""Keeps clipped highlights neutral and bright when a gain darkens them.

A clipped channel was brighter than it shows, so the gain alone would turn white gray or pink.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...ops.ramp import apply_ramp
from .config import MatchingConfig
from .patches import PatchSet


def estimate_white_lift(targets: Sequence[PatchSet], white: Tensor) -> Tensor:
    """Return the scalar linear light from `white` up to the median of the targets' brighter grays.

    `white`, (3, 1, 1), is the corrected linear light of a clipped pixel.
    """
    minimum = white.amax().clamp_max(1)
    levels = torch.cat([each.stops for each in targets]).amin(1).exp2().sort(descending=True).values
    index = (levels > minimum).sum(0, keepdim=True) // 2
    return (levels[index][0].clamp_max(1) - minimum).clamp_min(0)


def restore_highlights(
    result: Tensor, original: Tensor, white: Tensor, white_lift: Tensor, config: MatchingConfig
) -> Tensor:
    """Raise `result` in place where `original` is clipped. Both are tiles in linear light."""
    original = original.clamp_max(1)
    peak = (original * white.clamp_max(1)).amax(1, keepdim=True)
    shortfall = (peak - result).clamp_min_(0).minimum(white.amax() - white)
    result.addcmul_(apply_ramp(original, config.clipping_ramp), shortfall)
    shoulder_width = (config.shoulder_width * white_lift).clamp(1e-3, 1)
    whiteness = (1 - (1 - original.amin(1, keepdim=True)) / shoulder_width).clamp_min_(0)
    return result.addcmul_(whiteness.square(), white_lift)
