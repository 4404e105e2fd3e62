"""Describes an adjusted edit. Changes are keyed by the inputs of Adjust Visual Edit."""

from collections.abc import Mapping, Sequence

from ..edit import Edit
from .descriptions import describe_effects

SIGNED_CHANGES = ("exposure", "warmth")


def describe_adjusted_edit(edit: Edit, changes: Mapping[str, float]) -> str:
    """It omits Learn's scores, which are those of the edit as learned."""
    return "Not learned.\n" * (not edit.is_learned) + (
        f"Adjusted: {_format_changes(changes) or 'nothing'}.\nThe edit: {describe_effects(edit)}."
    )


def build_adjusted_name(name: str, changes: Mapping[str, float]) -> str:
    text = _format_changes(changes)
    return f"{name} ({text})" if name and text else name or text


def list_adjustment_warnings(missing: Sequence[str], unsteered: Sequence[str]) -> list[str]:
    """`missing` are parts that the edit lacks, and `unsteered` those that its model ignores."""
    warnings = []
    if missing:
        warnings.append(f"This edit has nothing to adjust for: {', '.join(missing)}.")
    if unsteered:
        warnings.append(
            "The diffusion model's share of the result follows only colour, tone and detail, so "
            f"it may keep some of: {', '.join(unsteered)}. To avoid that, set stages to "
            '"finish alone".'
        )
    return warnings


def _format_changes(changes: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {value:{'+' * (name in SIGNED_CHANGES)}.3g}"
        for name, value in changes.items()
    )
