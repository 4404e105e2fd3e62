"""Detects grain in the other stages' residual, and measures its size, chroma and strength."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.tiles import PairTile
from ...ops.color import compute_luma
from ...ops.filters import gaussian_blur, masked_blur
from .stage import LUMA_KNOT_COUNT, GrainStage, build_gaussian_kernel, compute_noise_gain


@dataclass(frozen=True)
class GrainConfig:
    """An energy is a block's mean square, after the high-pass filter."""

    sigmas_px: tuple[float, ...] = (0.0, *(0.3 * 1.08**step for step in range(30)))
    block_px: int = 16
    high_pass_sigma_px: float = 6.0  # a coarser residual belongs to the look
    midtone_range: tuple[float, float] = (0.1, 0.9)  # lumas at which grain is not clipped
    smooth_fraction: float = 0.4  # of the blocks: those with the least detail
    min_strength: float = 0.004  # standard deviation
    low_energy_quantile: float = 0.15
    min_uniformity: float = 0.3  # the energy at that quantile, over the median
    max_texture_ratio: float = 2.2  # the energy of textured blocks, over that of smooth ones
    max_detail_correlation: float = 0.2  # between the residual and the detail under it
    min_added_fraction: float = 0.6  # of the residual's energy, that the after has gained
    min_chroma: float = 0.35  # gray grain gains this much from the image that it is blended with
    max_energy_ratio: float = 4.0  # over the median; such a block shows the look's error
    knot_width: float = 0.7  # of the Gaussian window of each luma knot, in knot spacings
    prior_block_count: float = 0.5  # of the median strength, for lumas that the example lacks


DEFAULT_CONFIG = GrainConfig()


@dataclass(frozen=True)
class _Blocks:
    """High-pass filtered blocks of the training split, each (blocks, 3, side, side)."""

    before: Tensor
    after: Tensor
    luma: Tensor  # (blocks,): the before's mean

    @property
    def residual(self) -> Tensor:
        return self.after - self.before


def fit_grain(
    tiles: Sequence[PairTile],
    frame_side_px: float,
    export_noise: float,
    config: GrainConfig = DEFAULT_CONFIG,
) -> GrainStage | None:
    """Return the grain of the training split, or None if it shows none.

    Each tile's before is the other stages' result. `export_noise` is a mean squared error.
    """
    blocks = _extract_blocks(tiles, config)
    if len(blocks.luma) < LUMA_KNOT_COUNT:
        return None
    energy, detail_energy = _compute_energy(blocks.residual), _compute_energy(blocks.before)
    is_midtone = (blocks.luma > config.midtone_range[0]) & (blocks.luma < config.midtone_range[1])
    midtone_energy = energy[is_midtone] if is_midtone.sum() >= LUMA_KNOT_COUNT else energy
    median_energy = float(midtone_energy.median())
    is_smooth = detail_energy <= detail_energy.quantile(config.smooth_fraction)
    added_energy = _compute_energy(blocks.after) - detail_energy
    correlation = F.cosine_similarity(blocks.residual.flatten(), blocks.before.flatten(), 0)
    is_grain = (
        median_energy >= config.min_strength**2 + export_noise
        and midtone_energy.quantile(config.low_energy_quantile)
        > config.min_uniformity * median_energy
        and energy[~is_smooth].mean() < config.max_texture_ratio * energy[is_smooth].mean()
        and correlation.abs() <= config.max_detail_correlation
        and added_energy[is_smooth].median()
        >= config.min_added_fraction * energy[is_smooth].median()
    )
    if not is_grain:
        return None
    noise = blocks.residual[is_smooth]
    sigma_px = _estimate_sigma(noise, config)
    chroma = math.sqrt(min(1.0, float(noise.var(1).mean() / noise.square().mean())))
    stage = GrainStage(frame_side_px, sigma_px, chroma if chroma > config.min_chroma else 0.0)
    high_pass_gain = float(_build_high_pass_kernel(sigma_px, config).norm())
    strengths = _estimate_strengths(energy, blocks.luma, median_energy, config)
    stage.strengths = strengths * compute_noise_gain(sigma_px) / high_pass_gain
    return stage


def _extract_blocks(tiles: Sequence[PairTile], config: GrainConfig) -> _Blocks:
    side, blocks = config.block_px, []
    for tile in tiles:
        images = torch.cat([tile.before, tile.after], 1)
        detail = images - masked_blur(images, tile.train_weight, config.high_pass_sigma_px)
        channels = torch.cat([detail, compute_luma(tile.before), tile.train_weight], 1)[0]
        blocks.append(channels.unfold(1, side, side).unfold(2, side, side).flatten(1, 2))
    before, after, luma, weight = torch.cat(blocks, 1).transpose(0, 1).split([3, 3, 1, 1], 1)
    is_complete = weight.amin((1, 2, 3)) > 0
    return _Blocks(before[is_complete], after[is_complete], luma[is_complete].mean((1, 2, 3)))


def _compute_energy(blocks: Tensor) -> Tensor:
    return blocks.square().mean((1, 2, 3))


def _build_high_pass_kernel(sigma_px: float, config: GrainConfig) -> Tensor:
    kernel = build_gaussian_kernel(sigma_px)
    return kernel - gaussian_blur(kernel, config.high_pass_sigma_px)


def _compute_autocorrelation(image: Tensor) -> float:
    """Return the lag-1 autocorrelation of (..., height, width), averaged over the two axes."""
    horizontal = (image[..., 1:] * image[..., :-1]).sum()
    vertical = (image[..., 1:, :] * image[..., :-1, :]).sum()
    return float((horizontal + vertical) / 2 / image.square().sum().clamp_min(1e-12))


def _estimate_sigma(noise: Tensor, config: GrainConfig) -> float:
    """Return the sigma, in px, whose high-pass filtered noise has the same autocorrelation."""
    measured = _compute_autocorrelation(noise) * config.block_px / (config.block_px - 1)

    def compute_mismatch(sigma_px: float) -> float:
        return abs(_compute_autocorrelation(_build_high_pass_kernel(sigma_px, config)) - measured)

    return min(config.sigmas_px, key=compute_mismatch)


def _estimate_strengths(
    energy: Tensor, luma: Tensor, median_energy: float, config: GrainConfig
) -> Tensor:
    """Return the kernel regression of the blocks' standard deviations at each luma knot."""
    knots = torch.arange(LUMA_KNOT_COUNT, device=luma.device)
    distances = (luma[:, None] * (LUMA_KNOT_COUNT - 1) - knots) / config.knot_width
    is_inlier = energy < config.max_energy_ratio * median_energy
    weights = (-distances.square()).exp() * is_inlier[:, None]
    prior_sum = config.prior_block_count * math.sqrt(median_energy)
    return (energy.sqrt() @ weights + prior_sum) / (weights.sum(0) + config.prior_block_count)
