"""Compares a model's backward pass with finite differences, to detect unsupported patches."""

import torch
from torch import Tensor

from ..errors import MODEL_NAN_HINT, VDCError, require_finite
from ..seeding import fork_rng
from .contexts import estimate_context_scale
from .model import Denoiser

STEP_SIZES = (0.02, 0.1, 0.004, 0.3)  # tried in order, until one gives agreement
SECOND_STEP_FRACTION = 0.7
MAX_ESTIMATE_DISAGREEMENT = 0.4  # relative; above it, rounding or curvature dominates a step size
RELATIVE_TOLERANCE = 0.25
REMEDIATION_HINT = (
    "remove the nodes that patch this model one at a time, or load it without quantization"
)

type Inputs = tuple[Tensor, Tensor]  # (latent, context), or a direction in that space


def check_gradient(
    denoiser: Denoiser, template: Tensor, level: float, null_context: Tensor
) -> None:
    """Raise VDCError if the gradient with respect to the latent or the context is wrong.

    `template` gives the latent's shape, dtype and device. The test is the adjoint identity
    <J v, J v> = <J^T J v, v>, whose sides, unlike a scalar loss, stay far above 16-bit rounding.
    """
    with fork_rng(0):
        x, x_direction = (torch.randn(template.shape).to(template) for _ in range(2))
        scale = estimate_context_scale(null_context)
        noise, context_direction = (scale * torch.randn(null_context.shape) for _ in range(2))
    context = (null_context + 0.3 * noise).to(template)
    for direction in (
        (torch.zeros_like(x), context_direction.to(template)),
        (level * x_direction, torch.zeros_like(context)),
    ):
        _check_direction(denoiser, level, (x, context), direction)


def _check_direction(denoiser: Denoiser, level: float, inputs: Inputs, direction: Inputs) -> None:
    def predict_scaled_noise(step_size: float) -> Tensor:
        x, context = (a + step_size * b for a, b in zip(inputs, direction, strict=True))
        noise = x - denoiser(x, level, [context])[0]
        return require_finite(noise, "the model's output", MODEL_NAN_HINT)

    def estimate_jvp(step_size: float) -> Tensor:
        difference = predict_scaled_noise(step_size) - predict_scaled_noise(-step_size)
        return difference / (2 * step_size)

    ratios = []
    for step_size in STEP_SIZES:
        # The two estimates have independent rounding errors, so their product is unbiased.
        first, second = estimate_jvp(step_size), estimate_jvp(SECOND_STEP_FRACTION * step_size)
        analytic = _project_vjp(denoiser, level, inputs, first, direction)
        if (first - second).norm() < MAX_ESTIMATE_DISAGREEMENT * first.norm():
            ratios.append(analytic / (first * second).sum().item())
            if abs(ratios[-1] - 1) < RELATIVE_TOLERANCE:
                return
    if ratios:
        raise VDCError(
            f"This model's gradient is {ratios[0]:.2f} times the finite-difference estimate, and "
            f"1 ± {RELATIVE_TOLERANCE} is required: {REMEDIATION_HINT}."
        )


def _project_vjp(
    denoiser: Denoiser, level: float, inputs: Inputs, output_gradient: Tensor, direction: Inputs
) -> float:
    """Return <J^T output_gradient, direction>, by a backward pass."""
    try:
        with torch.enable_grad():
            x, context = (tensor.clone().requires_grad_() for tensor in inputs)
            noise = x - denoiser(x, level, [context])[0]
            gradients = torch.autograd.grad(noise, (x, context), output_gradient)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).split(". ")[0]
        raise VDCError(f"This model gives no gradient ({cause}): {REMEDIATION_HINT}.") from error
    products = [(a * b).sum() for a, b in zip(gradients, direction, strict=True)]
    return require_finite(products[0] + products[1], "the model's gradient", MODEL_NAN_HINT).item()
