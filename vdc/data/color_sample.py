"""A few hundred colors of one pair: all that an adaptive look needs of it, in 16 kB."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..ops.geometry import limit_size
from ..stages.adaptive.measurement import (
    MEASUREMENT_SIDE_PX,
    measure_images,
    resize_for_measurement,
)
from .pair import SubsampledPair

SAMPLE_STEP = 4  # in the pixels of `resize_for_measurement`


@dataclass(frozen=True)
class ColorSample:
    """A square grid over the frame. Tensors are (1, channels, side, side), in 0..1."""

    before: Tensor
    after: Tensor
    weight: Tensor  # one channel
    measurement: Tensor  # of the whole before, packed
    size: tuple[int, int]  # a height and width with the frame's aspect ratio

    @classmethod
    def from_pair(cls, pair: SubsampledPair, size: tuple[int, int] | None = None) -> Self:
        """Average small neighborhoods, to ignore noise and grain. No hidden pixel is read.

        `size` is the frame's, if `pair` has another aspect ratio.
        """
        colors = torch.cat([pair.before, pair.after], 1).clamp_(0, 1).mul_(pair.weight)
        centers = slice(SAMPLE_STEP // 2, None, SAMPLE_STEP)
        colors, weight = (
            resize_for_measurement(image)[..., centers, centers] for image in (colors, pair.weight)
        )
        before, after = (colors / weight.clamp_min(1e-6)).chunk(2, 1)
        height, width = size or pair.before.shape[2:]
        size = limit_size(height, width, MEASUREMENT_SIDE_PX)
        return cls(before, after, weight.clone(), measure_images(pair.downsampled_image), size)
