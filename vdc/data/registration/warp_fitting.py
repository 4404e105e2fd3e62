"""Fits a polynomial warp to patch displacements, and selects its degree by cross-validation."""

import torch
from torch import Tensor

from ...ops.least_squares import NormalEquations
from ...selection.candidates import Candidate, select_candidate
from .config import RegistrationConfig
from .patch_matching import PatchDisplacements
from .warp import (
    EXPONENTS,
    PROBE_POINTS,
    PolynomialWarp,
    compute_half_size,
    compute_monomials,
    count_monomials,
)

PATCHES_PER_MONOMIAL = 2  # at least
PRIOR_PRECISION = 1e-6  # per square px, of the previous warp at each probe point
CORRELATION_CEILING = 1.05  # a patch's weight is the inverse of its distance from this


def fit_warp(
    warp: PolynomialWarp, displacements: PatchDisplacements, config: RegistrationConfig
) -> PolynomialWarp:
    """Return the correction of `warp`, under which `displacements` were measured."""
    is_matched = displacements.peak_correlations > config.min_patch_correlation
    patch_count = int(is_matched.sum())
    if patch_count < PATCHES_PER_MONOMIAL * count_monomials(1):
        return warp
    problem = _WarpProblem(warp, displacements, is_matched)
    confidence = 1 / (CORRELATION_CEILING - displacements.peak_correlations[is_matched].double())
    candidates, folds, weights = [], torch.randperm(patch_count) % config.fold_count, confidence
    for degree, penalty in config.degree_penalties:
        if patch_count < PATCHES_PER_MONOMIAL * count_monomials(degree):
            break
        for _ in range(config.reweighting_count):  # discounts patches whose content was edited
            fitted = problem.solve(degree, weights)
            errors_px = problem.compute_errors_px(fitted)
            scale_px = 2 * errors_px.median() + config.error_floor_px
            weights = confidence / (1 + (errors_px / scale_px).square())
        held_out_px = [
            problem.compute_errors_px(problem.solve(degree, weights * (folds != fold)))[
                folds == fold
            ]
            for fold in range(config.fold_count)
        ]
        error_px = float(torch.cat(held_out_px).clamp(max=config.max_error_px).mean())
        penalty_factor = penalty**config.degree_penalty_exponent
        candidates.append(Candidate(fitted, error_px + config.error_floor_px, penalty_factor))
    return select_candidate(candidates).value


class _WarpProblem:
    """Weighted least squares in which a patch constrains only the directions across its edges."""

    def __init__(
        self, warp: PolynomialWarp, displacements: PatchDisplacements, is_matched: Tensor
    ) -> None:
        half_size = compute_half_size(displacements.level_size)
        curvatures = displacements.curvatures[is_matched]
        to_level_px = warp.jacobian.pinverse() * half_size  # from the before's frame
        centers = displacements.centers[is_matched]
        self._monomials = compute_monomials(torch.cat([centers, PROBE_POINTS]), len(EXPONENTS))
        self._targets = warp(centers + displacements.shifts_px[is_matched] / half_size)
        self._precisions = to_level_px @ curvatures @ to_level_px.T
        self._traces = curvatures.diagonal(0, 1, 2).sum(1)
        # Where there are no patches, a weak prior keeps the polynomial near the previous warp.
        self._prior_targets = warp(PROBE_POINTS)
        prior_precision = PRIOR_PRECISION * to_level_px @ to_level_px.T
        self._prior_precisions = prior_precision.expand(len(PROBE_POINTS), 2, 2)

    def solve(self, degree: int, weights: Tensor) -> PolynomialWarp:
        design = self._monomials[:, : count_monomials(degree)]
        targets = torch.cat([self._targets, self._prior_targets])
        precisions = torch.cat([self._precisions * weights[:, None, None], self._prior_precisions])
        weighted = (design[:, :, None, None] * precisions[:, None]).flatten(1, 2)  # (n, 2m, 2)
        gram = (design.T @ weighted.flatten(1)).unflatten(1, (-1, 2)).transpose(0, 1).flatten(1)
        moment = (weighted * targets[:, None]).sum((0, 2))[:, None]
        return PolynomialWarp(NormalEquations(gram, moment).solve().view(-1, 2))

    def compute_errors_px(self, warp: PolynomialWarp) -> Tensor:
        """Return each patch's distance from its target, across its edges."""
        design = self._monomials[: len(self._targets), : len(warp.coefficients)]
        offsets = design @ warp.coefficients - self._targets
        squares = (offsets[:, None] * self._precisions * offsets[..., None]).sum((1, 2))
        return (squares / self._traces).sqrt()
