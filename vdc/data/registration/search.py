"""Searches for the warp between two images: the identity, then coarse-to-fine patch matching."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.geometry import downsample_image, trim_border
from .config import DEFAULT_CONFIG, RegistrationConfig
from .feature_matching import iterate_feature_warps
from .patch_matching import PatchDisplacements, PatchMatcher
from .similarity import compute_registration_luma, compute_similarity
from .warp import IDENTITY_WARP, PolynomialWarp
from .warp_fitting import fit_warp

AREA_RATIO_RANGE = (0.01, 100.0)  # a warp outside it has diverged
MIN_RELATIVE_DETAIL = 0.01  # of an image's standard deviation, for it to have features


class WarpEstimate(NamedTuple):
    warp: PolynomialWarp
    displacements: PatchDisplacements  # that remain


def register_images(
    before: Tensor,
    after: Tensor,
    check_cancelled: Callable[[], None],
    config: RegistrationConfig = DEFAULT_CONFIG,
) -> WarpEstimate | None:
    """Return None for unrelated images, and IDENTITY_WARP unless another is clearly better."""
    before, after = compute_registration_luma(before), compute_registration_luma(after)
    matcher = PatchMatcher(before, after, check_cancelled, config)
    best = identity = _evaluate_warp(matcher, IDENTITY_WARP, config)
    is_related = _is_related(downsample_image(before), downsample_image(after), config)
    is_correlated = identity.displacements.mean_correlation > config.min_mean_correlation
    is_in_place = is_correlated and identity.displacements.displaced_fraction == 0
    if is_related and is_in_place and not config.expects_drift:
        return identity
    feature_warps = iterate_feature_warps(before, after, check_cancelled, config)
    for initial_warp in chain([IDENTITY_WARP], feature_warps):
        check_cancelled()
        candidate = _evaluate_warp(matcher, _refine_warp(matcher, initial_warp, config), config)
        correlation = candidate.displacements.mean_correlation
        has_enough_patches = len(candidate.displacements.centers) >= config.min_patch_count
        if has_enough_patches and correlation > config.min_mean_correlation:
            if _compute_shift_px(matcher, candidate.warp) < config.identity_tolerance_px:
                return identity
            if 1 - correlation < config.max_error_ratio * (1 - best.displacements.mean_correlation):
                best = candidate
        is_sufficient = best.displacements.mean_correlation > config.sufficient_mean_correlation
        if is_sufficient and best.displacements.displaced_fraction < config.max_displaced_fraction:
            break
    if best is identity:
        return identity if is_related else None
    if not config.expects_drift and _is_filter_artifact(matcher, best.warp, config):
        return best._replace(warp=IDENTITY_WARP)
    return best


def _refine_warp(
    matcher: PatchMatcher, warp: PolynomialWarp, config: RegistrationConfig
) -> PolynomialWarp:
    """Fit from coarse to fine. Return IDENTITY_WARP if the fit diverges."""
    sides_px = matcher.list_level_sides(warp)
    for side_px in sides_px:
        fit_count = 1 + 2 * (side_px == sides_px[0]) + (side_px == sides_px[-1])
        for _ in range(fit_count):
            previous = warp
            warp = fit_warp(warp, matcher.measure_displacements(warp, side_px), config)
            if not AREA_RATIO_RANGE[0] < warp.area_ratio < AREA_RATIO_RANGE[1]:
                return IDENTITY_WARP
            step_px = warp.compute_distance_px(previous, (side_px, side_px))
            is_finest = side_px == sides_px[-1]
            if step_px < (config.converged_step_px if is_finest else config.coarse_step_px):
                break
    return warp


def _evaluate_warp(
    matcher: PatchMatcher, warp: PolynomialWarp, config: RegistrationConfig
) -> WarpEstimate:
    """Measure at the finest level at which patches match: blur or noise can hide the finest."""
    levels = []
    for side_px in reversed(matcher.list_level_sides(warp)):
        levels.append(displacements := matcher.measure_displacements(warp, side_px))
        if displacements.mean_peak_correlation > config.reliable_correlation:
            return WarpEstimate(warp, displacements)
    return WarpEstimate(warp, max(levels, key=lambda level: level.mean_correlation))


def _compute_shift_px(matcher: PatchMatcher, warp: PolynomialWarp) -> float:
    """Return the distance from the identity, in the pixels of the coarser image."""
    distance_px = warp.compute_distance_px(IDENTITY_WARP, matcher.before.shape[2:])
    return distance_px / max(1, matcher.compute_scale(warp))


def _is_filter_artifact(
    matcher: PatchMatcher, warp: PolynomialWarp, config: RegistrationConfig
) -> bool:
    """A true shift is the same at every scale, but a one-sided filter shifts coarse edges more."""
    if _compute_shift_px(matcher, warp) > config.max_filter_shift_px:
        return False
    sides_px = matcher.list_level_sides(warp)[-3:]  # down to a quarter of the size
    shifts_px = matcher.measure_displacements(warp, sides_px[0]).shifts_px
    if len(shifts_px) < config.min_patch_count:
        return False
    disagreement_px = shifts_px.median(0).values.norm() * sides_px[-1] / sides_px[0]
    return bool(disagreement_px > config.max_shift_disagreement_px)


def _is_related(before: Tensor, after: Tensor, config: RegistrationConfig) -> bool:
    """A featureless image, such as a gradient, cannot be shown to be unrelated."""
    if _is_featureless(before) or _is_featureless(after):
        return True
    return compute_similarity(before, after) > config.min_similarity


def _is_featureless(luma: Tensor) -> bool:
    detail = trim_border(gaussian_blur(luma, 1.0) - gaussian_blur(luma, 2.0), 4)
    return detail.numel() < 2 or bool(detail.std() <= MIN_RELATIVE_DETAIL * luma.std() + 1e-5)
