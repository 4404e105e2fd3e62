"""Describes stages and edits in a photographer's terms."""

from collections.abc import Iterable
from itertools import groupby

from ..edit import Edit
from ..selection.changes import ToneChange
from ..stages.adaptive.stage import AdaptiveLookStage
from ..stages.affine import AffineStage
from ..stages.base import Stage
from ..stages.blur import BlurStage
from ..stages.correction.stage import CorrectionStage
from ..stages.cube import CubeStage
from ..stages.detail.stage import DetailStage
from ..stages.format1_network import Format1NetworkStage
from ..stages.gain import GainStage
from ..stages.grain import GrainStage
from ..stages.grayscale import GrayscaleStage
from ..stages.kernel import KernelStage
from ..stages.look.lut import build_color_grid
from ..stages.look.stage import LookStage
from ..stages.mix.stage import MixStage
from ..stages.normalization import NormalizationStage
from ..stages.overlay.stage import OverlayStage
from ..stages.region.stage import RegionStage
from ..stages.sequence import StageSequence
from ..steering.stage import SteeringStage
from .color_description import MIN_VISIBLE_CHANGE, describe_color_transform

# Both are keyed by the names that files store.
TERM_DESCRIPTIONS = {
    "clarity": "local contrast",
    "colour clarity": "local contrast",
    "recovery": "shadow and highlight detail",
    "glow": "a glow",
    "halation": "a glow",
    "even light": "evened-out light",
    "division": "evened-out light",
    "vignette": "a vignette",
    "gradient": "a graduated filter",
    "tinted vignette": "a coloured vignette or flare",
    "tinted gradient": "a coloured gradient",
    "patches": "light at fixed positions",
}
DETAIL_DESCRIPTIONS = {
    "cleaned": "fine detail cleaned or smoothed",
    "sharpened": "fine detail sharpened or drawn in",
    "changed": "fine detail changed",
}
MAX_TITLE_LENGTH = 200  # characters
CORRECTION_NAMES = {"haze": "haze", "exposure": "exposure", "balance": "white balance"}


def describe_edit(edit: Edit, tone_change: ToneChange | None = None) -> list[str]:
    """Return a phrase for each distinct effect of `edit`. `tone_change` is its example's."""
    phrases = []
    # Consecutive color maps are described as one, so that no two phrases contradict each other.
    for is_color_map, run in groupby(edit.list_stages(), _is_color_map):
        stages = list(run)
        if is_color_map:
            phrases += _describe_color_map(StageSequence(stages), tone_change)
        phrases += [phrase for stage in stages for phrase in _describe_stage(stage)]
    return _drop_duplicates(phrases)


def describe_spatial_effects(edit: Edit) -> list[str]:
    """Return the phrases of `describe_edit` for the effects that a 3D LUT cannot represent."""
    return _drop_duplicates(
        phrase for stage in edit.list_stages() for phrase in _describe_spatial_effects(stage)
    )


def describe_effects(edit: Edit) -> str:
    """Return the phrases of `describe_edit` as one clause."""
    return ", ".join(describe_edit(edit)) or "nothing"


def describe_stack(first: Edit, second: Edit) -> str:
    return (
        f"Two edits stacked.\nFirst: {describe_effects(first)}.\nThen: {describe_effects(second)}."
    )


def describe_cube(stage: CubeStage, title: str) -> str:
    """Return the summary of an imported .cube file."""
    sizes = " and ".join(
        f"{table.dimension_count}D LUT of {table.size} points" for table in stage.tables
    )
    title_clause = f', titled "{title[:MAX_TITLE_LENGTH]}"' if title else ""
    return (
        f"A {sizes}{title_clause}.\nThe edit: {describe_effects(Edit((stage,)))}.\n"
        "It is applied to sRGB values, so a LUT made for log footage needs a log image."
    )


def _is_color_map(stage: Stage) -> bool:
    is_measured = isinstance(stage, LookStage | AffineStage | GainStage | CubeStage | MixStage)
    return is_measured and stage.capabilities.transforms_colors


def _is_adaptive_mix(stage: MixStage) -> bool:
    stage_types = [type(each) for each in StageSequence(stage.branches).iterate_stages()]
    return stage_types == [AdaptiveLookStage]


def _describe_color_map(sequence: StageSequence, tone_change: ToneChange | None) -> list[str]:
    colors = sequence.transform_colors(build_color_grid(3)).clamp(0, 1)
    if sequence.capabilities.is_pointwise and float(colors.std(3).max()) < MIN_VISIBLE_CHANGE:
        return ["a flat colour"]
    is_gray = float((colors.amax(1) - colors.amin(1)).max()) < MIN_VISIBLE_CHANGE
    phrases = describe_color_transform(sequence.transform_colors, tone_change)
    return phrases + ["black and white"] * is_gray


def _describe_stage(stage: Stage) -> list[str]:
    """Return the phrases that `_describe_color_map` does not."""
    spatial = _describe_spatial_effects(stage)
    match stage:
        case RegionStage() if base := _describe_branch(stage.branches[0]):
            return [*spatial, f"the rest ({base})"]
        case AdaptiveLookStage() if stage.is_inverted:
            return ["inverted", *spatial]
        case GrayscaleStage():
            return ["black and white"]
    return spatial


def _describe_spatial_effects(stage: Stage) -> list[str]:
    match stage:
        case NormalizationStage():
            return [f"{CORRECTION_NAMES[name]} set for each image" for name in stage.corrections]
        case CorrectionStage() if stage.is_limiter:
            return [f"{stage.fault} correction limited for each image"]
        case CorrectionStage():
            return [f"{stage.fault} set for each image"]
        case LookStage():
            return [TERM_DESCRIPTIONS[term.name] for term in stage.terms]
        case RegionStage():
            effects = [_describe_branch(branch) or "unchanged" for branch in stage.branches[1:]]
            return [f"a region ({each})" for each in effects]
        case MixStage() if _is_adaptive_mix(stage) and not (stage.color and stage.tone):
            return [f"{'colour' if stage.color else 'tone'} set for each image"]
        case MixStage():
            return describe_spatial_effects(Edit(tuple(stage.branches)))
        case BlurStage():
            return ["a blur"]
        case AdaptiveLookStage():
            return ["colour and tone set for each image"]
        case KernelStage():
            return ["sharpening" if stage.is_sharpening else "softening"]
        case DetailStage():
            return [DETAIL_DESCRIPTIONS[stage.effect]]
        case Format1NetworkStage():
            return [DETAIL_DESCRIPTIONS["changed"]]
        case GrainStage():
            return ["coloured grain" if stage.chroma else "grain"]
        case OverlayStage() if stage.is_removal:
            return ["a translucent watermark removed"]
        case OverlayStage():
            return ["a border" if stage.is_border else "a logo or signature"]
        case SteeringStage() if stage.capabilities.needs_model:
            return [f"changes made by a {stage.origin.family} model"]
    return []


def _describe_branch(branch: StageSequence) -> str:
    return ", ".join(describe_edit(Edit(tuple(branch.stages))))


def _drop_duplicates(phrases: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(phrases))
