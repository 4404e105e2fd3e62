"""Runs a function on a loaded model from inside a ComfyUI sampler.

There, LoRAs, patches and ControlNets are applied, and ComfyUI cleans up afterwards.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.samplers
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ..steering.gradient_check import check_gradient
from ..steering.stage import NullPrompt
from .autograd import is_resident
from .codec import HostCodec
from .denoiser import Conditioning, HostDenoiser, has_frame_axis, levels_to_sigmas, set_conditioning
from .memory import CheckpointPlanner, override_attribute
from .trainable import open_trainable

GRADIENT_CHECK_SIZE = (16, 16)  # latent cells


@dataclass(frozen=True)
class SessionConfig:
    null: NullPrompt
    levels: Sequence[float]
    latent_size: tuple[int, int]  # the largest (height, width), in cells
    positive: Conditioning | None = None
    needs_gradients: bool = False
    vae_memory_bytes: int = 0


@dataclass(frozen=True)
class HostModel:
    """Implements DiffusionModel."""

    denoise: HostDenoiser
    codec: HostCodec
    device: torch.device


def run_with_model[T](
    model: ModelPatcher,
    vae: VAE,
    null: NullPrompt,
    levels: Sequence[float],
    function: Callable[[HostModel], T],
    tile_px: int,
    graph_px: int | None = None,
) -> T:
    """Return `function(model)`, with memory for tiles of side `tile_px`.

    `graph_px` enables gradients. It is the largest side that is decoded with a graph, or 0.
    """
    codec = HostCodec(vae, model.get_model_object("latent_format"))
    side = codec.compute_latent_side(tile_px)
    config = SessionConfig(
        null,
        levels,
        (side, side),
        needs_gradients=graph_px is not None,
        vae_memory_bytes=codec.estimate_memory(tile_px, graph_px or 0),
    )
    return run_with_denoiser(
        model, config, lambda denoiser: function(HostModel(denoiser, codec, model.load_device)), vae
    )


def run_with_denoiser[T](
    model: ModelPatcher,
    config: SessionConfig,
    function: Callable[[HostDenoiser], T],
    vae: VAE | None = None,
) -> T:
    """Return `function(denoiser)`, with `vae` loaded too if it is given."""
    # Loaders create weights in inference mode, and moving them outside it makes them unusable.
    with (
        torch.inference_mode(),
        open_trainable(model) if config.needs_gradients else nullcontext(model) as patcher,
    ):
        return _run_in_sampler(patcher, config, function, vae)


def _run_in_sampler[T](
    model: ModelPatcher,
    config: SessionConfig,
    function: Callable[[HostDenoiser], T],
    vae: VAE | None,
) -> T:
    channel_count = model.get_model_object("latent_format").latent_channels
    placeholder = torch.zeros(1, channel_count, *[1] * has_frame_axis(model), *config.latent_size)
    results: list[T] = []

    class CallbackSampler(comfy.samplers.Sampler):
        def sample(
            self, guider: Any, sigmas: Tensor, extra_args: Any, *_: Any, **__: Any
        ) -> Tensor:
            if vae is not None or config.needs_gradients:
                # One request for all models, so that none evicts another.
                models = [model, *guider.loaded_models, *([vae.patcher] if vae else [])]
                forward_bytes = model.model.memory_required((2, *placeholder.shape[1:]))
                required_bytes = max(forward_bytes, config.vae_memory_bytes)
                required_bytes += forward_bytes if config.needs_gradients else 0
                comfy.model_management.load_models_gpu(models, memory_required=required_bytes)
            options = extra_args["model_options"]
            if config.needs_gradients or model.load_device.type == "cpu":
                options["transformer_options"]["optimized_attention_override"] = _run_attention
            with ExitStack() as exit_stack:
                if config.needs_gradients:
                    planner = _enable_gradients(model, config, exit_stack)
                    denoiser = HostDenoiser(guider, options, record_call=planner)
                    shape = (1, channel_count, *GRADIENT_CHECK_SIZE)
                    template = torch.zeros(shape, device=model.load_device)
                    check_gradient(denoiser, template, config.levels[0], config.null.context)
                else:
                    denoiser = HostDenoiser(guider, options)
                results.append(function(denoiser))
            return placeholder

    guider = comfy.samplers.CFGGuider(model)
    set_conditioning(guider, config.null, config.positive)
    sigmas = levels_to_sigmas(model, config.levels)
    guider.sample(placeholder, placeholder, CallbackSampler(), sigmas, seed=0)
    return results.pop()


def _run_attention(_default_backend: object, *args: Any, **kwargs: Any) -> Any:
    """Use PyTorch's attention: sage and flash have no backward, and the CPU's default is slower."""
    return attention_pytorch(*args, **kwargs)


def _enable_gradients(
    model: ModelPatcher, config: SessionConfig, exit_stack: ExitStack
) -> CheckpointPlanner:
    network = model.model.diffusion_model
    exit_stack.enter_context(torch.inference_mode(False))
    exit_stack.enter_context(torch.no_grad())
    # Newer versions of ComfyUI then avoid their fused kernels, which have no backward pass.
    exit_stack.enter_context(override_attribute(comfy.model_management, "in_training", True))
    for layer in network.modules():
        if getattr(layer, "layout_type", None) is not None:  # keep activations unquantized
            exit_stack.enter_context(override_attribute(layer, "comfy_force_cast_weights", True))
    # An unguarded trial would retain the cast copy of every 8-bit weight.
    has_8_bit_weights = any(weight.element_size() == 1 for weight in network.parameters())
    requires_guard = has_8_bit_weights or _has_code_patches(model) or not is_resident(model)
    reserved_bytes = config.vae_memory_bytes + comfy.model_management.extra_reserved_memory()
    step_count = len(config.levels) - 1
    return CheckpointPlanner(network, requires_guard, step_count, reserved_bytes, exit_stack)


def _has_code_patches(model: ModelPatcher) -> bool:
    """Such patches may act at some steps only, so one unguarded trial cannot validate them."""
    options = model.model_options["transformer_options"]
    return bool(
        model.model_options.keys() - {"transformer_options"}
        or model.object_patches.keys() - {"model_sampling", "manual_cast_dtype"}
        or model.wrappers
        or options.get("patches")
        or options.get("patches_replace")
    )
