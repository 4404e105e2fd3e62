"""The training configuration and its presets. The settings node overrides individual fields."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from torch import Tensor

from .selection.config import SelectionConfig
from .steering.generators import GeneratorKind

MAX_DEPTH_PER_STEP = 0.0601  # ten steps for a path_depth of 0.6
AugmentationMode = Literal["checked", "paper", "none"]  # workflows store these values


@dataclass(frozen=True)
class TrainingConfig:
    """A field that a widget of the settings node sets has that widget's name."""

    # The sampling path.
    path_depth: float = 0.1  # a fraction of the noise schedule, in 0..1
    steps: int = 4
    scale: float = 7.0  # the paper's guidance weight w
    inversion_refinements: int = 0  # fixed-point iterations per inversion step

    # The parameterization.
    generator: GeneratorKind = "per step"
    text_context: Tensor | None = None  # (tokens, width): the input of "per step, from text"
    starts_from_null: bool = True  # initialize near the empty prompt, which is the identity edit
    uses_mean_shift: bool = True  # add the pairs' mean latent difference along the path

    # The optimizer.
    iterations: int = 100
    batch: int = 4  # crops per iteration
    micro_batch_side_px: int = 512  # one backward pass covers at most this area, or one crop
    learning_rate: float = 5e-3
    warmup_iterations: int = 8  # Adam's first steps at the full rate destroy the initialization
    final_rate_fraction: float = 0.05  # of learning_rate, at the end of the cosine decay

    # Validation, which selects the best contexts and stops early.
    validation_count: int = 4  # per run; 0 trains on every split and keeps the last contexts
    validation_tile_count: int = 4
    max_stale_validations: int = 3  # consecutive validations without improvement

    # The training data.
    tile_px: int = 512  # the side of a validation tile
    max_tile_count: int = 24
    crop_px: int = 256  # the side of a training crop
    crop_count: int = 96  # each is encoded and inverted once
    augmentation: AugmentationMode = "checked"
    # Whole tiles replace crops if the gradients of a tile and of its quadrants disagree.
    verifies_crop_gradient: bool = True
    min_crop_gradient_cosine: float = 0.5

    # The loss terms that are added to the latent MSE.
    texture_weight: float = 6.0  # local high-frequency amplitude of the latent
    color_weight: float = 200.0  # linearly decoded pixels, whose errors are far smaller
    pixel_loss: bool = False  # pixels decoded by the VAE, which is slow
    pixel_window_px: int = 176  # below crop_px, one window of this side is decoded per micro-batch

    # The pixel-space stages.
    finish: bool = True
    finish_steps: int = 100  # fine-tuning iterations of the detail network
    selection: SelectionConfig = field(default_factory=SelectionConfig)

    def with_overrides(self, overrides: dict[str, Any]) -> Self:
        """Replace fields by name. A larger `path_depth` raises `steps`, unless that is given."""
        if overrides.get("path_depth", 0) > self.path_depth:
            min_steps = math.ceil(overrides["path_depth"] / MAX_DEPTH_PER_STEP)
            overrides = {"steps": max(self.steps, min_steps)} | overrides
        return replace(self, **overrides)


PRESETS = {
    "standard": TrainingConfig(),
    "draft": TrainingConfig(
        path_depth=0.2,  # two steps of a small model need more noise than the paper's path has
        steps=2,
        inversion_refinements=1,
        iterations=140,
        batch=3,
        warmup_iterations=12,
        learning_rate=1e-2,
        tile_px=256,
        validation_tile_count=2,
        crop_px=96,
        verifies_crop_gradient=False,
        crop_count=80,
        pixel_window_px=64,
        finish_steps=60,
    ),
    "paper": TrainingConfig(
        steps=10,
        iterations=200,
        starts_from_null=False,
        uses_mean_shift=False,
        batch=4,
        warmup_iterations=1,
        final_rate_fraction=0.2,
        validation_count=0,
        crop_px=512,
        verifies_crop_gradient=False,
        crop_count=64,
        augmentation="paper",
        texture_weight=0.0,
        color_weight=0.0,
        pixel_loss=True,
        pixel_window_px=512,
    ),
}
