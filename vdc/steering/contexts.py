"""Condition steering (VDC, equation 4)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .model import Denoiser
from .sampling import integrate_euler


@dataclass(frozen=True)
class Steering:
    contexts: Tensor  # (steps, tokens, width), noisiest step first
    levels: tuple[float, ...]  # steps + 1 decreasing noise levels
    scale: float  # the paper's w; 0 is plain conditional sampling
    short_inversion: bool = False  # inversion stops one step early, as the authors' files require
    inversion_refinements: int = 0  # fixed-point iterations per inversion step, as in training
    # (channels, 1, 1), added to the latent uniformly along the path. At low noise a model preserves
    # a latent's mean, and contexts that are strong enough to move it blur the image.
    shift: Tensor | None = None

    def to_device(self, device: torch.device) -> Self:
        shift = None if self.shift is None else self.shift.to(device)
        return replace(self, contexts=self.contexts.to(device).contiguous(), shift=shift)

    def denoise(
        self,
        denoiser: Denoiser,
        x: Tensor,
        level: float,
        step: int,
        strength: float,
        null_estimate: Tensor | None = None,
    ) -> Tensor:
        """Return the steered estimate of the clean latent, under the context of `step`.

        `null_estimate` is the estimate under the empty prompt, if that is already known.
        """
        if strength == 0:
            return denoiser(x, level, [None])[0]
        if null_estimate is None:
            null_estimate, conditional_estimate = denoiser(x, level, [None, self.contexts[step]])
        else:
            (conditional_estimate,) = denoiser(x, level, [self.contexts[step]])
        offset = (1 - self.scale) * (conditional_estimate - null_estimate)
        if self.shift is not None:
            offset = offset + self.shift.to(x) * (level / (self.levels[0] - self.levels[-1]))
        return null_estimate + strength * offset

    def sample(
        self,
        denoiser: Denoiser,
        inverted: Tensor,
        strength: float = 1.0,
        first_null_estimate: Tensor | None = None,
    ) -> Tensor:
        """Return the edited latent, from a latent that is `inverted` to `levels[0]`."""

        def predict_noise(x: Tensor, step: int) -> Tensor:
            level, null_estimate = self.levels[step], first_null_estimate if step == 0 else None
            return (x - self.denoise(denoiser, x, level, step, strength, null_estimate)) / level

        return integrate_euler(predict_noise, inverted, self.levels)


def estimate_context_scale(context: Tensor) -> float:
    """Return a robust standard deviation, or 1 for zeros.

    The outputs of text encoders differ in scale by a factor of 100, and have large outliers.
    """
    return 1.5 * context.abs().median().item() or 1.0
