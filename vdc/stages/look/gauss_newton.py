"""Robust Gauss-Newton steps for a look, and cross-validation in its linear approximation.

Jacobians stay on the samples' device. Weights, priors and normal equations are CPU float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...ops.least_squares import NormalEquations
from .color_basis import GROUP_INDICES, WEIGHT_COUNT
from .config import LookConfig
from .model import PRIOR_VARIANCES, LookFit, compute_robust_error
from .terms import Term

MIN_VARIANCE = 1e-14  # a prior variance that holds an unused weight at 0
STEP_FRACTIONS = (1.0, 0.5, 0.2)
MAX_ERROR_GROWTH = 1.1  # a step that raises the error by more is shortened


class Linearization:
    """The iteratively reweighted least-squares problem for a step from the weights of `fit`."""

    def __init__(self, fit: LookFit) -> None:
        fit.problem.check_cancelled()
        self.fit = fit
        targets, self.row_scale = _weight_residuals(fit)
        jacobians = [
            fit.compute_color_jacobian(),
            *map(fit.compute_term_jacobian, fit.term_weights),
        ]
        # The targets are the last row, so that one product gives the Gram matrix and the moments.
        self.rows = torch.cat([*jacobians, targets[None]]).mul_(self.row_scale)
        self._products = self._multiply_by_fold(self.rows, [self.rows])
        weights = [fit.color_weights, *(each.flatten() for each in fit.term_weights.values())]
        self._weights = torch.cat(weights).cpu().double()

    @cached_property
    def system(self) -> "LinearSystem":
        """The system for the fit's own structure."""
        return self.build_system()

    def build_system(
        self, removed: Term | None = None, added: Term | None = None
    ) -> "LinearSystem":
        """Return the system with one term `removed`, one `added`, or both."""
        fit, weights, designs = self.fit, self._weights, [self.rows[:-1]]
        terms = list(fit.term_weights)
        gram, moment = self._products[:, :-1, :-1], self._products[:, :-1, -1:]
        if added is not None:
            design = self.compute_term_design(added)
            products = self._multiply_by_fold(design, [self.rows, design])
            cross, added_moment, added_gram = products.split([len(weights), 1, len(design)], 2)
            top, bottom = torch.cat([gram, cross.mT], 2), torch.cat([cross, added_gram], 2)
            gram, moment = torch.cat([top, bottom], 1), torch.cat([moment, added_moment], 1)
            weights = torch.cat([weights, weights.new_zeros(len(design))])
            designs, terms = [*designs, design], [*terms, added]
        return LinearSystem(self, designs, gram, moment, weights, terms, removed)

    def compute_term_design(self, term: Term) -> Tensor:
        """Return the rows of the weighted design matrix for `term`, as (weights, 3, samples)."""
        return self.fit.compute_term_jacobian(term).mul_(self.row_scale)

    def _multiply_by_fold(self, left: Tensor, rights: Sequence[Tensor]) -> Tensor:
        """Return the inner products over each fold's samples, as (folds, left rows, right rows)."""
        fold_sizes = self.fit.problem.samples.fold_sizes

        def multiply_rows(right: Tensor) -> Tensor:
            folds = zip(left.split(fold_sizes, 2), right.split(fold_sizes, 2), strict=True)
            return torch.stack([(a.transpose(0, 1) @ b.permute(1, 2, 0)).sum(0) for a, b in folds])

        return torch.cat([multiply_rows(right) for right in rights], 2).cpu().double()


