"""Priors on the color transform's outputs, which decide the colors that an example lacks.

Each is a precision matrix over the color weights, linearized at the identity, in CPU float64.
"""

from functools import cache

import torch
from torch import Tensor

from .color_basis import WEIGHT_COUNT, ColorTransform
from .config import LookConfig
from .samples import Samples

CURVATURE_STEP = 0.04  # of the second differences
GRAY_PROBE_COUNT, COLOR_PROBE_COUNT = 64, 1024


def compute_output_precision(samples: Samples, config: LookConfig) -> Tensor:
    gray, color = _compute_curvature_precisions()
    gray_deviation, color_deviation = config.curvature_deviations
    curvature = gray / gray_deviation**2 + color / color_deviation**2
    return curvature + _compute_endpoint_precision(samples, config)


def _compute_endpoint_precision(samples: Samples, config: LookConfig) -> Tensor:
    """Keeps black and white unchanged, unless the linear trend of `samples` moves them far."""
    before, after = samples.before.cpu(), samples.after.cpu()
    endpoints, centered = torch.tensor([0.0, 1.0]), before - before.mean()
    covariance, variance = (centered * after).mean(), centered.square().mean()
    slope = (covariance + config.min_trend_variance) / (variance + config.min_trend_variance)
    shifts = after.mean() + slope * (endpoints - before.mean()) - endpoints
    relaxation = 1 + (shifts / config.endpoint_shift_scale) ** 4
    deviations = torch.tensor(config.endpoint_deviations) * relaxation
    rows = (_compute_identity_jacobian(endpoints.expand(3, -1)) / deviations).flatten(1)
    return rows @ rows.T / 3


@cache
def _compute_curvature_precisions() -> tuple[Tensor, Tensor]:
    """Of the mean squared second derivative: along the gray axis, and over the color cube."""

    def compute_precision(positions: Tensor, directions: Tensor | float) -> Tensor:
        colors = CURVATURE_STEP + (1 - 2 * CURVATURE_STEP) * positions
        lower, center, upper = (
            _compute_identity_jacobian(colors + sign * CURVATURE_STEP * directions).flatten(1)
            for sign in (-1, 0, 1)
        )
        rows = (lower - 2 * center + upper) / CURVATURE_STEP**2
        return rows @ rows.T / rows.shape[1]

    generator = torch.Generator().manual_seed(0)
    positions = torch.rand(3, COLOR_PROBE_COUNT, generator=generator)
    directions = torch.randn(3, COLOR_PROBE_COUNT, generator=generator)
    return (
        compute_precision(torch.linspace(0, 1, GRAY_PROBE_COUNT).expand(3, -1), 1.0),
        compute_precision(positions, directions / directions.abs().amax(0)),
    )


def _compute_identity_jacobian(colors: Tensor) -> Tensor:
    return ColorTransform(torch.zeros(WEIGHT_COUNT), 0).compute_jacobians(colors)[1].double()
