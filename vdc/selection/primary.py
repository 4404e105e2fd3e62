"""Selects the primary stages: fits each proposal to the train split, and validates it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ..data.dataset import PairDataset
from ..data.splits import Split, assign_pair_folds
from ..data.tiles import PairTile, blur_residual, compute_median_error, compute_mse, filter_tiles
from ..stages.base import Stage
from ..stages.correction.stage import CorrectionStage
from .adaptive import propose_adaptive_look
from .adaptive_regions import propose_adaptive_regions
from .candidates import Candidate, select_candidate
from .context import SelectionContext
from .detail import DetailSelector
from .faults import propose_corrections
from .look import propose_look
from .proposal import ContentUse, Proposal, Proposer, propose_identity
from .regions import detect_regions, propose_regions

PROPOSERS: tuple[Proposer, ...] = (propose_identity, propose_look)  # the simplest first


@dataclass(frozen=True)
class PrimaryModel:
    """A proposal's fits to the train split, each made on first use."""

    proposal: Proposal
    train: PairDataset

    @cached_property
    def stages(self) -> list[Stage]:
        return self.proposal.fit_stages(self.train.pairs)

    @cached_property
    def _held_out_stages(self) -> dict[int, list[Stage]]:
        """By pair index: a fit without that pair if there are pair folds, else `stages`."""
        pairs, stages = self.train.pairs, dict[int, list[Stage]]()
        for fold in assign_pair_folds(len(pairs)):
            others = [pair for pair in pairs if pair.index not in fold]
            stages |= dict.fromkeys(fold, self.proposal.fit_stages(others))
        return stages or dict.fromkeys(range(len(pairs)), self.stages)

    def list_fold_stages(self) -> list[list[Stage]]:
        """Return, for each pair, the fit that left it out. Empty if there are no pair folds."""
        pairs = self.train.pairs if assign_pair_folds(len(self.train.pairs)) else []
        return [self._held_out_stages[pair.index] for pair in pairs]

    def predict_held_out(self, tiles: Sequence[PairTile]) -> list[PairTile]:
        """Transform each tile by the fit that saw the least of its pair."""
        return self.train.transform_by_pair(self._held_out_stages.__getitem__, tiles)

    def predict_per_pair(self, tiles: Sequence[PairTile]) -> list[PairTile]:
        """Transform each tile by a fit to its own pair alone, which leaves only detail errors."""
        pairs = self.train.pairs
        if len(pairs) == 1:
            return self.train.transform_tiles(self.stages, tiles)
        return self.train.transform_by_pair(
            lambda index: self.proposal.fit_stages([pairs[index]]), tiles
        )


def select_primary_model(
    dataset: PairDataset,
    normalization: list[Stage],
    context: SelectionContext,
    estimator: CorrectionStage | None = None,
) -> PrimaryModel:
    """Return the best model by its low-frequency error. `dataset` hides the test split."""
    train, tiles = dataset.hide_splits(Split.VALIDATION), dataset.read_tiles()
    split, detail_selector = (
        dataset.resolve_split(Split.VALIDATION),
        DetailSelector(dataset, context),
    )

    def score_model(model: PrimaryModel) -> Candidate[PrimaryModel]:
        proposal, results = model.proposal, model.predict_held_out(tiles)
        variants = [filter_tiles(results, split)]
        # A look must not get credit for what the network does better, such as removing rain.
        if not proposal.content_use and detail_selector.has_visible_error(results):
            variants.append(detail_selector.run_pretrained(results).results)
        blurred = [[blur_residual(tile) for tile in variant] for variant in variants]
        errors = [_compute_held_out_error(variant, dataset) for variant in blurred]
        best = blurred[errors.index(min(errors))]
        error = math.hypot(min(errors), proposal.estimate_extrapolation_error(best))
        return Candidate(model, error, proposal.penalty_factor)

    corrections = propose_corrections(train, estimator, context) if estimator else []
    corrected = [PrimaryModel(proposal, train) for proposal in corrections]
    # A fixed look fits its own images at least as well, and only other pairs can refute it.
    if corrected and not assign_pair_folds(len(train.pairs)):
        return select_candidate(map(score_model, corrected)).value
    adaptive = propose_adaptive_look(train, bool(normalization), context)
    if adaptive and dataset.adaptive_evidence:  # from many more pairs than these
        return PrimaryModel(adaptive, train)
    proposals = (propose(train, normalization, context) for propose in PROPOSERS)
    models = [PrimaryModel(proposal, train) for proposal in proposals if proposal]
    # Once the edit is known to follow the content, its own images cannot vouch for a look.
    if labeler := detect_regions(dataset, models[-1].stages, context):
        models = [PrimaryModel(each, train) for each in propose_regions(dataset, labeler, context)]
    if adaptive:  # it is validated on whole pairs, so it competes with regions too
        models.append(PrimaryModel(adaptive, train))
    best = select_candidate(map(score_model, [*models, *corrected]))
    # A wrong mask spoils few pixels, whereas a missing correction of each image spoils most.
    has_regions = best.value.proposal.content_use is ContentUse.REGIONS
    error = compute_median_error(best.value.predict_held_out(tiles)) if has_regions else best.error
    if combined := propose_adaptive_regions(dataset, error, context):
        best = select_candidate([best, score_model(PrimaryModel(combined, train))])
    return best.value


def _compute_held_out_error(results: Sequence[PairTile], dataset: PairDataset) -> float:
    """Return the RMSE. A pair that was left out whole is scored on its train cells too."""
    if not assign_pair_folds(len(dataset.pairs)):
        return math.sqrt(compute_mse(results, dataset.resolve_split(Split.VALIDATION)))
    tiles_by_pair: dict[int, list[PairTile]] = {}
    for tile in results:
        merged = tile.merge_into_train(Split.VALIDATION)
        tiles_by_pair.setdefault(tile.pair_index, []).append(merged)
    errors = [math.sqrt(compute_mse(tiles, Split.TRAIN)) for tiles in tiles_by_pair.values()]
    return fmean(errors or [0.0])
