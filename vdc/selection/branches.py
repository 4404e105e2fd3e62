"""Selects the stages of one branch of a region edit, from the pixels where it alone acts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from ..data.dataset import PairDataset
from ..data.pair import ImagePair, SubsampledPair
from ..data.splits import Split
from ..data.tiles import erase_hidden_pixels, filter_tiles
from ..ops.geometry import NormalizedBox, compute_mean_side, downsample_image
from ..ops.metrics import compute_weighted_mean
from ..stages.affine import fit_affine, fit_clipping_gain
from ..stages.base import Stage
from ..stages.blur import MAX_SIGMA, MIN_SIGMA, BlurStage
from ..stages.grain.fit import fit_grain
from ..stages.look.fit import fit_initial_look, search_look
from ..stages.region.recovery import RegionLabels
from .candidates import ERROR_FLOOR, Candidate, select_candidate
from .context import SelectionContext
from .detail import DetailSelector

AVERAGED_SIDE_PX = 192
RMS_TO_MEAN_ABSOLUTE = 0.8

# (a branch's pairs, the color stages of the largest branch) -> the branch's color stages
type ColorFitter = Callable[[Sequence[SubsampledPair], list[Stage]], list[Stage]]


@dataclass(frozen=True)
class BranchModel:
    """A branch's structure. Its color stages can be fitted again to other pixels."""

    blur: BlurStage | None
    fit_colors: ColorFitter
    detail: tuple[Stage, ...] = ()

    def fit_stages(self, pairs: Sequence[ImagePair], shared: list[Stage]) -> list[Stage]:
        """Return the color stages for `pairs`, which `restrict_to_branch` returned."""
        return self.fit_colors([_blur_pair(pair, self.blur) for pair in pairs], shared)

    def assemble_stages(self, color_stages: list[Stage]) -> list[Stage]:
        return [*([self.blur] if self.blur else []), *color_stages, *self.detail]


def restrict_to_branch(
    pairs: Sequence[ImagePair], labels: Sequence[RegionLabels], index: int, margin_px: int = 1
) -> list[ImagePair]:
    """Return `pairs` with weight only where branch `index` alone acts."""
    return [
        replace(
            pair.scale_weight(each.compute_interior(index, pair.subsampled.weight, margin_px)),
            branch_mask=each.masks[:, index, None],
        )
        for pair, each in zip(pairs, labels, strict=True)
    ]


def select_branch(
    train: PairDataset, shared: list[Stage], context: SelectionContext
) -> tuple[BranchModel, list[Stage]]:
    """Return the model and its color stages. `train` has weight only inside the branch."""
    pairs = [pair for pair in train.pairs if pair.subsampled.weight.any()]
    if not pairs:  # a small region may lie wholly in the held-out cells
        return BranchModel(None, _append_affine), shared
    blur = _select_blur(pairs, context)
    inputs = [_blur_pair(pair, blur) for pair in pairs]
    fit_colors, stages = select_candidate(_propose_colors(inputs, train, shared, context)).value
    return BranchModel(blur, fit_colors), stages


def select_branch_detail(
    dataset: PairDataset, stages: list[Stage], context: SelectionContext
) -> tuple[Stage, ...]:
    """Return the grain or the detail stages that follow `stages` in the branch of `dataset`."""
    tiles = [erase_hidden_pixels(x) for x in dataset.transform_tiles(stages, dataset.read_tiles())]
    splits = (Split.TRAIN, dataset.resolve_split(Split.VALIDATION))
    if not all(filter_tiles(tiles, split) for split in splits):
        return ()
    tiles = [tile for tile in tiles if tile.weight.any()]
    selector = DetailSelector(dataset, context)
    # A few pixels of another branch must not pass for a change of detail.
    limit = context.config.region.max_detail_residual
    clipped = [replace(x, before=x.before.clamp(x.after - limit, x.after + limit)) for x in tiles]
    if not selector.has_visible_error(clipped):
        return ()
    mean_side_px = compute_mean_side(*dataset.pairs[0].size)
    if grain := fit_grain(tiles, mean_side_px, dataset.export_noise, context.config.grain):
        return (grain,)
    return tuple(selector.select_model(tiles).stages)


def measure_branch_error(pairs: Sequence[ImagePair], stages: list[Stage]) -> float:
    return _measure_error([_average_pair(pair.transform_subsampled(stages)) for pair in pairs])


