"""Adapts a loaded ComfyUI model to the Denoiser protocol."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.model_sampling
import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..errors import VDCError
from ..steering.sampling import level_to_flow_sigma
from ..steering.stage import NullPrompt
from .autograd import call_with_loss_scaling

Conditioning = list[list[Any]]
Cond = dict[str, Any]  # one entry of a Conditioning, in the format of ComfyUI's samplers
# SDXL is conditioned on the image size. A constant treats crops, tiles and images identically.
SIZE_CONDITIONING = {"width": 1024, "height": 1024}
CFG_PATCH_KEYS = (
    "sampler_cfg_function",
    "sampler_pre_cfg_function",
    "sampler_post_cfg_function",
    "sampler_calc_cond_batch_function",
)


def set_conditioning(
    guider: comfy.samplers.CFGGuider, null: NullPrompt, positive: Conditioning | None
) -> None:
    """Set the negative to `null`, and the positive to `positive` or else to `null`."""
    require_plain_guidance(guider.model_options)
    negative = [[null.context[None], SIZE_CONDITIONING | {"pooled_output": None} | null.extras]]
    positive = [[context, SIZE_CONDITIONING | extras] for context, extras in positive or []]
    guider.set_conds(positive or negative, negative)


def require_plain_guidance(model_options: dict[str, Any]) -> None:
    """Raise VDCError on a CFG patch. The steering replaces CFG, so it would ignore the patch."""
    for key in CFG_PATCH_KEYS:
        if patches := model_options.get(key):
            patch = patches[0] if isinstance(patches, list) else patches
            name = getattr(patch, "__qualname__", type(patch).__name__).partition(".")[0]
            raise VDCError(
                f"{name} changes the model's guidance, which the steering replaces: "
                "connect the model from before that node."
            )


def is_flow_model(model: ModelPatcher) -> bool:
    return isinstance(model.get_model_object("model_sampling"), comfy.model_sampling.CONST)


def has_frame_axis(model: ModelPatcher) -> bool:
    """Return whether latents are (count, channels, frames, height, width)."""
    return bool(model.get_model_object("latent_format").latent_dimensions == 3)


def levels_to_sigmas(model: ModelPatcher, levels: Sequence[float]) -> Tensor:
    return torch.tensor(list(map(level_to_flow_sigma, levels)) if is_flow_model(model) else levels)


class HostDenoiser:
    """Valid while `guider` is sampling.

    With a `prompt_scale`, the guider's positive prompt guides every branch. With `record_call`,
    calls are differentiable: `record_call(function, *inputs)` returns the result with a graph.
    """

    def __init__(
        self,
        guider: comfy.samplers.CFGGuider,
        model_options: dict[str, Any],
        prompt_scale: float | None = None,
        record_call: Callable[..., Tensor] | None = None,
    ) -> None:
        self._guider, self._model_options = guider, model_options
        self._prompt_scale, self._record_call = prompt_scale, record_call
        self._is_flow = is_flow_model(guider.model_patcher)
        self._has_frame_axis = has_frame_axis(guider.model_patcher)
        # By latent shape: the empty prompt's Cond, and whether its context is used unmodified.
        self._null_cache: dict[torch.Size, tuple[Cond, bool]] = {}

    def with_prompt(self, prompt_scale: float) -> "HostDenoiser":
        return HostDenoiser(self._guider, self._model_options, prompt_scale, self._record_call)

    def __call__(self, x: Tensor, level: float, contexts: Sequence[Tensor | None]) -> list[Tensor]:
        inputs = [x, *(context.to(x) for context in contexts if context is not None)]

        def run_model(x: Tensor, *context_tensors: Tensor) -> Tensor:
            remaining = iter(context_tensors)
            branches = [None if context is None else next(remaining) for context in contexts]
            return self._denoise_branches(x, level, branches)

        needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if self._record_call and needs_graph:
            estimates = call_with_loss_scaling(partial(self._record_call, run_model), inputs)
        else:
            with torch.inference_mode():
                estimates = run_model(*inputs)
            estimates = estimates.clone()
        return list(estimates.unbind())

    def _denoise_branches(self, x: Tensor, level: float, contexts: list[Tensor | None]) -> Tensor:
        """Return (len(contexts), count, channels, height, width)."""
        sigma = level_to_flow_sigma(level) if self._is_flow else level
        x = x * (1 - sigma) if self._is_flow else x
        x = x.unsqueeze(2) if self._has_frame_axis else x
        conds = [[self._get_cond(context, x)] for context in contexts]
        if self._prompt_scale is not None:
            conds.append([_move_cond(cond, x.device) for cond in self._guider.conds["positive"]])
        wrapper = partial(self._apply_model, len(contexts))
        options = self._model_options | {"model_function_wrapper": wrapper}
        sigmas = x.new_full((len(x),), sigma)
        estimates = torch.stack(
            comfy.samplers.calc_cond_batch(self._guider.inner_model, conds, x, sigmas, options)
        )
        if self._prompt_scale is not None:
            null_estimate = estimates[[context is None for context in contexts].index(True)]
            estimates = estimates[:-1] + self._prompt_scale * (estimates[-1] - null_estimate)
        return estimates.squeeze(3) if self._has_frame_axis else estimates

    def _apply_model(
        self, branch_count: int, apply_model: Callable[..., Tensor], inputs: dict[str, Any]
    ) -> Tensor:
        """Give all `branch_count` steering branches the same `cond_or_uncond` label.

        Patches such as IPAdapter treat 0 as the positive prompt and 1 as the negative. The branches
        are negative if there is a text prompt, and positive otherwise.
        """
        has_prompt = self._prompt_scale is not None
        labels = [int(has_prompt and branch < branch_count) for branch in inputs["cond_or_uncond"]]
        inputs["c"]["transformer_options"]["cond_or_uncond"] = labels
        if wrapper := self._model_options.get("model_function_wrapper"):
            estimate: Tensor = wrapper(apply_model, inputs | {"cond_or_uncond": labels})
            return estimate
        return apply_model(inputs["input"], inputs["timestep"], **inputs["c"])

    def _get_cond(self, context: Tensor | None, x: Tensor) -> Cond:
        if x.shape not in self._null_cache:
            null = self._build_cond(None, x)
            raw, processed = null["cross_attn"], null["model_conds"]["c_crossattn"].cond
            self._null_cache[x.shape] = null, torch.equal(raw.to(x), processed.to(x))
        null, is_context_unmodified = self._null_cache[x.shape]
        if context is None:
            return null
        if not is_context_unmodified:
            return self._build_cond(context, x)
        cross_attention = null["model_conds"]["c_crossattn"]._copy_with(context[None])
        return null | {"model_conds": null["model_conds"] | {"c_crossattn": cross_attention}}

    def _build_cond(self, context: Tensor | None, x: Tensor) -> Cond:
        """Run the model's `extra_conds`, which pads the context and adds the other inputs."""
        cond = self._guider.original_conds["negative"][0].copy()
        if context is not None:
            cond["cross_attn"] = context[None]
        if self._prompt_scale is not None:
            # As with a stock negative prompt, ControlNet acts on all branches and is not amplified.
            cond["control"] = self._guider.conds["positive"][0].get("control")
        extra_conds = self._guider.inner_model.extra_conds
        (cond,) = comfy.samplers.encode_model_conds(
            extra_conds, [cond], x, x.device, "positive", latent_image=torch.zeros_like(x), seed=0
        )
        return _move_cond(cond, x.device)


def _move_cond(cond: Cond, device: torch.device) -> Cond:
    """ComfyUI batches branches only if their inputs are on one device."""
    model_conds = {
        name: value._copy_with(value.cond.to(device)) if torch.is_tensor(value.cond) else value
        for name, value in cond["model_conds"].items()
    }
    return cond | {"model_conds": model_conds}
