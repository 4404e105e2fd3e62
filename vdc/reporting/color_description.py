"""Describes a color transform in a photographer's terms."""

from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from ..ops.color import compute_luma
from ..selection.changes import ToneChange

MIN_VISIBLE_CHANGE = 0.02  # 5 levels of 255
GRAY_LEVELS = (0.0, 0.25, 0.5, 0.75)
HUE_CORNERS = ((1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1))
MONOCHROME_SATURATION = 0.05  # a lower ratio is a grayscale conversion, which another stage names
SATURATION_SCALE, HUE_SCALE = 0.2, 0.15  # convert relative changes to units of pixel values
SRGB_OFFSET = 0.055  # a gain in linear light multiplies a pixel value plus this


def describe_color_transform(
    transform_colors: Callable[[Tensor], Tensor], tone_change: ToneChange | None = None
) -> list[str]:
    """Return a phrase for each visible effect of a function of CPU (1, 3, height, width) colors.

    `tone_change` is the example's. It overrides the probes, which the example may not resemble.
    """
    grays = torch.tensor(GRAY_LEVELS).repeat(1, 3, 1, 1)
    mapped_grays = transform_colors(grays)
    black, shadow, _, highlight = compute_luma(mapped_grays - grays).flatten().tolist()
    if tone_change is None:
        slope = 1 + (highlight - shadow) / (GRAY_LEVELS[3] - GRAY_LEVELS[1])
        brightness = median([0.0, shadow, highlight])  # 0 for an S-curve
        tone_change = ToneChange(brightness, is_inverted=slope < -MIN_VISIBLE_CHANGE)
    if tone_change.is_inverted:  # every other effect would be measured against the negative
        return ["inverted"]
    red, green, blue = mapped_grays[0, :, 0, GRAY_LEVELS.index(0.5)].tolist()
    green_tint = green - (0.7 * red + 0.3 * blue)  # a warmer white balance also raises green

    hues = 0.35 + 0.3 * torch.tensor(HUE_CORNERS).T[None, :, None].contiguous()
    mapped_hues = transform_colors(hues)
    chroma, mapped_chroma = _center_chroma(hues), _center_chroma(mapped_hues)
    saturation = float(mapped_chroma.norm() / chroma.norm())
    # Report only the change that neither an offset nor a gain in linear light explains.
    gain = float((mapped_hues.mean().clamp_min(0) + SRGB_OFFSET) / (hues.mean() + SRGB_OFFSET))
    saturation_change = median([0.0, saturation - 1, saturation / gain - 1])
    if saturation <= MONOCHROME_SATURATION:
        saturation_change = 0.0
    hue_shift = float((mapped_chroma - saturation * chroma).norm() / chroma.norm())

    effects = [  # (amount, phrase if positive, phrase if negative)
        (tone_change.brightness, "brighter", "darker"),
        (highlight - shadow, "more contrast", "less contrast"),
        (black, "lifted blacks", None),
        (red - blue, "warmer", "cooler"),
        (green_tint, "a green tint", "a magenta tint"),
        (SATURATION_SCALE * saturation_change, "richer colour", "muted colour"),
        (HUE_SCALE * hue_shift, "shifted hues", None),
    ]
    return [
        phrase
        for amount, positive, negative in effects
        if abs(amount) > MIN_VISIBLE_CHANGE and (phrase := positive if amount > 0 else negative)
    ]


def _center_chroma(colors: Tensor) -> Tensor:
    """Return the chroma of (1, 3, 1, count) colors, less their common tint."""
    chroma = colors - compute_luma(colors)
    return chroma - chroma.mean(3, keepdim=True)
