"""Adds band-limited Gaussian noise whose strength depends on the luma."""

import math
from itertools import product
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import compute_luma
from ...ops.filters import compute_blur_radius, gaussian_blur
from ...ops.geometry import NormalizedBox, PixelBox, compute_mean_side, trim_border
from ..base import Capabilities, ImageContext, Stage, TileTransform

# These constants define the noise that a stored stage gives.
LUMA_KNOT_COUNT = 7
MAX_SIGMA_PX = 0.3 * 1.08**29
NOISE_BLOCK_PX = 128  # each block has its own seed, so the noise is independent of the tiling
BICUBIC_MARGIN_PX = 3
KERNEL_RADIUS_PX = 10  # holds the Gaussian kernel of MAX_SIGMA_PX


class GrainStage(Stage):
    kind = "grain"
    strengths: Tensor  # (7,): the standard deviation at evenly spaced lumas from 0 to 1

    def __init__(
        self, frame_side_px: float, sigma_px: float, chroma: float, scaling: int = 2
    ) -> None:
        """`sigma_px` is the noise's blur in a frame of mean side `frame_side_px`.

        `chroma` is 0 for noise that the channels share, and 1 for independent channels.
        `scaling` is 1 in files of formats 2 to 4, whose grain fades too fast in smaller frames.
        """
        super().__init__()
        self.frame_side_px = float(frame_side_px)
        self.sigma_px = float(sigma_px)
        self.chroma = float(chroma)
        self.scaling = scaling
        if scaling not in (1, 2):
            raise ValueError(f"scaling={scaling}: use 1 or 2")
        is_side_valid = 1 <= self.frame_side_px < 1e6
        if not (is_side_valid and 0 <= self.sigma_px <= MAX_SIGMA_PX and 0 <= self.chroma <= 1):
            raise ValueError(
                f"frame_side_px={frame_side_px}, sigma_px={sigma_px} and chroma={chroma}: "
                f"use values in 1..1e6, 0..{MAX_SIGMA_PX:.2f} and 0..1"
            )
        self.register_buffer("strengths", torch.zeros(LUMA_KNOT_COUNT))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        """The grain scales with the frame, as it would if the example were resized."""
        scale = compute_mean_side(context.height, context.width) / self.frame_side_px
        magnification, sigma_px = max(scale, 1.0), self.sigma_px * min(scale, 1.0)
        downsampling_gain = self._compute_downsampling_gain(min(scale, 1.0))
        seed = context.get_seed()

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            rows, columns = box.compute_cpu_coordinates(tile)
            rows = rows.double() * context.height / magnification - 0.5
            columns = columns.double() * context.width / magnification - 0.5
            margin_px = compute_blur_radius(sigma_px) + BICUBIC_MARGIN_PX
            noise_box = _compute_bounding_box(rows, columns, margin_px)
            noise = self._synthesize_noise(seed, sigma_px, noise_box, tile.device)
            if magnification > 1:
                noise = _sample_bicubic(noise, rows - noise_box.top, columns - noise_box.left)
            else:
                noise = trim_border(noise, margin_px)
            strength = downsampling_gain * self._interpolate_strength(tile)
            return context.clip_result(tile + strength * noise)

        return transform_tile

    def get_stored_settings(self) -> dict[str, Any]:
        settings = {"side": self.frame_side_px, "size": self.sigma_px, "colour": self.chroma}
        return settings if self.scaling == 1 else settings | {"scaling": self.scaling}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"strengths": self.strengths}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(
            settings["side"], settings["size"], settings["colour"], settings.get("scaling", 1)
        )

    def _compute_downsampling_gain(self, scale: float) -> float:
        """Return the fraction of the standard deviation that remains at a `scale` of at most 1."""
        gain = compute_noise_gain(self.sigma_px)
        if self.scaling == 1:
            return min(1.0, scale * (gain / compute_noise_gain(self.sigma_px * scale)))
        # The widths of the grain, 1 / gain, and of the downsampling filter add in quadrature.
        return 1 / math.sqrt(1 + gain**2 * (scale**-2 - 1))

    def _interpolate_strength(self, tile: Tensor) -> Tensor:
        # A negative channel, outside the sRGB gamut, must not make a bright color count as black.
        position = compute_luma(tile.clamp_min(0)).clamp_(0, 1) * (LUMA_KNOT_COUNT - 1)
        lower = position.long().clamp(max=LUMA_KNOT_COUNT - 2)
        return self.strengths[lower].lerp(self.strengths[lower + 1], position - lower)

    def _synthesize_noise(
        self, seed: int, sigma_px: float, box: PixelBox, device: torch.device
    ) -> Tensor:
        """Return `box` of an unbounded field of unit variance, (1, 1 or 3, height, width)."""
        noise = _draw_white_noise(seed, 4 if self.chroma else 1, box).to(device)
        if self.chroma:
            noise = self.chroma * noise[:, 1:] + math.sqrt(1 - self.chroma**2) * noise[:, :1]
        return gaussian_blur(noise, sigma_px) / compute_noise_gain(sigma_px) if sigma_px else noise


def build_gaussian_kernel(sigma_px: float) -> Tensor:
    """Return the impulse response of the grain's blur, (1, 1, 21, 21), on the CPU."""
    impulse = F.pad(torch.ones(1, 1, 1, 1), (KERNEL_RADIUS_PX,) * 4)
    return gaussian_blur(impulse, sigma_px) if sigma_px else impulse


def compute_noise_gain(sigma_px: float) -> float:
    """Return the L2 norm of the Gaussian kernel for `sigma_px`."""
    return float(build_gaussian_kernel(sigma_px).norm())


def _compute_bounding_box(rows: Tensor, columns: Tensor, margin_px: int) -> PixelBox:
    """Return the box around ascending pixel coordinates. It can have a negative corner."""
    top, left = (round(float(axis[0])) - margin_px for axis in (rows, columns))
    bottom, right = (round(float(axis[-1])) + margin_px + 1 for axis in (rows, columns))
    return PixelBox(top, left, bottom - top, right - left)


def _draw_white_noise(seed: int, channel_count: int, box: PixelBox) -> Tensor:
    """Return `box` of the unbounded standard normal field for `seed`, on the CPU."""
    side = NOISE_BLOCK_PX
    block_rows = range(box.top // side, math.ceil((box.top + box.height) / side))
    block_columns = range(box.left // side, math.ceil((box.left + box.width) / side))
    noise = torch.empty(1, channel_count, len(block_rows) * side, len(block_columns) * side)
    origin = PixelBox(block_rows[0] * side, block_columns[0] * side, *noise.shape[2:])
    for row, column in product(block_rows, block_columns):
        # Doubled, since Python hashes -1 and -2 alike.
        generator = torch.Generator().manual_seed(hash((seed, 2 * row, 2 * column)))
        block = PixelBox(row * side, column * side, side, side).relative_to(origin).crop(noise)
        block.copy_(torch.randn(block.shape, generator=generator))
    return box.relative_to(origin).crop(noise)


def _sample_bicubic(noise: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sample `noise` on the grid of `rows` by `columns`, which are in pixels and on the CPU."""
    y, x = (
        ((2 * axis + 1) / length - 1).float().to(noise.device)
        for axis, length in zip((rows, columns), noise.shape[2:], strict=True)
    )
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[None]
    return F.grid_sample(noise, grid, "bicubic", align_corners=False)
