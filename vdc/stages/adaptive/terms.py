"""The terms whose weighted sum is an adaptive look. They define the meaning of stored weights.

Each term is a sum of curves of single channels, so any weighted sum of them is nine curves: one
from each input channel to each output channel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import compute_luma
from .measurement import LEVEL_FLOOR, Measurement

MIN_SPAN = 0.1  # between the black and white points, which limits the gain of auto levels
KNEE_SHARPNESS = 25.0
DISPLAY_GAMMA, FILM_GAMMA = 2.2, 0.6
LIGHT_FLOOR = 0.003  # linear light; it keeps the slope of the display gamma finite
EXPOSURE_RATE = 0.6  # maps an image's mean to 1 - exp(-rate)
SCORE_RATE = 0.45  # per standard deviation

# Normalizations of the image, from 0 to 1. The first BENT_COUNT also get a midtone bend.
CURVE_COUNT, BENT_COUNT = 9, 6
# The number of terms of each kind, in order. See `compute_terms`.
BLEND_COUNT, PART_COUNT, MIX_COUNT = 5, 2 * (CURVE_COUNT + BENT_COUNT), 3
TERM_COUNT = BLEND_COUNT + PART_COUNT + MIX_COUNT
# The terms whose weights depend on the image's features: the blends toward both auto levels; the
# luma and chroma of the first, straight and bent; its channel mix; and the offset.
ADAPTIVE_TERMS = (1, 2, 6, 15, 21, 30, 36, 37)


def compute_terms(colors: Tensor, packed: Tensor, is_inverted: bool) -> tuple[Tensor, Tensor]:
    """Return the result for zero weights, and the terms.

    `colors` is (images, 3, 1, pixels) in 0..1, and `packed` holds each image's Measurement. The
    results are (images, 3, pixels) and (images, 3, pixels, TERM_COUNT).
    """
    curves = _compute_curves(colors, Measurement.from_packed(packed), is_inverted)
    curves = 1 - curves if is_inverted else curves
    identity, levels = curves[0], curves[1]
    blends = torch.cat([identity[None] - 0.5, curves[1:BLEND_COUNT] - identity])
    limited = _clamp_softly(curves[:BENT_COUNT], 0, 1)
    parts = torch.cat([curves - 0.5, limited * (1 - limited) - 1 / 6])
    luma = compute_luma(parts).expand_as(parts)
    mixes = [curve.roll(1, 1) - curve.roll(2, 1) for curve in (identity, levels)]
    offset = torch.full_like(identity, 0.3)
    terms = torch.cat([blends, luma, parts - luma, torch.stack([*mixes, offset])])
    return identity[:, :, 0], terms[:, :, :, 0].movedim(0, -1)


def _compute_curves(colors: Tensor, image: Measurement, is_inverted: bool) -> Tensor:
    """Return (CURVE_COUNT, images, 3, 1, pixels), each rising with `colors`."""
    min_span = image.span.clamp_min(MIN_SPAN)
    points = _widen_span(image.black, image.white, min_span)
    extremes = _widen_span(image.minimum, image.maximum, min_span)

    def stretch_levels(levels: tuple[Tensor, Tensor], exponent: float = 1) -> Tensor:
        value, start, end = ((each + LEVEL_FLOOR) ** exponent for each in (colors, *levels))
        return (value - start) / (end - start)

    def encode_light(light: Tensor) -> Tensor:
        positive = _clamp_softly(light, 0, 2, sharpness=1 / LIGHT_FLOOR) + LIGHT_FLOOR
        return positive ** (1 / DISPLAY_GAMMA)

    def standardize_colors(mean: Tensor, deviation: Tensor) -> Tensor:
        return (2 * SCORE_RATE * (colors - mean) / (deviation + LEVEL_FLOOR)).sigmoid()

    if is_inverted:  # the transmittance of film is a negative power of the scene's light
        light_levels = 1 - encode_light(1 - stretch_levels(extremes, -DISPLAY_GAMMA / FILM_GAMMA))
    else:
        light_levels = encode_light(stretch_levels(extremes, DISPLAY_GAMMA))
    mean_luma = compute_luma(image.mean)
    curves = [
        colors,
        _clamp_softly(stretch_levels(points), -0.25, 1.4),  # auto levels
        _clamp_softly(stretch_levels(extremes), -0.25, 1.4),
        light_levels,
        1 - (-EXPOSURE_RATE * colors / (mean_luma + LEVEL_FLOOR)).exp(),  # auto exposure
        _clamp_softly(colors / (points[1] + LEVEL_FLOOR), -1, 1.4),  # white patch
        standardize_colors(image.mean, image.deviation),
        standardize_colors(mean_luma, compute_luma(image.deviation)),
        colors - image.mean + 0.5,  # gray world
    ]
    return torch.stack(curves)


def _widen_span(start: Tensor, end: Tensor, min_span: Tensor) -> tuple[Tensor, Tensor]:
    """Widen toward both ends of 0..1, so that stretching keeps a flat image's value."""
    span = end - start
    widening = (min_span - span).relu() / (1 - span).clamp_min(MIN_SPAN)
    return start * (1 - widening), end + widening * (1 - end)


def _clamp_softly(
    values: Tensor, lower: float, upper: float, sharpness: float = KNEE_SHARPNESS
) -> Tensor:
    values = values.clamp(lower - 1, upper + 1)  # huge values would cancel inexactly
    return lower + F.softplus(values - lower, sharpness) - F.softplus(values - upper, sharpness)
