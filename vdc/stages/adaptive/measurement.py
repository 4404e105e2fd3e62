"""The statistics of a whole image that an adaptive look depends on.

Everything here defines the meaning of stored weights.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import compute_luma
from ...ops.pooling import pool_mean

MEASUREMENT_SIDE_PX = 96
STRUCTURE_SIDE_PX = 32  # at which chroma and edges are measured, so that noise does not count
# Measurement's first fields are means of the ranked pixels between these fractions.
RANK_INTERVALS = (
    *((0.0, 0.0005), (0.005, 0.01), (0.09, 0.11), (0.49, 0.51)),
    *((0.89, 0.91), (0.99, 0.995), (0.9995, 1.0)),
)
LEVEL_FLOOR = 0.03  # added before a logarithm or a division
MAX_FEATURE = 2.0
FEATURE_COUNT = 33


class Measurement(NamedTuple):
    """Each field is (images, 3, 1, 1): one value per channel, in pixel values of 0..1."""

    minimum: Tensor
    black: Tensor  # unlike the minimum, it ignores small objects
    shadow: Tensor
    median: Tensor
    highlight: Tensor
    white: Tensor
    maximum: Tensor
    span: Tensor  # from black to white, so that it can be bounded too
    mean: Tensor
    deviation: Tensor
    chroma: Tensor  # the standard deviation from luma, with each channel divided by its mean
    edges: Tensor  # the mean absolute gradient

    @classmethod
    def from_packed(cls, packed: Tensor) -> Self:
        """Split (images, fields, 3, 1, 1)."""
        return cls(*packed.unbind(1))


def resize_for_measurement(images: Tensor) -> Tensor:
    """Return (images, channels, height, width) as squares of MEASUREMENT_SIDE_PX."""
    size = (MEASUREMENT_SIDE_PX, MEASUREMENT_SIDE_PX)
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def measure_images(images: Tensor) -> Tensor:
    """Return the packed Measurement of (images, 3, height, width), which are clamped to 0..1."""
    images = resize_for_measurement(images.clamp(0, 1))
    ranked = images.flatten(2).sort().values
    pixel_count = ranked.shape[2]
    intervals = [slice(*(round(end * pixel_count) for end in ends)) for ends in RANK_INTERVALS]
    mean = ranked.mean(2)
    structure = pool_mean(images, (STRUCTURE_SIDE_PX,) * 2)
    balanced = structure / (mean[..., None, None] + LEVEL_FLOOR)
    levels = [ranked[..., interval].mean(2) for interval in intervals]
    fields = [
        *levels,
        levels[-2] - levels[1],
        mean,
        ranked.std(2),
        (balanced - compute_luma(balanced)).std((2, 3)),
        structure.diff(dim=2).abs().mean((2, 3)) + structure.diff(dim=3).abs().mean((2, 3)),
    ]
    return torch.stack(fields, 1)[..., None, None]


def compute_features(packed: Tensor) -> Tensor:
    """Return (images, 3, FEATURE_COUNT), scaled to vary by about 1 among photographs.

    Each channel gets the luma of every statistic, its own difference from that luma, and the
    strength of the color cast. So one weight can mean the same for all three channels.
    """
    image = Measurement.from_packed(packed)
    span = image.span + 2 * LEVEL_FLOOR
    statistics = torch.cat(
        [
            *((level + LEVEL_FLOOR).log() for level in image[: len(RANK_INTERVALS)]),
            (image.mean + LEVEL_FLOOR).log(),
            (image.deviation + LEVEL_FLOOR).log(),
            (image.chroma + LEVEL_FLOOR).log() / 2,
            (image.edges + LEVEL_FLOOR / 10).log(),
            3 * (image.mean - image.black) / span,
            6 * image.deviation / span,
            3 * image.mean,
            2 * image.white,
        ],
        -1,
    )
    luma = compute_luma(statistics).expand_as(statistics)
    cast = 2 * (statistics - luma)
    level_casts = cast[..., 3:8:2]  # of the median, the white point and the mean
    cast_strength = level_casts.square().mean(1, keepdim=True).sqrt().expand(-1, 3, -1, -1)
    return torch.cat([luma, cast, cast_strength], -1)[:, :, 0]


def center_features(features: Tensor, center: Tensor) -> Tensor:
    """Subtract `center`, (FEATURE_COUNT,), and saturate at MAX_FEATURE."""
    return MAX_FEATURE * ((features - center) / MAX_FEATURE).tanh()
