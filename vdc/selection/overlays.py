"""Selects overlays, and hides the pixels that they cover from every other stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch.nn.functional as F
from torch import Tensor

from ..data.color_sample import ColorSample
from ..data.dataset import PairDataset
from ..ops.pooling import pool_max
from ..stages.base import Stage
from ..stages.overlay.fit import detect_overlays, validate_overlay
from ..stages.overlay.stage import OverlayStage
from ..stages.sequence import StageSequence
from .context import SelectionContext
from .look import fit_inverse_colors

MAX_VALIDATION_PAIRS = 3
MARGIN_PX = 2  # subsampled pixels hidden around an overlay
MIN_OPACITY = 0.01


def select_overlays(
    dataset: PairDataset, primary: Sequence[Stage], context: SelectionContext
) -> list[OverlayStage]:
    """Return the overlays in the first pair's residual of `primary` that other pairs confirm."""
    if dataset.has_mask or not dataset.is_aligned:
        return []
    (first, transform), *others = (
        (pair, StageSequence(primary).build_tile_transform(pair.build_context()))
        for pair in dataset.pairs[: 1 + MAX_VALIDATION_PAIRS]
    )
    fit_inverse = cache(partial(fit_inverse_colors, first.subsampled, context))
    overlays = detect_overlays(
        first,
        transform,
        fit_inverse if primary else lambda: transform,
        context.build_cancel_check(),
        context.config.overlay,
    )
    return [overlay for overlay in overlays if validate_overlay(overlay, others)]


def hide_overlays(dataset: PairDataset, overlays: Sequence[OverlayStage]) -> PairDataset:
    pairs, samples = list(dataset.pairs), dataset.extra_samples
    for overlay in overlays:
        for index, pair in enumerate(pairs):
            opacity = overlay.compute_opacity(pair.subsampled.weight)
            dilated = F.max_pool2d(opacity, 2 * MARGIN_PX + 1, 1, MARGIN_PX)
            pairs[index] = pair.scale_weight(dilated < MIN_OPACITY)
        samples = _hide_in_samples(samples, overlay)
    return replace(dataset, pairs=pairs, extra_samples=samples)


def _hide_in_samples(
    samples: Sequence[ColorSample], overlay: OverlayStage
) -> tuple[ColorSample, ...]:
    @cache
    def compute_visibility(size: tuple[int, int]) -> Tensor:
        weight = samples[0].weight
        opacity = overlay.compute_opacity(weight.new_empty(1, 1, *size))
        return pool_max(opacity, weight.shape[2:]) < MIN_OPACITY

    return tuple(
        replace(sample, weight=sample.weight * compute_visibility(sample.size))
        for sample in samples
    )
