"""Spatial terms: changes that depend on a pixel's position or on its wide neighborhood.

A term adds `weight * field * direction` for each of its fields and directions. A field is a smooth
map of the frame, or a pixel's contrast against such maps. A direction is a function of the pixel.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ...ops.color import compute_luma
from . import maps
from .maps import MapSource, Shape

DIVISION_OFFSET = 0.005


@dataclass(frozen=True)
class Pixels:
    """The input of the terms on one side of the LUT."""

    rgb: Tensor  # (1, 3, height, width)

    @cached_property
    def luma(self) -> Tensor:
        return compute_luma(self.rgb)


DIRECTIONS: dict[str, Callable[[Pixels], Tensor]] = {
    "lift": lambda pixels: pixels.rgb.new_ones(()),
    "gain": lambda pixels: pixels.rgb,
    "screen": lambda pixels: 1 - pixels.rgb,
    # Proportional to the change in an sRGB value under a gain in linear light.
    "exposure": lambda pixels: (0.8 * pixels.rgb).clamp_max_(0.055).add_(pixels.rgb),
    "slope": lambda pixels: pixels.luma - 0.5,
    "midtones": lambda pixels: (1 - pixels.luma).mul_(pixels.luma).sub_(0.2),
    "saturation": lambda pixels: pixels.rgb - pixels.luma,
}


class ShapeRange(NamedTuple):
    low: float
    high: float
    step: float  # of the search: a factor if `low` is positive, and otherwise an increment


@dataclass(frozen=True)
class TermType:
    compute_maps: Callable[[MapSource, Shape], Tensor]
    directions: tuple[str, ...]
    ranges: Mapping[str, ShapeRange] = field(default_factory=dict)  # by stored shape key
    field_count: int = 1
    # The term's single field, from its maps at the pixels. None: each map is a field.
    compute_contrast: Callable[[Tensor, Pixels], Tensor] | None = None
    is_tinted: bool = False  # each channel has its own weights
    is_positional: bool = False  # its maps depend only on the frame's size


def _divide_by_blur(blurred: Tensor, pixels: Pixels) -> Tensor:
    return (pixels.rgb + DIVISION_OFFSET) / (blurred.relu() + DIVISION_OFFSET) - pixels.rgb


_TONAL_DIRECTIONS = ("lift", "slope", "midtones", "saturation")
_RADIUS = {"radius": ShapeRange(0.002, 0.2, 1.4)}
_CIRCULAR, _OFFSET = ShapeRange(0, 1, 0.5), ShapeRange(-1.2, 1.2, 0.15)
_VIGNETTE = TermType(
    maps.compute_radial_steps,
    ("exposure", "lift"),
    {"down": _OFFSET, "across": _OFFSET, "circular": _CIRCULAR, "square": ShapeRange(0, 2.5, 0.5)},
    maps.STEP_COUNT,
    is_positional=True,
)
_GRADIENT = replace(
    _VIGNETTE,
    compute_maps=maps.compute_linear_steps,
    ranges={"angle": ShapeRange(-7, 7, 0.2), "circular": _CIRCULAR},
)

# By stored name.
TERM_TYPES = {
    "clarity": TermType(
        maps.blur_luma,
        _TONAL_DIRECTIONS,
        _RADIUS,
        compute_contrast=lambda blurred, pixels: pixels.luma - blurred,
    ),
    "colour clarity": TermType(
        maps.blur_color,
        ("lift", "slope"),
        _RADIUS,
        compute_contrast=lambda blurred, pixels: pixels.rgb - blurred,
    ),
    "recovery": TermType(
        maps.compute_guided_filter,
        _TONAL_DIRECTIONS,
        _RADIUS | {"edge": ShapeRange(0.02, 0.4, 1.6)},
        compute_contrast=lambda affine, pixels: (1 - affine[:1]) * pixels.luma - affine[1:],
    ),
    "glow": TermType(
        maps.blur_color_highlights, ("screen", "gain"), _RADIUS, len(maps.GLOW_THRESHOLDS)
    ),
    "halation": TermType(
        maps.blur_luma_highlights,
        ("screen",),
        _RADIUS,
        len(maps.GLOW_THRESHOLDS) - 1,
        is_tinted=True,
    ),
    "even light": TermType(
        maps.compute_illumination_gain, ("gain",), {"radius": ShapeRange(0.01, 0.2, 1.6)}
    ),
    "division": TermType(maps.blur_color, ("lift",), _RADIUS, compute_contrast=_divide_by_blur),
    "vignette": _VIGNETTE,
    "gradient": _GRADIENT,
    "tinted vignette": replace(_VIGNETTE, directions=("gain", "screen"), is_tinted=True),
    "tinted gradient": replace(_GRADIENT, directions=("gain", "screen"), is_tinted=True),
    "patches": TermType(
        maps.compute_gaussian_patches,
        ("gain", "screen"),
        field_count=maps.PATCHES_PER_SIDE**2,
        is_tinted=True,
        is_positional=True,
    ),
}


@dataclass(frozen=True)
class Term:
    name: str  # a key of TERM_TYPES
    is_post_lut: bool
    shape: tuple[tuple[str, float], ...] = ()  # (stored key, value) for each of its type's ranges

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        """Raise ValueError on an unknown name or shape key, or on a value out of range."""
        name, shape = settings["name"], settings["shape"]
        if name not in TERM_TYPES:
            raise ValueError(f"term name={name!r} is not one of {list(TERM_TYPES)}")
        ranges = TERM_TYPES[name].ranges
        if shape.keys() != ranges.keys():
            raise ValueError(f"term {name!r} has shape keys {list(shape)}, not {list(ranges)}")
        for key, (low, high, _) in ranges.items():
            if not low <= shape[key] <= high:
                raise ValueError(f"term {name!r} has {key}={shape[key]}, outside {low}..{high}")
        return cls(name, bool(settings["late"]), tuple(shape.items()))

    def get_stored_settings(self) -> dict[str, Any]:
        return {"name": self.name, "late": self.is_post_lut, "shape": dict(self.shape)}

    @property
    def type(self) -> TermType:
        return TERM_TYPES[self.name]

    @property
    def reads_lut_output(self) -> bool:
        """Whether its maps depend on the LUT."""
        return self.is_post_lut and not self.type.is_positional

    @property
    def weight_shape(self) -> torch.Size:
        """(directions, fields, channels)."""
        channel_count = 3 if self.type.is_tinted else 1
        return torch.Size([len(self.type.directions), self.type.field_count, channel_count])

    def compute_maps(self, source: MapSource) -> Tensor:
        return self.type.compute_maps(source, dict(self.shape))

    def combine_maps(self, term_maps: Tensor, weights: Tensor) -> Tensor:
        """Sum the weighted fields of each direction. This commutes with resampling."""
        if self.type.compute_contrast:
            return term_maps
        return (weights[..., None, None] * term_maps).sum(1)

    def add_change(
        self, total: Tensor, combined_maps: Tensor, weights: Tensor, pixels: Pixels
    ) -> Tensor:
        """Return `total` plus the term's change to `pixels`. `combined_maps` has their size."""
        directions = self._compute_directions(pixels)
        if self.type.compute_contrast:
            scalars = weights.flatten()
            direction = scalars[0] * directions[0]
            for scalar, other in zip(scalars[1:], directions[1:], strict=True):
                direction = direction.addcmul(scalar, other)
            return total.addcmul(self.type.compute_contrast(combined_maps, pixels), direction)
        total = total.addcmul(combined_maps[0], directions[0])
        for amount, direction in zip(combined_maps[1:], directions[1:], strict=True):
            total.addcmul_(amount, direction)
        return total

    def compute_jacobian(self, term_maps: Tensor, pixels: Pixels) -> Tensor:
        """Return the change per unit of each weight, as (weights, 3, pixels)."""
        compute_contrast = self.type.compute_contrast
        fields = compute_contrast(term_maps, pixels) if compute_contrast else term_maps
        directions = [each.expand_as(pixels.rgb) for each in self._compute_directions(pixels)]
        jacobian = (torch.stack(directions) * fields).flatten(0, 1).flatten(2)
        if not self.type.is_tinted:
            return jacobian
        channel_masks = torch.eye(3, device=jacobian.device)[..., None]
        return (jacobian[:, None] * channel_masks).flatten(0, 1)

    def _compute_directions(self, pixels: Pixels) -> list[Tensor]:
        return [DIRECTIONS[name](pixels) for name in self.type.directions]
