"""The correction's forward model: measure one level, look up an amount, and correct each pixel."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from ..base import Capabilities, ImageContext, Stage, TileTransform
from .models import FAULT_MODELS

KNOT_COUNT = 129


class CorrectionStage(Stage):
    """Corrects an image by the amount for its level, which is 0 if it lacks the fault."""

    kind = "correction"
    shape: Tensor  # scalar in 0..1: the parameter of the fault's model
    stops: Tensor  # (KNOT_COUNT,): the amount for an image at each of `build_knot_levels()`
    example_stops: Tensor  # scalar: the amount for the example, and for colors without an image

    def __init__(self, fault: str) -> None:
        super().__init__()
        if fault not in FAULT_MODELS:
            raise ValueError(f"fault is {fault!r}, not one of {tuple(FAULT_MODELS)}")
        self.fault = fault
        self.register_buffer("shape", torch.zeros(()))
        self.register_buffer("stops", torch.zeros(KNOT_COUNT))
        self.register_buffer("example_stops", torch.zeros(()))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            transforms_colors=True, updates_image_context=True, is_pointwise_per_image=True
        )

    @property
    def is_limiter(self) -> bool:
        """Whether no image gets more than the example's amount."""
        return bool((self.stops <= self.example_stops).all())

    def scale_stops(self, factor: float) -> Self:
        """Return a copy whose amounts are multiplied by `factor`."""
        stage = copy.deepcopy(self)
        stage.stops.mul_(factor)
        stage.example_stops.mul_(factor)
        return stage

    def fix_stops(self) -> Self:
        """Return a copy that gives every image the example's amount."""
        stage = copy.deepcopy(self)
        stage.stops.copy_(self.example_stops)
        return stage

    def estimate_stops(self, image: Tensor) -> Tensor:
        """Return the scalar amount for (1, 3, height, width), without synchronizing."""
        level = FAULT_MODELS[self.fault].measure_level(image).clamp(0, 1)
        distances = torch.arange(KNOT_COUNT, device=level.device) - (KNOT_COUNT - 1) * level.sqrt()
        return (self.stops * (1 - distances.abs()).clamp_min(0)).sum()

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        model, stops = FAULT_MODELS[self.fault], self.estimate_stops(context.downsampled_image)
        return lambda tile, box: context.clip_result(model.correct_pixels(tile, self.shape, stops))

    def transform_colors(self, colors: Tensor) -> Tensor:
        result = FAULT_MODELS[self.fault].correct_pixels(colors, self.shape, self.example_stops)
        return result.clamp(colors.clamp_max(0), colors.clamp_min(1))

    def get_stored_settings(self) -> dict[str, Any]:
        return {"fault": self.fault}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"shape": self.shape, "stops": self.stops, "example_stops": self.example_stops}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(settings["fault"])


def build_knot_levels() -> Tensor:
    """Return the sRGB levels of `CorrectionStage.stops`, which are dense near black."""
    return torch.linspace(0, 1, KNOT_COUNT).square()
