"""Loads a checkpoint for the prompt model trainer, with ComfyUI's loaders and no server."""

from pathlib import Path
from typing import Any, Self

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ..errors import VAE_NAN_HINT, require_finite
from . import families, unet
from .denoiser import SIZE_CONDITIONING


class TrainingCheckpoint:
    def __init__(self, model: Any, clip: Any, vae: Any, name: str) -> None:
        self.device = comfy.model_management.get_torch_device()
        self._model, self._vae, self._dtype = model, vae, model.model_dtype()
        self.base = unet.describe_base_model(model, name)
        families.require_vae(model, vae)
        with torch.no_grad():
            self.null = families.build_null_prompt(model, clip)
        self.network = model.model.diffusion_model.requires_grad_(False)
        sampling = unet.build_velocity_sampling(model, zero_terminal_snr=True)
        self.sigmas: Tensor = sampling.sigmas.to(self.device)
        self._extra_inputs: dict[str, Tensor] = {}

    @classmethod
    def load_files(cls, checkpoint_path: Path, vae_path: Path | None) -> Self:
        """Use the checkpoint's own VAE if `vae_path` is None."""
        is_cuda = comfy.model_management.get_torch_device().type == "cuda"
        model_options = {"dtype": torch.bfloat16 if is_cuda else torch.float32}
        model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(
            str(checkpoint_path), model_options=model_options
        )
        if vae_path is not None:
            vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(vae_path)))
        return cls(model, clip, vae, checkpoint_path.name)

    def encode_images(self, images: Tensor) -> Tensor:
        """Map (count, 3, height, width) in 0..1 to latents at the UNet's scale."""
        latents = self._model.model.process_latent_in(self._vae.encode(images.movedim(1, -1)))
        return require_finite(latents, "VAE encoding", VAE_NAN_HINT)

    def prepare_for_training(self) -> None:
        """Unload the encoders, and move the UNet to the device."""
        comfy.model_management.unload_all_models()
        comfy.model_management.in_training = True
        self.network.to(self.device, memory_format=torch.channels_last)
        # SDXL's embedding of the image size and the pooled prompt.
        embedding = self._model.model.encode_adm(**SIZE_CONDITIONING, **self.null.extras)
        self._extra_inputs = {} if embedding is None else {"y": embedding.to(self.device)}

    def predict_velocity(
        self, noisy: Tensor, timesteps: Tensor, contexts: Tensor, residual: Tensor
    ) -> Tensor:
        """Run the UNet on latent grids, with `residual` added to its first layer's output."""
        patches = unet.build_grid_patches(self._model, residual, self.null.context)
        options = {"patches": {name: [patch] for name, patch in patches.items()}}
        extra_inputs = {name: x.expand(len(noisy), -1) for name, x in self._extra_inputs.items()}
        noisy = noisy.to(self._dtype, memory_format=torch.channels_last)
        velocity: Tensor = self.network(
            noisy, timesteps, contexts, **extra_inputs, transformer_options=options
        )
        return velocity
