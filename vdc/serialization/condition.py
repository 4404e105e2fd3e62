"""The condition file, as specified in docs/file-format.md."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..edit import MAX_STAGES, Edit
from ..errors import LimitExceededError
from ..stages.adaptive.stage import AdaptiveLookStage
from ..stages.affine import AffineStage
from ..stages.base import Stage, collect_stored_tensors, copy_stored_tensors, list_stored_entries
from ..stages.blur import BlurStage
from ..stages.correction.stage import CorrectionStage
from ..stages.cube import CubeStage
from ..stages.detail.stage import DetailStage
from ..stages.format1_network import Format1NetworkStage
from ..stages.gain import GainStage
from ..stages.grain import GrainStage
from ..stages.grayscale import GrayscaleStage
from ..stages.kernel import KernelStage
from ..stages.look.stage import LookStage
from ..stages.matching.target import MatchTarget
from ..stages.mix.stage import MixStage
from ..stages.normalization import NormalizationStage
from ..stages.overlay.stage import OverlayStage
from ..stages.region.stage import MAX_BRANCH_COUNT, RegionStage
from ..stages.sequence import StageSequence
from ..statistics import TrainingStatistics
from ..steering.adjusted import AdjustedSteeringStage
from ..steering.stage import SteeringStage
from .container import (
    FileFormat,
    add_prefix,
    compute_checksum,
    load_container,
    select_by_prefix,
    serialize_container,
)
from .migrations import read_format_1

CONDITION_FORMAT = FileFormat("vdc", 5, "visual condition", "Save Visual Condition", max_gib=1)
STAGE_TYPES: dict[str, type[Stage]] = {
    stage_type.kind: stage_type
    for stage_type in (
        *(NormalizationStage, LookStage, KernelStage, DetailStage, Format1NetworkStage),
        *(SteeringStage, GrayscaleStage, GrainStage, OverlayStage, AffineStage, BlurStage),
        *(AdaptiveLookStage, CorrectionStage, GainStage, CubeStage, AdjustedSteeringStage),
    )
}
BRANCHED_STAGE_TYPES: dict[str, type[RegionStage | MixStage]] = {
    RegionStage.kind: RegionStage,
    MixStage.kind: MixStage,
}
MAX_SUMMARY_LENGTH = 10_000  # characters


def serialize_edit(edit: Edit) -> bytes:
    """Return the file's content. Stages are listed in execution order, with sequences flattened."""
    stages = edit.list_stages()
    settings: dict[str, Any] = {
        "stages": list_stored_entries(stages),
        "summary": edit.summary,
    }
    if not edit.is_learned:
        settings["learned"] = False
    tensors = {} if edit.thumbnail is None else {"thumbnail": edit.thumbnail}
    tensors |= collect_stored_tensors("stages.", stages)
    if (statistics := edit.statistics) is not None:
        settings["example"] = {
            "side": statistics.mean_side_px,
            "metering": statistics.normalization.get_stored_settings(),
        }
        tensors["example.colours"] = statistics.colors
        tensors |= add_prefix("example.metering.", statistics.normalization.get_stored_tensors())
        if target := statistics.match_target:
            settings["example"]["patches"] = target.get_stored_settings()
            tensors |= add_prefix("example.patches.", target.get_stored_tensors())
    return serialize_container(CONDITION_FORMAT, settings, tensors)


def compute_edit_digest(edit: Edit) -> str:
    """Return a string that is equal for equal stages. Edit Folder's journal stores its hash.

    The file's bytes would not serve, since safetensors metadata is unordered.
    """
    return repr(
        [
            (s.kind, compute_checksum(repr(s.get_stored_settings()), s.get_stored_tensors()))
            for s in edit.list_stages()
        ]
    )


def load_condition(path: Path) -> Edit:
    readers = {1: read_format_1} | dict.fromkeys((2, 3, 4, 5), _read_edit)
    edit = load_container(CONDITION_FORMAT, path, readers)
    if edit.thumbnail is not None and (edit.thumbnail.ndim != 3 or len(edit.thumbnail) != 3):
        raise CONDITION_FORMAT.build_damage_error(path)
    return replace(edit, name=path.stem)


def _read_edit(settings: dict[str, Any], tensors: dict[str, Tensor]) -> Edit:
    stages = _read_stages(settings["stages"], select_by_prefix("stages.", tensors))
    statistics = None
    if example := settings.get("example"):
        normalization = NormalizationStage.from_stored(
            example["metering"], select_by_prefix("example.metering.", tensors)
        )
        colors, side_px = tensors["example.colours"].float().view(-1, 3), float(example["side"])
        if not (len(colors) and side_px >= 1):
            raise ValueError(f"example has {len(colors)} colours and a side of {side_px}")
        target = None
        if patches := example.get("patches"):
            target = MatchTarget.from_stored(patches, select_by_prefix("example.patches.", tensors))
        statistics = TrainingStatistics(normalization, colors, side_px, target)
    summary = str(settings["summary"])[:MAX_SUMMARY_LENGTH]
    is_learned = bool(settings.get("learned", True))
    return Edit(tuple(stages), summary, tensors.get("thumbnail"), statistics, is_learned)


def _read_stages(entries: list[dict[str, Any]], tensors: dict[str, Tensor]) -> list[Stage]:
    if len(entries) > MAX_STAGES:
        raise LimitExceededError(f"{len(entries)} stages", MAX_STAGES)
    stages: list[Stage] = []
    for index, entry in enumerate(entries):
        kind, stage_tensors = entry["kind"], select_by_prefix(f"{index}.", tensors)
        if kind in BRANCHED_STAGE_TYPES:
            stage = _read_branched_stage(kind, entry["settings"], stage_tensors)
        else:
            stage = STAGE_TYPES[kind].from_stored(entry["settings"], stage_tensors)
        if isinstance(stage, SteeringStage):
            stage.base = _pop_base(stages, int(entry["settings"]["spans"]))
        stages.append(stage)
    return stages


def _read_branched_stage(kind: str, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Stage:
    """A branch holds any stage but a steering, which needs its own pass, or a region."""
    if len(settings["branches"]) > MAX_BRANCH_COUNT:
        raise LimitExceededError(f"{len(settings['branches'])} branches", MAX_BRANCH_COUNT)
    branches = []
    for index, entries in enumerate(settings["branches"]):
        stages = _read_stages(entries, select_by_prefix(f"branches.{index}.", tensors))
        if any(isinstance(stage, RegionStage | SteeringStage) for stage in stages):
            raise ValueError(f"branch {index} holds a region or a steering")
        branches.append(StageSequence(stages))
    stage = BRANCHED_STAGE_TYPES[kind].from_stored_branches(branches, settings)
    copy_stored_tensors(tensors, stage.get_stored_tensors())
    return stage


def _pop_base(stages: list[Stage], count: int) -> StageSequence:
    """Remove and return the last `count` stages, going back no further than a steering stage."""
    base: list[Stage] = []
    while len(base) < count and stages and not isinstance(stages[-1], SteeringStage):
        base.insert(0, stages.pop())
    return StageSequence(base)
