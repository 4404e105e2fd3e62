"""Learns an edit: load and register the pairs, select stages, refit them, evaluate and report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .config import TrainingConfig
from .data.dataset import PairDataset
from .data.loading import build_dataset
from .data.tiles import PairTile
from .edit import Edit
from .execution import ExecutionContext
from .ops.geometry import compute_mean_side
from .reporting.region_panels import draw_region_panels
from .reporting.report_image import draw_report, draw_thumbnail, render_example
from .reporting.summary import Summary, build_summary
from .seeding import fork_rng
from .selection.context import SelectionContext
from .selection.evaluation import EvaluationResult, Outcome, evaluate_edit
from .selection.pixel_stages import refit_pixel_stages, select_pixel_stages
from .selection.proposal import ContentUse
from .stages.base import Stage
from .stages.normalization import NormalizationStage, build_identity_normalization
from .stages.sequence import StageSequence
from .statistics import TrainingStatistics
from .steering.fit import SteeringResult, TrainingModel, fit_steering_stage


@dataclass(frozen=True)
class LearnResult:
    """On the CPU. Images are (1, 3, height, width) in 0..1."""

    edit: Edit
    evaluation: EvaluationResult
    report: Tensor
    preview: Tensor  # a thumbnail of the first before beside its result
    summary: Summary
    # For each pair, stages whose primary ones were fitted without it. Empty without pair folds.
    held_out_stages: list[tuple[Stage, ...]]


class _FittedEdit(NamedTuple):
    stages: list[Stage]
    normalization: NormalizationStage  # its targets are the example's
    test_inputs: list[PairTile]
    test_results: list[PairTile]  # of the stages before their final refit
    steering: SteeringResult | None
    content_use: ContentUse | None = None
    held_out_stages: Sequence[Sequence[Stage]] = ()


def learn_from_pairs(
    befores: Sequence[Tensor],
    afters: Sequence[Tensor],
    masks: Sequence[Tensor] | None,
    config: TrainingConfig,
    execution: ExecutionContext,
    model: TrainingModel | None = None,
    settings: str = "",
    seed: int = 0,
    regions: Sequence[Tensor] | None = None,
) -> LearnResult:
    """Load the sequences, as `build_dataset` describes them, and learn on the execution device."""
    with torch.inference_mode(False), torch.no_grad(), fork_rng(seed):
        dataset = build_dataset(
            befores,
            afters,
            execution.progress,
            masks,
            execution.device,
            config.selection.registration,
            regions,
        )
        return learn_from_dataset(dataset, config, execution, model, settings)


def learn_from_dataset(
    dataset: PairDataset,
    config: TrainingConfig,
    execution: ExecutionContext,
    model: TrainingModel | None = None,
    settings: str = "",
) -> LearnResult:
    """Learn on the dataset's device. `settings` names the preset and seed in the summary."""
    execution = replace(execution, device=dataset.device, encoder=execution.encoder.with_cache())
    dataset = dataset.with_encoder(execution.encoder)
    fit_edit = _fit_with_pixel_stages if config.finish else _fit_steering_alone
    stages, normalization, inputs, results, steering, content_use, held_out = fit_edit(
        dataset, config, execution, model
    )
    evaluation = evaluate_edit(stages, dataset, inputs, results, config.selection, content_use)
    if evaluation.outcome is Outcome.NOT_LEARNED and not _uses_steering(steering):
        stages = [steering.stage.with_use("unused", StageSequence())] if steering else []
        held_out = ()

    mean_side_px = compute_mean_side(*dataset.pairs[0].size)
    statistics = TrainingStatistics.from_pairs(
        dataset.subsampled_pairs, normalization.cpu(), mean_side_px
    )
    edit = Edit(tuple(stage.cpu() for stage in stages))
    statistics = statistics.with_match_target(
        dataset.subsampled_pairs, edit.list_stages(), execution.encoder
    )
    edit = replace(edit, statistics=statistics)
    summary = build_summary(edit, evaluation, dataset, steering, settings)
    before, result, after = render_example(edit, dataset, execution)
    return LearnResult(
        replace(
            edit,
            summary=summary.text,
            thumbnail=draw_thumbnail(before, after),
            is_learned=evaluation.outcome is not Outcome.NOT_LEARNED,
        ),
        evaluation,
        report=draw_report(
            before, result, after, summary, draw_region_panels(edit, dataset.pairs[0])
        ),
        preview=draw_thumbnail(before, result)[None] / 255,
        summary=summary,
        held_out_stages=[tuple(stage.cpu() for stage in each) for each in held_out],
    )


def _fit_with_pixel_stages(
    dataset: PairDataset,
    config: TrainingConfig,
    execution: ExecutionContext,
    model: TrainingModel | None,
) -> _FittedEdit:
    context = SelectionContext(config.selection, execution, config.finish_steps)
    selection = select_pixel_stages(dataset, context)
    final = refit_pixel_stages(selection, dataset, context)
    inputs, results = selection.predict_test_tiles(final.dataset)
    base, steering = final.base, None
    if model is not None:
        # The blend is selected and scored beside stages that never saw the held-out splits.
        held_out_base = [*final.removals, *selection.primary.stages, *selection.detail.stages]
        steering = fit_steering_stage(
            model, final.dataset, held_out_base, config, execution.progress
        )
        base = [steering.stage.with_use(steering.stage.use, StageSequence(final.base))]
        if _uses_steering(steering):
            inputs, results = steering.input_tiles, steering.result_tiles
    return _FittedEdit(
        [*base, *final.trailing],
        selection.normalization,
        inputs,
        results,
        steering,
        selection.primary.proposal.content_use,
        [
            [*final.removals, *primary, *selection.detail.stages, *final.trailing]
            for primary in selection.primary.list_fold_stages()
        ],
    )


def _fit_steering_alone(
    dataset: PairDataset,
    config: TrainingConfig,
    execution: ExecutionContext,
    model: TrainingModel | None,
) -> _FittedEdit:
    if model is None:
        raise ValueError("config.finish is False, so model must not be None")
    steering = fit_steering_stage(model, dataset, [], config, execution.progress)
    normalization = build_identity_normalization(dataset.subsampled_pairs)
    return _FittedEdit(
        [steering.stage], normalization, steering.input_tiles, steering.result_tiles, steering
    )


def _uses_steering(steering: SteeringResult | None) -> bool:
    return steering is not None and steering.stage.capabilities.needs_model
