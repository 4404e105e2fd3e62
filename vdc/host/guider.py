"""The steering as a GUIDER, for ComfyUI's own samplers."""

from typing import Any

import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..errors import MODEL_NAN_HINT, VDCError, require_finite
from ..steering.stage import SteeringStage
from .denoiser import (
    Conditioning,
    HostDenoiser,
    has_frame_axis,
    is_flow_model,
    levels_to_sigmas,
    set_conditioning,
)
from .inverted import find_inversions
from .latents import apply_noise_mask

LEVEL_TOLERANCE_FACTOR = 1.001  # samplers round sigmas to float32


class SteeringGuider(comfy.samplers.CFGGuider):
    def __init__(
        self,
        model: ModelPatcher,
        stage: SteeringStage,
        strength: float,
        positive: Conditioning | None,
        prompt_scale: float,
    ) -> None:
        super().__init__(model)
        set_conditioning(self, stage.origin.null, positive)
        self._steering, self._strength = stage.steering, strength
        self._first_sigma = levels_to_sigmas(model, stage.steering.levels[:1])
        self._prompt_scale = prompt_scale if positive else None

    def sample(
        self,
        noise: Tensor,
        latent_image: Tensor,
        sampler: Any,
        sigmas: Tensor,
        denoise_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if all(find_inversions(latent_image, self._steering)):
            # Outside the mask, ComfyUI would restore the inverted latent and not its source.
            edited = super().sample(noise, latent_image, sampler, sigmas, None, *args, **kwargs)
            return apply_noise_mask(edited, latent_image, denoise_mask)
        if not noise.any() and torch.allclose(sigmas[:1].cpu().float(), self._first_sigma):
            raise VDCError(
                "latent_image is not inverted and noise is zero, so steering would blur it: "
                "pass it through Inversion Correction first."
            )
        return super().sample(noise, latent_image, sampler, sigmas, denoise_mask, *args, **kwargs)

    def predict_noise(
        self, x: Tensor, timestep: Tensor, model_options: dict[str, Any], *_: Any, **__: Any
    ) -> Tensor:
        """Return the clean estimate, as ComfyUI expects of this method.

        A context applies from its own level down to the next. Higher levels are not steered.
        """
        level = timestep[0].item()
        if is_flow_model(self.model_patcher):
            signal_scale = max(1 - level, 1e-6)
            x, level = x / signal_scale, level / signal_scale
        step_levels = self._steering.levels[:-1]
        step = sum(level <= each * LEVEL_TOLERANCE_FACTOR for each in step_levels) - 1
        denoiser = HostDenoiser(self, model_options, self._prompt_scale)
        strength = self._strength if step >= 0 else 0.0
        latent = x.squeeze(2) if has_frame_axis(self.model_patcher) else x
        estimate = self._steering.denoise(denoiser, latent, level, step, strength)
        return require_finite(estimate.view_as(x), "steered sampling", MODEL_NAN_HINT)
