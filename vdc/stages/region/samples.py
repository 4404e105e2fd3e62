"""The pairs on one coarse grid, with the regressors of the mixture's components."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.pair import SubsampledPair
from ...ops.filters import gaussian_blur
from ...ops.geometry import NormalizedBox, downsample_image, get_mean_side
from ...ops.metrics import compute_weighted_mean

GRID_SIDE_PX = 128
BLUR_SIGMAS = (0.005, 0.012, 0.03)  # fractions of the mean side
HIGHLIGHT_KNOTS = (0.75, 0.87)  # a brighter exposure clips, or rolls off, above these
FIRST_HIGHLIGHT_FEATURE = 6 + len(BLUR_SIGMAS)  # an index; feature 0 is the constant
RIGID_FEATURE_COUNT = FIRST_HIGHLIGHT_FEATURE + 2 * len(HIGHLIGHT_KNOTS)
CURVE_KNOTS = (0.12, 0.3, 0.5, 0.7, 0.88)
HUE_AXIS_COUNT = 6  # each bounds two opposite hue sectors


@dataclass(frozen=True)
class MixtureSamples:
    """Images are (pairs, channels, GRID_SIDE_PX, GRID_SIDE_PX).

    Nonlinear regressors are computed before averaging, so that texture does not bias them.
    """

    before: Tensor
    after: Tensor
    weight: Tensor
    design: Tensor  # (3, features, samples): the regressors of each output channel

    @classmethod
    def from_pairs(cls, pairs: Sequence[SubsampledPair]) -> Self:
        """Return samples with the rigid regressors: color, curves, radial position and blurs."""
        before, after, weight = _average_pairs(pairs)
        curve = torch.cat([_average_to_grid(p.before * (1 - p.before)) for p in pairs])
        blurs = torch.cat([_compute_blurs(pair.before) for pair in pairs])
        rows, columns = (2 * x - 1 for x in NormalizedBox().compute_coordinates(before))
        radial = (rows[:, None] ** 2 + columns**2) / 2
        shared = [torch.ones_like(before), *(x.expand_as(before) for x in before.split(1, 1))]
        own = [curve, before * radial, *(before - x for x in blurs.split(3, 1))]
        for knot in HIGHLIGHT_KNOTS:
            excess = torch.cat([_average_to_grid((p.before - knot).clamp_min(0)) for p in pairs])
            own += [excess, excess.mean(1, keepdim=True).expand_as(excess)]
        design = torch.stack([flatten_channels(x) for x in (*shared, *own)], 1)
        return cls(before, after, weight, design)

    @property
    def has_grade_features(self) -> bool:
        return self.design.shape[1] > RIGID_FEATURE_COUNT

    def add_grade_features(self, pairs: Sequence[SubsampledPair]) -> Self:
        """Append regressors that span tone curves, adjustments by hue and gradients."""
        grids = [_compute_grade_features(pair.before) for pair in pairs]
        shared, own = (flatten_channels(torch.cat(each)) for each in zip(*grids, strict=True))
        own = own.unflatten(0, (-1, 3)).transpose(0, 1)
        return replace(self, design=torch.cat([self.design, shared.expand(3, -1, -1), own], 1))

    def compute_mean(self, values: Tensor) -> float:
        return float(compute_weighted_mean(values, self.weight))


def flatten_channels(images: Tensor) -> Tensor:
    """Reshape (count, channels, height, width) to (channels, samples)."""
    return images.transpose(0, 1).flatten(1)


def compute_error_map(results: Sequence[SubsampledPair]) -> Tensor:
    """Return the difference between the befores and afters, comparable to `Mixture.error_map`."""
    before, after, _ = _average_pairs(results)
    return (before - after).abs().mean(1, keepdim=True)


def _average_pairs(pairs: Sequence[SubsampledPair]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the befores, the afters, and a weight of 0 wherever a hidden pixel contributes."""
    images = (torch.cat([p.before, p.after * (p.weight > 0), p.weight], 1) for p in pairs)
    before, after, weight = torch.cat(list(map(_average_to_grid, images))).split([3, 3, 1], 1)
    return before, after, (weight > 0.999).float()


def _average_to_grid(image: Tensor) -> Tensor:
    return F.interpolate(image, GRID_SIDE_PX, mode="bilinear", antialias=True)


def _compute_blurs(image: Tensor) -> Tensor:
    small = downsample_image(image, GRID_SIDE_PX)
    blurs = [gaussian_blur(small, sigma * get_mean_side(small)) for sigma in BLUR_SIGMAS]
    return _average_to_grid(torch.cat(blurs, 1))


def _compute_grade_features(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the regressors that all output channels share, and three channels for each other."""
    red, green, blue = image.split(1, 1)
    gray, a, b = (red + green + blue) / 3, red - (green + blue) / 2, 0.75**0.5 * (green - blue)
    angles = (index * math.pi / HUE_AXIS_COUNT for index in range(HUE_AXIS_COUNT))
    hues = torch.cat([a, b, *((math.cos(x) * a + math.sin(x) * b).abs() for x in angles)], 1)
    shared = [hues[:, 2:], hues * (2 * gray - 1), hues * (a * a + b * b).sqrt()]
    shared += [(gray - knot).abs() for knot in CURVE_KNOTS]
    own = [(image - knot).abs() for knot in CURVE_KNOTS]
    shared, own = (list(map(_average_to_grid, each)) for each in (shared, own))
    return torch.cat([*shared, _compute_position_features(own[0])], 1), torch.cat(own, 1)


def _compute_position_features(like: Tensor) -> Tensor:
    """Return regressors that span a backdrop with a linear or radial gradient."""
    coordinates = (2 * x - 1 for x in NormalizedBox().compute_coordinates(like))
    y, x = torch.meshgrid(*coordinates, indexing="ij")
    return torch.stack([y, x, y * y, x * x, torch.hypot(y, x)])[None]
