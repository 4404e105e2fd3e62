"""Learns an edit from directories: sample every pair, leave out bad ones, load a few in full."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .apply import apply_to_batch
from .config import TrainingConfig
from .data.color_sample import ColorSample
from .data.dataset import AdaptiveEvidence, PairDataset
from .data.loading import LazySequence, build_dataset
from .data.pairing import match_pairs
from .data.sources import ImageSource, list_images, list_masks
from .data.splits import assign_pair_folds
from .data.streaming import PairFiles, sample_pairs
from .edit import Edit
from .errors import PairError, VDCError
from .execution import ExecutionContext
from .learn import LearnResult, learn_from_dataset
from .ops.metrics import compute_psnr
from .planning import ApplyOptions
from .progress import CancelCheck, forward_cancellation
from .reporting.batch_report import format_pairing_remarks
from .reporting.directory_report import (
    OUTLIER_REASON,
    RANK_NAMES,
    HeldOutResult,
    describe_pair_count,
    draw_directory_report,
    extend_summary,
    format_exclusions,
    select_extremes,
)
from .seeding import fork_rng
from .selection.config import SelectionConfig
from .selection.evaluation import Outcome
from .selection.survey import PairSurvey, select_diverse_pairs
from .stages.adaptive.stage import AdaptiveLookStage
from .stages.region.stage import RegionStage

MAX_DIRECTORY_PAIRS = 10_000
COMPARING, CHECKING = "Comparing the pairs", "Checking pairs left out"


def learn_from_directories(
    before_directory: Path,
    after_directory: Path,
    config: TrainingConfig,
    execution: ExecutionContext,
    settings: str = "",
    seed: int = 0,
    mask: ImageSource | None = None,
    region: ImageSource | None = None,
) -> LearnResult:
    """Learn from files paired by name. The summary names each pair that is left out."""
    pairing = match_pairs(before_directory, after_directory)
    paths, remarks = pairing.pairs, format_pairing_remarks(pairing)
    if not 0 < len(paths) <= MAX_DIRECTORY_PAIRS:
        hint = f"give between 1 and {MAX_DIRECTORY_PAIRS:,}, each after named as its before is"
        raise VDCError(" ".join([f"The folders hold {len(paths):,} pairs: {hint}.", *remarks]))
    masks, regions = list_masks(mask, len(paths)), list_masks(region, len(paths), name="region")
    files = PairFiles(paths, masks, execution.device, config.selection.registration)
    check_cancelled = partial(execution.progress, COMPARING, 0, 1)

    with torch.inference_mode(False), torch.no_grad(), fork_rng(seed):
        samples, exclusions = sample_pairs(files, execution)
        survey = _survey_pairs(samples, exclusions, config.selection, check_cancelled)
        surveyed = list(samples)
        dataset, loaded = _load_dataset(
            files, regions, samples, exclusions, survey, config.selection, execution
        )
        remarks += format_exclusions(paths, exclusions)
        if dataset is None:
            raise VDCError(" ".join(["The folders hold no usable pair.", *remarks]))
        result = learn_from_dataset(dataset, config, execution, None, settings)

        types = set(map(type, result.edit.stages))
        is_adaptive = AdaptiveLookStage in types and RegionStage not in types  # as surveyed
        doubling_gain = None
        if survey and is_adaptive:
            edits = _list_surveyed_edits(result.edit, survey, surveyed)
            doubling_gain = survey.measure_doubling_gain(check_cancelled)
        else:
            unloaded = [index for index in samples if index not in loaded]
            edits = _list_held_out_edits(result, loaded, unloaded, config.selection)
        held_out = select_extremes(_apply_held_out_edits(edits, files, execution))
    is_learned = result.evaluation.outcome is Outcome.LEARNED
    notes = [describe_pair_count(dataset, is_learned, doubling_gain), *remarks]
    summary = extend_summary(result.summary, notes, held_out)
    report = draw_directory_report(held_out, summary) if held_out else result.report
    edit = replace(result.edit, summary=summary.text)
    return replace(result, edit=edit, summary=summary, report=report)


def _survey_pairs(
    samples: dict[int, ColorSample],
    exclusions: dict[int, str],
    config: SelectionConfig,
    check_cancelled: CancelCheck,
) -> PairSurvey | None:
    """Move outliers from `samples` to `exclusions`, and survey the rest if they are enough."""
    if not assign_pair_folds(len(samples)):
        return None
    indices = list(samples)
    survey = PairSurvey.from_samples(list(samples.values()), config, check_cancelled)
    if not (outliers := survey.find_outliers()):
        return survey
    for position in outliers:
        del samples[indices[position]]
        exclusions[indices[position]] = OUTLIER_REASON
    return PairSurvey.from_samples(list(samples.values()), config, check_cancelled)


def _load_dataset(
    files: PairFiles,
    regions: Sequence[Tensor] | None,
    samples: dict[int, ColorSample],
    exclusions: dict[int, str],
    survey: PairSurvey | None,
    config: SelectionConfig,
    execution: ExecutionContext,
) -> tuple[PairDataset | None, list[int]]:
    """Load a few pairs at full size, and return their indices.

    One that proves unusable at that size moves from `samples` to `exclusions`.
    """
    evidence: AdaptiveEvidence | None = None
    if survey and regions is None and len(samples) > config.survey.loaded_pair_count:
        evidence = survey.find_evidence()
    count = config.survey.adaptive_pair_count if evidence else config.survey.loaded_pair_count
    while indices := list(samples):
        loaded = [indices[each] for each in select_diverse_pairs(list(samples.values()), count)]
        paths = [files.paths[index] for index in loaded]
        try:
            dataset = build_dataset(
                list_images([each.before for each in paths], "before"),
                list_images([each.after for each in paths], "after"),
                execution.progress,
                _select_lazily(files.masks, loaded),
                execution.device,
                config.registration,
                _select_lazily(regions, loaded),
            )
        except PairError as error:
            del samples[loaded[error.index]]
            exclusions[loaded[error.index]] = error.reason
            continue
        return replace(
            dataset,
            pair_names=tuple(each.before.name for each in paths),
            extra_samples=tuple(each for index, each in samples.items() if index not in loaded),
            adaptive_evidence=evidence,
        ), loaded
    return None, []


def _select_lazily(items: Sequence[Tensor] | None, indices: list[int]) -> Sequence[Tensor] | None:
    if items is None:
        return None
    loaders: list[Callable[[], Tensor]] = [partial(items.__getitem__, index) for index in indices]
    return LazySequence(loaders)


def _list_surveyed_edits(edit: Edit, survey: PairSurvey, indices: list[int]) -> dict[int, Edit]:
    """For the best, median and worst pair: `edit`, with an adaptive look that left the pair out."""
    edits = {}
    ranked = survey.psnrs.argsort().tolist()
    for position in (ranked[-1], ranked[len(ranked) // 2], ranked[0]):
        held_out = survey.stages[position].cpu()
        stages = (held_out if isinstance(s, AdaptiveLookStage) else s for s in edit.stages)
        edits[indices[position]] = replace(edit, stages=tuple(stages))
    return edits


def _list_held_out_edits(
    result: LearnResult, loaded: list[int], unloaded: list[int], config: SelectionConfig
) -> dict[int, Edit]:
    """For a bounded number of pairs: an edit that was not fitted to the pair."""
    count = min(len(unloaded), config.survey.checked_pair_count)
    edits = {unloaded[rank * len(unloaded) // count]: result.edit for rank in range(count)}
    if count < len(RANK_NAMES):
        for position, stages in enumerate(result.held_out_stages):
            edits[loaded[position]] = replace(result.edit, stages=stages)
    return edits


def _apply_held_out_edits(
    edits: dict[int, Edit], files: PairFiles, execution: ExecutionContext
) -> list[HeldOutResult]:
    results = list[HeldOutResult]()
    for rank, (index, edit) in enumerate(edits.items()):
        report_progress = partial(execution.progress, CHECKING, rank, len(edits))
        report_progress()
        pair = files.read_pair(index, report_progress)
        quiet = replace(execution, progress=forward_cancellation(report_progress))
        edited = apply_to_batch(edit, pair.before, None, ApplyOptions(), quiet)
        edited = pair.after.lerp(edited, pair.weight)
        images = (pair.before.cpu(), edited.cpu(), pair.after.cpu())
        name = files.paths[index].before.name
        results.append(HeldOutResult(name, compute_psnr(edited, pair.after), images))
    return results
