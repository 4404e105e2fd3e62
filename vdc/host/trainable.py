"""Rejects the model options that are known to give wrong gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import comfy.model_management
from comfy.model_patcher import ModelPatcher

from ..errors import VDCError
from .autograd import is_dynamic


def require_trainable(model: ModelPatcher) -> None:
    options = model.model_options["transformer_options"]
    patches = [patch for group in options.get("patches", {}).values() for patch in group]
    if any("TomePatchModel" in getattr(patch, "__qualname__", "") for patch in patches):
        raise _build_error("Token merging (TomePatchModel)", "bypass that node")
    if "easycache" in options:
        raise _build_error("EasyCache or LazyCache", "bypass that node")
    for layer in model.model.diffusion_model.modules():
        if type(layer).__qualname__ == "fp8_ops.Linear" and layer.weight.element_size() == 1:
            raise _build_error(
                "Fast fp8 matrix multiplication",
                "load the model as fp8_e4m3fn and start ComfyUI without --fast",
            )
    if is_dynamic(model) and model.cached_patcher_init is None:
        raise _build_error(
            "Dynamic VRAM with this loader", "start ComfyUI with --disable-dynamic-vram"
        )


@contextmanager
def open_trainable(model: ModelPatcher) -> Iterator[ModelPatcher]:
    """Yield `model`, or a static copy of it if it uses dynamic VRAM."""
    require_trainable(model)
    if not is_dynamic(model):
        yield model
        return
    # Dynamic VRAM prefetches weights in forward order only. ComfyUI never unloads the copy.
    static_model = model.get_non_dynamic_delegate()
    try:
        yield static_model
    finally:
        comfy.model_management.unload_model_and_clones(static_model)


def _build_error(option: str, remediation_hint: str) -> VDCError:
    return VDCError(f"{option} gives no usable gradient: {remediation_hint}.")
