"""The detail stage's forward model: a convolutional network with weights for one edit."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from ...models.detail_network import STRIDE, WIDTHS, DetailNetwork
from ...ops.geometry import crop_reflected, round_up
from ..base import Capabilities, ImageContext, Stage, TileTransform

HALO_PX = 62  # the receptive field's extent beyond a tile on the network's stride grid
EFFECTS = ("cleaned", "sharpened", "changed")  # files store these
FORMAT_3_WIDTHS = (40, 80, 128)  # of files that store no widths
MAX_WIDTH = 512


class DetailStage(Stage):
    kind = "detail"

    def __init__(self, effect: str = "changed", widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        if effect not in EFFECTS:
            raise ValueError(f"effect is {effect!r}, not one of {EFFECTS}")
        if len(widths) != 3 or not all(0 < width <= MAX_WIDTH for width in widths):
            raise ValueError(f"widths is {widths}, not 3 integers in 1..{MAX_WIDTH}")
        self.effect = effect
        self.network = DetailNetwork(widths).half()  # the stored precision

    @classmethod
    def from_network(cls, network: DetailNetwork, effect: str) -> Self:
        """Return a stage with a copy of `network`, on the same device."""
        stage = cls(effect, network.widths).to(next(network.parameters()).device)
        stage.network.load_state_dict(network.state_dict())
        return stage

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(halo_px=HALO_PX)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return self.state_dict()

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(settings["effect"], [int(x) for x in settings.get("widths", FORMAT_3_WIDTHS)])

    def get_stored_settings(self) -> dict[str, Any]:
        if self.network.widths == FORMAT_3_WIDTHS:  # keeps the digests in existing journals
            return {"effect": self.effect}
        return {"effect": self.effect, "widths": list(self.network.widths)}

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        network = copy.deepcopy(self.network).float().to(memory_format=torch.channels_last)
        return lambda tile, box: run_network(network, tile)


def run_network(network: DetailNetwork, image: Tensor) -> Tensor:
    """Edit (count, 3, height, width). The part of a value outside 0..1 bypasses the network."""
    height, width = image.shape[2:]
    clamped = image.clamp(0, 1)
    padded = crop_reflected(clamped, 0, 0, round_up(height, STRIDE), round_up(width, STRIDE))
    with disable_tf32():
        result: Tensor = network(padded)
    return (image - clamped).add_(result[..., :height, :width].clamp(0, 1))


@contextmanager
def disable_tf32() -> Iterator[None]:
    """cuDNN rounds convolutions to 10 bits by default, so results would depend on the device."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    precision, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = precision
