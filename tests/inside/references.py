"""Results of the pack, and references that use none of its sampling code. Runs in the server."""

import hashlib
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import comfy.model_management
import comfy.model_sampling
import torch

from devkit.random_models import create_diffusion_model
from vdc.host import families
from vdc.host.memory import CheckpointPlanner, CheckpointPolicy
from vdc.host.session import SessionConfig, run_with_denoiser
from vdc.steering.contexts import Steering
from vdc.steering.sampling import compute_noise_levels

from .options import compute_lora_deltas

LEVELS = compute_noise_levels(0.3, 2)
SCALE = 3.0
LATENT_SIDE = 8


def _create_problem(model):
    generator = torch.Generator().manual_seed(1)
    null = families.build_null_prompt(model, None)
    null.context.normal_(generator=generator)
    null.extras["guidance"] = 4.0  # Flux embeds 1000 times this, which bfloat16 then holds exactly
    channels = model.get_model_object("latent_format").latent_channels
    inverted, target = torch.randn(2, 1, channels, LATENT_SIDE, LATENT_SIDE, generator=generator)
    return null, inverted, target, torch.randn(2, *null.context.shape, generator=generator)


def _run_with_loss(model, function):
    """Return `function(compute_loss, contexts)`, in the kind of session that training opens."""
    null, inverted, target, contexts = _create_problem(model)

    def run_session(denoiser):
        def compute_loss(contexts):
            steered = Steering(contexts, LEVELS, SCALE).sample(
                denoiser, inverted.to(contexts).clone()
            )
            return (steered - target.to(steered)).square().mean()

        return function(compute_loss, contexts.to(model.load_device).clone())

    config = SessionConfig(null, LEVELS, (LATENT_SIDE, LATENT_SIDE), needs_gradients=True)
    return run_with_denoiser(model, config, run_session)


def _compute_gradient(compute_loss, contexts):
    with torch.enable_grad():
        contexts = contexts.clone().requires_grad_()
        return torch.autograd.grad(compute_loss(contexts), contexts)[0].cpu()


def compute_pack_gradient(model, policy=None):
    """`policy` is the name of a CheckpointPolicy, or None for the planner's selection."""
    if policy is None:
        return _run_with_loss(model, _compute_gradient)
    with patch.object(CheckpointPlanner, "_select_policy", return_value=CheckpointPolicy[policy]):
        return _run_with_loss(model, _compute_gradient)


def get_selected_policy(model, free_bytes):
    policies, select_policy = [], CheckpointPlanner._select_policy

    def record_policy(*arguments):
        free = free_bytes + comfy.model_management.extra_reserved_memory()
        with patch.object(comfy.model_management, "get_free_memory", return_value=free):
            policies.append(select_policy(*arguments))
        return policies[-1]

    with patch.object(CheckpointPlanner, "_select_policy", record_policy):
        _run_with_loss(model, _compute_gradient)
    return [policies[-1].name]


def compute_directional_derivatives(model):
    """Return [by autograd, by central differences], along the gradient plus noise."""

    def differentiate(compute_loss, contexts):
        gradient = _compute_gradient(compute_loss, contexts).to(contexts)
        noise = torch.randn(contexts.shape, generator=torch.Generator().manual_seed(2)).to(contexts)
        direction, step = gradient / gradient.norm() + noise / noise.norm(), 0.05
        high, low = (compute_loss(contexts + offset * direction) for offset in (step, -step))
        return [(gradient * direction).sum().item(), (high - low).item() / (2 * step)]

    return _run_with_loss(model, differentiate)


