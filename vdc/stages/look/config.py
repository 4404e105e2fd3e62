"""The constants that steer a look's fitting and selection. None affects a stored look's meaning.

Errors are in units of pixel values. A penalty is a `Candidate.penalty_factor`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .forward import Extrapolation


class TermSearch(NamedTuple):
    penalty: float
    initial_shapes: Mapping[str, tuple[float, ...]]  # the search tries their Cartesian product


_CENTERED = dict.fromkeys(("down", "across", "circular", "square"), (0.0,))
_ANGLES = tuple(index * math.pi / 4 for index in range(4))
# Positional terms have higher penalties, since any image's content has a trend across the frame.
_TERM_SEARCHES = {
    "clarity": TermSearch(1.08, {"radius": (0.004, 0.012, 0.04, 0.12)}),
    "colour clarity": TermSearch(1.1, {"radius": (0.01, 0.04)}),
    "recovery": TermSearch(1.1, {"radius": (0.01, 0.04), "edge": (0.05, 0.15)}),
    "even light": TermSearch(1.1, {"radius": (0.04,)}),
    "division": TermSearch(1.2, {"radius": (0.01, 0.04)}),
    "glow": TermSearch(1.2, {"radius": (0.012, 0.04)}),
    "halation": TermSearch(1.3, {"radius": (0.015,)}),
    "vignette": TermSearch(1.4, _CENTERED),
    "gradient": TermSearch(1.5, {"angle": _ANGLES, "circular": (1.0,)}),
    "tinted vignette": TermSearch(1.8, _CENTERED),
    "tinted gradient": TermSearch(1.8, {"angle": _ANGLES[::2], "circular": (1.0,)}),
    "patches": TermSearch(3.0, {}),
}


@dataclass(frozen=True)
class LookConfig:
    # Sampling
    search_sample_count: int = 2048
    quick_sample_count: int = 4096
    final_sample_count: int = 8192
    search_side_px: int = 256  # of the image that maps are computed from during the search
    max_search_pair_count: int = 4  # each needs its own maps; the final fit uses every pair
    color_balancing: float = 0.8  # 0 samples pixels uniformly, and 1 samples colors uniformly
    min_color_frequency: float = 1 / 2000  # rarer colors are favored no further
    min_clipped_fraction: float = 0.002  # of an example's values, to conclude that it clips

    # Robust regression
    outlier_residual: float = 0.2  # has half the weight, so that an overlay hardly biases the fit
    min_noise: float = 1e-3
    # Residuals up to `rounding_noise` are independent. Larger ones are model error, which
    # neighbors share, so the effective sample count falls.
    rounding_noise: float = 0.003
    effective_sample_count_range: tuple[float, float] = (150, 3000)
    min_clipping_residual: float = 0.004  # above it, a clipped value should not have been clipped
    damping: float = 3e-6  # Marquardt's; it prevents fitting float32 rounding
    convergence_tolerance: float = 0.03  # relative change in the error

    # Priors
    term_variance: float = 0.3
    positional_term_variance: float = 0.02
    # Of the RMS second derivative, along the gray axis and over all colors. Without this prior, a
    # curve oscillates beyond the example's darkest and lightest colors.
    curvature_deviations: tuple[float, float] = (1.0, 2.0)
    endpoint_deviations: tuple[float, float] = (0.03, 0.15)  # of the change in black and in white
    endpoint_shift_scale: float = 0.25  # a linear trend that moves an endpoint this far frees it
    min_trend_variance: float = 0.003  # an example with less variance shows little of the trend
    variance_factor_range: tuple[float, float] = (1e-3, 10.0)  # for a group's evidence updates
    evidence_iteration_count: int = 6

    # Term search
    term_searches: Mapping[str, TermSearch] = field(default_factory=_TERM_SEARCHES.copy)
    max_term_count: int = 5
    target_error: float = 0.002  # little more than 8-bit rounding; the search stops here
    max_search_round_count: int = 3
    resume_error_ratio: float = 1.5  # rejections that raise the error by more start another round
    side_trial_error: float = 0.008  # above it, a new term is fitted on both sides of the LUT
    finalist_count: int = 2
    min_term_gain: float = 0.06  # the fraction of the squared error that a finalist removes
    min_shape_gain: float = 0.02  # the same, for one step of a shape parameter
    # A term is added at this power of its penalty, since it may help only together with the next
    # one. It must then meet the full penalty to stay.
    trial_penalty_exponent: float = 0.4
    positional_error_margin: float = 0.002  # a smaller gain may be a chance trend in the example
    inconsistent_pairs_error: float = 0.1  # with several pairs, penalties double at this error
    min_radius_px: float = 1.2  # anything finer is left to the detail stage
    min_inexact_radius_px: float = 3.6  # the same, if the pairs are not pixel-exact
    min_radius_per_smoothing_sigma: float = 3.0
    division_terms: tuple[str, ...] = ("even light", "division")
    division_trial_error: float = 0.025  # above it, fits that start from a division are tried
    division_abort_ratio: float = 1.5  # of the error without it, after one step
    division_penalty: float = 1.18  # in addition to the term's own

    # Color transform
    extrapolations: tuple[Extrapolation, ...] = ("clip channels", "clip luma", "nearest")
    min_overshoot: float = 0.05  # of `LookFit.measure_overshoot`, to try more than the first
    gamut_widths: tuple[float, ...] = (0.6, 1.0)  # about Rec. 2020, and ProPhoto RGB; 0 is sRGB
    gamut_abort_ratio: float = 1.05  # of the error in sRGB, above which no wider space is tried

    # Smoothing of pairs that are not pixel-exact: (sigma in pixels, penalty)
    smoothing_candidates: tuple[tuple[float, float], ...] = ((1.0, 0.91), (2.5, 0.87))
    tone_block_px: int = 10  # the candidates' residuals are averaged over blocks of this side

    # LUT refinement
    refinement_sizes: tuple[int, ...] = (9, 17, 33)
    refinement_penalty: float = 1.07  # per size
    noisy_refinement_penalty: float = 2.0  # in addition, if the pairs needed smoothing
    min_refinement_gain: float = 0.1  # of the error, to try the next size
    refinement_samples_per_entry: int = 12
    max_refinement_sample_count: int = 200_000
    refinement_iteration_count: int = 6
    refinement_prior_weight: float = 0.3  # in samples

    # Extrapolation error
    unseen_color_fraction: float = 0.3  # of another image, assumed to be unlike the example


DEFAULT_CONFIG = LookConfig()
