"""Infers a look's white level and clipping from its example, and brings that into the gamut."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...data.pair import SubsampledPair
from ...ops.metrics import compute_weighted_mean
from .config import LookConfig
from .forward import ClipMode, clip_pixels, compute_limit
from .gamut import compress_gamut, compute_compression, is_high_dynamic_range

MIN_CLIPPED_VALUE = 0.998
CLIPPING_MARGIN = 0.03  # a value this close to 1 in the before is no evidence of clipping
RANGE_TOLERANCE = 0.01


def compress_pairs(pairs: Sequence[SubsampledPair]) -> list[SubsampledPair]:
    """Return `pairs` as the forward model sees them: compressed by the before's amount."""

    def compress_pair(pair: SubsampledPair) -> SubsampledPair:
        image, compression = pair.downsampled_image, compute_compression(pair.before)
        return replace(
            pair,
            before=compress_gamut(pair.before, compression),
            after=compress_gamut(pair.after, compression),
            downsampled_image=compress_gamut(image, compute_compression(image)),
        )

    return [compress_pair(pair) if pair.before.amin() < 0 else pair for pair in pairs]


def measure_white_level(pairs: Sequence[SubsampledPair]) -> float:
    """Return the largest value of the befores with a high dynamic range, or 1 if there is none."""
    befores = (_hide_unweighted(pair.before, pair) for pair in pairs)
    return max((float(x.amax()) for x in befores if is_high_dynamic_range(x)), default=1.0)


def list_clip_modes(
    pairs: Sequence[SubsampledPair], white_level: float, config: LookConfig
) -> list[ClipMode]:
    """Return the modes that are consistent with `pairs`, which `compress_pairs` returned."""
    if any(is_high_dynamic_range(_hide_unweighted(pair.after, pair)) for pair in pairs):
        return ["never"]
    clipped_fraction = max(map(_measure_clipped_fraction, pairs))
    mode: ClipMode = "unless the picture goes beyond"
    if clipped_fraction > config.min_clipped_fraction:
        mode = "always"
    # An edit in a wide gamut may move colors out of sRGB, which any clipping would prevent.
    excess_fraction = max(_measure_excess_fraction(pair, mode, white_level) for pair in pairs)
    return [mode, "never"] if excess_fraction > config.min_clipped_fraction else [mode]


def _hide_unweighted(image: Tensor, pair: SubsampledPair) -> Tensor:
    return image * pair.weight.sign()


def _measure_clipped_fraction(pair: SubsampledPair) -> float:
    is_white = (pair.after - 1).abs() < 1 - MIN_CLIPPED_VALUE
    is_clipped = is_white & ((pair.before - 1).abs() > CLIPPING_MARGIN)
    return float(compute_weighted_mean(is_clipped.float(), pair.weight))


def _measure_excess_fraction(pair: SubsampledPair, mode: ClipMode, white_level: float) -> float:
    """Return the fraction of the after's values that `mode` cannot produce."""
    clipped = clip_pixels(pair.after, compute_limit(pair.before, mode, white_level))
    is_excess = (pair.after - clipped).abs() > RANGE_TOLERANCE
    return float(compute_weighted_mean(is_excess.float(), pair.weight))
