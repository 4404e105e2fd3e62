"""Selects a look's structure: its terms and their shapes, its clipping and its working space."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ...selection.candidates import ERROR_FLOOR, Candidate, select_candidate
from .config import LookConfig
from .gauss_newton import Linearization, LinearSystem, optimize_weights, run_gauss_newton
from .model import LookFit
from .term_scoring import TermFilter, TermScorer
from .terms import Term

COARSE_STEP_SCALE, FINE_STEP_SCALE = 1.0, 0.5


def search_structure(start: LookFit, is_allowed: TermFilter) -> LinearSystem:
    """Add terms greedily, then prune them. Return the system for the selected look's last step.

    A term that is added and then rejected may have concealed a simpler one. If its removal raises
    the error, the search resumes without its type.
    """
    config, current, rejected_names = start.problem.config, Linearization(start), set[str]()

    def is_candidate(term: Term) -> bool:
        return is_allowed(term) and term.name not in rejected_names

    for _ in range(config.max_search_round_count):
        current = extended = _add_terms(current, is_candidate)
        for term in extended.fit.term_weights:
            current = _prune_term(current, term)
        if current is not extended:
            current = _revise_terms(current, is_allowed)
        if current.fit.error <= config.resume_error_ratio * extended.fit.error:
            break
        added_names = {term.name for term in extended.fit.term_weights}
        rejected_names |= added_names - {term.name for term in current.fit.term_weights}
    current = _select_working_space(current)
    variances = current.system.estimate_group_variances()
    return Linearization(replace(current.system.next_fit, group_variances=variances)).system


def fit_division_starts(color_fit: LookFit) -> Iterator[LookFit]:
    """Yield fits that start from a division by the illumination, which no small step reaches."""
    config, identity = color_fit.problem.config, LookFit.from_identity(color_fit.problem)
    for term in _list_initial_terms(config):
        if term.name in config.division_terms and not term.is_post_lut:
            weights = identity.color_weights.new_ones(term.weight_shape)
            fit = optimize_weights(replace(identity, term_weights={term: weights}), 1)
            if fit.error < config.division_abort_ratio * color_fit.error:
                yield optimize_weights(fit, 3)


def _list_initial_terms(config: LookConfig) -> list[Term]:
    """A positional term scores alike on both sides of the LUT, so only one side is listed."""
    terms = [
        Term(name, is_post_lut, tuple(zip(search.initial_shapes, values, strict=True)))
        for name, search in config.term_searches.items()
        for values in product(*search.initial_shapes.values())
        for is_post_lut in (False, True)
    ]
    return [term for term in terms if term.is_post_lut or not term.type.is_positional]


def _add_terms(current: Linearization, is_allowed: TermFilter) -> Linearization:
    config = current.fit.problem.config
    while (
        len(current.fit.term_weights) < config.max_term_count
        and current.fit.error > config.target_error
    ):
        proposal = _propose_term(current, is_allowed)
        if proposal is current.system:
            break
        extended = run_gauss_newton(proposal.next_fit, 3)
        if extended.fit.error > current.fit.error:  # the linear approximation was wrong
            break
        extended = _select_side(extended, proposal.terms[-1])
        current = _revise_terms(_select_extrapolation(extended), is_allowed)
    return current


def _propose_term(current: Linearization, is_allowed: TermFilter) -> LinearSystem:
    """Return the system with the best additional term, or `current.system` if none helps."""
    fit, scorer = current.fit, TermScorer(current.system, is_allowed)
    config = fit.problem.config
    terms = [t for t in _list_initial_terms(config) if is_allowed(t) and t not in fit.term_weights]
    ranking = [
        ((1 - gain) * _compute_penalty(term, fit) ** (2 * config.trial_penalty_exponent), term)
        for term, gain in zip(terms, scorer.compute_gains(terms), strict=True)
        if gain > config.min_term_gain
    ]
    finalists: dict[str, Term] = {}
    for _, term in sorted(ranking, key=lambda entry: entry[0]):
        finalists.setdefault(term.name, term)
    candidates = [Candidate(current.system, current.system.cross_validation_error)]
    for term in list(finalists.values())[: config.finalist_count]:
        term = scorer.optimize_shape(scorer.select_side(term), COARSE_STEP_SCALE)
        if term not in fit.term_weights:
            system = current.build_system(added=term)
            candidates.append(_build_candidate(system, term, config.trial_penalty_exponent))
    return select_candidate(candidates).value


def _select_side(current: Linearization, term: Term) -> Linearization:
    """Refit with `term` on the LUT's other side, since a strong term's linearization misleads."""
    fit, flipped = current.fit, replace(term, is_post_lut=not term.is_post_lut)
    if flipped in fit.term_weights or fit.error < fit.problem.config.side_trial_error:
        return current
    weights = {flipped if each == term else each: value for each, value in fit.term_weights.items()}
    other = run_gauss_newton(replace(fit, term_weights=weights), 3)
    return min(current, other, key=lambda each: each.system.next_fit.error)


def _revise_terms(current: Linearization, is_allowed: TermFilter) -> Linearization:
    """Change each term's shape or side, so that no further term is added to make up for it."""
    for term in current.fit.term_weights:
        scorer = TermScorer(current.build_system(removed=term), is_allowed)
        revised = scorer.optimize_shape(scorer.select_side(term), FINE_STEP_SCALE)
        if revised in current.fit.term_weights:
            continue
        system = current.build_system(term, revised)
        if system.cross_validation_error < current.system.cross_validation_error:
            result = run_gauss_newton(system.next_fit, 3)
            if result.system.next_fit.error <= current.fit.error:
                current = result
    return current


