"""Hashes the content of a diffusion model, its patches and its VAE."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor, nn

PRIMITIVE_TYPES = (type(None), bool, int, float, str, bytes, slice, torch.dtype)
MAX_DEPTH = 12  # of nested containers, objects and closures


def compute_model_fingerprint(model: ModelPatcher, vae: VAE) -> str:
    """Return a SHA-256 that is the same across restarts, and whether or not `model` is loaded."""
    weights = model.model.diffusion_model.state_dict(prefix="diffusion_model.")
    # While any clone of the model is loaded, its patched weights replace the originals in place.
    weights |= {key: backup.weight for key, backup in model.backup.items() if key in weights}
    parts = (weights, model.patches, model.object_patches, model.model_options)
    digest = hashlib.sha256()
    for chunk in _serialize_value((*parts, vae.first_stage_model.state_dict()), ()):
        digest.update(chunk)
    return digest.hexdigest()


def _serialize_value(value: Any, ancestors: tuple[int, ...]) -> Iterator[bytes | memoryview]:
    if isinstance(value, PRIMITIVE_TYPES):
        yield f"{value!r};".encode()
    elif isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):
        yield f"{value.dtype}{list(value.shape)}".encode()
        plain = value.detach().as_subclass(Tensor).cpu().contiguous()
        yield plain.flatten().view(torch.uint8).numpy().data
    elif id(value) not in ancestors and len(ancestors) < MAX_DEPTH:
        yield b"("
        for child in _list_children(value):
            yield from _serialize_value(child, (*ancestors, id(value)))
        yield b")"


def _list_children(value: Any) -> list[Any]:
    """Return what determines `value`, without addresses, devices or load state."""
    match value:
        case Tensor():  # quantized: a wrapper of plain tensors
            return [getattr(value, name) for name in value.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
        case Mapping():
            return [part for key in sorted(value, key=str) for part in (key, value[key])]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=str)
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__qualname__, value.__defaults__, *cells]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case type():
            return [base.__name__ for base in value.__mro__]
        case ModelPatcher() | BaseModel():  # a patch's reference to the model that it patches
            return []
        case nn.Module():
            settings = {k: v for k, v in vars(value).items() if isinstance(v, PRIMITIVE_TYPES)}
            return [type(value), settings, value.state_dict()]
        case _:
            return [type(value), getattr(value, "__dict__", None)]
