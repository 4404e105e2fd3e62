"""A guided filter (He et al. 2010): near each pixel, the change is affine in the color."""

from typing import NamedTuple

from torch import Tensor

from ..ops.filters import gaussian_blur
from ..ops.geometry import NormalizedBox, downsample_image, get_mean_side
from ..ops.least_squares import NormalEquations
from .config import RestoreConfig

INPUT_SIGMA_PX = 1.0


class LocalAffineMaps(NamedTuple):
    """Whole-frame maps of the change, at a low resolution."""

    slope: Tensor  # (1, 9, height, width): by input channel, then by output channel
    offset: Tensor  # (1, 3, height, width)

    def transform_tile(self, tile: Tensor, box: NormalizedBox) -> Tensor:
        change = _multiply_colors(box.sample_maps(self.slope, tile), tile)
        return tile + change + box.sample_maps(self.offset, tile)


def fit_local_affine(
    before: Tensor, after: Tensor, weight: Tensor, config: RestoreConfig
) -> LocalAffineMaps:
    """Fit to (1, 3, height, width) images where `weight` is positive, on their device."""
    side_px = get_mean_side(before) / config.guided_filter_downscale
    sigma_px = config.guided_filter_sigma_px
    guide, change = (gaussian_blur(image, INPUT_SIGMA_PX) for image in (before, after - before))
    total_weight = gaussian_blur(downsample_image(weight, side_px), sigma_px) + 1e-5

    def compute_local_mean(values: Tensor) -> Tensor:
        return gaussian_blur(downsample_image(values * weight, side_px), sigma_px) / total_weight

    mean_guide, mean_change = compute_local_mean(guide), compute_local_mean(change)

    def compute_covariance(values: Tensor, mean_values: Tensor) -> Tensor:
        """Return that of the guide with `values`, as (1, height, width, 3, 3)."""
        mean_product = compute_local_mean(_compute_outer_product(guide, values))
        covariance = mean_product - _compute_outer_product(mean_guide, mean_values)
        return covariance.movedim(1, -1).unflatten(-1, (3, 3))

    equations = NormalEquations(
        compute_covariance(guide, mean_guide), compute_covariance(change, mean_change)
    )
    slope = equations.solve(config.guided_filter_min_contrast**2).flatten(-2).movedim(-1, 1)
    offset = mean_change - _multiply_colors(slope, mean_guide)
    return LocalAffineMaps(gaussian_blur(slope, sigma_px), gaussian_blur(offset, sigma_px))


def _compute_outer_product(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, None] * second[:, None]).flatten(1, 2)


def _multiply_colors(slope: Tensor, colors: Tensor) -> Tensor:
    return (slope.unflatten(1, (3, 3)) * colors[:, :, None]).sum(1)
