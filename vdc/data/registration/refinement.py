"""Refines a nearly correct warp by the texture that an edit left unchanged.

Patches follow their strongest edges, so an edit that redraws those, such as with ink outlines,
displaces all of them by about a pixel. Faint texture that still matches is unbiased.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.geometry import NormalizedBox, downsample_image, get_mean_side
from ...ops.least_squares import NormalEquations
from .config import DEFAULT_CONFIG, RegistrationConfig
from .similarity import compute_registration_luma
from .warp import PolynomialWarp, compute_axes, compute_half_size

MAX_SIDE_PX = 640
WINDOW_SIGMA_PX = 3.0  # of the local gain and error
MAX_LOCAL_GAIN = 2.0
ERROR_FLOOR = 1e-5  # mean square; about that of rounding to 8 bits
BORDER_PX = 8  # within which the filters read beyond the frame
MAX_CORRECTION_PX = 5.0  # a longer correction has diverged
DAMPING = 1e-6


def refine_registration(
    warp: PolynomialWarp,
    before: Tensor,
    after: Tensor,
    check_cancelled: Callable[[], None],
    config: RegistrationConfig = DEFAULT_CONFIG,
) -> PolynomialWarp:
    """Correct the affine part of `warp` by Gauss-Newton steps (Lucas and Kanade 1981)."""
    scale = warp.compute_scale(before.shape[2:], after.shape[2:])
    reduction = min(MAX_SIDE_PX / get_mean_side(after), scale, 1.0)
    before, after = (
        compute_registration_luma(downsample_image(image[:, :3], factor * get_mean_side(image)))
        for image, factor in ((before, reduction / scale), (after, reduction))
    )
    fixed, (height, width) = _filter_detail(after), after.shape[2:]
    fixed_energy = gaussian_blur(fixed.square(), WINDOW_SIGMA_PX) + 1e-7
    rows, columns = compute_axes(NormalizedBox(), fixed)
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    monomials = torch.stack([torch.ones_like(x), x, y], -1)
    is_interior = (x.abs() < 1 - 2 * BORDER_PX / width) & (y.abs() < 1 - 2 * BORDER_PX / height)
    refined = warp
    for _ in range(config.refinement_step_count):
        check_cancelled()
        grid = refined.compute_grid(rows, columns)
        moving = _filter_detail(F.grid_sample(before, grid[None], "bicubic", "border", False))
        gain = gaussian_blur(moving * fixed, WINDOW_SIGMA_PX) / fixed_energy
        predicted = gain.clamp(-MAX_LOCAL_GAIN, MAX_LOCAL_GAIN) * fixed
        residual = moving - predicted
        local_error = gaussian_blur(residual.square(), WINDOW_SIGMA_PX)[0, 0] + ERROR_FLOOR
        weight = (ERROR_FLOOR / local_error) ** config.refinement_weight_exponent
        weight *= is_interior & (grid.abs() < 1).all(-1)
        gradient = torch.stack(torch.gradient(predicted[0, 0])[::-1], -1)  # per px
        design = (monomials[..., None] * gradient[..., None, :]).reshape(-1, 6)
        equations = NormalEquations.from_samples(design, residual.reshape(-1, 1), weight.flatten())
        step = equations.solve(1e-20, DAMPING).view(3, 2) / compute_half_size((height, width))
        coefficients = refined.coefficients.clone()
        coefficients[:3] -= step @ refined.jacobian
        refined = PolynomialWarp(coefficients)
        if not refined.compute_distance_px(warp, before.shape[2:]) < MAX_CORRECTION_PX:
            return warp
    return refined


def _filter_detail(luma: Tensor) -> Tensor:
    return gaussian_blur(luma, 0.7) - gaussian_blur(luma, 2.0)
