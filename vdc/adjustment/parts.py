"""Which of the adjustable parts a stage or a spatial term belongs to."""

from collections.abc import Callable, Iterable

from torch import Tensor

from ..stages.adaptive.stage import AdaptiveLookStage
from ..stages.base import Stage
from ..stages.blur import BlurStage
from ..stages.correction.stage import CorrectionStage
from ..stages.grain import GrainStage
from ..stages.look.lut import build_color_grid, sample_lut
from ..stages.look.stage import LookStage
from ..stages.look.terms import Term
from ..stages.mix.color_and_tone import split_luma
from ..stages.normalization import NormalizationStage
from ..stages.overlay.stage import OverlayStage
from ..stages.region.stage import RegionStage
from ..steering.stage import SteeringStage
from .amounts import Part
from .tree import iterate_tree, list_children

GLOW_TERM_NAMES = ("glow", "halation")
CORRECTION_PARTS: dict[str, Part] = {"haze": "tone", "exposure": "tone", "balance": "colour"}
STEERING_PARTS: tuple[Part, Part, Part] = ("colour", "tone", "detail")
PROBE_COUNT = 9  # per axis
MIN_VISIBLE_CHANGE = 1 / 255  # the mean over the probes


def get_term_part(term: Term) -> Part:
    if term.type.is_positional:
        return "vignette"
    return "glow" if term.name in GLOW_TERM_NAMES else "local_contrast"


def find_parts(stages: Iterable[Stage]) -> set[Part]:
    """Return the parts that `stages` visibly have, at any depth."""
    return {part for stage in iterate_tree(stages) for part in _list_own_parts(stage)}


def _list_own_parts(stage: Stage) -> list[Part]:
    match stage:
        case RegionStage():
            return ["regions"]
        case SteeringStage() if stage.capabilities.needs_model:
            return list(STEERING_PARTS)
        case _ if list_children(stage):
            return []
        case LookStage():
            lut_parts = _measure_color_parts(lambda colors: colors + sample_lut(stage.lut, colors))
            return [*map(get_term_part, stage.terms), *lut_parts]
        case AdaptiveLookStage():
            return ["colour", "tone"]
        case NormalizationStage():
            return [CORRECTION_PARTS[name] for name in stage.corrections]
        case CorrectionStage():
            return ["tone"]
        case GrainStage():
            return ["grain"]
        case OverlayStage():
            return ["overlay"]
    if isinstance(stage, BlurStage) or stage.capabilities.halo_px:
        return ["detail"]
    return _measure_color_parts(stage.transform_colors)


def _measure_color_parts(transform_colors: Callable[[Tensor], Tensor]) -> list[Part]:
    colors = build_color_grid(PROBE_COUNT)
    (luma, chroma), (new_luma, new_chroma) = map(
        split_luma, (colors, transform_colors(colors).clamp(0, 1))
    )
    changes: dict[Part, float] = {
        "colour": float(((new_chroma - chroma) * new_luma).abs().mean()),
        "tone": float((new_luma - luma).abs().mean()),
    }
    return [part for part, change in changes.items() if change > MIN_VISIBLE_CHANGE]
