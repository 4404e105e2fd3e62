"""Chooses the number of treatments in a pair, and labels its pixels with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...data.pair import SubsampledPair
from ...ops.metrics import compute_weighted_mean
from ...progress import CancelCheck
from ...selection.candidates import ERROR_FLOOR
from .mixture import NOISE_LEVEL, Mixture, fit_components
from .morphology import erode_mask
from .samples import MixtureSamples

GRADED_TRIAL_ITERATIONS, GRADED_ITERATIONS = 2, 5


@dataclass(frozen=True)
class RecoveryConfig:
    max_component_count: int = 4
    # One component's error over the mixture's, for each further component. An edit that varies
    # continuously, such as dehazing, gains less than this from each.
    min_error_ratio: float = 4.0
    max_error: float = 0.008  # mean absolute; a higher one means that the edit is not piecewise
    max_interior_error: float = 0.02  # of one component; a higher one covers new content
    # A component is kept if it has an interior, as a fraction of the frame, on which the others
    # have this many times its error. The band where two treatments blend has neither.
    min_interior_fraction: float = 0.001
    min_distinctness: float = 1.4
    min_cooccurrence: float = 0.4  # with less, the components divide the pairs, not their frames

    # A look can reproduce any treatments whose colors do not overlap. It is charged this fraction
    # of the error of one smooth grade for the abrupt LUT that this takes, up to a total error.
    irregularity_fraction: float = 0.2
    max_charged_error: float = 0.002
    # The search ends early if two rigid components have this many times the look's error.
    max_initial_error_ratio: float = 3.0
    min_graded_look_error: float = 0.0008  # a closer look leaves a graded mixture nothing to gain

    # Components that share a grade fit anything better, so they need more evidence. Gains are
    # ratios of RMS errors.
    min_solidity: float = 0.25  # the share of a component's area that is interior
    min_conflict_gain: float = 2.4  # on the smallest component, over the look and one grade
    min_added_gain: float = 4.0  # likewise, of a third or later component over the others
    # Where the colors hardly conflict, lower gains suffice for a nearly exact fit with a sharp
    # boundary, which a continuous edit lacks.
    max_exact_error: float = 0.0025
    max_boundary_softness: float = 0.1
    min_exact_look_gain: float = 1.2
    min_exact_grade_gain: float = 1.8


class RegionLabels(NamedTuple):
    """One pair's masks, which span its frame."""

    masks: Tensor  # (1, branches, height, width), summing to 1
    confidence: Tensor  # (1, 1, height, width) in 0..1

    def compute_interior(self, index: int, like: Tensor, margin_px: int) -> Tensor:
        """Return 1 where branch `index` alone acts and else 0, at the size of `like`.

        `margin_px` is the least distance from another branch, in pixels of `masks`.
        """
        interior = erode_mask(self.masks[:, index, None], margin_px)
        return (F.interpolate(interior, like.shape[2:], mode="bilinear") > 0.5).float()


class Recovery(NamedTuple):
    mixture: Mixture
    error: float  # mean absolute, as is the next
    look_error: float


def find_mixture(
    pairs: Sequence[SubsampledPair],
    look_errors: Tensor,
    config: RecoveryConfig,
    check_cancelled: CancelCheck,
) -> Recovery | None:
    """Return a mixture of distinct treatments, or None if one treatment explains the pairs.

    `look_errors` is the `compute_error_map` of the best look.
    """
    samples = MixtureSamples.from_pairs(pairs)
    single = fit_components(samples, samples.weight[:, None])
    initial, look_error = single.refine_fit(2).add_component(), samples.compute_mean(look_errors)
    if initial.error > config.max_initial_error_ratio * (look_error + ERROR_FLOOR):
        return None
    grade = fit_components(samples.add_grade_features(pairs), samples.weight[:, None])
    mixture = _grow_rigid_mixture(initial, single.error, config, check_cancelled)
    # A third rigid component that leaves an error may only be a piece of a nonlinear grade.
    is_settled = mixture and (
        len(mixture.coefficients) == 2 or mixture.error <= config.max_exact_error
    )
    if not is_settled and look_error >= config.min_graded_look_error:
        graded = _grow_graded_mixture(initial, grade, look_errors, config, check_cancelled)
        mixture = min(filter(None, (mixture, graded)), key=lambda x: x.error, default=None)
    if mixture is None or _measure_cooccurrence(mixture) < config.min_cooccurrence:
        return None
    charged = min(look_error + config.irregularity_fraction * grade.error, config.max_charged_error)
    # A cell on a boundary averages both sides, which biases the mixture but not the look.
    is_interior = erode_mask(mixture.masks).amax(1, keepdim=True) > 0
    errors = mixture.error_map.where(is_interior, mixture.error_map.minimum(look_errors))
    return Recovery(mixture, samples.compute_mean(errors), max(look_error, charged))


def label_pairs(mixture: Mixture, pairs: Sequence[SubsampledPair]) -> list[RegionLabels]:
    """Return the labels of `pairs`, which may show pixels that `mixture` was not fitted to."""
    samples = MixtureSamples.from_pairs(pairs)
    if mixture.samples.has_grade_features:
        samples = samples.add_grade_features(pairs)
    refined = Mixture(samples, mixture.coefficients).refine_fit(2)
    return list(map(RegionLabels, refined.masks.split(1), refined.evidence.split(1)))


