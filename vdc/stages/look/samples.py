"""The few thousand pixels that a look is fitted to, and their cross-validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.pair import SubsampledPair
from ...data.splits import assign_pair_folds
from ...ops.color import cluster_colors
from ...ops.filters import gaussian_blur
from ...ops.geometry import downsample_image
from .config import DEFAULT_CONFIG, LookConfig

FOLD_COUNT = 4
COLOR_BINS_PER_CHANNEL = 8
COLOR_FOLD_SIDE_PX = 64
PROBABILITY_SCALE = 2**24  # probabilities are integers, so that every device sums them exactly


@dataclass(frozen=True)
class Samples:
    """Pixels sorted by fold."""

    before: Tensor  # (3, count), divided by the white level
    after: Tensor
    fold_sizes: list[int]
    order: Tensor  # (count,): each sample's index in the concatenated `grids`
    grids: list[Tensor]  # for each pair, (1, 1, its count, 2) coordinates for grid_sample
    downsampled_images: list[Tensor]  # for each pair; not divided by the white level

    def read_maps(self, pair_maps: Sequence[Tensor]) -> Tensor:
        """Sample each pair's (maps, channels, height, width), as (maps, channels, 1, count)."""
        parts = [
            F.grid_sample(maps.flatten(0, 1)[None], grid, "bilinear", "border", False)
            for maps, grid in zip(pair_maps, self.grids, strict=True)
        ]
        values = torch.cat(parts, -1).view(*pair_maps[0].shape[:2], 1, -1)
        return values.gather(-1, self.order.expand_as(values))

    def sort_by_fold(self, fold_indices: Tensor) -> "Samples":
        fold_indices = fold_indices.cpu()
        order = fold_indices.argsort(stable=True).to(self.order.device)
        return replace(
            self,
            before=self.before[:, order],
            after=self.after[:, order],
            fold_sizes=[size for size in fold_indices.bincount().tolist() if size],
            order=self.order[order],
        )

    def assign_color_folds(self) -> "Samples":
        """Make each fold a cluster of the blurred color, which noise does not affect."""
        images = (downsample_image(image, COLOR_FOLD_SIDE_PX) for image in self.downsampled_images)
        colors = self.read_maps([gaussian_blur(image, 1.0) for image in images])
        return self.sort_by_fold(cluster_colors(colors[0, :, 0].T, FOLD_COUNT)[1])


def sample_pixels(
    pairs: Sequence[SubsampledPair],
    count: int,
    white_level: float,
    config: LookConfig = DEFAULT_CONFIG,
) -> Samples:
    """Draw about `count` pixels in proportion to their weight, favoring rare colors.

    Folds are whole pairs if there are enough, and otherwise blocks of the frame.
    """
    counts = divide_sample_count(pairs, count)
    pairs = [pair for pair, pair_count in zip(pairs, counts, strict=True) if pair_count]
    pair_folds = assign_pair_folds(len(pairs))
    fold_by_pair = {index: fold for fold, indices in enumerate(pair_folds) for index in indices}
    befores, afters, grids, folds = [], [], [], []
    for index, (pair, pair_count) in enumerate(zip(pairs, filter(None, counts), strict=True)):
        before, after = (image[0].flatten(1) for image in (pair.before, pair.after))
        probabilities = _balance_colors(before / white_level, pair.weight.flatten(), config)
        indices = draw_indices(probabilities, pair_count)
        height, width = pair.weight.shape[2:]
        columns, rows = (indices % width + 0.5) / width, (indices // width + 0.5) / height
        coordinates = torch.stack([columns, rows], 1)
        befores.append(before[:, indices] / white_level)
        afters.append(after[:, indices] / white_level)
        grids.append(2 * coordinates[None, None] - 1)
        if pair_folds:
            folds.append(torch.full_like(indices, fold_by_pair[index]))
        else:
            folds.append(_assign_block_folds(coordinates))
    fold_indices = torch.cat(folds)
    order = torch.arange(len(fold_indices), device=fold_indices.device)
    images = [pair.downsampled_image for pair in pairs]
    samples = Samples(torch.cat(befores, 1), torch.cat(afters, 1), [], order, grids, images)
    return samples.sort_by_fold(fold_indices)


def divide_sample_count(pairs: Sequence[SubsampledPair], count: int) -> list[int]:
    """Divide `count` among `pairs` in proportion to their mean weight, or evenly if all are 0."""
    coverage = torch.stack([pair.weight.mean() for pair in pairs]).cpu() + 1e-12
    counts: list[int] = (count * coverage / coverage.sum()).round().long().tolist()
    return counts


def draw_indices(probabilities: Tensor, count: int) -> Tensor:
    """Return `count` ascending indices by stratified sampling. The input need not sum to 1."""
    scaled = probabilities * (PROBABILITY_SCALE / probabilities.amax().clamp_min(1e-20))
    cumulative = scaled.long().cumsum(0)
    quantiles = (torch.arange(count) + torch.rand(count, dtype=torch.float64)) / count
    thresholds = (quantiles * int(cumulative[-1])).long().to(probabilities.device)
    return torch.searchsorted(cumulative, thresholds, right=True).clamp_max_(len(cumulative) - 1)


def _balance_colors(colors: Tensor, weight: Tensor, config: LookConfig) -> Tensor:
    """Return each pixel's sampling probability, up to a factor. `colors` is (3, pixels)."""
    bin_count = COLOR_BINS_PER_CHANNEL
    red, green, blue = (colors * bin_count).clamp_(0, bin_count - 1).floor_()
    bins = red.add_(green, alpha=bin_count).add_(blue, alpha=bin_count**2).long()
    # Frequencies ignore fractional weights, or a color with a low weight would count as rare.
    histogram = weight.new_zeros(bin_count**3).index_add_(0, bins, weight.sign())
    frequencies = histogram / histogram.sum().clamp_min(1) + config.min_color_frequency
    return weight * frequencies.pow(-config.color_balancing).index_select(0, bins)


def _assign_block_folds(coordinates: Tensor) -> Tensor:
    """Divide the samples' bounding box into blocks, with each fold once per row and column."""
    low, high = torch.aminmax(coordinates, dim=0)
    blocks = ((coordinates - low) / (high - low + 1e-6) * FOLD_COUNT).long()
    columns, rows = blocks.clamp(max=FOLD_COUNT - 1).T
    return (columns + 2 * rows + rows // 2) % FOLD_COUNT