def _propose_colors(
    pairs: Sequence[SubsampledPair],
    train: PairDataset,
    shared: list[Stage],
    context: SelectionContext,
) -> Iterator[Candidate[tuple[ColorFitter, list[Stage]]]]:
    """An affine map has too few parameters to overfit. A look estimates its own overfitting."""
    config, errors = context.config.region, []

    def score_fitter(
        fit_colors: ColorFitter, penalty_factor: float, extrapolation_error: float = 0.0
    ) -> Candidate[tuple[ColorFitter, list[Stage]]]:
        stages = fit_colors(pairs, shared)
        errors.append(_measure_error([_average_pair(pair.transform(stages)) for pair in pairs]))
        error = errors[-1] + RMS_TO_MEAN_ABSOLUTE * extrapolation_error
        return Candidate((fit_colors, stages), error, penalty_factor)

    yield score_fitter(lambda *_: [], 1.0)
    yield score_fitter(lambda pairs, _: _append_affine(pairs, []), config.affine_penalty)
    if errors[-1] > ERROR_FLOOR:
        yield score_fitter(_fit_clipped_affine, config.affine_penalty**2)
    if shared:
        yield score_fitter(lambda _, shared: shared, 1.0)
        yield score_fitter(_append_affine, config.affine_penalty**2)
    if min(errors) > config.min_improvable_error:
        initial = fit_initial_look(pairs, context.build_cancel_check(), context.config.look)
        is_pixel_exact = train.is_aligned and not train.export_noise
        search = search_look(initial, pairs, not train.has_mask, is_pixel_exact)
        if RMS_TO_MEAN_ABSOLUTE * search.extrapolation_error >= min(errors):  # it cannot win
            return
        yield score_fitter(
            lambda pairs, _: [search.fit_stage(pairs, True)],
            config.look_penalty,
            search.extrapolation_error,
        )


def _append_affine(pairs: Sequence[SubsampledPair], stages: list[Stage]) -> list[Stage]:
    return [*stages, fit_affine([_average_pair(pair.transform(stages)) for pair in pairs])]


def _fit_clipped_affine(pairs: Sequence[SubsampledPair], _: list[Stage]) -> list[Stage]:
    return _append_affine(pairs, [fit_clipping_gain([_average_pair(pair) for pair in pairs])])


def _select_blur(pairs: Sequence[ImagePair], context: SelectionContext) -> BlurStage | None:
    """Search the radius on averaged pixels, and then compare on those that show fine detail."""
    averaged = [_average_pair(_blur_pair(pair, None)) for pair in pairs]

    def measure_sigma(sigma: float) -> float:
        blurred = list(averaged)
        for index, pair in enumerate(pairs if sigma else []):
            small = averaged[index].before
            result = BlurStage(sigma).blur_image(small, pair.branch_mask)
            blurred[index] = replace(
                averaged[index], before=NormalizedBox().sample_maps(result, small)
            )
        affine = fit_affine(blurred)
        return _measure_error([pair.transform([affine]) for pair in blurred])

    measure_error, config = cache(measure_sigma), context.config.region
    if measure_error(0.0) < config.min_improvable_error:
        return None
    sigma = min((2 * MIN_SIGMA * 3**power for power in range(3)), key=measure_error)
    for factor in (3**0.5, 3**0.25, 3**0.125, 3**0.0625):
        trials = (sigma, max(MIN_SIGMA, sigma / factor), min(MAX_SIGMA, sigma * factor))
        sigma = min(trials, key=measure_error)
    candidates = []
    for blur, penalty_factor in ((None, 1.0), (BlurStage(sigma), config.blur_penalty)):
        inputs = [_blur_pair(pair, blur) for pair in pairs]
        stages = _append_affine(inputs, [])
        error = _measure_error([pair.transform(stages) for pair in inputs])
        candidates.append(Candidate(blur, error, penalty_factor))
    return select_candidate(candidates).value


def _blur_pair(pair: ImagePair, blur: BlurStage | None) -> SubsampledPair:
    result = pair.transform_subsampled([blur]) if blur else pair.subsampled
    if pair.is_out_of_range:
        return result
    # Downsampled white can round to above 1, which would turn off every stage's clipping.
    return replace(result, downsampled_image=result.downsampled_image.clamp(0, 1))


def _average_pair(pair: SubsampledPair) -> SubsampledPair:
    """Averaging removes the noise that would attenuate a fit."""
    before, after, weight = (
        downsample_image(image, AVERAGED_SIDE_PX)
        for image in (pair.before, pair.after, pair.weight)
    )
    return replace(pair, before=before, after=after, weight=weight * (weight > 0.99))


def _measure_error(results: Sequence[SubsampledPair]) -> float:
    """Return the mean absolute difference between the befores and the afters."""
    residuals, weights = (
        torch.cat([image.flatten(2) for image in images], 2)
        for images in zip(*(((x.before - x.after).abs(), x.weight) for x in results), strict=True)
    )
    return float(compute_weighted_mean(residuals, weights))
