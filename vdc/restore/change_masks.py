"""Finds where an edited image no longer shows its original's content.

`before` and `after` are registered, (1, 3, height, width), and `after` has passed through a VAE.
Each mask is (1, 1, height, width) in 0..1.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..ops.color import compute_luma
from ..ops.filters import compute_blur_radius, gaussian_blur
from ..ops.geometry import NormalizedBox, downsample_image, get_mean_side
from ..ops.ramp import apply_ramp
from .config import RestoreConfig, TextureConfig


def dilate_image(image: Tensor, radius_px: int) -> Tensor:
    """Return the maximum over a square window, in a logarithmic number of passes."""
    image = F.pad(image, (radius_px,) * 4, mode="replicate")
    for axis in (-2, -1):
        window_px = 1
        while step_px := min(window_px, 2 * radius_px + 1 - window_px):
            length = image.shape[axis] - step_px
            image = image.narrow(axis, 0, length).maximum(image.narrow(axis, step_px, length))
            window_px += step_px
    return image


def find_new_content(before: Tensor, after: Tensor, config: RestoreConfig) -> Tensor:
    """Return 1 where no change of tone explains the detail: it was added, moved or removed."""
    mismatch = _compute_mismatch(before, after, config)
    return _close_regions(_apply_hysteresis(mismatch, config.mismatch_thresholds), config)


def find_new_content_by_color(toned: Tensor, after: Tensor, config: RestoreConfig) -> Tensor:
    """A more sensitive `find_new_content`, for a before that has the after's tone and color."""
    residual = after - toned
    trend = gaussian_blur(downsample_image(residual, 32), 3.0)  # such as a vignette
    local_residual = residual - NormalizedBox().sample_maps(trend, toned)
    color_error = gaussian_blur(local_residual.abs().amax(1, keepdim=True), 3.0)
    mismatch = _compute_mismatch(toned, after, config)
    mismatch *= 1 + config.color_error_boost * apply_ramp(color_error, config.color_error_ramp)
    # One object has a short perimeter. A long one indicates a style that covers the whole frame.
    is_new = _apply_hysteresis(mismatch, config.mismatch_thresholds)
    is_near = dilate_image(is_new, round(config.scatter_radius * get_mean_side(is_new)))
    mismatch *= 1 + config.scatter_boost * apply_ramp(
        (is_near - is_new).mean(), config.scatter_ramp
    )
    return _close_regions(_apply_hysteresis(mismatch, config.mismatch_thresholds), config)


def find_changed_detail(
    toned: Tensor, after: Tensor, coverage: Tensor, config: RestoreConfig
) -> Tensor:
    """Return 1 where the edit removed the finest detail, or drew outlines as it did all over."""
    lumas = compute_luma(toned), compute_luma(after)
    old_energy, new_energy = ((luma - gaussian_blur(luma, 1.2)).square() for luma in lumas)
    local_energy = gaussian_blur(old_energy, 2.0)

    def compute_detail_ratio(contrast: float) -> Tensor:
        # Normalized locally, so that one strong edge does not outweigh the texture around it.
        weight = coverage / (local_energy + contrast**2)
        old_mean, new_mean = (
            gaussian_blur(downsample_image(energy * weight, get_mean_side(energy) / 4), 6.0)
            for energy in (old_energy, new_energy)
        )
        return ((new_mean + config.detail_floor) / (old_mean + config.detail_floor)).sqrt()

    is_kept = apply_ramp(compute_detail_ratio(config.lost_detail_contrast), config.kept_detail_ramp)
    ratio = compute_detail_ratio(config.added_detail_contrast)
    is_redrawn = apply_ramp(ratio.median(), config.redrawn_ramp)
    is_added = is_redrawn * apply_ramp(ratio, config.added_detail_ramp)
    return NormalizedBox().sample_maps(is_added.maximum(1 - is_kept), toned)


def find_removed_texture(
    toned: Tensor, after: Tensor, coverage: Tensor, config: RestoreConfig
) -> Tensor:
    """Return 1 where the edit flattened texture, as pixelation, blur and painterly filters do."""
    loss = _compute_texture_loss(toned, after, coverage, config.texture)
    is_removed = _apply_hysteresis(
        NormalizedBox().sample_maps(loss, toned), config.texture.loss_thresholds
    )
    return _close_regions(dilate_image(is_removed, config.texture.margin_px), config)


def compute_agreement(prediction: Tensor, after: Tensor, config: RestoreConfig) -> Tensor:
    """Return the local band-pass correlation, which is 1 only if the contrast is equal too."""
    fine_px, coarse_px = config.regression.agreement_band_px
    first, second = (
        gaussian_blur(x, fine_px) - gaussian_blur(x, coarse_px) for x in (prediction, after)
    )
    covariance, energy = (
        gaussian_blur(product.mean(1, keepdim=True), config.content_window_px)
        for product in (2 * first * second, first.square() + second.square())
    )
    return covariance / (energy + 1e-5)


