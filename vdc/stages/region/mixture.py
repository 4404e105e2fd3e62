"""Recovers where each treatment was applied, by fitting a mixture of simple models to the pairs.

Each component is a linear model of a pixel's color, radial position and surroundings. It is too
rigid to cover two treatments, so its responsibilities are the retoucher's mask. With grade
features, the components also share a nonlinear grade, from which each deviates a little.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.geometry import NormalizedBox
from ...ops.least_squares import NormalEquations
from ...ops.pooling import pool_mean
from ..affine import weigh_clipped
from .morphology import dilate_mask, erode_mask
from .samples import FIRST_HIGHLIGHT_FEATURE, RIGID_FEATURE_COUNT, MixtureSamples, flatten_channels

NOISE_LEVEL = 0.004  # residuals below this are all equally good
PRECISION, GRADE_PRECISION = 1e-6, 2e-7  # per sample, toward the identity
GRADE_COUPLING = 2e-5  # the precision of a component's grade coefficients about their mean
SEED_CELLS_PER_SIDE = 16
SEED_RADIUS = 0.08  # of the frame
SEED_COUNT, SEED_ITERATIONS = 3, 4
SMOOTHING_WEIGHT = 3.0  # of the neighbors' responsibilities, against the log likelihood
BOUNDARY_RADIUS_PX, GRADED_BOUNDARY_RADIUS_PX = 2, 4  # of fractional masks


@dataclass(frozen=True)
class Mixture:
    samples: MixtureSamples
    coefficients: Tensor  # (components, 3, features, 1), of the after minus the before

    @cached_property
    def residuals(self) -> Tensor:
        """(pairs, components, 3, side, side): each component's prediction minus the after."""
        before, after = self.samples.before, self.samples.after
        changes = self.coefficients[..., 0].transpose(0, 1) @ self.samples.design
        changes = changes.unflatten(2, (len(before), *before.shape[2:])).permute(2, 1, 0, 3, 4)
        predictions = (before[:, None] + changes).clamp_(
            after.amin().clamp(max=0), after.amax().clamp(min=1)
        )
        return predictions - after[:, None]

    @cached_property
    def squared_errors(self) -> Tensor:
        """(pairs, components, side, side), in units of NOISE_LEVEL squared."""
        return self.residuals.square().mean(2) / NOISE_LEVEL**2

    @cached_property
    def responsibilities(self) -> Tensor:
        """(pairs, components, side, side): Cauchy likelihoods under a smoothness prior."""
        log_likelihood = -2 * self.squared_errors.log1p() * self.samples.weight
        neighbors = gaussian_blur(log_likelihood, 1.2).softmax(1)
        return (log_likelihood / 2 + SMOOTHING_WEIGHT * gaussian_blur(neighbors, 1.2)).softmax(1)

    @cached_property
    def cost_map(self) -> Tensor:
        """(pairs, 1, side, side): the robust error of the responsible components."""
        costs = self.responsibilities * (1 + self.squared_errors) ** 0.25
        return costs.sum(1, keepdim=True) * self.samples.weight

    @cached_property
    def masks(self) -> Tensor:
        """(pairs, components, side, side), summing to 1. They are fractional only at boundaries."""
        count = len(self.coefficients)
        smoothed = gaussian_blur(self.responsibilities, 0.8)
        hard = (smoothed == smoothed.amax(1, keepdim=True)).float()
        hard = hard / hard.sum(1, keepdim=True)
        is_graded = self.samples.has_grade_features
        radius_px = GRADED_BOUNDARY_RADIUS_PX if is_graded else BOUNDARY_RADIUS_PX
        is_near = dilate_mask(hard, radius_px) > 0
        masks, least = hard, (self.squared_errors * hard).sum(1) * NOISE_LEVEL**2
        basis = torch.eye(count, device=hard.device)[..., None, None]
        for first, second in combinations(range(count), 2):
            start, end = self.residuals[:, first], self.residuals[:, second]
            step, prior = end - start, NOISE_LEVEL**2
            fraction = (prior * hard[:, second] - (start * step).mean(1)) / (
                prior + step.square().mean(1)
            )
            fraction = fraction.clamp(0, 1)[:, None]
            error = (start + fraction * step).square().mean(1)
            is_better = is_near[:, first] & is_near[:, second] & (error < least)
            masks = basis[first].lerp(basis[second], fraction).where(is_better[:, None], masks)
            least = error.where(is_better, least)
        return masks

    @cached_property
    def error_map(self) -> Tensor:
        """(pairs, 1, side, side): the absolute residual of the components blended by `masks`."""
        return (self.residuals * self.masks[:, :, None]).sum(1).abs().mean(1, keepdim=True)

    @cached_property
    def error(self) -> float:
        return self.samples.compute_mean(self.error_map)

    @cached_property
    def evidence(self) -> Tensor:
        """(pairs, 1, side, side) in 0..1: 0 where a second component explains the after as well."""
        errors = gaussian_blur(self.squared_errors * self.samples.weight, 0.8).sort(1).values
        return (1 - (errors[:, :1] + 1) / (errors[:, 1:2] + 1)).square() * self.samples.weight

    def refine_fit(self, iteration_count: int) -> "Mixture":
        """Run expectation-maximization, with iteratively reweighted least squares."""
        mixture = self
        for _ in range(iteration_count):
            weights = mixture.responsibilities**2 / (1 + mixture.squared_errors) ** 0.75
            censoring = weigh_clipped(self.samples.after[:, None], mixture.residuals)
            mixture = fit_components(self.samples, weights[:, :, None] * censoring)
        return mixture

    def select_components(self, indices: Sequence[int]) -> "Mixture":
        return Mixture(self.samples, torch.stack([self.coefficients[index] for index in indices]))

    def add_component(self) -> "Mixture":
        """Return the best mixture whose new component starts in a poorly explained window."""
        cells = (SEED_CELLS_PER_SIDE,) * 2
        # Blending explains a boundary, so a component must not be spent on one.
        interior = erode_mask(self.masks).amax(1, keepdim=True)
        costs = self.cost_map * interior
        cell_costs, trials = pool_mean(costs, cells).cpu(), []
        centers = (torch.arange(SEED_CELLS_PER_SIDE) + 0.5) / SEED_CELLS_PER_SIDE
        rows, columns = NormalizedBox().compute_coordinates(self.cost_map)
        for _ in range(SEED_COUNT):
            pair, _, row, column = map(
                int, torch.unravel_index(cell_costs.argmax(), cell_costs.shape)
            )
            y, x = float(centers[row]), float(centers[column])
            cell_costs[pair, 0] *= torch.hypot(centers[:, None] - y, centers - x) > 2 * SEED_RADIUS
            window = torch.zeros_like(self.cost_map)
            window[pair, 0] = torch.hypot(rows[:, None] - y, columns - x) < SEED_RADIUS
            seed = fit_components(self.samples, (window * costs**4)[:, None])
            grown = Mixture(self.samples, torch.cat([self.coefficients, seed.coefficients]))
            trials.append(grown.refine_fit(SEED_ITERATIONS))
        best = min(trials, key=lambda trial: float((trial.cost_map * interior).sum()))
        return best.refine_fit(SEED_ITERATIONS)


