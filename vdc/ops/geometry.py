"""Boxes, cropping and resampling. An image has shape (..., height, width)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_MEGAPIXELS = 256  # per image
LATENT_GRID_PX = 16  # a multiple of every supported VAE's downscale factor
DOWNSAMPLED_SIDE_PX = 384


class PixelBox(NamedTuple):
    """A rectangle in pixels."""

    top: int
    left: int
    height: int
    width: int

    def crop(self, image: Tensor) -> Tensor:
        """Return a view of this rectangle of `image`."""
        return image[..., self.top : self.top + self.height, self.left : self.left + self.width]

    def dilate(self, margin_px: int, height: int, width: int) -> "PixelBox":
        """Add `margin_px` on each side, clipped to an image of `height` by `width`."""
        top, left = max(self.top - margin_px, 0), max(self.left - margin_px, 0)
        bottom = min(self.top + self.height + margin_px, height)
        right = min(self.left + self.width + margin_px, width)
        return PixelBox(top, left, bottom - top, right - left)

    def relative_to(self, origin: "PixelBox") -> "PixelBox":
        """Return this rectangle in the coordinates of a crop to `origin`."""
        return self._replace(top=self.top - origin.top, left=self.left - origin.left)

    def extend_to(self, other: "PixelBox") -> "PixelBox":
        """Return the rectangle from this one's top left to the bottom right of `other`."""
        bottom, right = other.top + other.height, other.left + other.width
        return self._replace(height=bottom - self.top, width=right - self.left)


