"""Patches ComfyUI's UNets for in-context grids, in both training and sampling."""

from collections.abc import Callable
from typing import Any

import comfy.model_sampling
import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..errors import VDCError
from ..incontext.attention import compute_cloned_attention, compute_target_attention
from ..incontext.grid import GridLayout
from ..incontext.model import BaseModelInfo
from . import families

type BlockId = tuple[str, int]
type TransformerOptions = dict[str, Any]
MIDDLE_BLOCK = ("middle", 0)
LATENT_STRIDE_PX = 8  # of every UNet that ComfyUI loads


def list_attention_blocks(model: ModelPatcher) -> list[BlockId]:
    """Return the blocks that contain a transformer, in execution order."""
    unet = _require_unet(model)
    sections = {
        "input": unet.input_blocks,
        "middle": [unet.middle_block],
        "output": unet.output_blocks,
    }
    return [
        (section, index)
        for section, blocks in sections.items()
        for index, block in enumerate(blocks)
        if any(isinstance(layer, SpatialTransformer) for layer in block or ())
    ]


def patch_grid_attention(
    model: ModelPatcher,
    layout: GridLayout,
    gain: float,
    depth_range: tuple[float, float],
    masks_prompt: bool,
) -> ModelPatcher:
    """Return a clone with Analogist's attention in the blocks within `depth_range`, in 0..1."""

    def build_patch(attention: Callable[..., Tensor], *arguments: float) -> Callable[..., Tensor]:
        def run_attention(
            q: Tensor, k: Tensor, v: Tensor, options: TransformerOptions, **_: Any
        ) -> Tensor:
            _require_grid_size(layout, options)
            heads = (x.unflatten(-1, (options["n_heads"], -1)).transpose(1, 2) for x in (q, k, v))
            size = options["activations_shape"][2:]
            return attention(*heads, size, layout.row_count, *arguments).transpose(1, 2).flatten(2)

        return run_attention

    blocks, model, (first, last) = list_attention_blocks(model), model.clone(), depth_range
    selected = [block for i, block in enumerate(blocks) if first <= (i + 0.5) / len(blocks) <= last]
    if not selected:
        raise VDCError(
            f"No attention block lies between first_block {first} and last_block {last}: "
            "widen the range."
        )
    for block in selected:
        model.set_model_attn1_replace(build_patch(compute_cloned_attention, gain), *block)
        if masks_prompt:
            model.set_model_attn2_replace(build_patch(compute_target_attention), *block)
    return model


def describe_base_model(model: ModelPatcher, name: str) -> BaseModelInfo:
    unet = _require_unet(model)
    if unet.in_channels != unet.out_channels:
        raise VDCError(
            f"{name} has {unet.in_channels} input channels for {unet.out_channels} latent "
            "channels, as an inpainting model does: use a plain checkpoint."
        )
    family, digest = families.get_family(model), families.compute_layer_digest(model)
    return BaseModelInfo(name, family, digest, unet.in_channels, unet.model_channels)


def build_velocity_sampling(model: ModelPatcher, zero_terminal_snr: bool) -> Any:
    """Return a v-prediction `model_sampling` object.

    Low frequencies are determined at high noise, where they barely affect a noise prediction.
    """
    bases = (comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.V_PREDICTION)
    return type("VPrediction", bases, {})(model.model.model_config, zsnr=zero_terminal_snr)


def build_grid_patches(
    model: ModelPatcher, residual: Tensor, null_context: Tensor, layout: GridLayout | None = None
) -> dict[str, Callable[..., Any]]:
    """Return transformer patches by name.

    They add `residual` (grids, channels, height, width) to the first layer's output. If the middle
    block has attention, they give all other blocks `null_context` in place of the prompt.
    """

    def add_residual(hidden: Tensor, options: TransformerOptions, **_: Any) -> Tensor:
        if options["block"] != ("input", 0):
            return hidden
        if layout is not None:
            _require_grid_size(layout, options)
        return hidden + residual[torch.arange(len(hidden)) % len(residual)].to(hidden)

    def route_context(
        q: Tensor, k: Tensor, v: Tensor, options: TransformerOptions, **_: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        if options["block"] != MIDDLE_BLOCK:
            k = v = null_context.to(k).expand(len(q), -1, -1)
        return q, k, v

    routing = {"attn2_patch": route_context} if MIDDLE_BLOCK in list_attention_blocks(model) else {}
    return {"input_block_patch": add_residual, **routing}


def _require_unet(model: ModelPatcher) -> UNetModel:
    unet = model.model.diffusion_model
    if not isinstance(unet, UNetModel):
        raise VDCError(
            f"This needs a UNet and the model is {families.get_family(model)}: "
            "connect an SD 1.x, SD 2.x or SDXL model."
        )
    return unet


def _require_grid_size(layout: GridLayout, options: TransformerOptions) -> None:
    height, width = (LATENT_STRIDE_PX * side for side in options["original_shape"][2:])
    layout.require_size(height, width, "The sampler's latent_image, decoded,")