def fit_components(samples: MixtureSamples, weights: Tensor) -> Mixture:
    """Fit one component to each channel of `weights`, (pairs, components, 1 or 3, side, side)."""
    combined = (weights * samples.weight[:, None]).movedim(0, 2).flatten(2)
    totals = combined.sum(2, keepdim=True).clamp_min(1e-12)
    change = flatten_channels(samples.after - samples.before)[..., None]
    systems = [
        NormalEquations.from_samples(samples.design.mT, change, w) for w in combined / totals
    ]
    count, feature_count = len(systems), samples.design.shape[1]
    gram = torch.stack([torch.block_diag(*(x.gram[c] for x in systems)) for c in range(3)])
    joint = NormalEquations(gram, torch.cat([x.moment for x in systems], 1))
    is_grade = torch.arange(feature_count) >= RIGID_FEATURE_COUNT
    precisions = torch.where(is_grade, GRADE_PRECISION, PRECISION).repeat(count, 1)
    # Only a component that brightens can clip. Another would use these to cover a second treatment.
    is_darker = torch.stack([system.moment[:, 0].sum() <= 0 for system in systems])
    precisions[is_darker, FIRST_HIGHLIGHT_FEATURE:RIGID_FEATURE_COUNT] = 1.0
    ridge = precisions.flatten().diag()
    coupling = torch.kron(torch.eye(count) - 1 / count, (GRADE_COUPLING * is_grade).diag())
    coefficients = joint.solve(ridge + coupling).float().unflatten(1, (count, -1)).transpose(0, 1)
    return Mixture(samples, coefficients.to(change.device))
