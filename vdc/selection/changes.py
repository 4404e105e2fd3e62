"""Measures what the pairs show, whichever stages were learned from them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.pair import ImagePair, SubsampledPair
from ..data.tiles import PairTile, blur_residual
from ..ops.color import compute_luma
from ..ops.filters import gaussian_blur
from ..ops.geometry import downsample_image
from ..stages.base import Stage
from ..stages.grayscale import is_grayscale_conversion
from ..stages.region.guided_filter import regress_masks
from ..stages.region.morphology import erode_mask
from .config import EvaluationConfig

MAX_SAMPLES_PER_PAIR = 20_000
MAX_INVERSION_CORRELATION = -0.5

# New content: edges of the after, in one frequency band, that a local regression on the before
# does not explain. Lengths are in pixels at CONTENT_SIDE_PX.
CONTENT_SIDE_PX, BAND_SIGMAS_PX, WINDOW_SIGMA_PX, WINDOW_RIDGE = 192, (0.7, 2.0), 4.0, 1e-7
MIN_NEW_CONTRAST, MIN_NEW_VARIANCE_FRACTION = 0.005, 0.5


class ToneChange(NamedTuple):
    brightness: float  # of luma in 0..1; 0 if the mean and the median change differ in sign
    is_inverted: bool


def measure_tone_change(pairs: Sequence[SubsampledPair]) -> ToneChange:
    """Compare the luma of the befores and the afters, where they show the edit."""
    statistics = []
    for pair in pairs:
        lumas = compute_luma(torch.cat([pair.before, pair.after])).flatten(1).cpu()
        lumas = lumas[:, pair.weight.flatten().cpu() > 0]
        lumas = lumas[:, :: 1 + lumas.shape[1] // MAX_SAMPLES_PER_PAIR]
        change, correlation = lumas[1] - lumas[0], lumas.corrcoef()[0, 1]
        statistics.append(torch.stack([change.mean(), change.median(), correlation]))
    mean, median, correlation = torch.stack(statistics).nan_to_num().mean(0).tolist()
    brightness = min(mean, median, key=abs) if mean * median > 0 else 0.0
    return ToneChange(brightness, correlation < MAX_INVERSION_CORRELATION)


def differs_only_in_spots(tiles: Sequence[PairTile], config: EvaluationConfig) -> bool:
    """Whether the befores differ from the afters in a few small areas, and nowhere else."""
    differences = [compute_luma(blur_residual(tile).before - tile.after).abs() for tile in tiles]
    difference = torch.cat([each.flatten() for each in differences])
    changed_fraction = (difference > config.max_spot_surround).float().mean()
    is_sparse = changed_fraction < config.max_spot_fraction
    return bool(is_sparse & (difference.amax() > config.min_spot_contrast))


def shows_new_content(pairs: Sequence[ImagePair], stages: Sequence[Stage], min_area: float) -> bool:
    """Whether half the afters have edges that both the before and its result under `stages` lack.

    Reshaping moves edges and drawing adds them, whereas a change of tone only scales them. They
    must cover `min_area` of the frame.
    """
    scalable = [stage for stage in stages if stage.capabilities.updates_image_context]

    def has_new_edges(pair: ImagePair) -> bool:
        results = (pair.transform_subsampled(each).before for each in ([], scalable))  # lazily
        return all(_measure_new_area(pair.subsampled, result) > min_area for result in results)

    return 2 * sum(map(has_new_edges, pairs)) >= len(pairs)


def _measure_new_area(pair: SubsampledPair, result: Tensor) -> float:
    """Return the fraction of the frame whose edges neither `pair.before` nor `result` explains."""
    images = torch.cat([pair.before, result, compute_luma(pair.after)], 1)
    small = downsample_image(images, CONTENT_SIDE_PX)
    fine, coarse = (gaussian_blur(small, sigma_px) for sigma_px in BAND_SIGMAS_PX)
    weight = erode_mask(downsample_image(pair.weight, CONTENT_SIDE_PX), 5)
    *guides, after = ((fine - coarse) * weight).split(3, 1)
    compute_mean = partial(gaussian_blur, sigma_px=WINDOW_SIGMA_PX)
    fits = (regress_masks(guide, after, compute_mean, WINDOW_RIDGE) for guide in guides)
    explained = torch.cat([(x.coefficients[:, :3] * x.covariance).sum(1) for x in fits]).amax(0)
    variance = compute_mean(after.square()) - compute_mean(after).square()
    threshold = (MIN_NEW_VARIANCE_FRACTION * variance).clamp_min(MIN_NEW_CONTRAST**2)
    # Where an object was removed, the after has weaker edges than the result.
    is_added = variance > MIN_NEW_VARIANCE_FRACTION * compute_mean(compute_luma(guides[1]).square())
    return float((is_added & (variance - explained > threshold)).float().mean())


def is_colorization(pairs: Sequence[SubsampledPair]) -> bool:
    """Whether the befores are gray and the afters are not."""
    return is_grayscale_conversion([replace(p, before=p.after, after=p.before) for p in pairs])


def measure_chroma_error(tiles: Sequence[PairTile]) -> float:
    """Return the RMS deviation, across channels, of the befores' difference from the afters."""
    variances = sum(((tile.before - tile.after).var(1) * tile.weight).sum() for tile in tiles)
    return float(variances / max(1e-6, sum(tile.weight.sum() for tile in tiles))) ** 0.5
