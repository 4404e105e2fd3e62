"""Scores candidate terms on a linearization, and searches their shapes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...ops.least_squares import NormalEquations
from .gauss_newton import LinearSystem, get_term_variance
from .terms import Term

# A Schur complement amplifies float32 rounding, so it needs more damping than a step does.
SYSTEM_DAMPING_FACTOR, TERM_DAMPING_FACTOR = 10, 30

type TermFilter = Callable[[Term], bool]


class TermScorer:
    """Estimates the training error with one more term, without refitting the others."""

    def __init__(self, system: LinearSystem, is_allowed: TermFilter) -> None:
        self._system, self._is_allowed, self._gains = system, is_allowed, dict[Term, float]()
        damping = SYSTEM_DAMPING_FACTOR * system.config.damping
        self._covariance = system.equations.invert(system.precision, damping)
        design, targets = system.linearization.rows[:-1], system.linearization.rows[-1]
        residuals = targets - system.predict_changes(system.step[None])
        self._rows = torch.cat([design, residuals]).flatten(1)
        self._squared_error = max(float(residuals.square().sum()), 1e-9)

    def compute_gains(self, terms: Sequence[Term]) -> list[float]:
        """Return the fraction of the weighted squared error that each term would remove."""
        linearization = self._system.linearization
        linearization.fit.problem.check_cancelled()
        if new_terms := [term for term in terms if term not in self._gains]:
            designs = [linearization.compute_term_design(term).flatten(1) for term in new_terms]
            grams = torch.cat([(design @ design.T).flatten() for design in designs]).cpu().double()
            products = (torch.cat(designs) @ self._rows.T).cpu().double()
            sizes = [len(design) for design in designs]
            blocks = zip(grams.split([n * n for n in sizes]), products.split(sizes), strict=True)
            for term, (gram, block) in zip(new_terms, blocks, strict=True):
                equations = NormalEquations(gram.view(len(block), -1), block[:, -1:])
                self._gains[term] = self._compute_gain(term, equations, block[:, :-1])
        return [self._gains[term] for term in terms]

    def select_side(self, term: Term) -> Term:
        """Return `term` on the side of the LUT where its gain is higher."""
        sides = [term, replace(term, is_post_lut=not term.is_post_lut)]
        gains = self.compute_gains(sides)
        return sides[gains.index(max(gains))]

    def optimize_shape(self, term: Term, step_scale: float) -> Term:
        """Run one pass of coordinate descent, with `step_scale` times each parameter's step."""
        for index in range(len(term.shape)):
            term = self._optimize_parameter(term, index, step_scale)
        return term

    def _optimize_parameter(self, start: Term, index: int, step_scale: float) -> Term:
        """Step to a local minimum, then try the vertex of the parabola through its neighbors."""
        max_error_ratio = 1 - self._system.config.min_shape_gain

        def shift_term(step_count: float) -> Term | None:
            term = _shift_parameter(start, index, step_count * step_scale)
            return term if term and self._is_allowed(term) else None

        def compute_errors(*step_counts: float) -> list[float]:
            terms = list(map(shift_term, step_counts))
            gains = iter(self.compute_gains([term for term in terms if term]))
            return [1 - next(gains) if term else math.inf for term in terms]

        best = 0.0
        while True:
            lower, error, upper = compute_errors(best - 1, best, best + 1)
            if not min(lower, upper) < max_error_ratio * error or error <= 0:
                break
            best += 1 if upper < lower else -1
        if 0 < (curvature := lower - 2 * error + upper) < math.inf:
            offset = max(-1.0, min(1.0, (lower - upper) / (2 * curvature)))
            is_promising = error - curvature * offset**2 / 2 < max_error_ratio * error
            if is_promising and compute_errors(best + offset)[0] < error:
                best += offset
        return shift_term(best) or start

    def _compute_gain(self, term: Term, equations: NormalEquations, cross: Tensor) -> float:
        """`cross` holds the inner products of the term's design rows with the system's."""
        config = self._system.config
        prior = torch.eye(len(cross)) / get_term_variance(term, config)
        explained = cross @ self._covariance @ cross.T
        weights = equations.solve(prior - explained, TERM_DAMPING_FACTOR * config.damping)
        return float(equations.moment.T @ weights) / self._squared_error


def _shift_parameter(term: Term, index: int, step_count: float) -> Term | None:
    """Move shape parameter `index` by `step_count` steps. Return None beyond its range."""
    key, value = term.shape[index]
    low, high, step = term.type.ranges[key]
    value = value * step**step_count if low > 0 else value + step * step_count
    if not low <= value <= high:
        return None
    return replace(term, shape=(*term.shape[:index], (key, value), *term.shape[index + 1 :]))
