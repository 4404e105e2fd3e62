"""Proposes a look, preceded by the normalization."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import PairDataset
from ..data.pair import ImagePair, SubsampledPair
from ..data.splits import assign_pair_folds
from ..data.tiles import PairTile
from ..ops.color import compute_luma
from ..ops.filters import masked_blur
from ..ops.geometry import NormalizedBox
from ..ops.metrics import compute_weighted_mean
from ..stages.base import ImageContext, Stage, TileTransform
from ..stages.detail.fit import condition_network
from ..stages.detail.stage import run_network
from ..stages.look.fit import fit_color_look, fit_initial_look, search_look
from ..stages.look.model import LookFit
from .candidates import Candidate, select_candidate
from .context import SelectionContext
from .proposal import Proposal

DETAIL_SIGMA_PX = 2.0
TONE_SIGMA_PX = 8.0
CORRELATION_BLOCK_PX = 8

type RestoredBefores = Mapping[int, Tensor]  # subsampled and normalized, by pair index


def propose_look(
    train: PairDataset, normalization: list[Stage], context: SelectionContext
) -> Proposal | None:
    config, has_pair_folds = context.config.primary, bool(assign_pair_folds(len(train.pairs)))
    is_degraded = detect_degradation(train, context)
    if is_degraded and all(_is_pure_restoration(x, context) for x in train.subsampled_pairs):
        return None
    initial, restored = _fit_initial_look(train, normalization, is_degraded, context)
    is_pixel_exact = train.is_aligned and not train.export_noise and not restored
    inputs = _prepare_inputs(train.pairs, normalization, restored)
    search = search_look(initial, inputs, not train.has_mask, is_pixel_exact)

    def fit_stages(pairs: Sequence[ImagePair], is_final: bool = False) -> list[Stage]:
        inputs = _prepare_inputs(pairs, normalization, restored)
        return [*normalization, search.fit_stage(inputs, not is_final)]

    def estimate_extrapolation_error(results: Sequence[PairTile]) -> float:
        excess = max(0.0, _measure_chroma_residual(results) - config.max_chroma_residual)
        return math.hypot(search.extrapolation_error, config.chroma_residual_weight * excess)

    if has_pair_folds:  # other pairs measure the extrapolation directly
        return Proposal(fit_stages, penalty_factor=config.pair_validation_penalty)
    return Proposal(fit_stages, estimate_extrapolation_error, config.cell_validation_penalty)


def detect_degradation(train: PairDataset, context: SelectionContext) -> bool:
    """Return whether a before has detail, such as rain or noise, that its after does not follow."""
    correlations = map(_compute_detail_correlation, train.subsampled_pairs)
    min_correlation = context.config.primary.min_detail_correlation
    return train.is_aligned and any(each < min_correlation for each in correlations)


def fit_inverse_colors(pair: SubsampledPair, context: SelectionContext) -> TileTransform:
    """Return a pointwise transform from the colors of the after to those of the before."""
    inverse = replace(pair, before=pair.after, after=pair.before)
    look = fit_color_look([inverse], context.build_cancel_check(), context.config.look)
    return look.build_tile_transform(ImageContext.from_downsampled(pair.downsampled_image))


def _prepare_inputs(
    pairs: Sequence[ImagePair], normalization: list[Stage], restored: RestoredBefores
) -> list[SubsampledPair]:
    inputs = []
    for pair in pairs:
        normalized = pair.transform_subsampled(normalization)
        inputs.append(replace(normalized, before=restored.get(pair.index, normalized.before)))
    return inputs


def _fit_initial_look(
    train: PairDataset, normalization: list[Stage], is_degraded: bool, context: SelectionContext
) -> tuple[LookFit, RestoredBefores]:
    """Rain, noise or blur in a before biases the look, so also try fitting to restored befores."""
    config, check_cancelled = context.config.primary, context.build_cancel_check()
    inputs = _prepare_inputs(train.pairs, normalization, {})
    fit = fit_initial_look(inputs, check_cancelled, context.config.look)
    candidates = [Candidate[tuple[LookFit, RestoredBefores]]((fit, {}), fit.error)]
    if is_degraded:
        restored = {}
        for pair, each in zip(train.pairs, inputs, strict=True):
            target = fit_inverse_colors(each, context)(each.after, NormalizedBox())
            restored[pair.index] = _restore_before(each, target, context)
        inputs = _prepare_inputs(train.pairs, normalization, restored)
        fit = fit_initial_look(inputs, check_cancelled, context.config.look)
        candidates.append(Candidate((fit, restored), fit.error, config.restoration_penalty))
    return select_candidate(candidates).value


def _is_pure_restoration(pair: SubsampledPair, context: SelectionContext) -> bool:
    """Whether the pretrained network alone leaves no tone or color error for a look to remove."""
    residual = _restore_before(pair, pair.after, context) - pair.after
    tone_residual = masked_blur(residual, pair.weight, TONE_SIGMA_PX)
    error = compute_weighted_mean(tone_residual.square(), pair.weight).sqrt()
    return bool(error < context.config.primary.max_restored_tone_error)


def _restore_before(pair: SubsampledPair, target: Tensor, context: SelectionContext) -> Tensor:
    """Apply the pretrained network to the before, conditioned on `target` as its after."""
    network = condition_network(context.pretrained, [(pair.before, target, pair.weight)])
    return run_network(network, pair.before)


def _compute_detail_correlation(pair: SubsampledPair) -> float:
    """Return the fraction of the before's detail energy that a gain per block maps to the after."""
    before, after = (
        luma - masked_blur(luma, pair.weight, DETAIL_SIGMA_PX)
        for luma in map(compute_luma, (pair.before, pair.after))
    )
    before_energy, after_energy, covariance = (
        F.avg_pool2d(product * pair.weight, CORRELATION_BLOCK_PX)
        for product in (before**2, after**2, before * after)
    )
    explained = (covariance**2 / (after_energy + 1e-8)).sum()
    return float((explained + 1e-8) / (before_energy.sum() + 1e-8))


def _measure_chroma_residual(results: Sequence[PairTile]) -> float:
    """Return the median, over pixels, of the residual's standard deviation across channels."""
    deviations = torch.cat([(tile.before - tile.after).std(1).flatten() for tile in results])
    weights = torch.cat([tile.weight.flatten() for tile in results])
    return float(deviations[weights > 0].median())
