"""Selects the augmentations under which an edit is invariant.

Color jitter suits denoising and ruins a color grade. A fast regressor is fitted with and without
each augmentation, and an invalid one loses much of the regressor's gain on held-out pixels.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.augmentation import AugmentationName, augment_crops, sample_crops
from ..data.splits import Split
from ..data.tiles import PairTile
from ..ops.filters import gaussian_blur
from ..ops.geometry import pad_reflected, trim_border
from ..ops.least_squares import NormalEquations
from ..ops.metrics import mse_to_psnr
from ..seeding import fork_rng

# The regressor reads two 5x5 patches: one dense, and one dilated to this radius.
RADIUS_PX = 6
PATCH_SIDE = 5
PATCH_VALUE_COUNT = 2 * 3 * PATCH_SIDE**2
COARSE_SIGMA_PX = 1.5


@dataclass(frozen=True)
class AugmentationConfig:
    min_gain_fraction: float = 0.85  # of the gain without augmentation
    tolerance_db: float = 0.1
    min_gain_db: float = 0.15  # below this, the regressor is no evidence
    fallback: tuple[AugmentationName, ...] = ("flip",)  # without evidence
    crop_count: int = 768
    crop_side_px: int = 18
    scored_sample_count: int = 8000
    texture_feature_count: int = 192
    color_feature_count: int = 32
    relative_ridge: float = 3e-4  # of the Gram matrix's mean diagonal


DEFAULT_CONFIG = AugmentationConfig()


def select_augmentations(
    tiles: Sequence[PairTile],
    scored_split: Split,
    candidates: Sequence[AugmentationName],
    config: AugmentationConfig = DEFAULT_CONFIG,
) -> tuple[AugmentationName, ...]:
    """Return the `candidates` that keep the gain on `scored_split`, added greedily in order."""
    regressor = _RandomFeatureRegressor(tiles, scored_split, config)
    baseline_db = regressor.compute_gain_db(())
    if baseline_db < config.min_gain_db:
        return config.fallback
    threshold_db = config.min_gain_fraction * baseline_db - config.tolerance_db
    selected: tuple[AugmentationName, ...] = ()
    for candidate in candidates:
        if regressor.compute_gain_db((*selected, candidate)) >= threshold_db:
            selected += (candidate,)
    return selected


class _RandomFeatureRegressor:
    """Ridge regression from random features of a pixel's neighborhood to its change."""

    def __init__(
        self, tiles: Sequence[PairTile], scored_split: Split, config: AugmentationConfig
    ) -> None:
        size, device = (config.crop_side_px, config.crop_side_px), tiles[0].before.device
        self._relative_ridge = config.relative_ridge
        self._crops, self._donors = (sample_crops(tiles, config.crop_count, size) for _ in range(2))
        texture_weights = torch.randn(PATCH_VALUE_COUNT, config.texture_feature_count)
        self._texture_weights = texture_weights.to(device) / math.sqrt(PATCH_VALUE_COUNT)
        self._color_weights = torch.randn(3, config.color_feature_count).to(device)
        self._color_bias = 0.3 * torch.randn(config.color_feature_count).to(device)

        weights = [tile.get_split_weight(scored_split) for tile in tiles]
        pixel_counts = torch.stack([weight.sum() for weight in weights]).tolist()
        stride = max(1, round(math.sqrt(sum(pixel_counts) / config.scored_sample_count)))
        samples = []
        for tile, weight, pixel_count in zip(tiles, weights, pixel_counts, strict=True):
            if pixel_count:
                neighborhoods = _extract_neighborhoods(
                    pad_reflected(tile.before, RADIUS_PX), stride
                )
                targets = torch.cat([tile.after - tile.before, weight], 1)[..., ::stride, ::stride]
                samples.append(torch.cat([neighborhoods, _flatten_pixels(targets)], 1))
        rows = torch.cat(samples)
        scored_rows = rows[rows[:, -1] > 0]
        self._scored_features = self._compute_features(scored_rows[:, :-4])
        self._scored_changes = scored_rows[:, -4:-1]

    def compute_gain_db(self, augmentations: Collection[AugmentationName]) -> float:
        """Fit to training crops under `augmentations`; return the PSNR gain on scored pixels."""
        with fork_rng(0):  # two fits then differ only by their augmentations
            crops = augment_crops(self._crops, self._donors, augmentations)
        equations = NormalEquations.from_samples(
            self._compute_features(_extract_neighborhoods(crops.before, 1)),
            _flatten_pixels(trim_border(crops.after - crops.before, RADIUS_PX)),
            trim_border(crops.weight, RADIUS_PX).flatten(),
        )
        ridge = self._relative_ridge * float(equations.gram.diagonal().mean()) + 1e-9
        weights = equations.solve(ridge).float().to(crops.before.device)
        mse = F.mse_loss(self._scored_features @ weights, self._scored_changes).item()
        return mse_to_psnr(mse) - mse_to_psnr(self._scored_changes.square().mean().item())

    def _compute_features(self, neighborhoods: Tensor) -> Tensor:
        texture, color = neighborhoods[:, :-3], neighborhoods[:, -3:] - 0.5
        texture_features = (texture @ self._texture_weights).abs()
        color_features = (color @ self._color_weights + self._color_bias).relu()
        bias = torch.ones_like(color[:, :1])
        return torch.cat([texture, color, bias, texture_features, color_features], 1)


def _extract_neighborhoods(image: Tensor, stride: int) -> Tensor:
    """Return (pixels, 153): a dense and a dilated patch minus the local color, and that color."""
    blurred = gaussian_blur(image, COARSE_SIGMA_PX)
    color = _flatten_pixels(trim_border(blurred, RADIUS_PX)[..., ::stride, ::stride])
    dense = F.unfold(trim_border(image, RADIUS_PX - PATCH_SIDE // 2), PATCH_SIDE, stride=stride)
    dilated = F.unfold(blurred, PATCH_SIDE, RADIUS_PX // (PATCH_SIDE // 2), stride=stride)
    offset = color.repeat_interleave(PATCH_SIDE**2, 1)
    return torch.cat([_flatten_pixels(dense) - offset, _flatten_pixels(dilated) - offset, color], 1)


def _flatten_pixels(images: Tensor) -> Tensor:
    """Reshape (count, channels, ...) to (pixels, channels)."""
    return images.movedim(1, -1).flatten(0, -2)