@dataclass(frozen=True)
class LinearSystem:
    """The linear approximation of a look with a given structure."""

    linearization: Linearization
    designs: list[Tensor]  # blocks of rows, each (weights, 3, samples)
    fold_grams: Tensor  # (folds, weights, weights)
    fold_moments: Tensor  # (folds, weights, 1)
    weights: Tensor  # at the point of linearization: the color weights, then each term's
    terms: list[Term]  # including `removed`
    removed: Term | None

    @property
    def config(self) -> LookConfig:
        return self.linearization.fit.problem.config

    @cached_property
    def equations(self) -> NormalEquations:
        return NormalEquations(self.fold_grams.sum(0), self.fold_moments.sum(0))

    @cached_property
    def precision(self) -> Tensor:
        return self._compute_precision(
            self._compute_variances(self.linearization.fit.group_variances)
        )

    @cached_property
    def step(self) -> Tensor:
        return self._solve_step(self.equations, self.precision)

    @cached_property
    def next_fit(self) -> LookFit:
        """The fit after one step, which is shortened if it overshoots."""
        trials = []
        for fraction in STEP_FRACTIONS:
            trials.append(self._build_fit(self.weights + fraction * self.step))
            if trials[-1].error < MAX_ERROR_GROWTH * self.linearization.fit.error:
                break
        return min(trials, key=lambda fit: fit.error)

    @cached_property
    def cross_validation_error(self) -> float:
        """The robust error on each fold, after a step that is fitted to the other folds."""
        fit, row_scale = self.linearization.fit, self.linearization.row_scale
        steps = [
            self._solve_step(self.equations - NormalEquations(gram, moment), self.precision)
            for gram, moment in zip(self.fold_grams, self.fold_moments, strict=True)
        ]
        changes = self.predict_changes(torch.stack(steps)).split(fit.problem.samples.fold_sizes, 2)
        held_out = torch.cat([change[fold] for fold, change in enumerate(changes)], 1) / row_scale
        unclipped = fit.activations.unclipped_output + held_out[None, :, None]
        output = fit.model.clip_output(unclipped, fit.problem.limit)[0, :, 0]
        return compute_robust_error(fit.problem.samples.after - output, self.config)

    def predict_changes(self, steps: Tensor) -> Tensor:
        """Map `steps` (count, weights) to weighted changes of the output (count, 3, samples)."""
        blocks = steps.float().to(self.designs[0].device).split(list(map(len, self.designs)), 1)
        products = [a @ b.flatten(1) for a, b in zip(blocks, self.designs, strict=True)]
        return torch.stack(products).sum(0).view(len(steps), 3, -1)

    def estimate_group_variances(self) -> Tensor:
        """Return each color weight group's prior variance, by MacKay's evidence updates."""
        group_variances = self.linearization.fit.group_variances
        low, high = (PRIOR_VARIANCES * factor for factor in self.config.variance_factor_range)
        for _ in range(self.config.evidence_iteration_count):
            variances = self._compute_variances(group_variances)
            precision = self._compute_precision(variances)
            covariance = self.equations.invert(precision, self.config.damping)
            step = covariance @ (self.equations.moment[:, 0] - precision @ self.weights)
            determined = 1 - covariance.diagonal() / variances.clamp_min(MIN_VARIANCE)
            squared_norms, determined_counts = (
                GROUP_INDICES.bincount(values[:WEIGHT_COUNT])
                for values in ((self.weights + step).square(), determined.clamp(0, 1))
            )
            group_variances = (squared_norms / (determined_counts + 1e-12)).float().clamp(low, high)
        return group_variances

    def _compute_variances(self, group_variances: Tensor) -> Tensor:
        """Return each weight's prior variance, which is 0 for those of `removed`."""
        term_variances = [
            torch.full(term.weight_shape, get_term_variance(term, self.config)).flatten()
            * (term != self.removed)
            for term in self.terms
        ]
        return torch.cat([group_variances[GROUP_INDICES], *term_variances]).double()

    def _compute_precision(self, variances: Tensor) -> Tensor:
        precision = variances.clamp_min(MIN_VARIANCE).reciprocal().diag()
        precision[:WEIGHT_COUNT, :WEIGHT_COUNT] += self.linearization.fit.problem.output_precision
        return precision

    def _solve_step(self, equations: NormalEquations, precision: Tensor) -> Tensor:
        """The prior is on the weights after the step, and so contributes to the moment."""
        moment = equations.moment - precision @ self.weights[:, None]
        return replace(equations, moment=moment).solve(precision, self.config.damping)[:, 0]

    def _build_fit(self, weights: Tensor) -> LookFit:
        fit = self.linearization.fit
        weights = weights.float().to(fit.color_weights.device)
        sizes = [WEIGHT_COUNT, *(term.weight_shape.numel() for term in self.terms)]
        color_weights, *parts = weights.split(sizes)
        term_weights = {
            term: part.view(term.weight_shape)
            for term, part in zip(self.terms, parts, strict=True)
            if term != self.removed
        }
        return replace(fit, color_weights=color_weights, term_weights=term_weights)


def run_gauss_newton(fit: LookFit, max_step_count: int) -> Linearization:
    """Return the last linearization. Its `system.next_fit` has taken the last step."""
    linearization = Linearization(fit)
    for _ in range(max_step_count - 1):
        error, next_fit = linearization.fit.error, linearization.system.next_fit
        if abs(next_fit.error - error) < fit.problem.config.convergence_tolerance * error:
            break
        linearization = Linearization(next_fit)
    return linearization


def optimize_weights(fit: LookFit, max_step_count: int) -> LookFit:
    return run_gauss_newton(fit, max_step_count).system.next_fit


def get_term_variance(term: Term, config: LookConfig) -> float:
    return config.positional_term_variance if term.type.is_positional else config.term_variance


def _weight_residuals(fit: LookFit) -> tuple[Tensor, Tensor]:
    """Return the residuals to fit, and the square roots of their IRLS weights."""
    config, activations = fit.problem.config, fit.activations
    excess = activations.unclipped_output - activations.output
    if any(term.is_post_lut for term in fit.term_weights):
        excess = excess + activations.lut_output - fit.post_lut_pixels.rgb
    excess, magnitudes = excess[0, :, 0], fit.residuals.abs()
    # A clipped value has no gradient, unless its residual shows that it should not be clipped.
    is_misclipped = (excess * fit.residuals < 0) & (magnitudes > config.min_clipping_residual)
    is_active = (excess == 0) | is_misclipped
    unclipped_residuals = fit.problem.samples.after - activations.unclipped_output[0, :, 0]
    targets = unclipped_residuals.where(is_active, fit.residuals)

    mean_magnitude, magnitudes = magnitudes.mean(), targets.abs()
    min_count, max_count = config.effective_sample_count_range
    independence = (config.rounding_noise / mean_magnitude) ** 1.5
    effective_count = (max_count * independence).clamp(min_count, max_count)
    # An L1 loss above the noise level, and a redescending one for outliers.
    noise = mean_magnitude + config.min_noise
    outlier_factor = 1 + (magnitudes / config.outlier_residual).square()
    weights = is_active / (noise * magnitudes.maximum(noise) * outlier_factor)
    return targets, (weights * (effective_count / weights.numel())).sqrt().clamp_min(1e-6)
