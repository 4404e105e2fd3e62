"""The steering as a stage of an edit, with its model's identity, empty prompt and blend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, Self, get_args

from torch import Tensor

from ..errors import MODEL_NAN_HINT, VAE_NAN_HINT, LimitExceededError, require_finite
from ..ops.geometry import crop_reflected, round_up
from ..serialization.container import select_by_prefix
from ..stages.base import Capabilities, ImageContext, Stage, TileTransform, copy_stored_tensors
from ..stages.sequence import StageSequence
from .blend import Blend
from .contexts import Steering
from .inversion import invert_for_steering
from .model import Codec, DiffusionModel

SteeringUse = Literal["alone", "blended", "unused"]  # files store these values
MAX_STEPS = 100
MAX_REFINEMENTS = 10
FULL_BLEND_STRENGTH = 0.25  # below this, the VAE's reconstruction error would exceed the edit
MIN_MODEL_SIDE_PX = 64


@dataclass(frozen=True)
class NullPrompt:
    """The encoded empty prompt. Files store it, so that applying needs no text encoder."""

    context: Tensor  # (tokens, width)
    extras: dict[str, Tensor] = field(default_factory=dict)  # pooled output, attention mask

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"null_context": self.context} | {f"null.{k}": v for k, v in self.extras.items()}

    @classmethod
    def from_stored_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        return cls(tensors["null_context"].float(), select_by_prefix("null.", tensors))


@dataclass(frozen=True)
class ModelOrigin:
    """Identifies the model that a steering was trained on."""

    family: str
    null: NullPrompt
    layer_digest: str = ""  # of its layers' shapes; empty if unknown


class SteeringStage(Stage):
    """Blends the result of its `base` stages with a diffusion model's edit of the same input.

    Its tile transform is that of `base`. Where it needs a model, `blend_tile` completes it.
    """

    kind = "steering"

    def __init__(
        self,
        origin: ModelOrigin,
        steering: Steering,
        use: SteeringUse = "alone",
        base: StageSequence | None = None,
        blend: Blend | None = None,
    ) -> None:
        super().__init__()
        self.origin, self.steering, self.use = origin, steering, use
        self.base = base or StageSequence()
        self.blend = blend

    def with_use(self, use: SteeringUse, base: StageSequence) -> "SteeringStage":
        return SteeringStage(self.origin, self.steering, use, base, self.blend)

    @property
    def capabilities(self) -> Capabilities:
        if self.use == "unused":
            return self.base.capabilities
        return replace(self.base.capabilities, is_pointwise=False, needs_model=True)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return self.base.build_tile_transform(context)

    def bind_context(self, context: ImageContext) -> tuple[TileTransform, ImageContext]:
        return self.base.bind_context(context)

    def transform_colors(self, colors: Tensor) -> Tensor:
        return self.base.transform_colors(colors)

    def iterate_stages(self) -> Iterator[Stage]:
        yield from self.base.iterate_stages()
        yield self

    def blend_tile(
        self,
        diffusion: DiffusionModel,
        tile: Tensor,
        base_result: Tensor,
        strength: float,
        correction_iterations: int,
    ) -> Tensor:
        """Return the stage's result for `tile`, given the result of `base` for it."""
        steered = self.steer_tile(diffusion, tile, strength, correction_iterations).to(tile.device)
        if self.use == "blended" and self.blend:
            steered = self.blend(base_result, steered)
        return base_result.lerp(steered, min(1.0, strength / FULL_BLEND_STRENGTH))

    def steer_tile(
        self, diffusion: DiffusionModel, tile: Tensor, strength: float, correction_iterations: int
    ) -> Tensor:
        """Return the model's edit of `tile`, (1, 3, height, width) in 0..1, on the model's device.

        Padding for the VAE is added at the bottom and right, so that no pixel moves.
        """
        height, width = tile.shape[2:]
        padded_size = (round_up(max(side, MIN_MODEL_SIDE_PX)) for side in (height, width))
        latent = diffusion.codec.encode(crop_reflected(tile, 0, 0, *padded_size))
        steering = self.steering.to_device(latent.device)
        inverted = invert_for_steering(diffusion.denoise, latent, steering, correction_iterations)
        edited = steering.sample(diffusion.denoise, inverted, strength)
        require_finite(edited, "steered sampling", MODEL_NAN_HINT)
        return decode_latent(diffusion.codec, edited)[..., :height, :width]

    def get_stored_settings(self) -> dict[str, Any]:
        return {
            "family": self.origin.family,
            "layers": self.origin.layer_digest,
            "levels": list(self.steering.levels),
            "scale": self.steering.scale,
            "short_inversion": self.steering.short_inversion,
            "refinements": self.steering.inversion_refinements,
            "use": self.use,
            "spans": len(list(self.base.iterate_stages())),
        }

    def get_stored_tensors(self) -> dict[str, Tensor]:
        tensors = {"contexts": self.steering.contexts}
        if self.steering.shift is not None:
            tensors["shift"] = self.steering.shift
        tensors |= self.origin.null.get_stored_tensors()
        return tensors | (self.blend.get_stored_tensors() if self.blend else {})

    @classmethod
    def from_stored(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        null = NullPrompt.from_stored_tensors(tensors)
        steering = Steering(
            contexts=tensors["contexts"].float(),
            levels=tuple(map(float, settings["levels"])),
            scale=float(settings["scale"]),
            short_inversion=bool(settings["short_inversion"]),
            inversion_refinements=int(settings["refinements"]),
            shift=tensors.get("shift"),
        )
        _validate_steering(steering, null.context)
        blend, use = None, settings["use"]
        if use not in get_args(SteeringUse):
            raise ValueError(f"use is {use!r}, and one of {get_args(SteeringUse)} was expected")
        blend_tensors = {key: x for key, x in tensors.items() if key.startswith("blend.")}
        if blend_tensors or use == "blended":
            blend = Blend()
            copy_stored_tensors(blend_tensors, blend.get_stored_tensors())
        origin = ModelOrigin(str(settings["family"]), null, str(settings["layers"]))
        return cls(origin, steering, use, blend=blend)


def decode_latent(codec: Codec, latent: Tensor) -> Tensor:
    """Return the decoded images, clamped to 0..1. Raise VDCError unless they are finite."""
    return require_finite(codec.decode(latent), "VAE decoding", VAE_NAN_HINT).clamp(0, 1)


def _validate_steering(steering: Steering, null_context: Tensor) -> None:
    """Raise ValueError, naming the stored key, if a value from a file is invalid."""
    step_count, shape = len(steering.levels) - 1, tuple(steering.contexts.shape)
    if step_count > MAX_STEPS:
        raise LimitExceededError(f"{step_count} steering steps", MAX_STEPS)
    if len(shape) != 3 or 0 in shape or shape != (step_count, *null_context.shape):
        raise ValueError(
            f"contexts has the shape {shape}, for {step_count} steps and a null_context of "
            f"{tuple(null_context.shape)}"
        )
    if not all(high > low for high, low in pairwise((math.inf, *steering.levels, 0.0))):
        raise ValueError(f"levels is {steering.levels}, and must be positive and decreasing")
    if not math.isfinite(steering.scale):
        raise ValueError(f"scale is {steering.scale}, and must be finite")
    if steering.shift is not None and steering.shift.shape[1:] != (1, 1):
        raise ValueError(f"shift has the shape {tuple(steering.shift.shape)}, not (channels, 1, 1)")
    if not 0 <= steering.inversion_refinements <= MAX_REFINEMENTS:
        raise ValueError(
            f"refinements is {steering.inversion_refinements}, outside 0..{MAX_REFINEMENTS}"
        )
