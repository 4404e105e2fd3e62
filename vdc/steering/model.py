"""The interface of a diffusion model, as the steering uses it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Denoiser(Protocol):
    def __call__(self, x: Tensor, level: float, contexts: Sequence[Tensor | None]) -> list[Tensor]:
        """Return one estimate of `clean` per context, where `x = clean + level * noise`.

        `x` and each estimate are (count, channels, height, width). A context is (tokens, width),
        or None for the empty prompt.
        """


class Codec(Protocol):
    """A VAE. Latents have the denoiser's scaling, and results are on the model's device."""

    def encode(self, pixels: Tensor) -> Tensor:
        """Return the latents of (count, 3, height, width) in 0..1, from any device."""

    def decode(self, latent: Tensor) -> Tensor:
        """Return (count, 3, height, width), nominally in 0..1. Differentiable, and not clamped."""

    def render_preview(self, latent: Tensor) -> Tensor | None:
        """Return a low-resolution approximation of `decode`, or None if the format has none."""


class DiffusionModel(Protocol):
    @property
    def denoise(self) -> Denoiser: ...

    @property
    def codec(self) -> Codec: ...

    @property
    def device(self) -> torch.device: ...
