"""Detects that an edit depends on image content, and proposes a region stage for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..data.dataset import PairDataset
from ..data.pair import ImagePair
from ..data.splits import Split
from ..ops.geometry import downsample_image
from ..stages.base import Stage
from ..stages.look.fit import measure_excess_change
from ..stages.look.lut import LUT_SIZE, build_lut_colors
from ..stages.look.stage import LookStage
from ..stages.region.adaptation import is_single_object
from ..stages.region.classifier import (
    LabeledFeatures,
    compute_features,
    compute_scores,
    fit_classifier,
)
from ..stages.region.recovery import RegionLabels, find_mixture, label_pairs
from ..stages.region.samples import compute_error_map
from ..stages.region.stage import RegionStage
from ..stages.sequence import StageSequence
from .branches import (
    BranchModel,
    measure_branch_error,
    restrict_to_branch,
    select_branch,
    select_branch_detail,
)
from .candidates import Candidate, select_candidate
from .context import SelectionContext
from .overlays import hide_overlays, select_overlays
from .proposal import ContentUse, Proposal, propose_identity

LEARNING_REGIONS = "Learning the regions"
DETAIL_MARGIN_PX = 2  # of the labels
SUPPLIED_MASK_SIDE_PX = 192

type Labeler = Callable[[Sequence[ImagePair]], list[RegionLabels]]


def detect_regions(
    dataset: PairDataset, look: Sequence[Stage], context: SelectionContext
) -> Labeler | None:
    """Return a labeler if several treatments explain the train split far better than `look`.

    This needs no encoder, so that other edits do not pay for one.
    """
    if dataset.has_region:
        return _read_supplied_labels
    labeler = _find_labeler(dataset, look, context)
    if labeler and (overlays := select_overlays(dataset, look, context)):
        return _find_labeler(hide_overlays(dataset, overlays), look, context)
    return labeler


def _find_labeler(
    dataset: PairDataset, look: Sequence[Stage], context: SelectionContext
) -> Labeler | None:
    train = dataset.hide_splits(Split.VALIDATION)
    config, pairs = context.config.region, _sample_pairs(train.pairs, context)
    check_cancelled = context.build_cancel_check(LEARNING_REGIONS)
    look_errors = compute_error_map([pair.transform_subsampled(look) for pair in pairs])
    subsampled = [pair.subsampled for pair in pairs]
    if not (recovery := find_mixture(subsampled, look_errors, config.recovery, check_cancelled)):
        return None
    mixture, error, look_error = recovery
    candidates: list[Candidate[Labeler | None]] = [
        Candidate(None, look_error),
        Candidate(
            lambda pairs: label_pairs(mixture, [pair.subsampled for pair in pairs]),
            error,
            config.mixture_penalty,
        ),
    ]
    return select_candidate(candidates).value


def propose_regions(
    dataset: PairDataset, labeler: Labeler, context: SelectionContext
) -> list[Proposal]:
    """Return the part that all regions share, no primary stage, and the region stage.

    `dataset` hides the test split.
    """
    model = _select_branches(dataset, labeler, context)
    can_predict = context.execution.encoder.is_available or dataset.has_region
    content_use = ContentUse.UNPREDICTABLE if can_predict else ContentUse.NEEDS_ENCODER
    config, error = context.config.region, model.estimate_extrapolation_error(dataset)
    proposals = [Proposal(model.fit_shared_stages, lambda _: error, content_use=content_use)]
    if not dataset.has_region:  # edge-preserving smoothing can resemble a blurred region
        proposals.append(replace(propose_identity(), penalty_factor=config.detail_only_penalty))
    if can_predict:
        fit_stages, penalty = model.add_detail(dataset).fit_region_stages, config.region_penalty
        proposals.append(Proposal(fit_stages, lambda _: error, penalty, ContentUse.REGIONS))
    return proposals


@dataclass(frozen=True)
class _RegionModel:
    """The branches' structure, whose parameters can be fitted to any pixels."""

    labeler: Labeler
    branches: dict[int, BranchModel]  # by label index, the largest first
    context: SelectionContext
    train_colors: dict[int, list[Stage]]  # each branch's color stages, fitted to the train split
    areas: list[float]  # by label index, summing to 1

    def estimate_extrapolation_error(self, dataset: PairDataset) -> float:
        """Return the RMS by which the branches change other colors more than the example shows."""
        pairs = [pair.subsampled for pair in _sample_pairs(dataset.pairs, self.context)]
        variance = sum(
            self.areas[index] * measure_excess_change(StageSequence(stages), pairs) ** 2
            for index, stages in self.train_colors.items()
        )
        return math.sqrt(self.context.config.look.unseen_color_fraction * variance)

    def add_detail(self, dataset: PairDataset) -> "_RegionModel":
        pairs, branches = dataset.pairs, {}
        labels = self.labeler(pairs)
        for index, branch in self.branches.items():
            inside = replace(
                dataset, pairs=restrict_to_branch(pairs, labels, index, DETAIL_MARGIN_PX)
            )
            stages = branch.assemble_stages(self.train_colors[index])
            branches[index] = replace(
                branch, detail=select_branch_detail(inside, stages, self.context)
            )
        return replace(self, branches=branches)

    def fit_region_stages(self, pairs: Sequence[ImagePair], is_final: bool = False) -> list[Stage]:
        pairs, encoder = _sample_pairs(pairs, self.context), self.context.execution.encoder
        labels = self.labeler(pairs)
        colors, order = self._fit_colors(pairs, labels), sorted(self.branches)
        branches = [StageSequence(self.branches[i].assemble_stages(colors[i])) for i in order]
        device = labels[0].masks.device
        if not encoder.is_available:
            return [RegionStage(branches, None).to(device)]
        images: list[LabeledFeatures] = []
        for pair, each in zip(pairs, labels, strict=True):
            self.context.execution.progress(LEARNING_REGIONS, len(images), len(pairs))
            features = compute_features(encoder, pair.build_context().large_image)
            images.append(LabeledFeatures(features, each.masks, each.confidence))
        weights, default_index = fit_classifier(images)
        if pairs[0].region is None:  # a user's mask already says which branch is the region
            order.sort(key=lambda index: index != default_index)
        weights = torch.stack([weights[:, index] for index in order], 1)
        is_object = all(is_single_object(compute_scores(weights, x.features)) for x in images)
        stage = RegionStage(
            [branches[index] for index in order],
            encoder.get_sha256(),
            "object" if is_object else "plain",
        ).to(device)
        stage.classifier.copy_(weights)
        return [stage]

    def fit_shared_stages(self, pairs: Sequence[ImagePair], is_final: bool = False) -> list[Stage]:
        """Return a look that moves each value only as far as every branch moves it."""
        pairs = _sample_pairs(pairs, self.context)
        branches = self._fit_colors(pairs, self.labeler(pairs)).values()
        colors = build_lut_colors(LUT_SIZE, pairs[0].subsampled.before.device)
        results = [StageSequence(stages).transform_colors(colors) for stages in branches]
        changes = torch.cat(results).clamp(0, 1) - colors
        shared = changes.amin(0).clamp_min(0) + changes.amax(0).clamp_max(0)
        if float(shared.abs().mean()) < self.context.config.region.min_shared_change:
            return []
        look = LookStage().to(colors.device)
        look.lut.copy_(shared.view_as(look.lut))
        return [look]

    def _fit_colors(
        self, pairs: Sequence[ImagePair], labels: Sequence[RegionLabels]
    ) -> dict[int, list[Stage]]:
        colors: dict[int, list[Stage]] = {}
        for index, branch in self.branches.items():
            inside = [
                p for p in restrict_to_branch(pairs, labels, index) if p.subsampled.weight.any()
            ]
            shared = next(iter(colors.values()), [])
            colors[index] = branch.fit_stages(inside, shared) if inside else shared
        return colors


