"""Physical models of the faults. Corrections of one fault add up in stops, and 0 is the identity.

These definitions give the stored tensors of a `CorrectionStage` their meaning.
"""

from typing import Protocol

import torch
from torch import Tensor

from ...ops.color import decode_srgb, encode_srgb
from ...ops.ramp import apply_ramp

MIN_DISTANCE = 1e-4  # from a model's fixed points, at which its logarithm diverges
HAZE_CONTRAST_RAMP = (0.03, 0.1)  # a flatter image, such as a backdrop, shows no haze


class FaultModel(Protocol):
    """`shape` broadcasts with the pixels, as does `stops`."""

    def measure_level(self, image: Tensor) -> Tensor:
        """Return the scalar sRGB level that shows the fault in (1, 3, height, width)."""

    def correct_pixels(self, pixels: Tensor, shape: Tensor, stops: Tensor) -> Tensor:
        """Return the unclipped result."""

    def convert_to_stops(self, levels: Tensor, shape: Tensor) -> Tensor:
        """Return the coordinate of `levels` that `correct_pixels` raises by its `stops`."""


class HazeModel:
    """Koschmieder's law with uniform transmission. `shape` is the airlight."""

    def measure_level(self, image: Tensor) -> Tensor:
        dark_channel = image.amin(1)
        level = _compute_trimmed_mean(dark_channel, 0.002, 0.04)
        contrast = _compute_trimmed_mean(dark_channel, 0.9, 0.99) - level
        return level * apply_ramp(contrast, HAZE_CONTRAST_RAMP)

    def correct_pixels(self, pixels: Tensor, shape: Tensor, stops: Tensor) -> Tensor:
        return pixels + (pixels - shape) * (stops.exp2() - 1)

    def convert_to_stops(self, levels: Tensor, shape: Tensor) -> Tensor:
        return (shape - levels).clamp_min(MIN_DISTANCE).log2()


class ExposureModel:
    """A gain in linear light under a camera's shoulder. A `shape` of 0 is none; 1 keeps white."""

    def measure_level(self, image: Tensor) -> Tensor:
        return _compute_trimmed_mean(image.amax(1), 0.5, 0.96)

    def correct_pixels(self, pixels: Tensor, shape: Tensor, stops: Tensor) -> Tensor:
        light, gain = decode_srgb(pixels), stops.exp2()
        return encode_srgb(gain * light / (1 + shape * (gain - 1) * light.clamp(0, 1)))

    def convert_to_stops(self, levels: Tensor, shape: Tensor) -> Tensor:
        light = decode_srgb(levels).clamp_min(MIN_DISTANCE)
        return (light / (1 - shape * light).clamp_min(MIN_DISTANCE)).log2()


FAULT_MODELS: dict[str, FaultModel] = {"haze": HazeModel(), "exposure": ExposureModel()}


def _compute_trimmed_mean(values: Tensor, low_rank: float, high_rank: float) -> Tensor:
    """Return the mean between two quantiles, which a small lamp or shadow hardly changes."""
    ranked = torch.sort(values.flatten()).values
    return ranked[int(low_rank * len(ranked)) : int(high_rank * len(ranked)) + 1].mean()
