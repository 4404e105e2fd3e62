"""Estimates how much of a pair's difference comes from its export, and not from the edit.

A stage that gains less than this may only imitate JPEG compression or resampling.
"""

import io
from statistics import fmean

import torch.nn.functional as F
from PIL import Image, ImageChops, ImageStat
from torch import Tensor

from ..ops.conversion import to_pil
from ..ops.geometry import trim_border
from .registration.align import AlignedPair

SAMPLE_SIDE_PX = 256
JPEG_BLOCK_PX = 16  # with chroma subsampling
GRID_OFFSET_PX = 3  # moves an image off its JPEG block grid
JPEG_QUALITIES = range(20, 98, 3)
MAX_ON_GRID_ERROR_RATIO = 0.6
REPEAT_FACTOR = 2  # repeating an export loses about half as much as the export did


def estimate_export_noise(pair: AlignedPair) -> float:
    """Return a mean squared error: 0 for a pair that was neither compressed nor resampled."""
    sample = _crop_center(pair.after).cpu()
    error = _compute_resampling_error(sample) if pair.registration.is_resampled else 0.0
    on_grid, off_grid = to_pil(sample), to_pil(sample[..., GRID_OFFSET_PX:, GRID_OFFSET_PX:])
    if quality := _estimate_jpeg_quality(on_grid, off_grid):
        error += _compute_jpeg_error(off_grid, quality)
    return REPEAT_FACTOR * error


def _crop_center(image: Tensor) -> Tensor:
    """Return a central RGB crop in 0..1 that starts on the JPEG block grid."""
    top, left = (
        max(0, side - SAMPLE_SIDE_PX) // 2 // JPEG_BLOCK_PX * JPEG_BLOCK_PX
        for side in image.shape[-2:]
    )
    crop = image[:, :3, top : top + SAMPLE_SIDE_PX, left : left + SAMPLE_SIDE_PX]
    return crop.float().clamp(0, 1)


def _compute_resampling_error(image: Tensor) -> float:
    """Return the MSE of two half-pixel shifts, by about which resampling filters differ."""
    shifted = image
    for _ in range(2):
        upsampled = F.interpolate(shifted, scale_factor=2, mode="bicubic")
        shifted = F.avg_pool2d(trim_border(upsampled, 1), 2)
    return F.mse_loss(shifted, trim_border(image, 1)).item()


def _compute_jpeg_error(image: Image.Image, quality: int) -> float:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    squares = ImageStat.Stat(ImageChops.difference(Image.open(file), image)).sum2
    return fmean(squares) / (255**2 * image.width * image.height)


def _estimate_jpeg_quality(image: Image.Image, shifted: Image.Image) -> int | None:
    """Return the quality at which `image` was compressed, or None if it was not.

    Near that quality, recompression loses far less on the block grid than in the `shifted` copy.
    A chart whose patches lie on the grid loses less there at every quality.
    """

    def compute_error_ratio(quality: int) -> float:
        on_grid, off_grid = (_compute_jpeg_error(each, quality) + 1e-7 for each in (image, shifted))
        return on_grid / off_grid

    ratios = {quality: compute_error_ratio(quality) for quality in JPEG_QUALITIES}
    best = min(ratios, key=ratios.__getitem__)
    threshold = MAX_ON_GRID_ERROR_RATIO * min(1.0, max(ratios.values()))
    return best if ratios[best] < threshold else None