def _prune_term(current: Linearization, term: Term) -> Linearization:
    """Remove `term` unless it meets its full penalty, given the other terms."""
    fit, without = current.fit, current.build_system(removed=term)
    candidates = [
        Candidate(without, without.cross_validation_error),
        _build_candidate(current.system, term),
    ]
    if select_candidate(candidates).value is current.system:
        return current
    result = run_gauss_newton(without.next_fit, 3)
    margin = _get_error_margin(term, fit.problem.config) + ERROR_FLOOR
    max_error = _compute_penalty(term, fit) * (fit.error + margin)
    return result if result.system.next_fit.error <= max_error else current


def _select_extrapolation(current: Linearization) -> Linearization:
    """Select how the pre-LUT terms' result is clipped, if enough samples depend on it."""
    fit, config = current.fit, current.fit.problem.config
    has_pre_lut_term = not all(term.is_post_lut for term in fit.term_weights)
    if not has_pre_lut_term or fit.measure_overshoot() < config.min_overshoot:
        return current
    modes = [mode for mode in config.extrapolations if mode != fit.extrapolation]
    others = [Linearization(replace(fit, extrapolation=mode)) for mode in modes]
    best = min([current, *others], key=lambda each: each.system.cross_validation_error)
    return current if best is current else run_gauss_newton(best.system.next_fit, 2)


def _select_working_space(current: Linearization) -> Linearization:
    """Widen the working space from sRGB, until that clearly raises the error."""
    fit, config, trials = current.fit, current.fit.problem.config, [current]
    max_error = config.gamut_abort_ratio * current.system.cross_validation_error
    for width in config.gamut_widths:
        trials.append(run_gauss_newton(replace(fit, gamut_width=width), 2))
        if trials[-1].system.cross_validation_error > max_error:
            break
    return min(trials, key=lambda each: each.system.cross_validation_error)


def _build_candidate(
    system: LinearSystem, term: Term, penalty_exponent: float = 1.0
) -> Candidate[LinearSystem]:
    """Return `system`, penalized for containing `term`."""
    margin = penalty_exponent * _get_error_margin(term, system.config)
    penalty = _compute_penalty(term, system.linearization.fit) ** penalty_exponent
    return Candidate(system, system.cross_validation_error + margin, penalty)


def _compute_penalty(term: Term, fit: LookFit) -> float:
    """Inconsistent pairs are few independent observations, which any term may fit by chance."""
    config = fit.problem.config
    penalty = config.term_searches[term.name].penalty
    if len(fit.problem.samples.grids) == 1:
        return penalty
    return penalty * (1 + min(1.0, fit.error / config.inconsistent_pairs_error))


def _get_error_margin(term: Term, config: LookConfig) -> float:
    return config.positional_error_margin if term.type.is_positional else 0.0
