"""Adjust Visual Edit: the new stages, with their summary and notes for the user."""

from dataclasses import dataclass, replace

from ..edit import MAX_STAGES, Edit
from ..errors import VDCError
from ..reporting import adjustment as descriptions
from .amounts import PARTS, Amounts
from .parts import STEERING_PARTS, find_parts
from .stages import add_gain, adjust_stages
from .tree import iterate_tree, list_children


@dataclass(frozen=True)
class Adjustment:
    edit: Edit
    warnings: list[str]  # on amounts that cannot do what they say


def apply_amounts(edit: Edit, amounts: Amounts) -> Adjustment:
    """With default `amounts`, the result is `edit` itself."""
    if not (changes := amounts.list_changes()):
        return Adjustment(edit, [])
    stages = add_gain(adjust_stages(edit.stages, amounts), amounts.exposure, amounts.warmth)
    adjusted = replace(edit, stages=tuple(stages), is_thumbnail_stale=True)
    _require_stage_count_within_limit(adjusted)

    present = find_parts(edit.stages)
    missing = [part for part in PARTS if part in changes and part not in present]
    applied = {name: value for name, value in changes.items() if name not in missing}
    is_steered = any(stage.capabilities.needs_model for stage in adjusted.list_steering_stages())
    unsteered = [p for p in PARTS if is_steered and p in applied and p not in STEERING_PARTS]
    adjusted = replace(
        adjusted,
        summary=descriptions.describe_adjusted_edit(adjusted, applied),
        name=descriptions.build_adjusted_name(edit.name, applied),
    )
    return Adjustment(adjusted, descriptions.list_adjustment_warnings(missing, unsteered))


def _require_stage_count_within_limit(edit: Edit) -> None:
    branches = (each for stage in iterate_tree(edit.stages) for each in list_children(stage))
    if (stage_count := max(map(len, [edit.list_stages(), *branches]))) > MAX_STAGES:
        raise VDCError(
            f"The adjusted edit would have {stage_count} stages, and the limit is {MAX_STAGES}: "
            "adjust the original edit once, or stack fewer edits."
        )
