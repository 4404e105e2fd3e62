"""The published recipe, unoptimized, on diffusers' SD 1.5 architecture with random weights.

It processes one sample at a time, with weight gradients, checkpointing, and its own encoding and
inversion. As published, the pixel loss decodes without a gradient, which favors this baseline.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vdc.steering.generators import ContextGenerator
from vdc.steering.sampling import compute_noise_levels, integrate_euler

STEP_COUNT = 10
SCALE = 7.0
SAMPLE_COUNT = 800
LEVELS = compute_noise_levels(0.1, STEP_COUNT)


class Baseline:
    def __init__(self, device: torch.device, dtype: torch.dtype, vae_dtype: torch.dtype) -> None:
        import diffusers

        library: Any = diffusers
        with device:
            self.unet = library.UNet2DConditionModel(cross_attention_dim=768).to(dtype)
            self.vae = library.AutoencoderKL(
                block_out_channels=(128, 256, 512, 512),
                layers_per_block=2,
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
            ).to(vae_dtype)
        self.unet.enable_gradient_checkpointing()
        self.null = torch.randn(77, 768, device=device)
        self.generator = ContextGenerator("per step", STEP_COUNT, self.null.cpu(), False).to(device)

    def train_on_sample(self, before: Tensor, after: Tensor) -> None:
        with torch.enable_grad():
            latent = self._sample_edited_latent(before)
            pixels = self._decode_latent(latent)
            loss = F.mse_loss(latent, self._encode_image(after))
            (loss + F.mse_loss(pixels, 2 * after.to(pixels) - 1)).backward()

    @torch.no_grad()
    def apply_edit(self, image: Tensor) -> Tensor:
        return self._decode_latent(self._sample_edited_latent(image))

    def _sample_edited_latent(self, image: Tensor) -> Tensor:
        contexts, increasing_levels = self.generator(), LEVELS[::-1]

        def predict_steered_noise(x: Tensor, step: int) -> Tensor:
            branches = torch.stack([self.null, contexts[step]])
            null, conditioned = self._predict_noise(x.repeat(2, 1, 1, 1), step, branches).chunk(2)
            return (1 - SCALE) * conditioned + SCALE * null

        with torch.no_grad():
            inverted = integrate_euler(
                lambda x, step: self._predict_noise(x, STEP_COUNT - 1 - step, self.null[None]),
                self._encode_image(image),
                increasing_levels,
            )
        return integrate_euler(predict_steered_noise, inverted, LEVELS)

    def _predict_noise(self, x: Tensor, step: int, context: Tensor) -> Tensor:
        x = (x / (1 + LEVELS[step] ** 2) ** 0.5).to(self.unet.dtype)
        noise: Tensor = self.unet(x, 91 - 10 * step, context.to(x)).sample
        return noise.float()

    @torch.no_grad()
    def _encode_image(self, image: Tensor) -> Tensor:
        pixels = (2 * image - 1).to(self.vae.device, self.vae.dtype)
        latent: Tensor = self.vae.encode(pixels).latent_dist.mean
        return latent.float()

    @torch.no_grad()
    def _decode_latent(self, latent: Tensor) -> Tensor:
        pixels: Tensor = self.vae.decode(latent.to(self.vae.dtype)).sample
        return pixels.float()