def compute_reference_gradient(name, stored=None, lora=False):
    """Differentiate Euler's method in the model's own variable, on a copy with normal tensors."""
    with (
        torch.inference_mode(False),
        patch.object(comfy.model_management, "in_training", True, create=True),
    ):
        patcher = create_diffusion_model(name, "float32")
        model = patcher.model.requires_grad_(False)
        for key, weight in model.named_parameters():
            if stored:
                weight.copy_(weight.to(getattr(torch, stored)))
            if lora:
                weight += compute_lora_deltas().get(key, 0)
        null, inverted, target, contexts = _create_problem(patcher)
        sigmas = LEVELS
        if isinstance(model.model_sampling, comfy.model_sampling.CONST):
            sigmas = [level / (1 + level) for level in LEVELS]
        signal_scales = [sigma / level for sigma, level in zip(sigmas, LEVELS, strict=True)]
        if model.latent_format.latent_dimensions == 3:
            inverted, target = inverted.unsqueeze(2), target.unsqueeze(2)

        def denoise(x, sigma, context):
            arguments = {"cross_attn": context[None], "width": 1024, "height": 1024} | null.extras
            arguments.setdefault("pooled_output")
            conds = model.extra_conds(**arguments, device=x.device, noise=x)
            inputs = {key: value.cond for key, value in conds.items()}
            return model.apply_model(x, torch.tensor([sigma]), transformer_options={}, **inputs)

        def compute_loss(contexts):
            x = inverted * signal_scales[0]
            for context, (sigma, next_sigma) in zip(contexts, pairwise(sigmas), strict=True):
                steered = (1 - SCALE) * denoise(x, sigma, context)
                steered = steered + SCALE * denoise(x, sigma, null.context)
                x = steered + (x - steered) * next_sigma / sigma
            return (x / signal_scales[-1] - target).square().mean()

        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            return _compute_gradient(compute_loss, contexts)


def sample_with_diffusers(model, condition, latent):
    """Invert and sample with diffusers' DDIM schedulers, over timesteps 91, 81, ..., 1."""
    from diffusers import DDIMInverseScheduler, DDIMScheduler

    comfy.model_management.load_models_gpu([model])
    config = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    config |= {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}
    inverter, sampler = DDIMInverseScheduler(**config), DDIMScheduler(**config)
    inverter.set_timesteps(100)
    sampler.set_timesteps(100)
    unet, null = model.model.diffusion_model, get_null_context(condition)
    steering = condition.get_steering_stage().steering

    def predict_noise(x, timestep, context):
        inputs = (t.to(model.load_device, unet.dtype) for t in (x, timestep[None], context[None]))
        return unet(*inputs, transformer_options={}).float().cpu()

    signal = sampler.alphas_cumprod[0].sqrt()
    x = model.model.process_latent_in(latent["samples"]) * signal
    for timestep in inverter.timesteps[:10]:
        x = inverter.step(predict_noise(x, timestep, null), timestep, x).prev_sample
    for timestep, context in zip(sampler.timesteps[-10:], steering.contexts, strict=True):
        steered = (1 - steering.scale) * predict_noise(x, timestep, context)
        x = sampler.step(
            steered + steering.scale * predict_noise(x, timestep, null), timestep, x
        ).prev_sample
    return model.model.process_latent_out(x / signal)


def capture_state(owner, *_dependencies):
    """Return the state of a MODEL or VAE that training must leave unchanged."""
    module = getattr(owner, "first_stage_model", None) or owner.model
    weights = [
        (name, id(w), w.requires_grad, w.grad is None, w.float().sum().item())
        for name, w in module.named_parameters()
    ]
    overrides = [name for name, layer in module.named_modules() if "forward" in vars(layer)]
    return [weights, overrides, getattr(comfy.model_management, "in_training", False)]


def get_contexts(condition):
    return condition.get_steering_stage().steering.contexts


def get_null_context(condition):
    return condition.get_steering_stage().origin.null.context


def compute_tensor_digests(condition):
    tensors = [
        tensor
        for stage in condition.list_stages()
        for tensor in stage.get_stored_tensors().values()
    ]
    return [hashlib.sha1(tensor.contiguous().numpy().tobytes()).hexdigest() for tensor in tensors]


def get_steering_settings(condition):
    return condition.get_steering_stage().get_stored_settings()


def with_empty_contexts(condition):
    stage = condition.get_steering_stage()
    contexts = stage.origin.null.context.expand_as(stage.steering.contexts)
    steering = replace(stage.steering, contexts=contexts, shift=None)
    return replace(condition, stages=(type(stage)(stage.origin, steering),))
