"""Describes an image by its patches, each with a descriptor and one color."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import LimitExceededError
from ...models.encoder import EncoderProvider
from ...ops.color import decode_srgb, encode_srgb
from ...ops.geometry import downsample_image, resize_image

# These constants define the meaning of stored patches.
ENCODED_SIDE_PX = 252
DESCRIPTOR_LENGTH = 64  # each element is the sum of 6 consecutive channels of a token
SAMPLES_PER_PATCH_SIDE = 7
HIGHLIGHT_SIDE_PX = 96
HIGHLIGHT_QUANTILES = (0.975, 0.995)  # a brighter area that is smaller is a lamp or a reflection
ENCODED_HIGHLIGHT_STOPS = -0.25
MIN_LINEAR_LIGHT = 1e-4

MAX_PATCH_COUNT = 1024


@dataclass(frozen=True)
class PatchSet:
    """What is stored of an image: its patches, without their positions."""

    descriptors: Tensor  # (patches, DESCRIPTOR_LENGTH) int8; only a row's direction has a meaning
    stops: Tensor  # (patches, 3): each channel's interquartile mean of log2 linear light

    @classmethod
    def from_stored(cls, descriptors: Tensor, stops: Tensor) -> Self:
        if len(stops) > MAX_PATCH_COUNT:
            raise LimitExceededError(f"{len(stops)} patches", MAX_PATCH_COUNT)
        shapes = descriptors.shape, stops.shape
        if not len(stops) or shapes != ((len(stops), DESCRIPTOR_LENGTH), (len(stops), 3)):
            raise ValueError(f"descriptors and stops have the shapes {shapes}")
        return cls(descriptors, stops.float())

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.descriptors.to(device), self.stops.to(device))


@dataclass(frozen=True)
class PatchGrid:
    """An image's patches in row-major order. Positions are (x, y) in patches, from the corner."""

    descriptors: Tensor  # (patches, DESCRIPTOR_LENGTH), of unit length
    positions: Tensor  # (patches, 2): the centers
    samples: Tensor  # (1, 3, height, width): the image at SAMPLES_PER_PATCH_SIDE

    @classmethod
    def from_image(cls, image: Tensor, encoder: EncoderProvider) -> Self:
        """Describe (1, 3, height, width), on its device."""
        # The encoder sees one exposure, so that the matches do not depend on the image's.
        gain = (ENCODED_HIGHLIGHT_STOPS - measure_highlight(image)).exp2()
        tokens = encoder.encode_image(encode_srgb(decode_srgb(image) * gain), ENCODED_SIDE_PX)
        sums = tokens[0].flatten(1).T.unflatten(1, (DESCRIPTOR_LENGTH, -1)).sum(2)
        row_count, column_count = tokens.shape[2:]
        size = row_count * SAMPLES_PER_PATCH_SIDE, column_count * SAMPLES_PER_PATCH_SIDE
        positions = _list_cell_centers(row_count, column_count, image.device)
        return cls(F.normalize(sums), positions, resize_image(image, *size))

    def measure_stops(self, positions: Tensor) -> Tensor:
        """Return the (count, 3) colors of patches centered at `positions`, as in `PatchSet`."""
        side, (height, width) = SAMPLES_PER_PATCH_SIDE, self.samples.shape[2:]
        offsets = _list_cell_centers(side, side, positions.device) - side / 2
        size = positions.new_tensor([width, height])
        coordinates = (side * positions[:, None] + offsets).clamp_min(0.5).minimum(size - 0.5)
        values = F.grid_sample(self.samples, 2 * coordinates[None] / size - 1, align_corners=False)
        quartile = side**2 // 4
        return _convert_to_stops(values[0].sort().values[..., quartile:-quartile]).mean(2).T

    def discard_positions(self) -> PatchSet:
        """Return the patches in the order of their brightness."""
        descriptors = (127 * F.normalize(self.descriptors, p=torch.inf)).round().to(torch.int8)
        stops = self.measure_stops(self.positions)
        order = stops.sum(1).argsort(descending=True, stable=True)[:MAX_PATCH_COUNT]
        return PatchSet(descriptors[order], stops[order])


def _list_cell_centers(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return (cells, 2) as (x, y), in row-major order."""
    rows, columns = (torch.arange(n, device=device) + 0.5 for n in (row_count, column_count))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def measure_highlight(image: Tensor) -> Tensor:
    """Return the scalar level, in stops, of the brightest areas of (1, 3, height, width)."""
    levels = downsample_image(image, HIGHLIGHT_SIDE_PX).amax(1).flatten().sort().values
    first, last = (int(quantile * len(levels)) for quantile in HIGHLIGHT_QUANTILES)
    return _convert_to_stops(levels[first : last + 1].mean())


def _convert_to_stops(levels: Tensor) -> Tensor:
    return decode_srgb(levels).clamp_min(MIN_LINEAR_LIGHT).log2()
