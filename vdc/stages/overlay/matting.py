"""Estimates an overlay's palette and per-pixel opacity from an image with and without it.

`background` and `composite` are those two images, (1, 3, height, width).
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ...ops.color import cluster_colors
from ...selection.candidates import Candidate, select_candidate
from .config import OverlayConfig

RIDGE_FRACTION = 0.9  # of the 3x3 maximum


@dataclass(frozen=True)
class Palette:
    colors: Tensor  # (count, 3)
    opacity: float


@dataclass(frozen=True)
class ContrastLevels:
    noise: float  # the contrast that the look's error reaches
    change: float  # the contrast from which a pixel counts as changed


def compute_contrast(difference: Tensor) -> Tensor:
    """Return (1, 1, height, width): the largest magnitude among the channels."""
    return difference.abs().amax(1, keepdim=True)


def fit_palette(
    background: Tensor, composite: Tensor, levels: ContrastLevels, config: OverlayConfig
) -> Palette | None:
    """Return a few flat colors at one opacity, or None if none explain `composite`."""
    contrast = compute_contrast(composite - background)
    is_interior = _find_interior(contrast, levels, config)
    pixel_count = int(is_interior.sum())
    if pixel_count < config.min_pixel_count / 3:
        return None
    median_contrast = float(contrast[is_interior].median())
    if median_contrast < config.min_contrast_ratio * levels.change:
        return None
    step = max(1, pixel_count // config.palette_sample_count)
    # The search is a hundred small, dependent steps on these samples, so they move to the CPU.
    samples = torch.cat([background, composite], 1).movedim(1, -1)[is_interior[:, 0]][::step].cpu()
    background_colors, composite_colors = samples.chunk(2, 1)
    penalties = dict(config.palette_penalties)

    def fit_candidate(color_count: int, opacity: float) -> Candidate[Palette]:
        foreground = background_colors + (composite_colors - background_colors) / opacity
        colors, nearest = cluster_colors(foreground.clamp(0, 1), color_count)
        errors = opacity * (foreground - colors[nearest]).abs().amax(1)
        quantile = (
            config.multiple_color_quantile if color_count > 1 else config.single_color_quantile
        )
        error = float(errors.quantile(quantile)) + config.opacity_penalty * opacity
        return Candidate(Palette(colors, opacity), error, penalties[color_count])

    candidates = []
    for color_count in penalties:
        candidates += [fit_candidate(color_count, opacity) for opacity in config.opacities]
        if select_candidate(candidates).error < config.sufficient_palette_error:
            break
    coarse = select_candidate(candidates).value
    best = select_candidate(
        fit_candidate(len(coarse.colors), min(1.0, coarse.opacity + offset))
        for offset in config.opacity_refinements
    )
    relative_error = best.error * math.sqrt(best.penalty_factor) / median_contrast
    return best.value if relative_error < config.max_relative_palette_error else None


def estimate_layer(
    background: Tensor,
    composite: Tensor,
    palette: Palette,
    levels: ContrastLevels,
    config: OverlayConfig,
) -> Tensor:
    """Return (1, 4, height, width): premultiplied RGB, and opacity."""
    difference = composite - background
    contrast = compute_contrast(difference)
    color, opacity, error = _match_palette(background, difference, palette, config)
    # Over a background of nearly its own color, the overlay's opacity cannot be observed.
    full_contrast = palette.opacity * compute_contrast(color - background)
    is_observable = full_contrast > max(config.min_observable_contrast, levels.noise)
    is_covered = is_observable & (contrast > (full_contrast / 2).clamp(max=levels.change))
    opacity = opacity.clamp(max=palette.opacity) * _dilate_mask(is_covered.float()) * is_observable
    is_off_palette = error > 2 * levels.change
    is_near_full = (opacity - palette.opacity).abs() < config.opacity_tolerance
    is_full = is_near_full | (is_off_palette & (contrast > levels.change))
    opacity = _fill_from_nearest(opacity.masked_fill(is_full, palette.opacity), is_observable)
    exact_color = (background + difference / palette.opacity).clamp(0, 1)
    return torch.cat([exact_color.where(is_off_palette, color) * opacity, opacity], 1)


def _dilate_mask(image: Tensor) -> Tensor:
    return F.max_pool2d(image, 3, 1, 1)


def _find_interior(contrast: Tensor, levels: ContrastLevels, config: OverlayConfig) -> Tensor:
    """Return the changed pixels without their antialiased outline, or else their ridges."""
    is_changed = contrast > levels.change
    is_interior = _dilate_mask((~is_changed).float()) == 0
    if is_interior.sum() >= config.min_interior_fraction * is_changed.sum():
        return is_interior
    return is_changed & (contrast > RIDGE_FRACTION * _dilate_mask(contrast))


def _match_palette(
    background: Tensor, difference: Tensor, palette: Palette, config: OverlayConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pixel's best palette color, that color's opacity, and the remaining error."""
    best_color, best_opacity = torch.zeros_like(background), torch.zeros_like(background[:, :1])
    best_error = torch.full_like(best_opacity, math.inf)
    for color in palette.colors.to(background.device)[:, :, None, None]:
        direction = color - background
        squared_length = direction.square().sum(1, keepdim=True).clamp_min(1e-6)
        opacity = ((difference * direction).sum(1, keepdim=True) / squared_length).clamp(0, 1)
        error = (difference - opacity * direction).square().sum(1, keepdim=True).sqrt()
        error += (opacity - config.max_opacity_ratio * palette.opacity).relu()
        is_better = error < best_error
        best_color = color.where(is_better, best_color)
        best_opacity = opacity.where(is_better, best_opacity)
        best_error = error.minimum(best_error)
    return best_color, best_opacity, best_error


def _fill_from_nearest(values: Tensor, is_valid: Tensor) -> Tensor:
    """Replace each invalid pixel of (1, 1, height, width) by the nearest valid one."""
    is_invalid = ~is_valid[0, 0].cpu().numpy()
    if not is_invalid.any():
        return values
    nearest = ndimage.distance_transform_edt(
        is_invalid, return_distances=False, return_indices=True
    )
    rows, columns = torch.from_numpy(nearest).long().to(values.device)
    return values[..., rows, columns]
