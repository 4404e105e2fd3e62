"""Selects the stage for high-frequency detail: none, a kernel, or the network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..data.augmentation import GEOMETRIC_AUGMENTATIONS, RESTORATION_AUGMENTATIONS, AugmentationName
from ..data.dataset import PairDataset
from ..data.splits import Split
from ..data.tiles import PairTile, compute_mse, erase_hidden_pixels, filter_tiles
from ..models.detail_network import DetailNetwork
from ..stages.base import Stage
from ..stages.detail.fit import TuningSchedule, condition_network, fine_tune_network
from ..stages.detail.stage import DetailStage
from ..stages.kernel import fit_kernel
from .candidates import Candidate, select_candidate
from .context import LEARNING_DETAIL, SelectionContext
from .detail_metrics import classify_effect, compute_detail_mse, measure_detail_energy


@dataclass(frozen=True)
class DetailModel:
    stage: Stage | None = None
    network: DetailNetwork | None = None  # that of `stage`, in full precision
    schedule: TuningSchedule | None = None  # None: the network is as pretrained

    @property
    def stages(self) -> list[Stage]:
        return [self.stage] if self.stage else []

    def refit_stages(
        self, read_tiles: Callable[[], list[PairTile]], context: SelectionContext
    ) -> list[Stage]:
        """Condition the network again, or tune it further, on every split of the tiles."""
        if self.network is None:
            return self.stages
        tiles, config = [t.merge_into_train(*Split) for t in read_tiles()], context.config.detail
        if self.schedule is None:
            return _condition_model(tiles, context).stages
        step_count = math.ceil(config.refit_length * context.tuning_steps)
        schedule = self.schedule._replace(
            step_count=step_count, learning_rate=config.refit_learning_rate
        )
        return self.fine_tune(tiles, schedule, context).stages

    def fine_tune(
        self, tiles: Sequence[PairTile], schedule: TuningSchedule, context: SelectionContext
    ) -> "DetailModel":
        """Return a tuned copy of a model that has a network."""
        assert self.network is not None and isinstance(self.stage, DetailStage)

        def report_step(done: int) -> None:
            context.execution.progress(LEARNING_DETAIL, done, schedule.step_count)

        network = fine_tune_network(self.network, tiles, schedule, report_step)
        return DetailModel(DetailStage.from_network(network, self.stage.effect), network, schedule)


class DetailTrial(NamedTuple):
    model: DetailModel
    results: list[PairTile]  # of the validation tiles


class DetailSelector:
    """Its methods take tiles whose befores are the results of the primary stages."""

    def __init__(self, dataset: PairDataset, context: SelectionContext) -> None:
        self._dataset, self._context, self._config = dataset, context, context.config.detail
        self._split = dataset.resolve_split(Split.VALIDATION)
        self._check_cancelled = context.build_cancel_check(LEARNING_DETAIL)

    def has_visible_error(self, tiles: Sequence[PairTile]) -> bool:
        """Whether `tiles` have a high-frequency error that exporting the files does not explain."""
        threshold = self._config.min_detail_mse + self._dataset.export_noise
        return self._dataset.is_aligned and compute_detail_mse(tiles, Split.TRAIN) > threshold

    def run_pretrained(self, tiles: Sequence[PairTile]) -> DetailTrial:
        return self._run_trial(_condition_model(tiles, self._context), tiles)

    def select_model(self, tiles: list[PairTile], allows_tuning: bool = True) -> DetailModel:
        if not self.has_visible_error(tiles):
            return DetailModel()
        config, kernel_config = self._config, self._context.config.kernel
        kernel = fit_kernel(tiles, self._split, self._check_cancelled, kernel_config)
        pretrained = self.run_pretrained(tiles)
        is_restoration = self._is_restoration(pretrained, tiles)
        kernel_penalty, network_penalty = config.kernel_penalty, config.network_penalty
        if is_restoration:
            network_penalty = config.restoration_penalty
            if not kernel.is_sharpening:
                kernel_penalty = config.softening_kernel_penalty
        best = select_candidate(
            self._score_trial(trial, tiles, penalty_factor, is_restoration and trial is pretrained)
            for trial, penalty_factor in (
                (self._run_trial(DetailModel(), tiles), 1.0),
                (self._run_trial(DetailModel(kernel), tiles), kernel_penalty),
                (pretrained, network_penalty),
            )
        )
        if not allows_tuning:
            return best.value.model
        return self._try_tuning(pretrained.model, tiles, best, is_restoration) or best.value.model

    def _is_restoration(self, pretrained: DetailTrial, tiles: Sequence[PairTile]) -> bool:
        """Whether the network improves the befores, and leaves the afters nearly unchanged."""
        split, inputs = self._split, filter_tiles(tiles, self._split)
        if compute_mse(pretrained.results, split) >= compute_mse(inputs, split):
            return False
        afters = [replace(tile, before=erase_hidden_pixels(tile).after) for tile in inputs]
        after_change = compute_mse(self._run_trial(pretrained.model, afters).results, split)
        before_change = compute_mse(
            [replace(tile, after=tile.before) for tile in inputs],
            split,
            [tile.before for tile in pretrained.results],
        )
        return after_change < self._config.max_restoration_mse_fraction * before_change

    def _try_tuning(
        self,
        pretrained: DetailModel,
        tiles: list[PairTile],
        untuned: Candidate[DetailTrial],
        is_restoration: bool,
    ) -> DetailModel | None:
        """Return a fine-tuned model if a short trial clearly beats `untuned`."""
        config, context = self._config, self._context
        input_mse = compute_mse(tiles, self._split)
        removed_error = max(0.0, math.sqrt(input_mse) - untuned.error)
        forgetting_error = config.forgetting_fraction * removed_error
        is_known_edit = untuned.value.model is pretrained
        min_penalty = config.pretrained_tuning_penalty if is_known_edit else config.tuning_penalty
        if is_known_edit and untuned.error**2 < config.max_solved_mse_fraction * input_mse:
            if is_restoration:
                min_penalty = config.solved_tuning_penalty
            else:
                min_penalty, forgetting_error = config.style_tuning_penalty, 0.0

        def score_tuning(
            step_count: int, augmentations: tuple[AugmentationName, ...]
        ) -> Candidate[DetailTrial]:
            augmentations += RESTORATION_AUGMENTATIONS if is_restoration else ()
            schedule = TuningSchedule(step_count, config.learning_rate, augmentations)
            model = pretrained.fine_tune(tiles, schedule, context)
            tuned = self._score_trial(self._run_trial(model, tiles), tiles, 1.0)
            risk = math.hypot(1, forgetting_error / tuned.cost)
            return replace(tuned, penalty_factor=max(min_penalty, risk))

        # A network can memorize the example's palette, so a part of its gain must be in luma.
        luma_mse = compute_detail_mse(untuned.value.results, self._split, uses_luma=True)
        max_luma_mse = luma_mse - config.min_luma_gain * untuned.error**2
        if max_luma_mse <= 0 or untuned.error**2 < config.min_detail_mse:
            return None
        trial_step_count = min(config.trial_step_count, context.tuning_steps)
        trial = score_tuning(trial_step_count, ())
        trial_luma_mse = compute_detail_mse(trial.value.results, self._split, uses_luma=True)
        if select_candidate([untuned, trial]) is untuned or trial_luma_mse > max_luma_mse:
            return None
        augmented = score_tuning(trial_step_count, GEOMETRIC_AUGMENTATIONS)
        is_invariant = augmented.cost <= config.unaugmented_penalty * trial.cost
        step_count = math.ceil(config.tuning_length * context.tuning_steps)
        tuned = score_tuning(step_count, GEOMETRIC_AUGMENTATIONS if is_invariant else ())
        return select_candidate([tuned, trial]).value.model

    def _run_trial(self, model: DetailModel, tiles: Sequence[PairTile]) -> DetailTrial:
        self._check_cancelled()
        validation_tiles = filter_tiles(tiles, self._split)
        return DetailTrial(model, self._dataset.transform_tiles(model.stages, validation_tiles))

    def _score_trial(
        self,
        trial: DetailTrial,
        inputs: Sequence[PairTile],
        penalty_factor: float,
        keeps_detail: bool = False,
    ) -> Candidate[DetailTrial]:
        """A stage gets no credit for imitating export noise, or for blurring displaced detail.

        `keeps_detail` is whether the stage is known to leave a sharp image sharp.
        """
        mse = compute_mse(trial.results, self._split)
        if trial.model.stage is None:
            return Candidate(trial, math.sqrt(mse), penalty_factor)
        input_energy, target_energy = measure_detail_energy(inputs, self._split)
        result_energy, _ = measure_detail_energy(trial.results, self._split)
        config = self._config
        target_keeps_detail = target_energy > config.min_energy_fraction * input_energy
        is_blurred = result_energy < config.min_energy_fraction * min(input_energy, target_energy)
        is_inaccurate = mse > config.max_blur_mse_fraction * compute_mse(inputs, self._split)
        if target_keeps_detail and is_blurred and is_inaccurate and not keeps_detail:
            return Candidate(trial, math.inf)
        return Candidate(trial, math.sqrt(mse + self._dataset.export_noise), penalty_factor)


def _condition_model(tiles: Sequence[PairTile], context: SelectionContext) -> DetailModel:
    examples = [(tile.before, tile.after, tile.train_weight) for tile in tiles]
    network = condition_network(context.pretrained, examples)
    return DetailModel(DetailStage.from_network(network, classify_effect(tiles)), network)
