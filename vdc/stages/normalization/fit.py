"""Selects the normalization's amounts by leave-one-pair-out cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...data.pair import SubsampledPair
from ...ops.filters import masked_blur
from ...ops.least_squares import NormalEquations
from ...selection.candidates import Candidate, select_candidate
from ..look.samples import sample_pixels
from .stage import POWER_MEAN_EXPONENTS, ZERO_AMOUNTS, NormalizationStage, ToneMeasurement


@dataclass(frozen=True)
class NormalizationConfig:
    amounts: tuple[float, ...] = (0.5, 0.75, 1.0)  # the nonzero candidates
    correction_penalty: float = 1.15  # for each property that is corrected
    two_pair_correction_penalty: float = 1.5
    highlight_penalty: float = 1.3  # highlights depend on the content more than on the exposure
    samples_per_pair: int = 1000
    sample_blur_sigma_px: float = 1.0
    ridge_per_sample: float = 3e-4


DEFAULT_CONFIG = NormalizationConfig()


def build_identity_normalization(pairs: Sequence[SubsampledPair]) -> NormalizationStage:
    """Return a stage that holds the example's targets, with every amount at 0."""
    return NormalizationStage().set_targets(_measure_pairs(pairs))


def fit_normalization(
    pairs: Sequence[SubsampledPair],
    check_cancelled: Callable[[], None],
    config: NormalizationConfig = DEFAULT_CONFIG,
) -> NormalizationStage:
    """Return the stage under which the other pairs best predict each pair. It may be the identity.

    The after images are read only where their weight is positive.
    """
    measurements = _measure_pairs(pairs)
    best = NormalizationStage().set_targets(measurements)
    if len(pairs) == 1:
        return best
    befores, afters = zip(*(_sample_colors(pair, config) for pair in pairs), strict=True)
    penalty = config.two_pair_correction_penalty if len(pairs) == 2 else config.correction_penalty

    def score_amounts(amounts: dict[str, Any]) -> Candidate[NormalizationStage]:
        check_cancelled()
        stage = best.with_amounts(**amounts).set_targets(measurements)
        corrected = [
            stage.build_correction(measurement)(before).clamp(0, 1)
            for measurement, before in zip(measurements, befores, strict=True)
        ]
        penalty_factor = penalty ** len(stage.corrections)
        penalty_factor *= config.highlight_penalty ** (stage.exposure[-1] > 0)
        return Candidate(stage, _cross_validate(corrected, afters, config), penalty_factor)

    one_hot_rows = torch.eye(len(POWER_MEAN_EXPONENTS))
    vectors = [
        ZERO_AMOUNTS,
        *((a * row).tolist() for a, row in product(config.amounts, one_hot_rows)),
    ]
    tone_grid = [{"exposure": v, "haze": a} for v, a in product(vectors, (0.0, *config.amounts))]
    balance_grid = [{"balance": vector} for vector in vectors]
    for grid in (tone_grid, balance_grid):
        candidates = [score_amounts(amounts) for amounts in grid]
        best = _average_candidates(candidates, len(pairs)).set_targets(measurements)
    return best


def _measure_pairs(pairs: Sequence[SubsampledPair]) -> list[ToneMeasurement]:
    return [ToneMeasurement.from_image(pair.downsampled_image) for pair in pairs]


def _sample_colors(pair: SubsampledPair, config: NormalizationConfig) -> tuple[Tensor, Tensor]:
    """Return blurred before and after colors, each (1, 3, 1, samples)."""
    before, after = (
        masked_blur(image, pair.weight, config.sample_blur_sigma_px)
        for image in (pair.before, pair.after)
    )
    samples = sample_pixels([replace(pair, before=before, after=after)], config.samples_per_pair, 1)
    return samples.before[None, :, None], samples.after[None, :, None]


def _average_candidates(
    candidates: Sequence[Candidate[NormalizationStage]], pair_count: int
) -> NormalizationStage:
    """Average, by likelihood, the candidates that correct the same properties as the best.

    A few pairs cannot rank good candidates reliably.
    """
    best = select_candidate(candidates).value
    if not best.corrections:
        return best
    similar = [each for each in candidates if each.value.corrections == best.corrections]
    log_likelihoods = -2 * pair_count * torch.tensor([each.cost for each in similar]).log()
    settings = [each.value.get_stored_settings() for each in similar]
    amounts = {}
    for name in settings[0]:
        mean = log_likelihoods.softmax(0) @ torch.tensor([each[name] for each in settings])
        amounts[name] = mean.clamp(0, 1).tolist()
    return best.with_amounts(**amounts)


def _cross_validate(
    befores: Sequence[Tensor], afters: Sequence[Tensor], config: NormalizationConfig
) -> float:
    """Return the mean leave-one-pair-out RMSE of a polynomial color fit to `_sample_colors`."""
    before, after = (torch.cat(list(colors))[:, :, 0].mT for colors in (befores, afters))
    design = torch.cat(
        [before, before.sqrt(), before.square(), torch.ones_like(before[..., :1])], -1
    )
    per_pair = NormalEquations.from_samples(design, after - before)
    other_pairs = NormalEquations(per_pair.gram.sum(0), per_pair.moment.sum(0)) - per_pair
    weights = other_pairs.solve(config.ridge_per_sample * config.samples_per_pair)
    prediction = (before + design @ weights.float().to(design.device)).clamp(0, 1)
    return float((prediction - after).square().mean((1, 2)).sqrt().mean())
