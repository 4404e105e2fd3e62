"""Measures the displacement of each patch of a pair by normalized cross-correlation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.filters import compute_blur_radius, gaussian_blur
from ...ops.geometry import compute_mean_side, downsample_image, get_mean_side, trim_border
from ...ops.least_squares import NormalEquations
from .config import RegistrationConfig
from .warp import IDENTITY_WARP, PolynomialWarp, Size, compute_half_size

PATCH_SIDE_PX = 24
PATCH_COUNT = 200
SEARCH_RADIUS_PX = 5
EDGE_SIGMAS_PX = (0.8, 2.4)  # of a difference of Gaussians
EDGE_HALO_PX = compute_blur_radius(EDGE_SIGMAS_PX[1])
COARSEST_SIDE_PX = 112
SCALES_PER_OCTAVE = 8  # at which the before is cached
OVERSAMPLING = 1.05  # of the before, so that the rounded scale does not blur it
# In correlation per px. Along a straight edge all shifts correlate equally, so prefer short ones.
SHIFT_PENALTY = 0.004
MIN_CURVATURE = 0.004


@dataclass(frozen=True)
class PatchDisplacements:
    """Each tensor is on the CPU, with a row for each patch that has edges."""

    centers: Tensor  # (patches, 2): x and y in the after's frame, in -1..1
    shifts_px: Tensor  # (patches, 2): to the correlation's peak
    curvatures: Tensor  # (patches, 2, 2): the correlation's negative Hessian at its peak
    peak_correlations: Tensor  # (patches,)
    correlations: Tensor  # (patches,): without a shift
    is_displaced: Tensor  # (patches,): it correlates well, but only when shifted
    level_size: Size  # of the after at the measured pyramid level

    @property
    def mean_correlation(self) -> float:
        return float(self.correlations.mean()) if len(self.centers) else 0.0

    @property
    def mean_peak_correlation(self) -> float:
        return float(self.peak_correlations.mean()) if len(self.centers) else 0.0

    @property
    def displaced_fraction(self) -> float:
        return int(self.is_displaced.sum()) / max(1, len(self.centers))


class PatchMatcher:
    """Measures warps of a pair of luma images, (1, 1, height, width), on their device."""

    def __init__(
        self,
        before: Tensor,
        after: Tensor,
        check_cancelled: Callable[[], None],
        config: RegistrationConfig,
    ) -> None:
        self.before, self.after = before, after
        self._check_cancelled, self._config = check_cancelled, config
        self._downsample_before = cache(partial(downsample_image, before))
        self._downsample_after = cache(partial(downsample_image, after))

    def compute_scale(self, warp: PolynomialWarp) -> float:
        return warp.compute_scale(self.before.shape[2:], self.after.shape[2:])

    def list_level_sides(self, warp: PolynomialWarp) -> list[int]:
        """Return mean sides of the after, in px, doubling up to the finest that both resolve."""
        finest_px = get_mean_side(self.after) * min(1.0, self.compute_scale(warp))
        octave_count = max(0, round(math.log2(finest_px / COARSEST_SIDE_PX)))
        return [math.ceil(finest_px / 2**octave) for octave in range(octave_count, -1, -1)]

    def measure_displacements(self, warp: PolynomialWarp, side_px: int) -> PatchDisplacements:
        """Return what `warp` leaves, with the after downsampled to a mean side of `side_px`."""
        self._check_cancelled()
        config, after = self._config, self._downsample_after(side_px)
        scale_index = round(SCALES_PER_OCTAVE * math.log2(side_px / math.sqrt(warp.area_ratio)))
        before = self._downsample_before(OVERSAMPLING * 2 ** (scale_index / SCALES_PER_OCTAVE))
        size = after.shape[2:]
        half_size, patch_px = compute_half_size(size), min(PATCH_SIDE_PX, min(size) // 2)
        corners, margin_px = _place_patches(size, patch_px), SEARCH_RADIUS_PX + EDGE_HALO_PX
        offsets = torch.arange(-margin_px, patch_px + margin_px) + 0.5
        axes = (corners[..., None] + offsets) / half_size[:, None] - 1
        columns, rows = axes.float().to(after.device).unbind(1)
        grid = warp.compute_grid(rows, columns)
        moving = _sample_edges(before, grid)
        fixed_axes = (axis[:, SEARCH_RADIUS_PX:-SEARCH_RADIUS_PX] for axis in (rows, columns))
        fixed = _sample_edges(after, IDENTITY_WARP.compute_grid(*fixed_axes))
        is_inside = trim_border(grid.movedim(-1, 1), margin_px).abs().amax((1, 2, 3)) < 1
        contrast = torch.minimum(fixed.std((1, 2, 3)), moving.std((1, 2, 3)))
        is_usable = (is_inside & (contrast > config.min_patch_contrast)).cpu()
        maps = _correlate_patches(fixed, moving)[is_usable]
        shifts_px, curvatures, peaks = _locate_peaks(maps)
        unshifted = maps[:, SEARCH_RADIUS_PX, SEARCH_RADIUS_PX]
        max_error = config.max_displaced_error_ratio * (1 - unshifted) - config.min_displaced_gain
        return PatchDisplacements(
            centers=(corners[is_usable] + patch_px / 2) / half_size - 1,
            shifts_px=shifts_px,
            curvatures=curvatures,
            peak_correlations=peaks,
            correlations=unshifted,
            is_displaced=(peaks > config.reliable_correlation) & (1 - peaks < max_error),
            level_size=size,
        )


def _place_patches(size: Size, patch_px: int) -> Tensor:
    """Return (patches, 2): the x and y, in px, of the top left corners of a regular grid."""
    spacing_px = max(patch_px / 2, compute_mean_side(*size) / math.sqrt(PATCH_COUNT))

    def place_on_axis(length: int) -> Tensor:
        count = max(2, round((length - patch_px) / spacing_px) + 1)
        return torch.linspace(1, length - patch_px - 1, count).round()

    return torch.cartesian_prod(place_on_axis(size[1]), place_on_axis(size[0])).double()


def _sample_edges(image: Tensor, grid: Tensor) -> Tensor:
    """Return band-pass filtered patches, without their halo, for `grid`, (patches, h, w, 2)."""
    patches = F.grid_sample(image, grid.flatten(0, 1)[None], "bicubic", "border", False)
    patches = patches.view(len(grid), 1, *grid.shape[1:3])
    fine, coarse = (gaussian_blur(patches, sigma_px) for sigma_px in EDGE_SIGMAS_PX)
    return trim_border(fine - coarse, EDGE_HALO_PX)


def _correlate_patches(fixed: Tensor, moving: Tensor) -> Tensor:
    """Return (patches, row shifts, column shifts) on the CPU, negated for an inverting edit."""
    patch_px = fixed.shape[-1]
    fixed = fixed - fixed.mean((2, 3), keepdim=True)
    products = F.conv2d(moving.transpose(0, 1), fixed, groups=len(fixed))[0]
    mean, mean_square = (
        each.unfold(2, patch_px, 1).mean(-1).unfold(3, patch_px, 1).mean(-1)[:, 0]
        for each in (moving, moving.square())
    )
    moving_norm = patch_px * (mean_square - mean.square()).clamp_min(1e-10).sqrt()
    fixed_norm = fixed.flatten(1).norm(dim=1)[:, None, None]
    maps = (products / (moving_norm * fixed_norm + 1e-12)).cpu()
    return maps if (maps.amax((1, 2)) + maps.amin((1, 2))).sum() >= 0 else -maps


def _locate_peaks(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each map's shift, curvature and peak, from a quadratic through its 3x3 maximum."""
    offsets = torch.arange(1 - SEARCH_RADIUS_PX, SEARCH_RADIUS_PX)
    penalty = SHIFT_PENALTY * torch.hypot(offsets[:, None].float(), offsets.float())
    index = (trim_border(maps, 1) - penalty).flatten(1).argmax(1)
    row, column = index // len(offsets), index % len(offsets)
    window = maps.unfold(1, 3, 1).unfold(2, 3, 1)[torch.arange(len(maps)), row, column].double()
    lines = torch.stack([window[:, 1], window[:, :, 1]], 1)  # along x, and along y
    gradient = (lines[..., 2] - lines[..., 0]) / 2
    xx, yy = (3 * lines[..., 1] - lines.sum(2)).T
    xy = (window[:, 0, 2] + window[:, 2, 0] - window[:, 0, 0] - window[:, 2, 2]) / 4
    eigenvalues, eigenvectors = torch.linalg.eigh(torch.stack([xx, xy, xy, yy], 1).view(-1, 2, 2))
    curvature = eigenvectors * eigenvalues.clamp_min(MIN_CURVATURE)[:, None] @ eigenvectors.mT
    subpixel = NormalEquations(curvature, gradient[..., None]).solve()[..., 0].clamp(-1, 1)
    peak = (window[:, 1, 1] + (gradient * subpixel).sum(1) / 2).clamp(max=1).float()
    return torch.stack([offsets[column], offsets[row]], 1) + subpixel, curvature, peak
