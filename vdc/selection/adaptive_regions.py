"""Proposes an adaptive look followed by a region stage.

No mixture fits pairs that each need their own correction, so each pair is labeled alone. The look
is fitted to the larger region, and the branches to befores that have their own correction applied.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.color_sample import ColorSample
from ..data.dataset import PairDataset
from ..data.pair import ImagePair
from ..data.registration.align import AlignedPair
from ..data.splits import Split, assign_pair_folds
from ..ops.geometry import NormalizedBox
from ..ops.pooling import pool_mean
from ..stages.adaptive.fitter import AdaptiveFitter
from ..stages.affine import fit_affine
from ..stages.base import Stage
from ..stages.region.recovery import RegionLabels
from ..stages.sequence import StageSequence
from .adaptive import fit_single_pair
from .branches import restrict_to_branch
from .context import SelectionContext
from .proposal import ContentUse, Proposal
from .regions import Labeler, detect_regions, propose_regions
from .survey import PairSurvey

MIN_IMPROVABLE_ERROR = 0.012  # of the best other model, on held-out pairs
MAX_SEARCHED_PAIRS = 8
MAX_INITIAL_FAILURES = 2  # the search ends if this many first pairs have no region
ORIENTATION_SIDE_PX = 168


def propose_adaptive_regions(
    dataset: PairDataset, best_error: float, context: SelectionContext
) -> Proposal | None:
    """Return None unless most pairs show two regions. `dataset` hides the test split."""
    can_predict = dataset.has_region or context.execution.encoder.is_available
    is_improvable = best_error > MIN_IMPROVABLE_ERROR
    if not (can_predict and is_improvable and assign_pair_folds(len(dataset.pairs))):
        return None
    train = dataset.hide_splits(Split.VALIDATION)
    pair_count = len(train.pairs) if train.has_region else min(len(train.pairs), MAX_SEARCHED_PAIRS)
    labelers = _find_pair_labelers(replace(dataset, pairs=dataset.pairs[:pair_count]), context)
    if 2 * len(labelers) <= pair_count:
        return None
    indices = list(labelers)
    labels = [labelers[index]([train.pairs[index]])[0] for index in indices]
    channel_orders = dict(zip(indices, _order_labels(train, indices, labels, context), strict=True))

    def label_pair(index: int, weight: Tensor) -> RegionLabels:
        pair = dataset.pairs[index]
        (each,) = labelers[index](
            [replace(pair, subsampled=replace(pair.subsampled, weight=weight))]
        )
        return each._replace(masks=each.masks[:, channel_orders[index]])

    def restrict_to_base(pair: ImagePair) -> ImagePair:
        if pair.index not in labelers:
            return pair
        return restrict_to_branch([pair], [label_pair(pair.index, pair.subsampled.weight)], 0)[0]

    bases = [restrict_to_base(pair) for pair in train.pairs[:pair_count]]
    samples = [ColorSample.from_pair(pair.subsampled) for pair in bases]
    fitter = PairSurvey.from_samples(samples, context.config, context.build_cancel_check()).fitter
    shared, corrected = fitter.fit_stage(range(pair_count)), {}
    for position, index in enumerate(indices):
        stages = [shared, fit_affine([bases[index].transform_subsampled([shared])])]
        corrected[index] = _transform_pair(dataset.pairs[index], stages, position)
    proposals = propose_regions(
        replace(dataset, pairs=list(corrected.values())),
        lambda pairs: [label_pair(indices[pair.index], pair.subsampled.weight) for pair in pairs],
        context,
    )
    regions = next(each for each in proposals if each.content_use is ContentUse.REGIONS)

    def fit_stages(pairs: Sequence[ImagePair], is_final: bool = False) -> list[Stage]:
        pairs, source = [pair for pair in pairs if pair.index < pair_count], fitter
        if is_final:  # these are all the pairs, and also show their held-out splits
            final = [ColorSample.from_pair(restrict_to_base(pair).subsampled) for pair in pairs]
            source = fitter.replace_samples(final)
        inputs = [
            replace(each, subsampled=replace(each.subsampled, weight=pair.subsampled.weight))
            for pair in pairs
            if (each := corrected.get(pair.index))
        ]
        look = source.fit_stage([pair.index for pair in pairs])
        return [look, *regions.fit_stages(inputs, is_final)]

    return replace(regions, fit_stages=fit_stages, penalty_factor=fitter.config.penalty_factor)


def _find_pair_labelers(dataset: PairDataset, context: SelectionContext) -> dict[int, Labeler]:
    """Return, by index, a labeler for each pair that alone shows exactly two treatments."""
    train, labelers = dataset.hide_splits(Split.VALIDATION), dict[int, Labeler]()
    for pair, train_pair in zip(dataset.pairs, train.pairs, strict=True):
        if not labelers and pair.index >= MAX_INITIAL_FAILURES:
            break
        sample = ColorSample.from_pair(train_pair.subsampled)
        look = fit_single_pair(AdaptiveFitter.from_samples([sample], context.config.adaptive), 0)
        labeler = detect_regions(replace(dataset, pairs=[pair]), [look], context)
        if labeler and labeler([train_pair])[0].masks.shape[1] == 2:
            labelers[pair.index] = labeler
    return labelers


def _order_labels(
    train: PairDataset, indices: list[int], labels: list[RegionLabels], context: SelectionContext
) -> list[list[int]]:
    """Return each pair's order of masks that puts like content together, the larger area first."""
    if train.has_region:
        return [[0, 1]] * len(indices)
    differences = []
    for index, each in zip(indices, labels, strict=True):
        image = train.pairs[index].subsampled.downsampled_image
        tokens = context.execution.encoder.encode_image(image, ORIENTATION_SIDE_PX)
        weights = pool_mean((each.masks * each.confidence).cpu(), tokens.shape[2:])
        means = F.normalize(weights[0].flatten(1), 1) @ tokens[0].flatten(1).T.cpu()
        differences.append(means[0] - means[1])
    signs = torch.linalg.svd(torch.stack(differences), full_matrices=False).U[:, 0].sign()
    first_areas = torch.tensor([float(each.masks[:, 0].mean()) for each in labels])
    is_first_larger = bool(signs @ (first_areas - 0.5) >= 0)
    return [[0, 1] if (sign > 0) == is_first_larger else [1, 0] for sign in signs.tolist()]


def _transform_pair(pair: ImagePair, stages: Sequence[Stage], index: int) -> ImagePair:
    """Return `pair` at `index`, with the color `stages` applied to every view of its before."""
    transform, context = StageSequence(stages).bind_context(pair.build_context())

    def load_aligned() -> AlignedPair:
        aligned = pair.load_aligned()
        colors, weight = aligned.before[:, :3], aligned.before[:, 3:]
        return replace(aligned, before=torch.cat([transform(colors, NormalizedBox()), weight], 1))

    cached_tiles = {
        layout: [replace(x, before=transform(x.before, x.box), pair_index=index) for x in tiles]
        for layout, tiles in pair.cached_tiles.items()
    }
    return replace(
        pair,
        index=index,
        subsampled=pair.transform_subsampled(stages),
        load_aligned=load_aligned,
        cached_tiles=cached_tiles,
        downsample_large=context.downsample_large,
    )
