"""Turns an edit and the user's options into passes over the image."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor

from .edit import Edit
from .errors import VDCError, require_choice, require_in_range
from .models.encoder import EncoderProvider
from .stages.base import Stage
from .stages.correction.stage import CorrectionStage
from .stages.matching.patches import PatchSet
from .stages.matching.prior import ExposurePrior
from .stages.matching.stage import MatchingStage
from .stages.matching.target import MatchTarget
from .stages.normalization import ToneMeasurement
from .stages.region.stage import RegionStage
from .stages.sequence import StageSequence
from .steering.stage import SteeringStage

MAX_STRENGTH = 2.0
# Workflows store these values.
StageMode = Literal["as learned", "steering alone", "finish alone", "finish and steering"]
MatchMode = Literal["off", "exposure", "exposure and white balance"]


@dataclass(frozen=True)
class ApplyOptions:
    strength: float = 1.0  # 0 is the identity, and 1 is the edit as learned
    stages: StageMode = "as learned"
    inversion_correction: int = 0  # iterations
    match: MatchMode = "off"
    # From `prepare_reference`. It replaces the example, and makes "off" match both properties.
    reference: Tensor | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        require_in_range("strength", self.strength, 0.0, MAX_STRENGTH)
        require_choice("stages", self.stages, get_args(StageMode))
        require_choice("match", self.match, get_args(MatchMode))

    @property
    def is_matching(self) -> bool:
        return self.match != "off" or self.reference is not None


class MatchFallback(Enum):
    """Why no image's patches can be matched, so that only the prior applies."""

    NO_ENCODER = auto()
    NO_PATCHES = auto()  # the edit has none from this encoder


@dataclass(frozen=True)
class Pass:
    """One traversal of the image: pixel-space stages, blended with a steering if there is one."""

    pixel_stages: StageSequence
    steering: SteeringStage | None = None


def plan_passes(edit: Edit, options: ApplyOptions) -> list[Pass]:
    """Return the passes in order. Each stage that needs a diffusion model gets its own."""
    passes: list[Pass] = []
    pending: list[Stage] = []
    for stage in _select_stages(edit.stages, options.stages):
        if isinstance(stage, SteeringStage):
            passes += [Pass(StageSequence(pending)), Pass(stage.base, stage)]
            pending = []
        else:
            pending.append(stage)
    passes.append(Pass(StageSequence(pending)))
    if options.stages in ("steering alone", "finish and steering") and len(passes) == 1:
        edit.get_steering_stage()  # raises, since there is none
    if options.stages == "finish alone" and edit.stages and not pending and _lacks_finish(edit):
        raise VDCError('This edit has no finish: set stages to "as learned".')
    if options.is_matching:
        passes[0] = Pass(_insert_matching(edit, passes[0].pixel_stages, options))
    return [p for p in passes if options.strength and (p.steering or p.pixel_stages.stages)]


def list_active_steering(edit: Edit, options: ApplyOptions) -> list[SteeringStage]:
    """Return the stages that need a diffusion model under `options`."""
    return [each.steering for each in plan_passes(edit, options) if each.steering]


def detect_match_fallback(
    edit: Edit, options: ApplyOptions, encoder: EncoderProvider
) -> MatchFallback | None:
    if not options.is_matching:
        return None
    if not encoder.is_available:
        return MatchFallback.NO_ENCODER
    example = edit.statistics.match_target if edit.statistics else None
    has_patches = options.reference is not None or (example and example.is_compatible(encoder))
    return None if has_patches else MatchFallback.NO_PATCHES


def join_pixel_stages(passes: Iterable[Pass]) -> StageSequence:
    return StageSequence(each.pixel_stages for each in passes)


def require_region_inputs(
    passes: Iterable[Pass], encoder: EncoderProvider, has_region: bool = False
) -> None:
    """Raise, before any work, unless every region stage in `passes` can compute its masks."""
    for stage in join_pixel_stages(passes).iterate_stages():
        if isinstance(stage, RegionStage):
            stage.require_inputs(encoder, has_region)


def _select_stages(stages: Iterable[Stage], mode: StageMode) -> Iterator[Stage]:
    """Yield the pixel-space stages and the active steering stages that `mode` selects."""
    for stage in stages:
        if isinstance(stage, StageSequence):
            yield from _select_stages(stage.stages, mode)
        elif not isinstance(stage, SteeringStage):
            if mode != "steering alone":
                yield stage
        elif mode == "steering alone":
            yield stage.with_use("alone", StageSequence())
        elif mode == "finish and steering":
            yield stage.with_use("blended" if stage.blend else "alone", stage.base)
        elif mode == "as learned" and stage.capabilities.needs_model:
            yield stage
        else:
            yield from stage.base.iterate_stages()


def _lacks_finish(edit: Edit) -> bool:
    return all(stage.use == "alone" for stage in edit.list_steering_stages())


def _insert_matching(edit: Edit, sequence: StageSequence, options: ApplyOptions) -> StageSequence:
    """Match first, or in place of the edit's own normalization, which the stage then runs."""
    statistics, edit_stages = edit.statistics, edit.list_stages()
    log_light = statistics.normalization.light_target if statistics else None
    example = statistics.match_target if statistics else None
    reference = options.reference
    if reference is not None:
        reference = statistics.normalize_image(reference, edit_stages) if statistics else reference
        log_light = ToneMeasurement.from_image(reference).compute_log_light()

    @cache
    def load_targets(encoder: EncoderProvider, device: torch.device) -> list[PatchSet]:
        target = example
        if reference is not None:
            target = MatchTarget.from_images([reference.to(device)], encoder)
        return target.load_patch_sets(encoder, device) if target else []

    prior = ExposurePrior.from_target(log_light, StageSequence(edit_stages).transform_colors)
    # Matching brings each image to the example's exposure, so it needs the example's amount.
    stages = [
        each.fix_stops() if isinstance(each, CorrectionStage) and each.fault == "exposure" else each
        for each in sequence.stages
    ]
    index = statistics.find_normalization(stages) if statistics else None
    normalization = None if index is None else stages.pop(index)
    matches_balance = options.match != "exposure"
    stages.insert(index or 0, MatchingStage(load_targets, prior, matches_balance, normalization))
    return StageSequence(stages)