def _select_branches(
    dataset: PairDataset, labeler: Labeler, context: SelectionContext
) -> _RegionModel:
    train = dataset.hide_splits(Split.VALIDATION)
    pairs = _sample_pairs(train.pairs, context)
    labels = labeler(pairs)
    totals = torch.stack([(each.masks * each.confidence).sum((0, 2, 3)) for each in labels]).sum(0)
    areas = (totals / totals.sum().clamp_min(1e-6)).tolist()
    branches: dict[int, BranchModel] = {}
    colors: dict[int, list[Stage]] = {}
    for index in sorted(range(len(areas)), key=lambda index: -areas[index]):
        inside = replace(train, pairs=restrict_to_branch(pairs, labels, index))
        shared = next(iter(colors.values()), [])
        branch, stages = select_branch(inside, shared, context)
        # The mixture may split one treatment, such as where it clips: prefer an earlier branch.
        error = measure_branch_error(inside.pairs, branch.assemble_stages(stages))
        candidates = [Candidate(index, error, context.config.region.branch_penalty)]
        for other in branches if labels[0].masks.shape[1] > 2 else ():
            merged = [
                replace(pair, branch_mask=each.masks[:, index, None] + each.masks[:, other, None])
                for pair, each in zip(inside.pairs, labels, strict=True)
            ]
            error = measure_branch_error(merged, branches[other].assemble_stages(colors[other]))
            candidates.insert(0, Candidate(other, error))
        if (target := select_candidate(candidates).value) != index:
            return _select_branches(dataset, _merge_labels(labeler, index, target), context)
        branches[index], colors[index] = branch, stages
    return _RegionModel(labeler, branches, context, colors, areas)


def _merge_labels(labeler: Labeler, source: int, target: int) -> Labeler:
    def merge_masks(labels: RegionLabels) -> RegionLabels:
        masks = list(labels.masks.split(1, 1))
        masks[target] = masks[target] + masks[source]
        del masks[source]
        return labels._replace(masks=torch.cat(masks, 1))

    return lambda pairs: [merge_masks(labels) for labels in labeler(pairs)]


def _read_supplied_labels(pairs: Sequence[ImagePair]) -> list[RegionLabels]:
    downsample, labels = partial(downsample_image, max_side_px=SUPPLIED_MASK_SIDE_PX), []
    for pair in pairs:
        assert pair.region is not None
        region = downsample(pair.region)
        labels.append(
            RegionLabels(torch.cat([1 - region, region], 1), downsample(pair.subsampled.weight))
        )
    return labels


def _sample_pairs(pairs: Sequence[ImagePair], context: SelectionContext) -> list[ImagePair]:
    """Return evenly spaced pairs, since each costs a run of the encoder."""
    count = min(len(pairs), context.config.region.max_pair_count)
    return [pairs[rank * len(pairs) // count] for rank in range(count)]
