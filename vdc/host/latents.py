"""Inversion and steering on ComfyUI's LATENT dictionaries."""

from collections.abc import Callable
from typing import Any

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..errors import MODEL_NAN_HINT, VDCError, require_finite
from ..progress import ProgressCallback
from ..steering.inversion import CorrectionMethod, invert_for_steering
from ..steering.stage import SteeringStage
from .denoiser import Conditioning, HostDenoiser, has_frame_axis
from .families import require_channels, require_context_width, require_origin
from .inverted import RECORDS_KEY, find_inversions, register_inversions, restore_sources
from .session import SessionConfig, run_with_denoiser

SAMPLING = "Sampling"

Latent = dict[str, Any]


def invert_latent(
    model: ModelPatcher,
    stage: SteeringStage,
    latent: Latent,
    iterations: int,
    method: CorrectionMethod,
    progress: ProgressCallback,
) -> Latent:
    """Return `latent` inverted for `stage`. An inverted sample is inverted from its source."""
    sources = restore_sources(latent["samples"])

    def invert_sample(denoiser: HostDenoiser, x: Tensor, _index: int) -> Tensor:
        return invert_for_steering(denoiser, x, stage.steering, iterations, method)

    needs_gradients = iterations > 0 and method != "fixed point"
    samples = _map_samples(model, stage, sources, invert_sample, progress, None, needs_gradients)
    records = register_inversions(samples, sources, stage.steering)
    return latent | {"samples": samples, RECORDS_KEY: records}


def steer_latent(
    model: ModelPatcher,
    stage: SteeringStage,
    latent: Latent,
    strength: float,
    positive: Conditioning | None,
    prompt_scale: float,
    progress: ProgressCallback,
) -> Latent:
    """Return the edited `latent`. Samples that are not yet inverted are inverted first."""
    steering = stage.steering
    records = find_inversions(latent["samples"], steering)
    for context, _ in positive or []:
        require_context_width(model, context.shape[-1], "The prompt")

    def steer_sample(denoiser: HostDenoiser, x: Tensor, index: int) -> Tensor:
        inverted = x if records[index] else invert_for_steering(denoiser, x, steering)
        denoiser = denoiser.with_prompt(prompt_scale) if positive else denoiser
        edited = steering.sample(denoiser, inverted, strength)
        return require_finite(edited, "steered sampling", MODEL_NAN_HINT)

    samples = _map_samples(model, stage, latent["samples"], steer_sample, progress, positive)
    samples = apply_noise_mask(samples, latent["samples"], latent.get("noise_mask"))
    return {key: x for key, x in latent.items() if key != RECORDS_KEY} | {"samples": samples}


def apply_noise_mask(edited: Tensor, input_samples: Tensor, mask: Tensor | None) -> Tensor:
    """Return `edited` where `mask` is 1, and the input before any inversion where it is 0."""
    if mask is None:
        return edited
    sources = restore_sources(input_samples).to(edited).view_as(edited)
    return sources.lerp(edited, comfy.utils.reshape_mask(mask, edited.shape).to(edited))


def _map_samples(
    model: ModelPatcher,
    stage: SteeringStage,
    samples: Tensor,
    transform: Callable[[HostDenoiser, Tensor, int], Tensor],
    progress: ProgressCallback,
    positive: Conditioning | None = None,
    needs_gradients: bool = False,
) -> Tensor:
    """Call `transform(denoiser, sample, index)` on each sample, in the model's latent scaling."""
    require_origin(model, stage.origin)
    require_channels(model, samples.shape[1], "The latent")
    require_finite(samples, "the input latent", "check the node that made it")
    if samples.ndim == 5 and samples.shape[2] > 1:
        raise VDCError(
            f"latent is a video of {samples.shape[2]} frames: encode its frames as separate images."
        )
    latent_format, (height, width) = model.get_model_object("latent_format"), samples.shape[-2:]
    shape = (-1, samples.shape[1], *[1] * has_frame_axis(model), height, width)
    scaled = latent_format.process_in(samples.float().reshape(shape))

    def transform_batch(denoiser: HostDenoiser) -> Tensor:
        results = []
        for index, sample in enumerate(scaled.flatten(1, -3).split(1)):
            result = transform(denoiser, sample.to(model.load_device, copy=True), index)
            results.append(result.to(samples.device))
            progress(SAMPLING, index + 1, len(samples))
        return torch.cat(results).view(shape)

    config = SessionConfig(
        stage.origin.null, stage.steering.levels, (height, width), positive, needs_gradients
    )
    result: Tensor = latent_format.process_out(run_with_denoiser(model, config, transform_batch))
    return result
