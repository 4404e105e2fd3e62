"""Fits a metered mapping: the response and each pair's gain together, and then the light meter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.color_sample import ColorSample
from ...ops.least_squares import NormalEquations
from .fit import stack_samples
from .metered import (
    BLACK_LEVEL,
    LOG_EXPONENT,
    LOG_SCALE,
    LOG_SLOPES,
    OFFSET,
    READING_COUNT,
    RESPONSE_COLUMN_COUNT,
    SRGB_OFFSET,
    MeteredMapping,
    apply_tone_curves,
    compute_light,
    compute_tone_curves,
)
from .stage import AdaptiveLookStage

DIFFERENCE_STEP = 1e-3
DAMPINGS = (0.0, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
CLIPPED_MARGIN = 0.01


@dataclass(frozen=True)
class MeteredConfig:
    max_pair_count: int = 12  # evenly spaced
    pixel_step: int = 5  # in a ColorSample; coprime with its side
    # Initial values, which are also the prior means.
    film_exponent: float = 3.0
    film_log_scale: float = -4.0
    camera_exponent: float = 2.4
    # Prior standard deviations: of each column of the response, and of the other parameters.
    response_deviations: tuple[float, ...] = (0.7, 5.0, 1.0, 0.02, 0.1, 0.1, *[0.05] * 4)
    shared_black_deviation: float = 0.05
    shared_slope_deviation: float = 0.3
    log_gain_deviation: float = 1.0
    # The likelihood: this many independent values, of this noise, with heavy tails.
    effective_value_count: int = 300
    noise: float = 0.01
    outlier_error: float = 0.05
    max_iteration_count: int = 15
    min_improvement: float = 0.01  # of the cost, in one iteration
    # Most finished photographs reach white, so few pairs must not overrule metering by the peak.
    peak_log_prior: float = 6.0
    min_meter_error: float = 0.05  # as a log gain, as is the next
    gain_margin: float = 1.75  # beyond the examples' range: 2.5 stops


DEFAULT_CONFIG = MeteredConfig()


def fit_metered_look(
    samples: Sequence[ColorSample], is_inverted: bool, config: MeteredConfig = DEFAULT_CONFIG
) -> AdaptiveLookStage:
    """Return the stage, on the CPU."""
    count = min(len(samples), config.max_pair_count)
    samples = [samples[rank * len(samples) // count] for rank in range(count)]
    *images, packed = (each.cpu() for each in stack_samples(samples))
    before, after, weight = (image[:, :, 0, :: config.pixel_step] for image in images)
    mapping = MeteredMapping(is_inverted)
    mapping.response, log_gains = _fit_response(before, after, weight, is_inverted, config)
    mapping.meter_weights = _fit_meter(mapping.measure_light(packed), log_gains, config)
    margins = torch.tensor([-config.gain_margin, config.gain_margin])
    mapping.log_gain_range = torch.stack([*log_gains.aminmax()]) + margins
    mapping.measurement_range = torch.stack([packed.amin(0), packed.mean(0), packed.amax(0)])
    return AdaptiveLookStage(mapping)


def _fit_response(
    before: Tensor, after: Tensor, weight: Tensor, is_inverted: bool, config: MeteredConfig
) -> tuple[Tensor, Tensor]:
    """Return the response and each pair's log gain, for (pairs, channels, pixels) tensors."""
    initial = torch.zeros(3, RESPONSE_COLUMN_COUNT)
    exponent = config.film_exponent if is_inverted else config.camera_exponent
    initial[:, LOG_EXPONENT] = math.log(exponent)
    initial[:, LOG_SCALE] = config.film_log_scale if is_inverted else 0.0
    initial[:, OFFSET] = float(is_inverted)
    slope_count = LOG_SLOPES.stop - LOG_SLOPES.start
    deviations = [
        *(3 * config.response_deviations),
        config.shared_black_deviation,
        *[config.shared_slope_deviation] * slope_count,
        *[config.log_gain_deviation] * len(before),
    ]
    log_lightest = (before.amax((0, 2)) + SRGB_OFFSET).log()
    root_weight = (config.effective_value_count * weight / (3 * weight.sum() + 1e-6)).sqrt()

    def unpack_parameters(scores: Tensor) -> tuple[Tensor, Tensor]:
        """`scores` is (trials, parameters), in prior standard deviations."""
        changes, black, slopes, log_gains = (scores * torch.tensor(deviations)).split(
            [initial.numel(), 1, slope_count, len(before)], 1
        )
        response = initial + changes.unflatten(1, initial.shape)
        response[..., BLACK_LEVEL] += black
        response[..., LOG_SLOPES] += slopes[:, None]
        # Scale and offset are relative to the lightest value, such as the film base. That
        # decouples them from the exponent.
        response[..., OFFSET] *= response[..., LOG_SCALE].exp()
        exponents = response[..., LOG_EXPONENT].exp() * (-1 if is_inverted else 1)
        response[..., LOG_SCALE] -= exponents * log_lightest
        return response, log_gains

    def compute_residuals(scores: Tensor) -> Tensor:
        response, log_gains = unpack_parameters(scores)
        light = compute_light(response[:, None], before, is_inverted)
        curves = compute_tone_curves(response[:, None])
        errors = apply_tone_curves(curves, light * log_gains.exp()[..., None, None]) - after
        # A clipped value only bounds the result.
        errors *= torch.where(errors > 0, after < 1 - CLIPPED_MARGIN, after > CLIPPED_MARGIN)
        errors *= (1 + (errors / config.outlier_error).square()).rsqrt().sqrt()
        return torch.cat([(errors * root_weight / config.noise).flatten(1), scores], 1)

    scores = _minimize_residuals(compute_residuals, len(deviations), config)
    response, log_gains = unpack_parameters(scores[None])
    return response[0], log_gains[0]


def _minimize_residuals(
    compute_residuals: Callable[[Tensor], Tensor], parameter_count: int, config: MeteredConfig
) -> Tensor:
    """Levenberg-Marquardt from zero, for a function of (trials, parameters)."""
    parameters = torch.zeros(parameter_count)
    steps = F.pad(DIFFERENCE_STEP * torch.eye(parameter_count), (0, 0, 1, 0))
    for _ in range(config.max_iteration_count):
        residuals = compute_residuals(parameters + steps).double()
        jacobian = (residuals[1:] - residuals[0]).T / DIFFERENCE_STEP
        equations = NormalEquations.from_samples(jacobian, -residuals[0, :, None])
        updates = [equations.solve(damping=damping)[:, 0].float() for damping in DAMPINGS]
        trials = parameters + torch.stack([torch.zeros_like(parameters), *updates])
        costs = compute_residuals(trials).square().sum(1).nan_to_num(math.inf)
        parameters = trials[costs.argmin()]
        if costs.min() > (1 - config.min_improvement) * costs[0]:
            break
    return parameters


def _fit_meter(readings: Tensor, log_gains: Tensor, config: MeteredConfig) -> Tensor:
    """Average, by posterior probability, the meters that hold the mean of two readings constant.

    Either reading may be a constant, which leaves the exposure partly or wholly alone.
    """
    singles = torch.eye(READING_COUNT + 1, READING_COUNT)
    meters = (singles[:, None] + singles).flatten(0, 1) / 2
    targets = log_gains[:, None] + readings @ meters.T
    centers = targets.quantile(0.5, 0)
    errors = (targets - centers).abs().mean(0) + config.min_meter_error
    log_posteriors = config.peak_log_prior * meters[:, 0] - (len(readings) - 1) * errors.log()
    return log_posteriors.softmax(0) @ torch.cat([-meters, centers[:, None]], 1)
