"""Refines a gain by generalized least squares over the matches' errors of position."""

from torch import Tensor

from ...ops.least_squares import NormalEquations
from .config import RefinementConfig
from .patches import PatchGrid

MIN_VALIDITY = 1e-5


def measure_covariances(patches: PatchGrid, positions: Tensor, config: RefinementConfig) -> Tensor:
    """Return (matches, 3, 3): how the color at each of `positions` varies if it is displaced."""
    offsets = config.displacement_patches * positions.new_tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
    displaced = patches.measure_stops((positions[:, None] + offsets).flatten(0, 1))
    changes = (
        displaced.unflatten(0, (len(positions), -1)) - patches.measure_stops(positions)[:, None]
    )
    return changes.mT @ changes / len(offsets)


def refine_gain(
    stops: Tensor,
    ratios: Tensor,
    covariances: Tensor,
    validity: Tensor,
    weights: Tensor,
    config: RefinementConfig,
) -> Tensor:
    """Return the (3,) location of a Student's t fit to `ratios`, (matches, 3), from `stops`.

    A displaced match errs along its local color gradient, and is still exact across it.
    `validity` is (matches, 3) in 0..1, and `weights` is (matches,).
    """
    channel_variances = (config.tint_noise_stops / (validity + MIN_VALIDITY)).square()
    total = covariances + config.exposure_noise_stops**2 + channel_variances.diag_embed()
    precisions = NormalEquations(total.cpu().double(), ratios).invert()
    ratios, weights, location = (x.cpu().double() for x in (ratios, weights.sqrt(), stops))
    for _ in range(config.iteration_count):
        residuals = (ratios - location)[..., None]
        distances = residuals.mT @ precisions @ residuals
        robustness = (1 + distances / config.outlier_distance) ** -1.5
        weighted = weights[:, None, None] * robustness * precisions
        equations = NormalEquations(weighted.sum(0), (weighted @ residuals).sum(0))
        location = location + equations.solve(config.step_precision)[:, 0]
    return location.float().to(stops.device)
