"""DDIM inversion, and two methods that correct its error. Latents are 4-dimensional batches."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..errors import MODEL_NAN_HINT, require_finite
from .contexts import Steering
from .model import Denoiser
from .sampling import integrate_euler

CorrectionMethod = Literal["fixed point", "gradient (paper)"]  # workflows store these values
# Four fixed-point iterations reach float32's rounding error.
DEFAULT_ITERATIONS: dict[CorrectionMethod, int] = {"fixed point": 4, "gradient (paper)": 20}
CORRECTION_LEARNING_RATE = 0.01
ANDERSON_HISTORY_LENGTH = 5


def invert_ddim(
    denoiser: Denoiser, latent: Tensor, levels: Sequence[float], refinement_count: int = 0
) -> Tensor:
    """Return the clean `latent` integrated up to `levels[0]`, under the empty prompt.

    The exact inverse of a step needs the noise prediction at its unknown upper end. Plain inversion
    evaluates it at the lower end's latent, and each refinement is one fixed-point iteration.
    """
    increasing_levels = levels[::-1]

    def predict_noise(x: Tensor, step: int) -> Tensor:
        level, next_level = increasing_levels[step : step + 2]
        step_size = next_level - level
        return _solve_fixed_point(
            lambda noise: _predict_null_noise(denoiser, x + step_size * noise, next_level),
            x * (_compute_scale_ratio(level, next_level) - 1) / step_size,
            refinement_count,
        )

    return integrate_euler(predict_noise, latent, increasing_levels)


def reconstruct_latent(denoiser: Denoiser, inverted: Tensor, levels: Sequence[float]) -> Tensor:
    """Return the latent sampled from `inverted` under the empty prompt."""
    return integrate_euler(
        lambda x, step: _predict_null_noise(denoiser, x, levels[step]), inverted, levels
    )


def invert_for_steering(
    denoiser: Denoiser,
    latent: Tensor,
    steering: Steering,
    correction_iterations: int = 0,
    method: CorrectionMethod = "fixed point",
) -> Tensor:
    """Return the input of `steering.sample`.

    The correction is kept only for the samples whose reconstruction error it lowers.
    """
    levels = steering.levels[1:] if steering.short_inversion else steering.levels
    inverted = invert_ddim(denoiser, latent, levels, steering.inversion_refinements)
    require_finite(inverted, "inversion", MODEL_NAN_HINT)
    if correction_iterations:
        if method == "fixed point":
            corrected = invert_ddim(denoiser, latent, levels, correction_iterations)
        else:
            corrected = _correct_by_gradient(
                denoiser, latent, inverted, levels, correction_iterations
            )
        reconstructions = reconstruct_latent(denoiser, torch.cat([inverted, corrected]), levels)
        residuals = (reconstruction - latent for reconstruction in reconstructions.chunk(2))
        plain_error, corrected_error = (_dot_samples(each, each) for each in residuals)
        inverted = corrected.where(corrected_error < plain_error, inverted)  # False for NaN
    return inverted * _compute_scale_ratio(levels[0], steering.levels[0])


def _compute_scale_ratio(level: float, new_level: float) -> float:
    """Return the factor that moves `x` to `new_level` at a constant DDIM variable."""
    return math.sqrt((1 + new_level**2) / (1 + level**2))


def _correct_by_gradient(
    denoiser: Denoiser, latent: Tensor, inverted: Tensor, levels: Sequence[float], iterations: int
) -> Tensor:
    """VDC's Algorithm 2, which optimizes DDIM's unit-variance variable."""
    scale = _compute_scale_ratio(0, levels[0])
    with torch.enable_grad():
        variable = (inverted / scale).requires_grad_()
        optimizer = torch.optim.AdamW([variable], lr=CORRECTION_LEARNING_RATE)
        for _ in range(iterations):
            residual = reconstruct_latent(denoiser, variable * scale, levels) - latent
            (variable.grad,) = torch.autograd.grad(residual.square().mean(), variable)
            optimizer.step()
    return variable.detach() * scale


def _solve_fixed_point(
    function: Callable[[Tensor], Tensor], initial: Tensor, iterations: int
) -> Tensor:
    """Solve `function(x) = x` for each sample, with Anderson acceleration."""
    estimate = value = function(initial)
    residual = value - initial
    history: list[tuple[Tensor, Tensor]] = []  # (value delta, orthonormalized residual delta)
    for _ in range(iterations):
        new_value = function(estimate)
        new_residual = new_value - estimate
        value_delta, residual_delta = new_value - value, new_residual - residual
        for past_value_delta, past_residual_delta in history:
            projection = _dot_samples(residual_delta, past_residual_delta)
            value_delta = value_delta - projection * past_value_delta
            residual_delta = residual_delta - projection * past_residual_delta
        # The floor prevents the extrapolation of rounding noise after convergence.
        squared_norm = _dot_samples(residual_delta, residual_delta)
        norm = (squared_norm + 1e-12 * _dot_samples(value, value) + 1e-30).sqrt()
        history = [*history, (value_delta / norm, residual_delta / norm)][-ANDERSON_HISTORY_LENGTH:]
        value, residual = new_value, new_residual
        estimate = value - sum(_dot_samples(residual, basis) * delta for delta, basis in history)
    return estimate


def _predict_null_noise(denoiser: Denoiser, x: Tensor, level: float) -> Tensor:
    return (x - denoiser(x, level, [None])[0]) / level


def _dot_samples(first: Tensor, second: Tensor) -> Tensor:
    """Return each sample's inner product, (count, 1, 1, 1)."""
    return (first * second).sum((1, 2, 3), keepdim=True)
