"""Scales each stage of a sequence by the amount of its part. No input stage is modified."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..stages.base import Stage
from ..stages.blur import MAX_SIGMA, MIN_SIGMA, BlurStage
from ..stages.correction.stage import CorrectionStage
from ..stages.gain import MAX_MAGNITUDE, GainStage
from ..stages.grain import GrainStage
from ..stages.grayscale import GrayscaleStage
from ..stages.kernel import KernelStage
from ..stages.look.lut import build_color_grid
from ..stages.look.stage import LookStage
from ..stages.mix.stage import MAX_AMOUNT, MixStage, mix_stages
from ..stages.normalization import NormalizationStage
from ..stages.overlay.stage import OverlayStage
from ..stages.region.stage import RegionStage
from ..stages.sequence import StageSequence
from ..steering.adjusted import AdjustedSteeringStage
from ..steering.stage import SteeringStage
from .amounts import Amounts
from .look import adjust_look
from .parts import CORRECTION_PARTS, PROBE_COUNT
from .tree import iterate_tree, list_children, replace_children

# A grayscale conversion's mix never encloses these. Planning looks for the first three by type.
UNENCLOSED_TYPES = (
    *(RegionStage, SteeringStage, NormalizationStage),
    *(CorrectionStage, GrainStage, OverlayStage),
)
BASE_CHANGE_WEIGHT = 1 / 3  # a region replaces the base as the reference only if far less changed


def adjust_stages(stages: Sequence[Stage], amounts: Amounts) -> list[Stage]:
    result: list[Stage] = []
    pending: list[Stage] = []  # stages that may be part of a grayscale conversion

    def flush_pending() -> None:
        result.extend(adjusted for stage in pending for adjusted in _adjust_stage(stage, amounts))
        pending.clear()

    for stage in stages:
        if isinstance(stage, GrayscaleStage):
            result += _adjust_grayscale_conversion(pending, stage, amounts)
            pending.clear()
            continue
        pending.append(stage)
        if isinstance(stage, UNENCLOSED_TYPES):
            flush_pending()
    flush_pending()
    return result


def add_gain(stages: Sequence[Stage], exposure: float, warmth: float) -> list[Stage]:
    """Add the gain last, where no stage cancels it, but before a final grain or logo."""
    head, tail = list(stages), list[Stage]()
    while head and _is_added_on_top(head[-1]):
        tail.insert(0, head.pop())
    if head and isinstance(earlier := head[-1], GainStage):
        head.pop()
        exposure, warmth = exposure + earlier.exposure, warmth + earlier.warmth
    return [*head, *_create_gain(exposure, warmth), *tail]


def _is_added_on_top(stage: Stage) -> bool:
    return isinstance(stage, GrainStage) or (
        isinstance(stage, OverlayStage) and not stage.is_removal
    )


def _create_gain(exposure: float, warmth: float) -> list[Stage]:
    values = [max(-MAX_MAGNITUDE, min(value, MAX_MAGNITUDE)) for value in (exposure, warmth)]
    return [GainStage(*values)] if any(values) else []


def _adjust_stage(stage: Stage, amounts: Amounts) -> list[Stage]:
    children = [adjust_stages(each, amounts) for each in list_children(stage)]
    match stage:
        case RegionStage():
            return _adjust_region(stage, children, amounts.regions)
        case MixStage():
            return mix_stages(children[0], children[1], stage.color, stage.tone)
        case SteeringStage():
            return [_adjust_steering(stage, children[0], amounts)]
        case StageSequence():
            return children[0]
        case LookStage():
            return adjust_look(stage, amounts)
        case GainStage():
            return _create_gain(amounts.tone * stage.exposure, amounts.colour * stage.warmth)
        case NormalizationStage():
            return _adjust_normalization(stage, amounts)
        case CorrectionStage():
            return [stage.scale_stops(amounts.tone)] if amounts.tone else []
        case GrainStage():
            return _scale_grain(stage, amounts.grain)
        case OverlayStage():
            return _scale_overlay(stage, amounts.overlay)
    if stage.capabilities.transforms_colors:
        return mix_stages([], [stage], amounts.colour, amounts.tone)
    return _scale_detail(stage, amounts.detail)


def _adjust_grayscale_conversion(
    stages: Sequence[Stage], grayscale: Stage, amounts: Amounts
) -> list[Stage]:
    """`stages` remove most of the color before `grayscale` does, so one mix encloses them all.

    Its tone would also scale spatial effects, so it takes that amount only if there are none.
    """
    inner = adjust_stages(stages, replace(amounts, colour=1.0, tone=1.0))
    if StageSequence(inner).capabilities.is_pointwise:
        return mix_stages([], [*inner, grayscale], amounts.colour, amounts.tone)
    inner = adjust_stages(stages, replace(amounts, colour=1.0))
    return mix_stages([], [*inner, grayscale], amounts.colour, 1.0)


def _adjust_normalization(stage: NormalizationStage, amounts: Amounts) -> list[Stage]:
    """A correction stops at a complete match, beyond which it would reverse the fault."""
    settings = stage.get_stored_settings()
    scaled = {
        name: (amounts[part] * torch.tensor(settings[name], dtype=torch.float64)).clamp_max(1)
        for name, part in CORRECTION_PARTS.items()
    }
    adjusted = stage.with_amounts(**{name: values.tolist() for name, values in scaled.items()})
    return [adjusted] if adjusted.corrections else []


def _scale_grain(stage: GrainStage, amount: float) -> list[Stage]:
    scaled = copy.deepcopy(stage)
    scaled.strengths.mul_(amount)
    return [scaled] if amount else []


def _scale_overlay(stage: OverlayStage, amount: float) -> list[Stage]:
    """Scale the opacity, up to 1. A removal keeps its layer, by which it detects the watermark."""
    if stage.is_removal:
        return mix_stages([], [stage], min(amount, 1.0), min(amount, 1.0))
    scaled = copy.deepcopy(stage)
    max_factor = stage.layer[:, 3:].float().clamp(1 / MAX_AMOUNT, 1).reciprocal()
    scaled.layer.copy_(stage.layer * max_factor.clamp_max(amount))
    return [scaled] if amount else []


def _scale_detail(stage: Stage, amount: float) -> list[Stage]:
    """Above 1 a filter runs again, since extrapolating a smoothing would invert the detail."""
    if amount in (0, 1):
        return [stage] if amount else []
    if isinstance(stage, BlurStage):
        return [BlurStage(max(MIN_SIGMA, min(amount * stage.sigma, MAX_SIGMA)))]
    if isinstance(stage, KernelStage) and (amount < 1 or stage.is_sharpening):
        scaled = copy.deepcopy(stage)
        scaled.taps.mul_(amount)
        scaled.rms_limit.mul_(amount)
        return [scaled]
    if amount > 1:
        return [stage, *_scale_detail(stage, amount - 1)]
    return mix_stages([], [stage], amount, amount)


def _adjust_steering(stage: SteeringStage, base: Sequence[Stage], amounts: Amounts) -> Stage:
    earlier = stage.amounts if isinstance(stage, AdjustedSteeringStage) else (1.0, 1.0, 1.0)
    color, tone, detail = (
        min(amount * factor, MAX_AMOUNT)
        for amount, factor in zip(
            earlier, (amounts.colour, amounts.tone, amounts.detail), strict=True
        )
    )
    stage = stage.with_use(stage.use if color or tone or detail else "unused", StageSequence(base))
    if (color, tone, detail) == earlier:
        return stage
    return AdjustedSteeringStage.from_stage(stage, (color, tone, detail))


def _adjust_region(stage: RegionStage, branches: list[list[Stage]], amount: float) -> list[Stage]:
    """Scale each branch's difference from the base or, if that is the edited part, a region."""
    changes = [_measure_change(branch) for branch in list_children(stage)]
    changes[0] *= BASE_CHANGE_WEIGHT
    reference = branches[changes.index(min(changes))]
    if amount == 0 or not any(branches):
        return reference
    scaled = [
        branch if branch is reference or amount == 1 else _scale_branch(reference, branch, amount)
        for branch in branches
    ]
    return [replace_children(stage, scaled)]


def _measure_change(stages: Sequence[Stage]) -> float:
    """Return the mean absolute change of color, plus 1 for a blur."""
    colors = build_color_grid(PROBE_COUNT)
    change = StageSequence(stages).transform_colors(colors).clamp(0, 1) - colors
    return float(change.abs().mean()) + any(isinstance(s, BlurStage) for s in iterate_tree(stages))


def _scale_branch(reference: list[Stage], branch: list[Stage], amount: float) -> list[Stage]:
    """Mix the color stages, and scale the others, so that a blur narrows instead of fading."""
    reference_colors = [stage for stage in reference if stage.capabilities.transforms_colors]
    if amount < 1 and reference_colors != reference:
        return mix_stages(reference, branch, amount, amount)
    indices = [index for index, each in enumerate(branch) if each.capabilities.transforms_colors]
    first, last = (indices[0], indices[-1] + 1) if indices else (0, 0)
    uniform = Amounts.from_uniform(amount)
    return [
        *adjust_stages(branch[:first], uniform),
        *mix_stages(reference_colors, branch[first:last], amount, amount),
        *adjust_stages(branch[last:], uniform),
    ]
