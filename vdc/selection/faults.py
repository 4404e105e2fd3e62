"""Recognizes pairs that remove haze or underexposure, of which other images have more or less."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..data.dataset import PairDataset
from ..data.pair import SubsampledPair
from ..data.splits import MIN_PAIRS_FOR_PAIR_FOLDS, assign_pair_folds
from ..data.tiles import PairTile
from ..ops.filters import masked_blur
from ..ops.metrics import compute_weighted_mean
from ..stages.base import Stage
from ..stages.correction.fit import HAZE, UNDEREXPOSURE, FaultFit, fit_fault
from ..stages.correction.stage import CorrectionStage
from ..stages.look.terms import TERM_TYPES
from .config import FaultConfig
from .context import SelectionContext
from .look import propose_look
from .proposal import Proposal

TONE_SIGMA_PX = 2.0


def select_correction(
    train: PairDataset, color_look: Stage | None, config: FaultConfig
) -> CorrectionStage | None:
    """Return an estimator, a limiter, or None for an ordinary look.

    `color_look` is a pointwise fit to all pairs, or None if they need different amounts. A preset
    fits it exactly, and keeps its fixed amount up to a limit. Real haze or darkness does not.
    """
    if train.has_mask or train.has_region or train.adaptive_evidence:
        return None
    pairs = train.subsampled_pairs
    if (fit := _detect_fault(pairs, config)) is None:
        return None
    is_severe = fit.prior is HAZE or bool(fit.stops.mean() > config.min_severe_exposure_stops)
    if is_severe and (
        color_look is None or _measure_tone_error(pairs, color_look) > config.max_preset_error
    ):
        return fit.build_estimator(reproduces_examples=not assign_pair_folds(len(pairs)))
    return None if color_look is None else fit.build_limiter()


def propose_corrections(
    train: PairDataset, estimator: CorrectionStage, context: SelectionContext
) -> list[Proposal]:
    """Return the estimator alone and with a look. That look would also change faultless images."""
    stages: list[Stage] = [estimator]
    config, has_pair_folds = context.config.fault, bool(assign_pair_folds(len(train.pairs)))
    estimation_error = 0.0 if has_pair_folds else config.estimation_error  # folds measure it
    alone = Proposal(lambda pairs, is_final=False: stages, lambda _: estimation_error)
    if estimator.fault == HAZE.name:
        context = _exclude_positional_terms(context)
    if (look := propose_look(train, stages, context)) is None:
        return [alone]
    if has_pair_folds:
        # A few afters may share a level by chance, which any fitted look would then impose.
        exponent = MIN_PAIRS_FOR_PAIR_FOLDS / len(train.pairs)
        return [replace(alone, penalty_factor=config.few_pairs_penalty**-exponent), look]

    def estimate_error(results: Sequence[PairTile]) -> float:
        """Both proposals have the estimation error, so the penalty must not scale it."""
        shared_error = estimation_error / config.look_penalty
        return math.hypot(shared_error, look.estimate_extrapolation_error(results))

    return [alone, Proposal(look.fit_stages, estimate_error, config.look_penalty)]


def _exclude_positional_terms(context: SelectionContext) -> SelectionContext:
    """Haze follows the example's depth, which a gradient would imitate on every other scene."""
    config = context.config
    searches = {
        name: search
        for name, search in config.look.term_searches.items()
        if not TERM_TYPES[name].is_positional
    }
    return replace(
        context, config=replace(config, look=replace(config.look, term_searches=searches))
    )


def _detect_fault(pairs: list[SubsampledPair], config: FaultConfig) -> FaultFit | None:
    """Return the fit of a fault that every before plainly has, and whose removal is the edit."""
    images = [pair.downsampled_image for pair in pairs]
    if any(pair.before.amax() > 1 for pair in pairs):  # the models need display-referred values
        return None
    shadows = torch.stack([image.amin(1).quantile(config.tail_fraction) for image in images])
    highlights = torch.stack([image.amax(1).quantile(1 - config.tail_fraction) for image in images])
    for prior, is_present, min_stops in (
        (UNDEREXPOSURE, highlights.amax() < config.max_highlight, config.min_exposure_stops),
        (HAZE, shadows.amin() > config.min_shadow, config.min_haze_stops),
    ):
        if is_present:
            fit = fit_fault(pairs, prior)
            if fit.stops.amin() > min_stops and fit.unexplained_fraction < config.max_unexplained:
                return fit
    return None


def _measure_tone_error(pairs: list[SubsampledPair], stage: Stage) -> float:
    """Return the RMS of the low-frequency residual."""
    errors = []
    for pair in pairs:
        residual = pair.transform([stage]).before - pair.after
        blurred = masked_blur(residual, pair.weight, TONE_SIGMA_PX)
        errors.append(compute_weighted_mean(blurred.square(), pair.weight))
    return math.sqrt(torch.stack(errors).mean())
