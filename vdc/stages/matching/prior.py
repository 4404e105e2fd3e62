"""The exposure correction for an image that shares no patches with the target.

Only highlights that are far below white are a clear fault. A bright or a tinted frame may be snow
or a sunset, so it is left unchanged.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...ops.color import compute_luma, encode_srgb
from ...ops.ramp import apply_ramp
from ..normalization import ToneMeasurement
from .config import DEFAULT_CONFIG, PriorConfig
from .patches import measure_highlight


@dataclass(frozen=True)
class ExposurePrior:
    config: PriorConfig
    highlight_stops: float  # of a correct image; below the typical level for a low-key target
    # From 0 to 1: the confidence that the target is underexposed, and that the edit corrects it.
    underexposure: float = 0.0
    target_stops: float = 0.0  # as `_get_bright_stops` returns

    @classmethod
    def from_target(
        cls,
        log_light: Tensor | None,
        transform_colors: Callable[[Tensor], Tensor],
        config: PriorConfig = DEFAULT_CONFIG.prior,
    ) -> Self:
        """`log_light` is from `ToneMeasurement`, on the CPU. `transform_colors` is the edit's."""
        if log_light is None:
            return cls(config, config.typical_highlight_stops)
        target_stops = _get_bright_stops(log_light)
        before = (target_stops + config.power_mean_to_highlight_stops).clamp_max(0)
        gray = encode_srgb(before.exp2()).repeat(1, 3, 1, 1)
        after = measure_highlight(compute_luma(transform_colors(gray)))
        highlight = torch.maximum(before, after).clamp_max(config.typical_highlight_stops)
        underexposure = apply_ramp(highlight - before, config.deficit_ramp_stops)
        return cls(config, float(highlight), float(underexposure), float(target_stops))

    def estimate_stops(self, image: Tensor) -> Tensor:
        """Return the scalar gain for (1, 3, height, width)."""
        deficit = self.highlight_stops - measure_highlight(image)
        stops = deficit * apply_ramp(deficit, self.config.deficit_ramp_stops)
        if self.underexposure:  # the edit needs an input as dark as the target, whatever it shows
            image_stops = _get_bright_stops(ToneMeasurement.from_image(image).compute_log_light())
            stops = stops.lerp(self.target_stops - image_stops, self.underexposure)
        return stops.clamp_max(self.config.max_gain_stops)


def _get_bright_stops(log_light: Tensor) -> Tensor:
    """Return the highest power mean of the highest channel."""
    return log_light[-1].amax() / math.log(2)
