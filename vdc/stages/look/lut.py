"""3D LUTs of shape (3, blue, green, red), indexed by the square root of each channel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LUT_SIZE = 33  # entries per axis in a stored look
NEAR_BLACK_ENTRY_COUNT = 7  # per axis; the last has an input of 9 levels of 255
MAX_BATCH_SIZE = 16  # on a CPU, grid_sample runs one thread per batch element


def build_color_grid(size: int, device: torch.device | None = None) -> Tensor:
    """Return evenly spaced colors as (1, 3, 1, size**3), with red changing fastest."""
    axis = torch.linspace(0, 1, size, device=device)
    blue, green, red = torch.meshgrid(axis, axis, axis, indexing="ij")
    return torch.stack([red, green, blue]).view(1, 3, 1, -1)


def build_lut_colors(size: int, device: torch.device) -> Tensor:
    """Return the input color of each LUT entry. They are denser in the shadows."""
    return build_color_grid(size, device).square()


def remove_black_reversal(lut: Tensor) -> None:
    """Limit, in place, the outputs for near-black inputs to that of the darkest gray above them.

    A fit offsets a term's undershoot below 0 by raising these entries, which lightens flat black.
    """
    corner = (slice(None), *[slice(NEAR_BLACK_ENTRY_COUNT)] * 3)
    inputs = build_lut_colors(lut.shape[-1], lut.device).view(lut.shape)[corner]
    outputs = lut[corner] + inputs
    lut[corner] = outputs.minimum(outputs[:, -1:, -1:, -1:]) - inputs


class LutSampler:
    """Trilinear interpolation, as one bilinear lookup in an atlas of the LUT's blue slices.

    The 2D grid_sample is vectorized on a CPU and exists on MPS, unlike the 3D one.
    """

    def __init__(self, lut: Tensor) -> None:
        self._size = lut.shape[-1]
        slice_differences = lut.diff(dim=1, append=lut[:, -1:])
        self._atlas = torch.cat([lut, slice_differences]).view(1, 6, -1, self._size)

    def __call__(self, image: Tensor) -> Tensor:
        """Return the LUT's values at `image`, which is (1, 3, height, width) in 0..1."""
        batch_size, max_index = math.gcd(image.shape[2], MAX_BATCH_SIZE), self._size - 1
        red, green, blue = image.sqrt().reshape(3, batch_size, 1, -1)
        slice_index = blue.mul_(max_index).floor()
        row_step = 2 / (self._size**2 - 1)
        rows = green.mul_(max_index * row_step).add_(slice_index, alpha=self._size * row_step)
        # MPS misreads a grid that is not contiguous (pytorch issue 171602).
        grid = image.new_empty(*red.shape, 2)
        grid[..., 0], grid[..., 1] = red.mul_(2).sub_(1), rows.sub_(1)
        atlas = self._atlas.expand(batch_size, -1, -1, -1)
        values = F.grid_sample(atlas, grid, padding_mode="border", align_corners=True)
        lower, difference = values.transpose(0, 1).split(3)
        result = image.new_empty(lower.shape)
        return torch.addcmul(lower, difference, blue.sub_(slice_index), out=result).view(
            image.shape
        )


def sample_lut(lut: Tensor, image: Tensor) -> Tensor:
    """Interpolate `lut` once at `image`, which is (1, 3, height, width) in 0..1."""
    return LutSampler(lut)(image)
