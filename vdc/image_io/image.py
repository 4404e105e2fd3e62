"""A decoded image file, and its conversion to and from extended-range sRGB."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .color.converters import ColorConverter, get_color_converter
from .color.icc import convert_gray_profile_to_rgb
from .metadata.omissions import Omission

STRIP_PIXEL_COUNT = 1 << 18  # converted at once, which bounds the size of temporaries
# EXIF orientation: (whether rows and columns are transposed, the axes that are then flipped)
ORIENTATIONS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


@dataclass(frozen=True)
class EncodedImage:
    content: bytes
    omissions: set[Omission] = field(default_factory=set)
    converted_suffix: str = ""  # such as ".png", if the format differs from the source file's


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """Integer samples in the file's own orientation, color space and bit depth."""

    content: bytes = field(repr=False)  # the source file, from which encoders copy metadata
    samples: np.ndarray  # (height, width, 1 | 3 | 4): gray, RGB or CMYK in 0..2**bit_depth - 1
    extra_samples: np.ndarray  # (height, width, 0 or more): straight alpha first, if has_alpha
    has_alpha: bool
    bit_depth: int  # 8 in uint8; 10, 12 or 16 in uint16
    orientation: int = 1  # EXIF value
    embedded_profile: bytes | None = field(default=None, repr=False)  # ICC
    # Built from CICP, PNG chunks or EXIF. Set only where it overrides `embedded_profile`.
    declared_profile: bytes | None = field(default=None, repr=False)

    @property
    def color_converter(self) -> ColorConverter:
        profile = self.declared_profile or self.embedded_profile
        return get_color_converter(profile, self.samples.shape[2] == 4, self.bit_depth)

    @property
    def size(self) -> tuple[int, int]:
        """(height, width) as displayed."""
        height, width = self.orient_samples(self.samples).shape[:2]
        return height, width

    def orient_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return a view of (height, width, channels) `samples` in display orientation."""
        is_transposed, flipped_axes = ORIENTATIONS.get(self.orientation, (False, ()))
        return np.flip(samples.swapaxes(0, int(is_transposed)), flipped_axes)

    def to_pixels(self) -> Tensor:
        """Return (1, 3 | 4, height, width) float32 sRGB and alpha, in display orientation.

        Colors outside the sRGB gamut have values below 0 or above 1.
        """
        pixels = self.read_rows(slice(None), 3 + self.has_alpha)
        if self.has_alpha:
            alpha = self.orient_samples(self.extra_samples)[..., 0].astype(np.float32, order="C")
            pixels[0, 3] = torch.from_numpy(alpha).div_(self.color_converter.max_value)
        return pixels

    def read_rows(self, rows: slice, channel_count: int = 3) -> Tensor:
        """Return these display rows of `to_pixels`. Channels after the third are uninitialized."""
        samples, converter = self.orient_samples(self.samples)[rows], self.color_converter
        strips = split_into_strips(samples)
        if len(strips) == 1 and channel_count == 3:
            return converter.to_srgb(samples)
        pixels = torch.empty(1, channel_count, *samples.shape[:2])
        for strip in strips:
            pixels[:, :3, strip] = converter.to_srgb(samples[strip])
        return pixels

    def to_preview(self, min_side: int) -> Tensor:
        """Return (1, 3, height, width) sRGB, subsampled to a longer side below 2 * `min_side`."""
        step = max(1, max(self.size) // min_side)
        return self.color_converter.to_srgb(self.orient_samples(self.samples)[::step, ::step])

    def allocate_samples(self) -> np.ndarray:
        """Return an uninitialized array for `with_samples`. Gray gets three channels."""
        height, width, channel_count = self.samples.shape
        return np.empty((height, width, max(3, channel_count)), self.samples.dtype)

    def write_rows(self, samples: np.ndarray, top: int, pixels: Tensor) -> None:
        """Invert `read_rows` into `samples`, from display row `top`. Clips to the file's gamut."""
        target, converter = (
            self.orient_samples(samples)[top : top + pixels.shape[2]],
            self.color_converter,
        )
        for strip in split_into_strips(target):
            levels = converter.from_srgb(pixels[:, :3, strip])
            for index in range(levels.shape[2]):  # three times as fast as one interleaving copy
                target[strip, :, index] = levels[..., index]

    def with_pixels(self, pixels: Tensor) -> Self:
        """Invert `to_pixels`. Alpha is not replaced."""
        self.write_rows(samples := self.allocate_samples(), 0, pixels)
        return self.with_samples(samples)

    def with_samples(self, samples: np.ndarray) -> Self:
        """Replace the color samples. A gray image stays gray unless `samples` has color."""
        if self.samples.shape[2] > 1:
            return replace(self, samples=samples)
        strips = (samples[rows] for rows in split_into_strips(samples))
        if all((strip == strip[..., :1]).all() for strip in strips):
            return replace(self, samples=samples[..., :1])
        profile = self.embedded_profile and convert_gray_profile_to_rgb(self.embedded_profile)
        return replace(self, samples=samples, embedded_profile=profile)

    def interleave_samples(self) -> np.ndarray:
        """Return color and extra samples as one C-contiguous array."""
        if self.extra_samples.size:
            return np.concatenate([self.samples, self.extra_samples], axis=2)
        return np.ascontiguousarray(self.samples)


def split_into_strips(samples: np.ndarray) -> list[slice]:
    """Return row ranges of (height, width, ...) `samples`, of about STRIP_PIXEL_COUNT pixels."""
    row_count = max(1, STRIP_PIXEL_COUNT // samples.shape[1])
    return [slice(top, top + row_count) for top in range(0, len(samples), row_count)]
