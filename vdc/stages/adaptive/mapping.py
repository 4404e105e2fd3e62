"""The interface of an adaptive look's color model."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from .measurement import Measurement

# Maps (images, 3, height, width) to colors in 0..1.
type ColorTransform = Callable[[Tensor], Tensor]


class ColorMapping(nn.Module):
    """Computes a color transform from an image's Measurement."""

    name: ClassVar[str]  # stored in files
    measurement_range: Tensor  # (3, fields, 3, 1, 1): the lowest, typical and highest Measurement

    def __init__(self, is_inverted: bool = False) -> None:
        super().__init__()
        self.is_inverted = is_inverted
        levels = torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1, 1, 1)
        self.register_buffer(
            "measurement_range", levels.repeat(1, len(Measurement._fields), 3, 1, 1)
        )

    def build_transform(self, packed: Tensor) -> ColorTransform:
        """Return the transform of a batch of images, given each one's packed Measurement."""
        raise NotImplementedError

    def get_stored_tensors(self) -> dict[str, Tensor]:
        raise NotImplementedError
