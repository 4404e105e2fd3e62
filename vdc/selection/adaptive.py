"""Proposes an adaptive look, where there are enough pairs to validate it on whole pairs."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..data.color_sample import ColorSample
from ..data.dataset import PairDataset
from ..data.pair import ImagePair
from ..data.splits import assign_pair_folds
from ..stages.adaptive.fit import SINGLE_PAIR_CONFIG, compute_sample_residuals
from ..stages.adaptive.fitter import AdaptiveFitter
from ..stages.adaptive.metered import MeteredMapping
from ..stages.adaptive.stage import AdaptiveLookStage
from ..stages.base import Stage
from .context import SelectionContext
from .proposal import Proposal
from .survey import PairSurvey, compute_mean_error

MAX_VARIATION_PAIRS = 8


def propose_adaptive_look(
    train: PairDataset, is_normalized: bool, context: SelectionContext
) -> Proposal | None:
    """Return None for too few pairs, or if the user marked a region that differs from the rest.

    If the look `is_normalized`, it adapts to each image too, and this proposal gets no discount.
    """
    if train.has_region or not assign_pair_folds(len(train.pairs)):
        return None
    config, check_cancelled = context.config.adaptive, context.build_cancel_check()
    samples = [*map(ColorSample.from_pair, train.subsampled_pairs), *train.extra_samples]
    extra_indices, penalty_factor = range(len(train.pairs), len(samples)), config.penalty_factor
    if evidence := train.adaptive_evidence:
        assert isinstance(evidence.stage, AdaptiveLookStage)
        is_metered = isinstance(evidence.stage.mapping, MeteredMapping)
        fitter = replace(AdaptiveFitter.from_samples(samples, config), is_metered=is_metered)
    else:
        survey = PairSurvey.from_samples(samples, context.config, check_cancelled)
        fitter = survey.fitter
        max_error = config.max_discounted_error * compute_mean_error(
            survey.compute_input_residuals()
        )
        may_discount = not is_normalized and compute_mean_error(survey.residuals) < max_error
        if may_discount and _measure_variation(survey) > config.min_variation_ratio:
            penalty_factor = 1 - config.variation_discount / len(train.pairs)

    def fit_stages(pairs: Sequence[ImagePair], is_final: bool = False) -> list[Stage]:
        check_cancelled()
        if len(pairs) == 1:
            return [fit_single_pair(fitter, pairs[0].index)]
        source = fitter
        if is_final:  # these are all the pairs, and also show their held-out splits
            source = fitter.replace_samples([ColorSample.from_pair(x.subsampled) for x in pairs])
        return [source.fit_stage([*(pair.index for pair in pairs), *extra_indices])]

    return Proposal(fit_stages, penalty_factor=penalty_factor)


def fit_single_pair(fitter: AdaptiveFitter, index: int) -> AdaptiveLookStage:
    """Return curves that follow the pair at `index` as closely as possible."""
    return replace(fitter, config=SINGLE_PAIR_CONFIG, is_metered=False).fit_stage([index])


def _measure_variation(survey: PairSurvey) -> float:
    """Return the first pairs' held-out error, over that of a fit to each pair alone."""
    residuals = [
        compute_sample_residuals(fit_single_pair(survey.fitter, index), [sample])
        for index, sample in enumerate(survey.samples[:MAX_VARIATION_PAIRS])
    ]
    held_out_error = compute_mean_error(survey.residuals[:MAX_VARIATION_PAIRS])
    return held_out_error / (compute_mean_error(torch.cat(residuals)) + 1e-6)
