"""The summary and the report of learning from directories."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..data.dataset import PairDataset
from ..data.pairing import PairPaths
from .report_image import draw_panels
from .summary import Summary

OUTLIER_REASON = "it is edited quite unlike the rest"
RANK_NAMES = ("Best", "Median", "Worst")
MIN_USEFUL_GAIN = 0.15  # dB, from doubling the number of pairs
MAX_NOTE_COUNT, MAX_NOTE_LENGTH = 8, 300  # in the image; the text is complete


class HeldOutResult(NamedTuple):
    name: str
    psnr: float
    images: tuple[Tensor, Tensor, Tensor]  # the before, the result and the after


def select_extremes(results: Sequence[HeldOutResult]) -> dict[str, HeldOutResult]:
    """Return the best, the median and the worst by title, or none from fewer than three."""
    if len(results) < len(RANK_NAMES):
        return {}
    ranked = sorted(results, key=lambda result: -result.psnr)
    return dict(zip(RANK_NAMES, (ranked[0], ranked[len(ranked) // 2], ranked[-1]), strict=True))


def format_exclusions(paths: Sequence[PairPaths], reasons: Mapping[int, str]) -> list[str]:
    """Return one line for each reason, which names every pair that it applies to."""
    names: dict[str, list[str]] = {}
    for index, reason in sorted(reasons.items()):
        names.setdefault(reason, []).append(paths[index].before.name)
    return [f"Left out {', '.join(group)}: {reason}." for reason, group in names.items()]


def describe_pair_count(dataset: PairDataset, is_learned: bool, doubling_gain: float | None) -> str:
    """Say whether more pairs would help. `doubling_gain` is an adaptive look's, in dB."""
    if doubling_gain is not None:
        measured = f"the second half of these added {max(doubling_gain, 0):.1f} dB"
        if doubling_gain >= MIN_USEFUL_GAIN:
            return f"More pairs would still help: {measured}."
        if dataset.extra_samples:
            return f"More pairs would hardly help: {measured}."
    elif dataset.extra_samples:
        return (
            "More pairs would not help: the edit is learned from the "
            f"{len(dataset.pairs)} with the most varied colours."
        )
    if is_learned:
        return "More pairs would help only if they show other colours or subjects."
    return "More pairs may help: these are too few to tell."


def extend_summary(
    summary: Summary, notes: Sequence[str], held_out: Mapping[str, HeldOutResult]
) -> Summary:
    scores = [f"{rank.lower()} {each.name}, {each.psnr:.1f} dB" for rank, each in held_out.items()]
    statistics = [f"Pairs held out from learning: {'; '.join(scores)}."] if scores else []
    return Summary(summary.verdict, [*summary.notes, *notes], [*summary.statistics, *statistics])


def draw_directory_report(held_out: Mapping[str, HeldOutResult], summary: Summary) -> Tensor:
    """Return the summary's text around one row for each held-out pair."""
    panels = list[tuple[str, Tensor]]()
    for rank, result in held_out.items():
        titles = f"{rank} held out: before", f"Result, {result.psnr:.1f} dB", "Your after"
        panels += zip(titles, result.images, strict=True)
    notes = [textwrap.shorten(note, MAX_NOTE_LENGTH) for note in summary.notes[:MAX_NOTE_COUNT]]
    if len(summary.notes) > MAX_NOTE_COUNT:
        notes.append("The summary output has more remarks.")
    return draw_panels(panels, replace(summary, notes=notes), column_count=3)
