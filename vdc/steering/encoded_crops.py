"""Crops of the pairs in latent space, encoded and inverted once for all iterations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.augmentation import CropBatch
from ..errors import MODEL_NAN_HINT, require_finite
from ..ops.pooling import pool_mean
from .contexts import Steering
from .inversion import invert_ddim
from .model import DiffusionModel


class EncodedCrops(NamedTuple):
    """Each tensor is (count, channels, height, width), on the model's device."""

    source: Tensor  # the before's latent
    target: Tensor  # the after's latent
    weight: Tensor  # one channel in 0..1, at the latent's size
    inverted: Tensor  # the source, at the path's first noise level
    first_null_estimate: Tensor  # of the first step, which is independent of the contexts
    target_pixels: Tensor
    pixel_weight: Tensor

    def select_samples(self, indices: Tensor) -> "EncodedCrops":
        return EncodedCrops(*(tensor[indices] for tensor in self))

    def sample_steered(self, diffusion: DiffusionModel, steering: Steering) -> Tensor:
        """Return the edited latents."""
        return steering.sample(diffusion.denoise, self.inverted, 1.0, self.first_null_estimate)

    def compute_mean_shift(self) -> Tensor:
        """Return the weighted mean of `target - source`, (channels, 1, 1)."""
        total = ((self.target - self.source) * self.weight).sum((0, 2, 3))
        return (total / self.weight.sum().clamp_min(1e-8)).view(-1, 1, 1)


def encode_crops(
    diffusion: DiffusionModel, crops: CropBatch, steering: Steering, vae_batch_size: int = 1
) -> EncodedCrops:
    """Encode `crops`, from any device, and invert them as one batch along `steering.levels`."""
    before, after, pixel_weight = (tensor.to(diffusion.device) for tensor in crops)
    source, target = (
        torch.cat([diffusion.codec.encode(batch) for batch in pixels.split(vae_batch_size)])
        for pixels in (before, after)
    )
    levels = steering.levels
    inverted = invert_ddim(diffusion.denoise, source, levels, steering.inversion_refinements)
    require_finite(inverted, "inversion", MODEL_NAN_HINT)
    (first_null_estimate,) = diffusion.denoise(inverted, levels[0], [None])
    weight = pool_mean(pixel_weight, target.shape[2:])
    return EncodedCrops(source, target, weight, inverted, first_null_estimate, after, pixel_weight)


def concatenate_crops(batches: Sequence[EncodedCrops]) -> EncodedCrops:
    return EncodedCrops(*map(torch.cat, zip(*batches, strict=True)))
