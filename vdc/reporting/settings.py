"""Names the preset and the overrides that an edit was learned with."""

from typing import Any

from torch import Tensor

from ..config import PRESETS


def describe_settings(preset: str, overrides: dict[str, Any], seed: int) -> str:
    """List only the `overrides` without which the configuration would differ."""
    changes = []
    for name, value in overrides.items():
        others = {key: each for key, each in overrides.items() if key != name}
        default = getattr(PRESETS[preset].with_overrides(others), name)
        if isinstance(value, Tensor) or value != default:
            changes.append(_describe_override(name, value))
    return f"{preset}{' with ' if changes else ''}{', '.join(changes)}, seed {seed}"


def _describe_override(name: str, value: object) -> str:
    """Use the names of the settings node's inputs."""
    match name, value:
        case "text_context", _:
            return "text"
        case "scale", 0:
            return "condition_steering off"
        case _, bool():
            return f"{name} {'on' if value else 'off'}"
        case _, float():
            return f"{name} {value:g}"
    return f"{name} {value}"
