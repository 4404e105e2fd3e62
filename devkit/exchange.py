"""Runs inside the server: passes values to the client process."""

import uuid
from pathlib import Path

import torch


def save_value(value: object) -> str:
    """Save `value`, or the samples of a LATENT, and return its path."""
    import folder_paths

    path = Path(folder_paths.get_temp_directory()) / f"{uuid.uuid4().hex}.pt"
    path.parent.mkdir(exist_ok=True)
    torch.save(value.get("samples", value) if isinstance(value, dict) else value, path)
    return str(path)


def build_list(*values: object) -> list[object]:
    return list(values)


def append_item(values: list[object], value: object) -> list[object]:
    return [*values, value]


def pass_through(value: object, *_dependencies: object, **_salt: object) -> object:
    """Return `value` after the other inputs have run. A new salt invalidates the cache."""
    return value