def _grow_rigid_mixture(
    mixture: Mixture, single_error: float, config: RecoveryConfig, check_cancelled: CancelCheck
) -> Mixture | None:
    max_error = min(config.max_error, single_error / config.min_error_ratio)
    # A third component frees the first two from a poor optimum, even if it is then dropped.
    for count in range(3, config.max_component_count + 1):
        check_cancelled()
        grown = mixture.add_component()
        if grown.error > max_error:
            return None
        grown = _drop_redundant_components(grown, single_error, config)
        if len(grown.coefficients) < count:
            mixture = min(grown, mixture, key=lambda each: each.error)
            break
        mixture = grown
    is_solid = bool(_find_solid_components(mixture, config).all())
    return mixture if is_solid and mixture.error <= max_error else None


def _grow_graded_mixture(
    initial: Mixture,
    grade: Mixture,
    look_errors: Tensor,
    config: RecoveryConfig,
    check_cancelled: CancelCheck,
) -> Mixture | None:
    """Return components that share a nonlinear grade. `grade` has one such component."""
    weights = initial.responsibilities[:, :, None] ** 2
    mixture = fit_components(grade.samples, weights).refine_fit(GRADED_TRIAL_ITERATIONS)
    if _measure_gain(mixture, look_errors) < 1:
        return None
    mixture = mixture.refine_fit(GRADED_ITERATIONS)
    if mixture.error > config.max_error or not _is_compact(mixture, config):
        return None
    look_gain, grade_gain = (_measure_gain(mixture, x) for x in (look_errors, grade.error_map))
    is_exact = (
        mixture.error <= config.max_exact_error
        and look_gain >= config.min_exact_look_gain
        and grade_gain >= config.min_exact_grade_gain
        and _measure_boundary_softness(mixture) <= config.max_boundary_softness
    )
    if min(look_gain, grade_gain) < config.min_conflict_gain and not is_exact:
        return None
    while len(mixture.coefficients) < config.max_component_count:
        check_cancelled()
        grown = mixture.add_component()
        gain = _measure_gain(grown, mixture.error_map)
        if gain < config.min_added_gain or not _is_compact(grown, config):
            break
        mixture = grown
    return mixture


def _measure_gain(mixture: Mixture, errors: Tensor) -> float:
    """Return the RMS of `errors` over that of `mixture`, where its smallest component acts."""
    weights = mixture.masks * mixture.samples.weight
    weight = weights[:, int(weights.sum((0, 2, 3)).argmin()), None]
    reference, own = (
        float(compute_weighted_mean(each.square(), weight).sqrt()) + ERROR_FLOOR
        for each in (errors, mixture.error_map)
    )
    return reference / own


def _measure_boundary_softness(mixture: Mixture) -> float:
    """Return the mean share of other components, within a few pixels of a boundary."""
    largest = mixture.masks.amax(1, keepdim=True)
    interiors = erode_mask((mixture.masks == largest).float(), 3).amax(1, keepdim=True)
    return float(compute_weighted_mean(1 - largest, (1 - interiors) * mixture.evidence))


def _measure_cooccurrence(mixture: Mixture) -> float:
    """Return the area outside each pair's largest component, over that outside the largest one."""
    areas = (mixture.masks * mixture.samples.weight).sum((2, 3))
    total = areas.sum()
    return float((total - areas.amax(1).sum()) / (total - areas.sum(0).amax()).clamp_min(1e-6))


def _is_compact(mixture: Mixture, config: RecoveryConfig) -> bool:
    """Whether each component covers areas, unlike one that covers outlines or rain."""
    interior, area = (
        (masks * mixture.samples.weight).sum((0, 2, 3))
        for masks in (erode_mask((mixture.masks > 0.5).float()), mixture.masks)
    )
    is_solid = _find_solid_components(mixture, config)
    return bool((is_solid & (interior >= config.min_solidity * area)).all())


def _drop_redundant_components(
    mixture: Mixture, single_error: float, config: RecoveryConfig
) -> Mixture:
    while (count := len(mixture.coefficients)) > 2:
        subsets = combinations(range(count), count - 1)
        trials = [mixture.select_components(subset).refine_fit(3) for subset in subsets]
        reduced = min(trials, key=lambda trial: trial.error).refine_fit(3)
        is_justified = mixture.error * config.min_error_ratio * (count - 1) <= single_error
        if (
            is_justified
            and _measure_distinctness(mixture, reduced, config) >= config.min_distinctness
        ):
            break
        mixture = reduced
    return mixture


def _measure_distinctness(mixture: Mixture, reduced: Mixture, config: RecoveryConfig) -> float:
    """Return the highest ratio of the error of `reduced` to that of `mixture`, by component."""
    interiors = erode_mask(mixture.masks) * mixture.samples.weight
    without, with_all = (
        ((each.error_map + NOISE_LEVEL) * interiors).sum((0, 2, 3)) for each in (reduced, mixture)
    )
    ratios = without / with_all.clamp_min(1e-6)
    is_solid = _find_solid_components(mixture, config)
    return float(ratios.max() * is_solid.all())


def _find_solid_components(mixture: Mixture, config: RecoveryConfig) -> Tensor:
    """Return whether each component has an interior that it explains."""
    weight = mixture.samples.weight
    interiors = erode_mask(mixture.masks) * weight
    areas, errors = (x.sum((0, 2, 3)) for x in (interiors, interiors * mixture.error_map))
    is_explained = errors <= config.max_interior_error * areas
    return is_explained & (areas >= config.min_interior_fraction * weight.sum())
