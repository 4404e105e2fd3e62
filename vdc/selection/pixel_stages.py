"""Selects the pixel-space stages without the test split, and then refits them on every split."""

from dataclasses import dataclass

from ..data.dataset import PairDataset
from ..data.splits import Split
from ..data.tiles import PairTile, erase_hidden_pixels, filter_tiles
from ..ops.geometry import compute_mean_side
from ..stages.base import Stage
from ..stages.grain import fit_grain
from ..stages.grayscale import GrayscaleStage, is_grayscale_conversion
from ..stages.look.fit import fit_color_look
from ..stages.normalization import NormalizationStage, fit_normalization
from .context import SelectionContext
from .detail import DetailModel, DetailSelector
from .faults import select_correction
from .overlays import hide_overlays, select_overlays
from .primary import PrimaryModel, select_primary_model


@dataclass(frozen=True)
class PixelSelection:
    """Fitted to the train split and selected on the validation split."""

    normalization: NormalizationStage  # its targets are the example's, even if it is unused
    primary: PrimaryModel
    detail: DetailModel
    grayscale: list[Stage]
    grain: list[Stage]

    def predict_test_tiles(self, dataset: PairDataset) -> tuple[list[PairTile], list[PairTile]]:
        """Return the tiles of the test split, and their results without grain."""
        tiles = filter_tiles(dataset.read_tiles(), dataset.resolve_split(Split.TEST))
        stages = [*self.detail.stages, *self.grayscale]
        return tiles, dataset.transform_tiles(stages, self.primary.predict_held_out(tiles))


@dataclass(frozen=True)
class PixelStages:
    """Refitted on every split. A steering blends with `base`, and precedes `trailing`."""

    removals: list[Stage]  # overlays to remove, which also start `base`
    base: list[Stage]
    trailing: list[Stage]
    dataset: PairDataset  # hides the pixels that overlays cover, which no score may count


def select_pixel_stages(dataset: PairDataset, context: SelectionContext) -> PixelSelection:
    dataset, check_cancelled = dataset.hide_splits(Split.TEST), context.build_cancel_check()
    train, config = dataset.hide_splits(Split.VALIDATION), context.config
    normalization = fit_normalization(train.subsampled_pairs, check_cancelled, config.normalization)
    normalizing: list[Stage] = [normalization] if normalization.corrections else []

    # An overlay biases the look, and a poor look conceals an overlay: so detect before and after.
    if dataset.adaptive_evidence:
        initial: list[Stage] = [dataset.adaptive_evidence.stage]
    else:
        normalized = [pair.transform_subsampled(normalizing) for pair in train.pairs]
        initial = [*normalizing, fit_color_look(normalized, check_cancelled, config.look)]
    overlays = select_overlays(dataset, initial, context)
    visible = hide_overlays(dataset, overlays)
    correction = select_correction(
        visible.hide_splits(Split.VALIDATION), None if normalizing else initial[-1], config.fault
    )
    estimator = None if correction is None or correction.is_limiter else correction
    if correction and not estimator:
        normalizing = [correction]
    primary = select_primary_model(visible, normalizing, context, estimator)
    if primary.proposal.content_use:  # each branch has its own detail stages
        return PixelSelection(normalization, primary, DetailModel(), grayscale=[], grain=[])
    dataset = hide_overlays(dataset, overlays or select_overlays(dataset, primary.stages, context))

    # With a shared fit, the network would learn to identify each pair and to correct its tone.
    tiles = [erase_hidden_pixels(tile) for tile in primary.predict_per_pair(dataset.read_tiles())]
    mean_side_px = compute_mean_side(*dataset.pairs[0].size)
    # An after has fine texture that haze or darkness erased from its before, and that is no grain.
    grain = (
        None if estimator else fit_grain(tiles, mean_side_px, dataset.export_noise, config.grain)
    )
    # Tuning would memorize the few loaded pairs, or the tones that a correction leaves.
    allows_tuning = not (dataset.adaptive_evidence or estimator)
    detail = (
        DetailModel()
        if grain
        else DetailSelector(dataset, context).select_model(tiles, allows_tuning)
    )
    is_grayscale = is_grayscale_conversion(dataset.subsampled_pairs, config.grayscale)
    return PixelSelection(
        normalization,
        primary,
        detail,
        grayscale=[GrayscaleStage()] if is_grayscale else [],
        grain=[grain] if grain else [],
    )


def refit_pixel_stages(
    selection: PixelSelection, dataset: PairDataset, context: SelectionContext
) -> PixelStages:
    """An overlay is fixed to its position, so only every split together shows all of it."""
    overlays = select_overlays(dataset, selection.primary.stages, context)
    dataset = hide_overlays(dataset, overlays)
    primary = selection.primary.proposal.fit_stages(dataset.pairs, is_final=True)
    detail = selection.detail.refit_stages(
        lambda: selection.primary.predict_per_pair(dataset.read_tiles()), context
    )
    removals: list[Stage] = [overlay for overlay in overlays if overlay.is_removal]
    additions = [overlay for overlay in overlays if not overlay.is_removal]
    trailing = [*selection.grayscale, *selection.grain, *additions]
    return PixelStages(removals, [*removals, *primary, *detail], trailing, dataset)
