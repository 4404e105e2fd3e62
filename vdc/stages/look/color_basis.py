"""The parametric color transform that a look's LUT is sampled from. Colors are (3, count).

As in a photo editor, colors are converted to a working space, mixed, adjusted by a weighted sum of
smooth basis functions, and converted back. A Jacobian is (inputs or weights, 3, count).
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.color import compute_luma, decode_srgb, encode_srgb

CURVE_KNOT_COUNT = 14
TONE_KNOT_COUNT = 6
HUE_BAND_COUNT = 12
HUE_CONCENTRATION = 5.0  # of each band's von Mises function
SRGB_TO_PROPHOTO = ((0.5293, 0.3301, 0.1406), (0.0984, 0.8735, 0.0281), (0.0169, 0.1177, 0.8654))
FINITE_DIFFERENCE_STEP = 0.005


class WeightGroup(NamedTuple):
    """Weights that multiply one basis by one direction. `_compute_factors` defines both."""

    basis: str
    direction: str
    size: int
    variance: float  # of each weight's prior


MIXER_GROUP = WeightGroup("channel differences", "one", 6, 1e-2)
SHARED_GROUPS = (  # one weight for all three channels
    WeightGroup("powers", "one", 3, 1.0),
    WeightGroup("one", "chroma", 1, 0.3),
    WeightGroup("channel curve", "one", CURVE_KNOT_COUNT, 1e-2),
    WeightGroup("lightness curve", "one", CURVE_KNOT_COUNT, 1e-3),
    WeightGroup("tones", "chroma", TONE_KNOT_COUNT, 1e-2),
    WeightGroup("colorfulness", "chroma", 1, 1e-2),
    WeightGroup("one", "hue rotation", 1, 1e-2),
    WeightGroup("hues", "chroma", HUE_BAND_COUNT, 1e-2),
    WeightGroup("hues", "hue rotation", HUE_BAND_COUNT, 1e-2),
    WeightGroup("hues", "colorfulness", HUE_BAND_COUNT, 3e-3),
)
PER_CHANNEL_GROUPS = (
    WeightGroup("one", "one", 1, 1e-3),
    WeightGroup("one", "color", 1, 1e-2),
    WeightGroup("channel differences", "one", 2, 1e-2),
    WeightGroup("channel curve", "one", CURVE_KNOT_COUNT, 1e-4),
    WeightGroup("lightness curve", "one", CURVE_KNOT_COUNT, 1e-4),
    WeightGroup("hues", "colorfulness by tone", HUE_BAND_COUNT, 1e-3),
)
ADJUSTMENT_GROUPS = SHARED_GROUPS + PER_CHANNEL_GROUPS
GROUPS = (MIXER_GROUP, *ADJUSTMENT_GROUPS)
SHARED_SIZE = sum(group.size for group in SHARED_GROUPS)
PER_CHANNEL_SIZE = sum(group.size for group in PER_CHANNEL_GROUPS)
_INDICES = [index for index, group in enumerate(GROUPS) for _ in range(group.size)]
# Each weight's index in GROUPS. The order is: mixer, shared, red, green, blue.
GROUP_INDICES = torch.tensor(_INDICES + 2 * _INDICES[-PER_CHANNEL_SIZE:])
WEIGHT_COUNT = len(GROUP_INDICES)

# The adjustment is evaluated from one dense table of (channel, direction, basis function).
DIRECTION_NAMES = tuple(dict.fromkeys(group.direction for group in ADJUSTMENT_GROUPS))
BASIS_SIZES = {group.basis: group.size for group in ADJUSTMENT_GROUPS}
CHANNEL_BASES = ("powers", "channel differences", "channel curve")  # their direction is "one"
COMMON_BASES = tuple(name for name in BASIS_SIZES if name not in CHANNEL_BASES)
_COLUMNS = [(name, n) for name in CHANNEL_BASES + COMMON_BASES for n in range(BASIS_SIZES[name])]
_CHANNEL_COLUMN_COUNT = sum(BASIS_SIZES[name] for name in CHANNEL_BASES)


class _Factors(NamedTuple):
    """The bases and directions that ADJUSTMENT_GROUPS name."""

    bases: dict[str, Tensor]  # (size, count), or (3, size, count) for CHANNEL_BASES
    directions: dict[str, Tensor]  # (1 or 3, count)


class ColorTransform:
    def __init__(self, weights: Tensor, gamut_width: float) -> None:
        """`gamut_width` sets the working space: 0 is sRGB, and 1 has ProPhoto's primaries."""
        mixer, shared, per_channel = weights.split(
            [MIXER_GROUP.size, SHARED_SIZE, 3 * PER_CHANNEL_SIZE]
        )
        by_channel = torch.cat([shared.expand(3, -1), per_channel.view(3, -1)], 1)
        table = weights.new_zeros(3, len(DIRECTION_NAMES), len(_COLUMNS))
        table.flatten(1).index_add_(1, _build_table_indices(weights.device), by_channel)
        self._mixer_weights = mixer.view(3, 2, 1)
        self._channel_weights = table[:, DIRECTION_NAMES.index("one"), None, :_CHANNEL_COLUMN_COUNT]
        self._common_weights = table[..., _CHANNEL_COLUMN_COUNT:].flatten(0, 1)
        self._to_working, self._from_working = _build_space_matrices(gamut_width, weights.device)

    def __call__(self, colors: Tensor) -> Tensor:
        mixed = self._mix_channels(_convert_space(colors, self._to_working))
        return _convert_space(self._adjust_colors(mixed), self._from_working)

    def compute_jacobians(
        self, colors: Tensor, output_scale: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the Jacobians of the scaled output with respect to `colors` and to the weights."""
        mixed, mixed_by_input = _estimate_jacobian(
            lambda x: self._mix_channels(_convert_space(x, self._to_working)), colors
        )
        adjusted, adjusted_by_mixed = _estimate_jacobian(self._adjust_colors, mixed)
        by_adjusted = torch.eye(3, device=colors.device)[..., None]
        if self._from_working is not None:
            by_adjusted = _estimate_jacobian(
                partial(_convert_space, matrix=self._from_working), adjusted
            )[1]
        by_adjusted = by_adjusted * output_scale
        by_mixed = chain_jacobians(adjusted_by_mixed, by_adjusted)

        bases, directions = _compute_factors(mixed)
        values = [
            (bases[group.basis] * directions[group.direction][:, None]).expand(3, -1, -1)
            for group in ADJUSTMENT_GROUPS
        ]
        shared, per_channel = torch.cat(values, 1).split([SHARED_SIZE, PER_CHANNEL_SIZE], 1)
        differences = _compute_channel_differences(_convert_space(colors, self._to_working))
        by_weights = [
            differences[:, :, None] * by_mixed[:, None],
            chain_jacobians(shared.transpose(0, 1), by_adjusted)[None],
            per_channel[:, :, None] * by_adjusted[:, None],
        ]
        by_input = chain_jacobians(mixed_by_input, by_mixed)
        return by_input, torch.cat([part.flatten(0, 1) for part in by_weights])

    def _mix_channels(self, colors: Tensor) -> Tensor:
        """Leaves gray unchanged."""
        return colors + (self._mixer_weights * _compute_channel_differences(colors)).sum(1)

    def _adjust_colors(self, colors: Tensor) -> Tensor:
        bases, directions = _compute_factors(colors)
        channel_bases = torch.cat([bases[name] for name in CHANNEL_BASES], 1)
        result = colors[:, None].baddbmm(self._channel_weights, channel_bases)[:, 0]
        amounts = self._common_weights @ torch.cat([bases[name] for name in COMMON_BASES])
        by_direction = amounts.view(3, len(DIRECTION_NAMES), -1).unbind(1)
        for amount, name in zip(by_direction, DIRECTION_NAMES, strict=True):
            result.addcmul_(amount, directions[name])
        return result


@cache
def _build_table_indices(device: torch.device) -> Tensor:
    """Return the index of each of a channel's weights in its flat (direction, column) table."""
    indices = [
        DIRECTION_NAMES.index(group.direction) * len(_COLUMNS) + _COLUMNS.index((group.basis, n))
        for group in ADJUSTMENT_GROUPS
        for n in range(group.size)
    ]
    return torch.tensor(indices).to(device)


@cache
def _build_space_matrices(
    gamut_width: float, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Return the linear-light matrices to and from the working space, or None for sRGB."""
    if not gamut_width:
        return None, None
    matrix = torch.eye(3).lerp(torch.tensor(SRGB_TO_PROPHOTO), gamut_width)
    return matrix.to(device), matrix.inverse().to(device)


def chain_jacobians(inner: Tensor, outer: Tensor) -> Tensor:
    """Return the Jacobian of a composition. `outer` is (3, 3, count or 1)."""
    result = inner[:, :1] * outer[0]
    return result.addcmul_(inner[:, 1:2], outer[1]).addcmul_(inner[:, 2:], outer[2])


def _estimate_jacobian(
    function: Callable[[Tensor], Tensor], colors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `function(colors)` and its Jacobian, by forward differences in a single call."""
    steps = FINITE_DIFFERENCE_STEP * torch.eye(3, 4, device=colors.device)
    results = function((colors[:, None] + steps[..., None]).flatten(1)).view(3, 4, -1)
    jacobian = (results[:, :3] - results[:, 3:]) / FINITE_DIFFERENCE_STEP
    return results[:, 3], jacobian.transpose(0, 1)


def _convert_space(colors: Tensor, matrix: Tensor | None) -> Tensor:
    return colors if matrix is None else encode_srgb(matrix @ decode_srgb(colors))


def _compute_channel_differences(colors: Tensor) -> Tensor:
    """Return each channel's difference from the other two, as (3, 2, count)."""
    return torch.stack([colors.roll(1, 0), colors.roll(2, 0)], 1) - colors[:, None]


def _compute_factors(colors: Tensor) -> _Factors:
    lightness = _compute_lightness(colors)
    one = torch.ones_like(lightness)
    colorfulness = colors.amax(0, keepdim=True) - colors.amin(0, keepdim=True)
    differences = _compute_channel_differences(colors)
    roots = colors.clamp(0, 1).sqrt()
    bases = {
        "one": one,
        "powers": torch.stack([0.3 * one.expand(3, -1), 3 * colors, roots], 1),
        "channel differences": differences,
        "channel curve": _compute_gaussians(roots[:, None], CURVE_KNOT_COUNT),
        "lightness curve": _compute_gaussians(lightness.clamp(0, 1).sqrt(), CURVE_KNOT_COUNT),
        "tones": _compute_gaussians(lightness, TONE_KNOT_COUNT),
        "colorfulness": colorfulness,
        "hues": _compute_hue_bands(colors),
    }
    directions = {
        "one": one,
        "color": colors,
        "chroma": colors - compute_luma(colors[:, None])[0],
        "hue rotation": (differences[:, 0] - differences[:, 1]) / math.sqrt(3),
        "colorfulness": colorfulness,
        "colorfulness by tone": colorfulness * (lightness - 0.5),
    }
    return _Factors(bases, directions)


def _compute_lightness(colors: Tensor) -> Tensor:
    """Return the encoded Rec. 709 luminance. Unlike luma, it holds for saturated colors too."""
    red, green, blue = decode_srgb(colors).split(1)
    return encode_srgb((0.2126 * red).add_(green, alpha=0.7152).add_(blue, alpha=0.0722))


def _compute_gaussians(values: Tensor, knot_count: int) -> Tensor:
    """Return Gaussians of `values` (..., 1, count) at evenly spaced knots in 0..1."""
    scale = (knot_count - 1) / (1.1 * math.sqrt(2))
    knots = torch.linspace(0, scale, knot_count, device=values.device)[:, None]
    # The bound avoids denormal numbers, which a CPU multiplies a hundred times more slowly.
    return (scale * values - knots).square_().clamp_max_(14).neg_().exp_()


def _compute_hue_bands(colors: Tensor) -> Tensor:
    red, green, blue = colors
    opponents = torch.stack([2 * red - green - blue, math.sqrt(3) * (green - blue)])
    hue_vectors = opponents * opponents.square().sum(0).add_(1e-12).rsqrt_()
    angles = torch.arange(HUE_BAND_COUNT, device=colors.device) * (2 * math.pi / HUE_BAND_COUNT)
    centers = HUE_CONCENTRATION * torch.stack([angles.cos(), angles.sin()], 1)
    return (centers @ hue_vectors).sub_(HUE_CONCENTRATION).exp_()
