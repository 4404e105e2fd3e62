"""Exposure and warmth, as a gain in linear light."""

from typing import Any, Self

import torch
from torch import Tensor

from ..ops.color import decode_srgb, encode_srgb
from .base import Capabilities, ImageContext, Stage, TileTransform

# These constants define the result of a stored stage.
WARMTH_STOPS = (0.5, 0.0, -0.7)  # of red, green and blue: about 6500 K to 4300 K
LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
MAX_MAGNITUDE = 16.0


class GainStage(Stage):
    kind = "gain"
    gain: Tensor  # (3, 1, 1); derived, so not stored

    def __init__(self, exposure: float, warmth: float) -> None:
        """`exposure` is in stops. `warmth` keeps the luminance of a gray."""
        super().__init__()
        if not (abs(exposure) <= MAX_MAGNITUDE and abs(warmth) <= MAX_MAGNITUDE):
            raise ValueError(f"exposure={exposure} or warmth={warmth} exceeds {MAX_MAGNITUDE}")
        self.exposure, self.warmth = float(exposure), float(warmth)
        balance = (warmth * torch.tensor(WARMTH_STOPS)).exp2()
        gain = 2**exposure * balance / (balance @ torch.tensor(LUMINANCE_WEIGHTS))
        self.register_buffer("gain", gain[:, None, None], persistent=False)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(is_pointwise=True, transforms_colors=True, updates_image_context=True)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return lambda tile, _: context.clip_result(self._apply_gain(tile))

    def transform_colors(self, colors: Tensor) -> Tensor:
        return self._apply_gain(colors).clamp_(0, 1)

    def _apply_gain(self, pixels: Tensor) -> Tensor:
        return encode_srgb(decode_srgb(pixels) * self.gain)

    def get_stored_settings(self) -> dict[str, Any]:
        return {"exposure": self.exposure, "warmth": self.warmth}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(settings["exposure"], settings["warmth"])
