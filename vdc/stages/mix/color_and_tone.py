"""Interpolates or extrapolates the luma and the chromaticity of two images independently.

Images are (1, 3, height, width). Chromaticity is (RGB - luma) / (luma + SRGB_OFFSET), which a gain
in linear light does not change. So an exposure change is tone alone.
"""

import numpy as np
import torch
from torch import Tensor

from ...ops.color import compute_luma

# These constants define the result of a stored stage.
SRGB_OFFSET = 0.055
LEVEL_COUNT = 256
MIN_CHROMA = 1e-6


def build_gray_ramp() -> Tensor:
    return torch.linspace(0, 1, LEVEL_COUNT).repeat(1, 3, 1, 1)


def measure_gray_response(start_ramp: Tensor, end_ramp: Tensor) -> Tensor:
    """Return (5, LEVEL_COUNT), given each transform's result for `build_gray_ramp`, on the CPU.

    Row 0 is the end's luma by the start's, and row 1 is the same, mirrored if it falls. The other
    rows are the end's chromaticity by its own luma.
    """

    def resample_rows(rows: Tensor, luma: Tensor) -> Tensor:
        positions, order = luma.flatten().sort(stable=True)
        levels = np.linspace(0, 1, LEVEL_COUNT)
        samples = [np.interp(levels, positions, row[order]) for row in rows[0, :, 0]]
        return torch.from_numpy(np.stack(samples)).float()

    start_luma, (end_luma, tint) = compute_luma(start_ramp), split_luma(end_ramp)
    curve = resample_rows(end_luma, start_luma)
    rising_curve = curve.flip(1) if curve[0, -1] < curve[0, 0] else curve
    return torch.cat([curve, rising_curve, resample_rows(tint, end_luma)])


def mix_color_and_tone(
    start: Tensor, end: Tensor, color: float, tone: float, response: Tensor
) -> Tensor:
    """An amount of 0 gives `start`, and 1 gives `end`. `response` is from `measure_gray_response`.

    Linear extrapolation would invert flat parts of a tone curve, and desaturated colors. So above
    1, tone moves toward a second application of the curve, and saturation never passes through 0.
    """
    if color == tone <= 1:
        return start.lerp(end, color)
    (start_luma, start_chroma), (end_luma, end_chroma) = split_luma(start), split_luma(end)
    if tone <= 1:
        luma = start_luma.lerp(end_luma, tone)
    else:
        residual = end_luma - _sample_rows(response[:1], start_luma)
        luma = end_luma.lerp(_sample_rows(response[1:2], end_luma + residual), tone - 1)
        luma = luma.where(end_luma <= 1, end_luma)
    if color <= 1:
        _, chroma = split_luma(start.lerp(end, color))
    else:
        own_chroma = end_chroma - _sample_rows(response[2:], end_luma)
        saturation = _compute_norm(own_chroma) / _compute_norm(start_chroma)
        # At an amount of 2, this weight squares a saturation ratio below 1.
        start_weight = 1 - (1 - saturation).relu().square()
        chroma = end_chroma + (color - 1) * (end_chroma - start_weight * start_chroma)
    low = start.minimum(end).amin(1, keepdim=True).clamp_max(0)
    high = start.maximum(end).amax(1, keepdim=True).clamp_min(1)
    return _join_within_range(luma, chroma, low, high)


def split_luma(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the luma, to which a negative channel adds nothing, and the chromaticity."""
    luma = compute_luma(image.clamp_min(0))
    return luma, (image - luma) / (luma + SRGB_OFFSET)


def _join_within_range(luma: Tensor, chroma: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Desaturate until each channel is in `low`..`high`, since clipping would alter the luma."""
    offset = chroma * (luma + SRGB_OFFSET)
    upper_scale = (high - luma) / offset.amax(1, keepdim=True).clamp_min(MIN_CHROMA)
    lower_scale = (luma - low) / offset.amin(1, keepdim=True).neg().clamp_min(MIN_CHROMA)
    return luma.addcmul(upper_scale.minimum(lower_scale).clamp(0, 1), offset)


def _compute_norm(chroma: Tensor) -> Tensor:
    return chroma.square().sum(1, keepdim=True).sqrt().clamp_min(MIN_CHROMA)


def _sample_rows(rows: Tensor, luma: Tensor) -> Tensor:
    """Interpolate (count, LEVEL_COUNT) at a one-channel `luma`, to (1, count, height, width)."""
    position = luma[0, 0].clamp(0, 1) * (LEVEL_COUNT - 1)
    lower = position.long().clamp_max(LEVEL_COUNT - 2)
    return rows[:, lower].lerp(rows[:, lower + 1], position - lower)[None]
