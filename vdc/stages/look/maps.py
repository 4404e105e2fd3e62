"""The low-resolution maps that spatial terms read: wide blurs, and functions of position.

A map function takes a source and a term's shape, whose keys are stored names. It returns
(maps, 1 or 3, height, width) over the whole frame. A radius is a Gaussian's sigma, as a fraction of
the frame's mean side.
"""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import compute_luma
from ...ops.filters import blur_small_maps
from ...ops.geometry import NormalizedBox, downsample_image, get_mean_side, limit_size
from ...ops.pooling import pool_max

# These constants define the meaning of stored weights.
BLUR_SIGMA_PX = 2.5  # a wide blur runs at the resolution where its sigma is this
POSITION_SIDE_PX = 128
STEP_COUNT = 9  # sigmoids in the profile of a vignette or gradient
PATCHES_PER_SIDE = 5
GLOW_THRESHOLDS = (0.0, 0.2, 0.4, 0.6, 0.8)
CLOSING_RADIUS_BLOCKS = 3
MIN_ILLUMINATION = 0.12

type Shape = Mapping[str, float]
type FeatureFunction = Callable[[Tensor], Tensor]


class MapSource:
    """A downsampled image, (1, 3, height, width).

    If `is_uniform`, each pixel stands for a uniform image, sampled at the frame's center.
    """

    def __init__(self, image: Tensor, is_uniform: bool = False) -> None:
        self.image, self.is_uniform = image, is_uniform
        self._features: dict[FeatureFunction, Tensor] = {}

    def blur_features(self, compute_features: FeatureFunction, radius: float) -> Tensor:
        if compute_features not in self._features:
            self._features[compute_features] = compute_features(self.image)
        features = self._features[compute_features]
        if self.is_uniform:
            return features
        return self.blur_maps(downsample_image(features, BLUR_SIGMA_PX / radius), radius)

    def blur_maps(self, maps: Tensor, radius: float) -> Tensor:
        if self.is_uniform:
            return maps
        sigma_px = radius * get_mean_side(maps)
        # Downsampling and upsampling add a variance of 1/3 square pixel.
        return blur_small_maps(maps, math.sqrt(max(sigma_px**2 - 1 / 3, 0.1)))

    def compute_coordinates(self) -> tuple[Tensor, Tensor, float]:
        """Return y (rows, 1) and x (1, columns) in -1..1, and the frame's width over its height."""
        height, width = (1, 1) if self.is_uniform else self.image.shape[2:]
        grid = self.image.new_empty(limit_size(height, width, POSITION_SIDE_PX))
        rows, columns = NormalizedBox().compute_coordinates(grid)
        return 2 * rows[:, None] - 1, 2 * columns[None] - 1, width / height


def blur_luma(source: MapSource, shape: Shape) -> Tensor:
    return source.blur_features(compute_luma, shape["radius"])


def blur_color(source: MapSource, shape: Shape) -> Tensor:
    return source.blur_features(torch.clone, shape["radius"])


def blur_color_highlights(source: MapSource, shape: Shape) -> Tensor:
    return source.blur_features(_extract_color_highlights, shape["radius"])


def blur_luma_highlights(source: MapSource, shape: Shape) -> Tensor:
    return source.blur_features(_extract_luma_highlights, shape["radius"])


def compute_guided_filter(source: MapSource, shape: Shape) -> Tensor:
    """Return the slope and offset that map luma to its base layer (He et al. 2010)."""
    mean, mean_square = source.blur_features(_compute_luma_moments, shape["radius"]).split(1)
    variance = (mean_square - mean**2).relu()
    slope = variance / (variance + shape["edge"] ** 2)
    return source.blur_maps(torch.cat([slope, (1 - slope) * mean]), shape["radius"])


def compute_illumination_gain(source: MapSource, shape: Shape) -> Tensor:
    """Return the gain, less 1, that maps the brightest color of each neighborhood to white."""
    illumination, radius = source.image, shape["radius"]
    if not source.is_uniform:
        block_px = max(1, round(radius * get_mean_side(illumination) / CLOSING_RADIUS_BLOCKS))
        block_counts = [math.ceil(side / block_px) for side in illumination.shape[2:]]
        illumination = pool_max(illumination, block_counts)
        # A morphological closing removes dark detail, such as text, and preserves gradients.
        for sign in (1, -1):
            illumination = sign * F.max_pool2d(
                sign * illumination, 2 * CLOSING_RADIUS_BLOCKS + 1, 1, CLOSING_RADIUS_BLOCKS
            )
    return 1 / source.blur_maps(illumination, radius / 4).clamp_min(MIN_ILLUMINATION) - 1


def compute_radial_steps(source: MapSource, shape: Shape) -> Tensor:
    """Concentric superellipses. With "circular" and "square" at 0, they are the frame's ellipse."""
    y, x, aspect_ratio = source.compute_coordinates()
    stretch, exponent = aspect_ratio ** (shape["circular"] / 2), 2 ** (1 + shape["square"])
    row_power = ((y - shape["down"]) / stretch).abs() ** exponent
    column_power = ((x - shape["across"]) * stretch).abs() ** exponent
    corner_power = stretch**-exponent + stretch**exponent
    return _compute_steps(((row_power + column_power) / corner_power) ** (1 / exponent), 0.15, 1.0)


def compute_linear_steps(source: MapSource, shape: Shape) -> Tensor:
    """Parallel bands. "angle" is in radians from the vertical, in pixels if "circular" is 1."""
    y, x, aspect_ratio = source.compute_coordinates()
    y_slope = math.cos(shape["angle"])
    x_slope = math.sin(shape["angle"]) * aspect_ratio ** shape["circular"]
    return _compute_steps((y_slope * y + x_slope * x) / (abs(y_slope) + abs(x_slope)), -0.9, 0.9)


def compute_gaussian_patches(source: MapSource, shape: Shape) -> Tensor:
    y, x, _ = source.compute_coordinates()
    centers = torch.linspace(-1, 1, PATCHES_PER_SIDE, device=y.device)[:, None, None]
    scale = (PATCHES_PER_SIDE - 1) / 2.4
    rows, columns = (((axis - centers) * scale).square().neg().exp() for axis in (y, x))
    return (rows[:, None] * columns).flatten(0, 1)[:, None]


def _compute_steps(distance: Tensor, start: float, end: float) -> Tensor:
    """Return sigmoids of `distance`, centered from `start` to `end` and offset to be 0 at 0."""
    centers = torch.linspace(start, end, STEP_COUNT, device=distance.device)[:, None, None, None]
    sharpness = 2.2 * (STEP_COUNT - 1) / (end - start)
    offsets = -sharpness * centers
    return (sharpness * distance + offsets).sigmoid_().sub_(offsets.sigmoid())


def _compute_luma_moments(image: Tensor) -> Tensor:
    luma = compute_luma(image)
    return torch.cat([luma, luma**2])


def _extract_color_highlights(image: Tensor) -> Tensor:
    return torch.cat([image - threshold for threshold in GLOW_THRESHOLDS]).relu_()


def _extract_luma_highlights(image: Tensor) -> Tensor:
    return _extract_color_highlights(compute_luma(image))[1:]