class NormalizedBox(NamedTuple):
    """A rectangle in fractions of the frame. The default is the whole frame."""

    top: float = 0.0
    left: float = 0.0
    height: float = 1.0
    width: float = 1.0

    @classmethod
    def from_pixels(cls, box: PixelBox, height: int, width: int) -> Self:
        return cls(box.top / height, box.left / width, box.height / height, box.width / width)

    def compute_coordinates(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frame coordinates, in 0..1, of the row and column centers of `tile`."""
        rows, columns = ((torch.arange(n, device=tile.device) + 0.5) / n for n in tile.shape[-2:])
        return self.top + self.height * rows, self.left + self.width * columns

    def compute_cpu_coordinates(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """`compute_coordinates` on the CPU, where reading them does not synchronize a device."""
        return self.compute_coordinates(torch.empty(0, *tile.shape[-2:]))

    def sample_maps(self, maps: Tensor, tile: Tensor) -> Tensor:
        """Resample this rectangle of the whole-frame `maps` to the size of `tile`."""
        row_range = (self.top, self.top + self.height)
        return sample_bilinear(maps, *self.compute_coordinates(tile), row_range)


def sample_bilinear(
    maps: Tensor, rows: Tensor, columns: Tensor, row_range: tuple[float, float] = (0.0, 1.0)
) -> Tensor:
    """Sample `maps` on the grid of `rows` by `columns`, both in 0..1, with edge clamping.

    Separable interpolation is several times faster than grid_sample. `row_range` bounds `rows`,
    which limits the work without a device synchronization.
    """

    def find_neighbors(coordinates: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
        position = (coordinates * length - 0.5).clamp(0, length - 1)
        lower = position.long()
        return lower, (lower + 1).clamp(max=length - 1), position - lower

    height, width = maps.shape[-2:]
    above, below, row_weight = find_neighbors(rows, height)
    left, right, column_weight = find_neighbors(columns, width)
    first_row = min(max(math.floor(row_range[0] * height) - 1, 0), height - 1)
    band = maps[..., first_row : max(math.ceil(row_range[1] * height), 0) + 2, :]
    shape = (*band.shape[:-1], -1)
    left_values, right_values = (band.gather(-1, index.expand(shape)) for index in (left, right))
    band = left_values.lerp_(right_values, column_weight)
    upper, lower = (band.index_select(-2, index - first_row) for index in (above, below))
    return upper.lerp_(lower, row_weight[:, None])


def crop_reflected(image: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """Crop `image`, reflecting it at its edges as often as the rectangle requires."""
    row_count, column_count = image.shape[-2:]
    if 0 <= top <= row_count - height and 0 <= left <= column_count - width:
        return image[..., top : top + height, left : left + width]

    def reflect_indices(start: int, count: int, length: int) -> Tensor:
        period = max(2 * length - 2, 1)
        indices = torch.arange(start, start + count, device=image.device) % period
        return torch.minimum(indices, period - indices)

    rows = reflect_indices(top, height, row_count)
    return image[..., rows[:, None], reflect_indices(left, width, column_count)]


def pad_reflected(image: Tensor, margin_px: int) -> Tensor:
    height, width = (side + 2 * margin_px for side in image.shape[-2:])
    return crop_reflected(image, -margin_px, -margin_px, height, width)


def trim_border(image: Tensor, margin_px: int) -> Tensor:
    height, width = image.shape[-2:]
    return image[..., margin_px : height - margin_px, margin_px : width - margin_px]


def round_up(length: int, multiple: int = LATENT_GRID_PX) -> int:
    return -(-length // multiple) * multiple


def compute_mean_side(height: int, width: int) -> float:
    """Return the geometric mean of the sides: the unit of radii, invariant under rotation."""
    return math.sqrt(height * width)


def get_mean_side(image: Tensor) -> float:
    return compute_mean_side(image.shape[-2], image.shape[-1])


def limit_size(height: int, width: int, max_side_px: float) -> tuple[int, int]:
    """Scale a size down, at a constant aspect ratio, to a mean side of at most `max_side_px`."""
    scale = min(1.0, max_side_px / compute_mean_side(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resize_image(images: Tensor, height: int, width: int) -> Tensor:
    """Resize (count, channels, height, width) by antialiased bicubic interpolation.

    Overshoot is clamped to 0..1, or to the range of `images` where that is wider.
    """
    if images.shape[2:] == (height, width):
        return images
    images = images.float()
    resized = F.interpolate(images, (height, width), mode="bicubic", antialias=True)
    return resized.clamp_(images.amin().clamp(max=0), images.amax().clamp(min=1))


def downsample_bicubic(image: Tensor, max_side_px: float) -> Tensor:
    """A sharper and slower `downsample_image`."""
    return resize_image(image, *limit_size(image.shape[-2], image.shape[-1], max_side_px)).float()


def downsample_image(image: Tensor, max_side_px: float = DOWNSAMPLED_SIDE_PX) -> Tensor:
    """Return `image` in float32, with a mean side of at most `max_side_px`."""
    size = limit_size(image.shape[-2], image.shape[-1], max_side_px)
    if size == image.shape[-2:]:
        return image.float().contiguous()
    block_px = _compute_block_px(image.shape[-2:], size)
    image = _average_blocks(image, block_px) if block_px > 1 else image
    return F.interpolate(image.float(), size, mode="bilinear", antialias=True).contiguous()


def _average_blocks(image: Tensor, block_px: int) -> Tensor:
    """Equivalent to avg_pool2d in float32, which is several times slower on a CPU."""
    for axis in (-2, -1):
        first, *others = image.unfold(axis, block_px, block_px).unbind(-1)
        image = first.to(torch.float32, copy=True)
        for other in others:
            image.add_(other)
    return image.div_(block_px**2)


def downsample_strips(
    read_rows: Callable[[slice], Tensor],
    height: int,
    width: int,
    max_side_px: float = DOWNSAMPLED_SIDE_PX,
) -> Tensor:
    """Return `downsample_image` of an image that `read_rows` provides a few rows at a time."""
    size = limit_size(height, width, max_side_px)
    block_px = _compute_block_px((height, width), size)
    if block_px <= 1:
        return downsample_image(read_rows(slice(None)), max_side_px)
    tops = range(0, height - block_px + 1, block_px)
    rows = [_average_blocks(read_rows(slice(top, top + block_px)), block_px) for top in tops]
    return F.interpolate(torch.cat(rows, -2), size, mode="bilinear", antialias=True).contiguous()


def _compute_block_px(old_size: Sequence[int], new_size: Sequence[int]) -> int:
    """Block averaging is much faster, and the remainder it drops is under half an output pixel."""
    return min(old // (2 * new) for old, new in zip(old_size, new_size, strict=True))
