"""Random crops of the example, with each before and after augmented identically.

Random numbers are drawn on the CPU, so every device gets the same crops.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

import kornia.augmentation as K
import torch
from torch import Tensor

from ..ops.geometry import crop_reflected
from .tiles import PairTile

type AugmentationName = Literal[
    "transplant", "flip", "transpose", "rotate", "jitter", "recolor", "identity"
]

GEOMETRIC_AUGMENTATIONS: tuple[AugmentationName, ...] = ("flip", "transpose")
# For the removal of a degradation that does not depend on color, and that some images lack.
RESTORATION_AUGMENTATIONS: tuple[AugmentationName, ...] = ("recolor", "identity")
PAPER_AUGMENTATIONS: tuple[AugmentationName, ...] = ("flip", "rotate", "jitter")
TRANSPLANT_PROBABILITY = 0.8
IDENTITY_PROBABILITY = 0.15
MAX_ROTATION_DEGREES = 5.0


class CropBatch(NamedTuple):
    before: Tensor  # (count, 3, height, width)
    after: Tensor
    weight: Tensor  # (count, 1, height, width): 0 outside the training split

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "CropBatch":
        """Apply `function` to the three tensors, concatenated to 7 channels."""
        return CropBatch(*function(torch.cat(self, 1)).split([3, 3, 1], 1))

    def map_colors(self, function: Callable[[Tensor], Tensor]) -> "CropBatch":
        """Apply `function` to the images side by side, so that they share their statistics."""
        before, after = function(torch.cat(self[:2], -1)).clamp(0, 1).chunk(2, -1)
        return CropBatch(before, after, self.weight)


def sample_crops(
    tiles: Sequence[PairTile],
    count: int,
    size: tuple[int, int],
    augmentations: Collection[AugmentationName] = (),
    max_overhang: float = 0.1,
) -> CropBatch:
    """Return `count` augmented crops of (height, width) `size`, on the device of `tiles`.

    A crop can extend past its tile by `max_overhang` of its size, and has no weight there.
    """

    def sample_batch() -> CropBatch:
        indices = torch.randint(len(tiles), (count,)).tolist()
        crops = [_sample_crop(tiles[index], size, max_overhang) for index in indices]
        return CropBatch(*map(torch.cat, zip(*crops, strict=True)))

    crops = sample_batch()
    donors = sample_batch() if "transplant" in augmentations else crops
    return augment_crops(crops, donors, augmentations)


def augment_crops(
    crops: CropBatch, donors: CropBatch, augmentations: Collection[AugmentationName]
) -> CropBatch:
    """`donors` is a batch of the same shape, whose after images "transplant" uses."""
    functions: dict[AugmentationName, Callable[[CropBatch], CropBatch]] = {
        "transplant": lambda batch: _transplant_residuals(batch, donors),
        "flip": _flip_crops,
        "transpose": _transpose_crops,
        "rotate": _rotate_crops,
        "jitter": _jitter_colors,
        "recolor": _recolor_crops,
        "identity": _replace_befores_with_afters,
    }
    for name, augment in functions.items():
        if name in augmentations:
            crops = augment(crops)
    return crops


def _sample_crop(tile: PairTile, size: tuple[int, int], max_overhang: float) -> CropBatch:
    def sample_start(crop_px: int, tile_px: int) -> int:
        low, high = sorted((0, tile_px - crop_px))
        overhang_px = int(max_overhang * min(crop_px, tile_px))
        return int(torch.randint(low - overhang_px, high + overhang_px + 1, ()))

    top, left = map(sample_start, size, tile.before.shape[-2:])
    weight = tile.train_weight.new_zeros(1, 1, *size)
    inside = tile.train_weight[..., max(top, 0) : top + size[0], max(left, 0) : left + size[1]]
    row_count, column_count = inside.shape[-2:]
    weight[..., max(-top, 0) :, max(-left, 0) :][..., :row_count, :column_count] = inside
    before, after = (crop_reflected(image, top, left, *size) for image in (tile.before, tile.after))
    return CropBatch(before, after, weight)


def _draw_uniform(batch: Tensor) -> Tensor:
    """Return (count, 1, 1, 1) in 0..1: one value for each element of `batch`, on its device."""
    return torch.rand(len(batch), 1, 1, 1).to(batch.device)


def _replace_randomly(batch: Tensor, replacements: Tensor, probability: float = 0.5) -> Tensor:
    return torch.where(_draw_uniform(batch) < probability, replacements, batch)


def _transplant_residuals(crops: CropBatch, donors: CropBatch) -> CropBatch:
    """Add what the edit removed from each crop to a donor's after image."""
    donors = _recolor_crops(_flip_crops(_transpose_crops(donors)))
    mean = donors.after.mean((2, 3), keepdim=True)
    contrast = 0.6 * 2.5 ** _draw_uniform(mean)  # log-uniform in 0.6..1.5
    after = (mean + contrast * (donors.after - mean)).clamp(0, 1)
    before = (after + crops.before - crops.after).clamp(0, 1)
    transplanted = torch.cat([before, after, crops.weight * donors.weight], 1)
    return crops.map_tensors(lambda x: _replace_randomly(x, transplanted, TRANSPLANT_PROBABILITY))


def _replace_befores_with_afters(crops: CropBatch) -> CropBatch:
    return crops._replace(before=_replace_randomly(crops.before, crops.after, IDENTITY_PROBABILITY))


def _flip_crops(crops: CropBatch) -> CropBatch:
    def flip_axes(batch: Tensor) -> Tensor:
        batch = _replace_randomly(batch, batch.flip(-1))
        return _replace_randomly(batch, batch.flip(-2))

    return crops.map_tensors(flip_axes)


def _transpose_crops(crops: CropBatch) -> CropBatch:
    height, width = crops.before.shape[-2:]
    return crops.map_tensors(lambda x: _replace_randomly(x, x.mT)) if height == width else crops


def _rotate_crops(crops: CropBatch) -> CropBatch:
    return crops.map_tensors(K.RandomAffine(MAX_ROTATION_DEGREES, padding_mode="reflection", p=1.0))


def _jitter_colors(crops: CropBatch) -> CropBatch:
    return crops.map_colors(K.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.1))


def _recolor_crops(crops: CropBatch) -> CropBatch:
    """Permute the channels and shift their means, to imitate colors that the example lacks."""

    def recolor_images(images: Tensor) -> Tensor:
        count, device = len(images), images.device
        permutations = torch.rand(count, 3).argsort(1).to(device)
        permuted = images[torch.arange(count, device=device)[:, None], permutations]
        target_gray = 0.15 + 0.7 * _draw_uniform(images)
        target_mean = target_gray + 0.06 * torch.randn(count, 3, 1, 1).to(device)
        shift = target_mean - permuted.mean((2, 3), keepdim=True)
        return permuted + _draw_uniform(images) * shift

    return crops.map_colors(recolor_images)
