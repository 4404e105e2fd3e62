"""Measures an image's haze, exposure and white balance, and moves them to the example's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import compute_luma, decode_srgb, encode_srgb
from ...ops.geometry import downsample_image
from ..base import Capabilities, ImageContext, Stage, TileTransform, copy_stored_tensors

# These constants define the meaning of stored targets and amounts.
MEASUREMENT_SIDE_PX = 64
RANK_WINDOW_PX = 17  # much smaller objects are not measured, so a video does not flicker
POWER_MEAN_EXPONENTS = (0.3, 1.0, 4.0)  # from an image's typical tone to its highlights
DARK_CHANNEL_FRACTION = 0.1  # of the pixels: the darkest, which measure the haze
MAX_GAIN_STOPS = 3.5
MAX_BLACK_LEVEL = 0.75

# One amount for each of POWER_MEAN_EXPONENTS.
ZERO_AMOUNTS, MIDTONE_AMOUNTS = (0.0, 0.0, 0.0), (0.5, 0.5, 0.0)


@dataclass(frozen=True)
class ToneMeasurement:
    haze: Tensor  # scalar: the sRGB level of the dark channel
    median_image: Tensor  # (1, 3, height, width): downsampled and median-filtered

    @classmethod
    def from_image(cls, image: Tensor) -> Self:
        """Measure (1, 3, height, width) by rank filters, which ignore small objects."""
        small = downsample_image(image, MEASUREMENT_SIDE_PX).clamp_min(0)
        padded = F.pad(small, (RANK_WINDOW_PX // 2,) * 4, mode="replicate")
        windows = padded.unfold(2, RANK_WINDOW_PX, 2).unfold(3, RANK_WINDOW_PX, 2)
        ranked = windows.flatten(-2).sort().values
        dark_channel = ranked[..., RANK_WINDOW_PX**2 // 6].amin(1).flatten().sort().values
        dark_count = max(1, round(DARK_CHANNEL_FRACTION * len(dark_channel)))
        return cls(dark_channel[:dark_count].mean(), ranked[..., RANK_WINDOW_PX**2 // 2])

    def compute_log_light(self, black_level: Tensor | float = 0.0) -> Tensor:
        """Return (exponents, 3): the log linear light of each channel's power means."""
        tones = _subtract_black_level(self.median_image, black_level).clamp_min(0.01).flatten(2)
        exponents = tones.new_tensor(POWER_MEAN_EXPONENTS)[:, None]
        power_means = (tones ** exponents[..., None]).mean(2) ** (1 / exponents)
        return decode_srgb(power_means).log()


class NormalizationStage(Stage):
    """Each amount is in 0..1: 0 leaves a property unchanged, and 1 matches the example.

    `exposure` and `balance` hold one amount for each power mean, and their corrections add up.
    """

    kind = "metering"
    haze_target: Tensor  # scalar
    light_target: Tensor  # (exponents, 3), as `ToneMeasurement.compute_log_light` returns

    def __init__(
        self,
        haze: float = 0.0,
        exposure: Sequence[float] = ZERO_AMOUNTS,
        balance: Sequence[float] = ZERO_AMOUNTS,
    ) -> None:
        super().__init__()
        self.haze = float(haze)
        self.exposure = [float(amount) for amount in exposure]
        self.balance = [float(amount) for amount in balance]
        count = len(POWER_MEAN_EXPONENTS)
        is_in_range = all(0 <= amount <= 1 for amount in (self.haze, *self.exposure, *self.balance))
        if not (is_in_range and len(self.exposure) == len(self.balance) == count):
            raise ValueError(
                f"haze={haze}, exposure={exposure} and balance={balance}: "
                f"use 1, {count} and {count} amounts in 0..1"
            )
        self.register_buffer("haze_target", torch.zeros(()))
        self.register_buffer("light_target", torch.zeros(count, 3))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(updates_image_context=True, is_pointwise_per_image=True)

    @property
    def corrections(self) -> list[str]:
        """The stored names of the amounts that are not 0."""
        amounts = {"haze": [self.haze], "exposure": self.exposure, "balance": self.balance}
        return [name for name, values in amounts.items() if any(values)]

    def with_amounts(self, **amounts: float | Sequence[float]) -> Self:
        """Return a copy with the same targets, and `amounts` replaced by stored name."""
        stage = self.from_stored_settings(self.get_stored_settings() | amounts)
        stage.to(self.light_target.device)
        copy_stored_tensors(self.get_stored_tensors(), stage.get_stored_tensors())
        return stage

    def set_targets(self, measurements: Sequence[ToneMeasurement]) -> Self:
        """Set the targets to the mean of `measurements`, on their device."""
        self.haze_target = torch.stack([each.haze for each in measurements]).mean()
        log_lights = [
            each.compute_log_light(self._compute_black_level(each)) for each in measurements
        ]
        self.light_target = torch.stack(log_lights).mean(0)
        return self

    def build_correction(self, measurement: ToneMeasurement) -> Callable[[Tensor], Tensor]:
        """Return the unclipped correction of (..., 3, height, width) for the measured image."""
        black_level = self._compute_black_level(measurement)
        log_ratios = self.light_target - measurement.compute_log_light(black_level)
        exposure, cast = (
            (log_ratios.new_tensor(amounts) @ log_ratios)[:, None, None]
            for amounts in (self.exposure, self.balance)
        )
        log_gain = compute_luma(exposure) + cast - compute_luma(cast)
        gain = log_gain.exp().clamp(2**-MAX_GAIN_STOPS, 2**MAX_GAIN_STOPS)

        def correct_pixels(pixels: Tensor) -> Tensor:
            return encode_srgb(decode_srgb(_subtract_black_level(pixels, black_level)) * gain)

        return correct_pixels

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        correct_pixels = self.build_correction(
            ToneMeasurement.from_image(context.downsampled_image)
        )
        return lambda tile, box: context.clip_result(correct_pixels(tile))

    def get_stored_settings(self) -> dict[str, Any]:
        return {"haze": self.haze, "exposure": self.exposure, "balance": self.balance}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"haze_target": self.haze_target, "light_target": self.light_target}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(settings["haze"], settings["exposure"], settings["balance"])

    def _compute_black_level(self, measurement: ToneMeasurement) -> Tensor:
        excess_haze = (measurement.haze - self.haze_target) / (1 - self.haze_target).clamp_min(0.1)
        return (self.haze * excess_haze).clamp(-MAX_BLACK_LEVEL, MAX_BLACK_LEVEL)


def _subtract_black_level(image: Tensor, black_level: Tensor | float) -> Tensor:
    return (image - black_level) / (1 - black_level)