def _compute_texture_loss(
    toned: Tensor, after: Tensor, coverage: Tensor, config: TextureConfig
) -> Tensor:
    """Return the local mean of log(old / new amplitude) of the luma's mixed derivative.

    A VAE randomizes the phase of fine texture but preserves its amplitude. The logarithm weights
    flat pixels as much as edges, and the mixed derivative is 0 along the edges of square blocks.
    """
    old, new = (coverage * _compute_mixed_derivative(compute_luma(x)) for x in (toned, after))
    floor, padding_px = config.amplitude_floor, compute_blur_radius(config.window_sigma_px)

    def compute_local_mean(values: Tensor) -> Tensor:
        # Zero padding: replication would give the border pixels half of the window's weight.
        small = downsample_image(values, get_mean_side(values) / config.downscale)
        blurred = gaussian_blur(F.pad(small, (padding_px,) * 4), config.window_sigma_px)
        return blurred[..., padding_px:-padding_px, padding_px:-padding_px]

    is_textured = compute_local_mean(old.abs()) > floor

    def compute_textured_quantile(values: Tensor, quantile: float) -> Tensor:
        return values.where(is_textured, torch.nan).nanquantile(quantile).nan_to_num(1.0)

    ratio = compute_local_mean(((new.abs() + floor) / (old.abs() + floor)).log()).exp()
    reference = compute_textured_quantile(ratio, config.reference_quantile)
    energy = compute_local_mean(old.square()) * compute_local_mean(new.square())
    correlation = compute_textured_quantile(
        compute_local_mean(old * new) / (energy.sqrt() + 1e-10), config.correlation_quantile
    )
    boost = config.correlation_boost * apply_ramp(correlation, config.correlation_ramp)
    return (1 + boost) * (reference.clamp(*config.reference_range) / ratio).log()


def _compute_mixed_derivative(image: Tensor) -> Tensor:
    """Return the derivative along both axes, by central differences with replicated edges."""
    padded = F.pad(image, (1,) * 4, mode="replicate")
    vertical = padded[..., 2:, :] - padded[..., :-2, :]
    return (vertical[..., 2:] - vertical[..., :-2]) / 4


def _compute_mismatch(before: Tensor, after: Tensor, config: RestoreConfig) -> Tensor:
    """Return the band-pass energy that a local gain leaves unexplained, as a fraction."""
    fine_px, coarse_px = config.content_band_px
    average = partial(gaussian_blur, sigma_px=config.content_window_px)
    old_smooth, new_smooth = gaussian_blur(before, fine_px), gaussian_blur(after, fine_px)
    old, new = (
        old_smooth - gaussian_blur(before, coarse_px),
        new_smooth - gaussian_blur(after, coarse_px),
    )
    old_energy, new_energy, covariance = (
        average(product.mean(1, keepdim=True)) for product in (old * old, new * new, old * new)
    )
    gain = (covariance / (old_energy + 1e-8)).clamp(*config.contrast_gain_range)
    texture = compute_luma(before - old_smooth).square() + compute_luma(after - new_smooth).square()
    total = new_energy + gain.square() * old_energy
    tolerance = config.texture_leakage * average(texture) + config.min_content_contrast**2
    return (total - 2 * gain * covariance) / (total + tolerance)


def _apply_hysteresis(scores: Tensor, thresholds: tuple[float, float]) -> Tensor:
    """Return the components above the lower threshold that reach the upper one."""
    low, high = thresholds

    def select_components(values: np.ndarray) -> np.ndarray:
        labels, _ = ndimage.label(values > low)
        return np.isin(labels, np.unique(labels[values > high]))

    return _run_on_cpu(select_components, scores)


def _close_regions(mask: Tensor, config: RestoreConfig) -> Tensor:
    """Fill gaps and small holes: an object is new even where it happens to match the original."""
    radius_px = config.closing_radius_px
    closed = -dilate_image(-dilate_image(mask, radius_px), radius_px - config.content_margin_px)
    is_near = gaussian_blur(closed, radius_px) > 0.05
    return gaussian_blur(_run_on_cpu(ndimage.binary_fill_holes, closed).where(is_near, closed), 1.5)


def _run_on_cpu(function: Callable[[np.ndarray], np.ndarray], mask: Tensor) -> Tensor:
    """Apply a connected-component operation, which torch lacks, to a (1, 1, h, w) `mask`."""
    result = torch.from_numpy(function(mask[0, 0].cpu().numpy()))
    return result.to(mask.device).float()[None, None]
