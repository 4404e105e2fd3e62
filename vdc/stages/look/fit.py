"""Fits a look to whole frames, on their device, in proportion to each pixel's weight.

The order is `fit_initial_look`, `search_look`, and then `LookSearchResult.fit_stage`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...data.pair import SubsampledPair
from ...data.splits import assign_pair_folds
from ...ops.filters import masked_blur
from ...ops.geometry import DOWNSAMPLED_SIDE_PX, NormalizedBox, get_mean_side
from ...ops.pooling import pool_mean
from ...selection.candidates import Candidate, select_candidate
from ..base import ImageContext, Stage, TileTransform
from .config import DEFAULT_CONFIG, LookConfig
from .gauss_newton import Linearization, optimize_weights
from .lut import build_color_grid, remove_black_reversal
from .lut_refinement import refine_lut
from .model import LookFit, LookProblem
from .samples import sample_pixels
from .search import fit_division_starts, search_structure
from .stage import LookStage
from .terms import Term
from .value_range import compress_pairs, list_clip_modes, measure_white_level

COARSE_LUT_SIZE = 17
CHANGE_BLOCK_PX = 20


@dataclass(frozen=True)
class LookSearchResult:
    """A look's selected structure, whose weights can be fitted again to other pixels."""

    fit: LookFit
    smoothing_sigma_px: float
    extrapolation_error: float  # the RMS error expected on other images, beyond the example's own

    def fit_stage(self, pairs: Sequence[SubsampledPair], is_quick: bool = False) -> LookStage:
        """Return the stage, on the device of `pairs`. `is_quick` uses fewer samples."""
        problem, sigma_px = self.fit.problem, self.smoothing_sigma_px
        config, pairs = problem.config, compress_pairs(pairs)
        sample_count = config.quick_sample_count if is_quick else config.final_sample_count
        stage = _refit_look(self.fit, pairs, sample_count, sigma_px).build_stage()
        penalty_factor = config.noisy_refinement_penalty if sigma_px else 1.0
        refine_lut(stage, pairs, penalty_factor, config, problem.check_cancelled)
        if not all(term.is_post_lut for term in stage.terms):
            remove_black_reversal(stage.lut)
        return stage


def fit_color_look(
    pairs: Sequence[SubsampledPair],
    check_cancelled: Callable[[], None],
    config: LookConfig = DEFAULT_CONFIG,
) -> LookStage:
    """Return a quick fit without spatial terms. Its LUT is coarse, so it cannot be saved."""
    return _fit_colors(pairs, check_cancelled, config).build_stage(COARSE_LUT_SIZE)


def fit_initial_look(
    pairs: Sequence[SubsampledPair],
    check_cancelled: Callable[[], None],
    config: LookConfig = DEFAULT_CONFIG,
) -> LookFit:
    """Return a fit without terms, unless a division by the illumination explains far more."""
    fit = _fit_colors(pairs, check_cancelled, config)
    candidates = [Candidate(fit, fit.error)]
    if fit.error > config.division_trial_error:
        for start in fit_division_starts(fit):
            (term,) = start.term_weights
            penalty = config.division_penalty * config.term_searches[term.name].penalty
            candidates.append(Candidate(start, start.error, penalty))
    return select_candidate(candidates).value


def search_look(
    fit: LookFit, pairs: Sequence[SubsampledPair], allow_positional: bool, is_pixel_exact: bool
) -> LookSearchResult:
    """Select the structure, starting from the result of `fit_initial_look` and with its config.

    `is_pixel_exact` is whether the pairs are free of resampling and JPEG noise.
    """
    config = fit.problem.config
    searched = compress_pairs(pairs[: config.max_search_pair_count])
    sigma_px, min_radius_px = 0.0, config.min_radius_px
    if not is_pixel_exact:
        fit, sigma_px = _select_smoothing(fit, searched)
        smoothing_radius_px = config.min_radius_per_smoothing_sigma * sigma_px
        min_radius_px = max(config.min_inexact_radius_px, smoothing_radius_px)
    min_radius = min_radius_px / min(get_mean_side(pair.before) * pair.step for pair in pairs)

    def is_allowed(term: Term) -> bool:
        if term.type.is_positional:
            return allow_positional
        return dict(term.shape)["radius"] >= min_radius

    system = search_structure(fit, is_allowed)
    fit, validation_error = system.next_fit, system.cross_validation_error
    overfitting = max(0.0, validation_error**2 - fit.error**2)
    on_unseen_colors = measure_excess_change(fit.build_stage(COARSE_LUT_SIZE), searched) ** 2
    if not assign_pair_folds(len(pairs)):
        problem = replace(fit.problem, samples=fit.problem.samples.assign_color_folds())
        error = Linearization(replace(fit, problem=problem)).system.cross_validation_error
        on_unseen_colors += max(0.0, error**2 - validation_error**2)
    variance = overfitting + config.unseen_color_fraction * on_unseen_colors
    return LookSearchResult(fit, sigma_px, variance**0.5)


