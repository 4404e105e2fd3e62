"""A linear approximation of the VAE's decoder, for a pixel loss of negligible cost.

Much of a latent's variance is texture that no edit predicts exactly. That texture dominates a loss
on the latent alone, which then tolerates color errors.
"""

from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from ..ops.least_squares import solve_least_squares
from ..ops.pooling import pool_mean

KERNEL_SIZE = 3  # latent cells
UPSCALE_FACTOR = 2  # pixels per cell; finer detail is not linear in the latent
RIDGE_PER_SAMPLE = 1e-3


@dataclass(frozen=True)
class LinearDecoder:
    kernel: Tensor  # (3 * UPSCALE_FACTOR**2, latent channels, KERNEL_SIZE, KERNEL_SIZE)

    @classmethod
    def from_samples(cls, latents: Tensor, images: Tensor) -> Self:
        """Fit by ridge regression to (count, 3, height, width) `images` and their `latents`."""
        size = [UPSCALE_FACTOR * side for side in latents.shape[2:]]
        pixels = F.pixel_unshuffle(pool_mean(images, size), UPSCALE_FACTOR).flatten(2)
        patches = F.unfold(F.pad(latents, (KERNEL_SIZE // 2,) * 4, mode="replicate"), KERNEL_SIZE)
        design, target = (each.mT.flatten(0, 1).float() for each in (patches, pixels))
        precision = RIDGE_PER_SAMPLE * len(design)
        weights = solve_least_squares(design - design.mean(0), target, precision=precision)
        return cls(weights.T.reshape(-1, latents.shape[1], KERNEL_SIZE, KERNEL_SIZE))

    def decode_difference(self, latent_difference: Tensor) -> Tensor:
        """Return the pixel difference at the latent's size, with a cell's pixels as channels."""
        return F.conv2d(latent_difference, self.kernel, padding=KERNEL_SIZE // 2)