def _fit_colors(
    pairs: Sequence[SubsampledPair], check_cancelled: Callable[[], None], config: LookConfig
) -> LookFit:
    pairs = compress_pairs(pairs)
    white_level, searched = measure_white_level(pairs), pairs[: config.max_search_pair_count]
    samples = sample_pixels(searched, config.search_sample_count, white_level, config)
    problems = [
        LookProblem(samples, white_level, mode, config, check_cancelled, config.search_side_px)
        for mode in list_clip_modes(pairs, white_level, config)
    ]
    fits = [optimize_weights(LookFit.from_identity(problem), 4) for problem in problems]
    return min(fits, key=lambda fit: fit.error)


def _select_smoothing(fit: LookFit, pairs: Sequence[SubsampledPair]) -> tuple[LookFit, float]:
    """Return the best fit and its sigma in pixels.

    Noise in the before, or JPEG chroma subsampling, attenuates a fit to individual pixels.
    """
    config = fit.problem.config
    candidates = [Candidate((fit, 0.0), _measure_tone_error(fit, pairs))]
    for sigma_px, penalty in config.smoothing_candidates:
        smoothed = _refit_look(
            fit, pairs, config.search_sample_count, sigma_px, config.search_side_px
        )
        error = _measure_tone_error(smoothed, pairs)
        candidates.append(Candidate((smoothed, sigma_px), error, penalty))
    return select_candidate(candidates).value


def _refit_look(
    fit: LookFit,
    pairs: Sequence[SubsampledPair],
    sample_count: int,
    sigma_px: float,
    map_side_px: int = DOWNSAMPLED_SIDE_PX,
) -> LookFit:
    """Smoothed pairs depend on the fit, so they are computed twice."""
    problem = fit.problem
    for _ in range(2 if sigma_px else 1):
        smoothed = [_smooth_pair(pair, fit, sigma_px) for pair in pairs] if sigma_px else pairs
        samples = sample_pixels(smoothed, sample_count, problem.white_level, problem.config)
        problem = replace(problem, samples=samples, map_side_px=map_side_px)
        fit = optimize_weights(replace(fit, problem=problem), 2)
    return fit


def _smooth_pair(pair: SubsampledPair, fit: LookFit, sigma_px: float) -> SubsampledPair:
    """Blur the before and the residual. Blurring the after would mix colors across edges."""
    transform = _build_transform(fit, pair)
    residual = pair.after - transform(pair.before, NormalizedBox())
    blurred = masked_blur(torch.cat([pair.before, residual], 1), pair.weight, sigma_px)
    before, residual = blurred.split(3, 1)
    return replace(pair, before=before, after=transform(before, NormalizedBox()) + residual)


def _measure_tone_error(fit: LookFit, pairs: Sequence[SubsampledPair]) -> float:
    """Return the mean absolute value of each block's mean residual."""
    errors = []
    for pair in pairs:
        residual = pair.after - _build_transform(fit, pair)(pair.before, NormalizedBox())
        totals = _pool_blocks(residual * pair.weight, fit.problem.config.tone_block_px)
        errors.append(totals.abs().mean() / pair.weight.mean().clamp_min(1e-6))
    return float(torch.stack(errors).mean())


def measure_excess_change(stage: Stage, pairs: Sequence[SubsampledPair]) -> float:
    """Return how far the RMS change of muted colors exceeds the largest in the example."""
    device = pairs[0].before.device
    colors = 0.3 * build_color_grid(5, device) + torch.linspace(0, 0.7, 8, device=device)[:, None]
    changes = stage.transform_colors(colors) - colors
    observed = max(float(_measure_block_changes(pair).cpu().quantile(0.99)) for pair in pairs)
    return max(0.0, float(changes.square().mean().sqrt()) - observed)


def _measure_block_changes(pair: SubsampledPair) -> Tensor:
    """Return the RMS over channels of each block's weighted mean change."""
    change = _pool_blocks((pair.after - pair.before) * pair.weight, CHANGE_BLOCK_PX)
    coverage = _pool_blocks(pair.weight, CHANGE_BLOCK_PX)
    return (change / coverage.maximum(coverage.amax() / 2).clamp_min(1e-6)).square().mean(1).sqrt()


def _pool_blocks(image: Tensor, block_px: int) -> Tensor:
    return pool_mean(image, [max(1, side // block_px) for side in image.shape[2:]])


def _build_transform(fit: LookFit, pair: SubsampledPair) -> TileTransform:
    context = ImageContext.from_downsampled(pair.downsampled_image)
    return fit.build_stage(COARSE_LUT_SIZE).build_tile_transform(context)
