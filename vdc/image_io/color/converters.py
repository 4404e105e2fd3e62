"""Converts integer samples in a file's color space to extended-range sRGB floats, and back."""

import struct
from functools import lru_cache
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from ...ops.color import decode_srgb, encode_srgb
from ..libraries import import_pyvips
from . import icc

INVERSE_TABLE_SIZE = 1 << 16
SRGB_TOLERANCE = 0.002  # of matrix entries and encoded values; sRGB profiles differ by less
MIN_DETERMINANT = 0.002
LAB_DELTA = 6 / 29  # where CIELAB's cube root meets its linear segment
LAB_FROM_CUBE_ROOTS = torch.tensor([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])
LAB_OFFSET = torch.tensor([16.0, 0, 0])


class ColorConverter:
    """The converter for sRGB samples, and the base class of the others."""

    exceeds_srgb = False  # whether `to_srgb` can return values outside 0..1

    def __init__(self, bit_depth: int) -> None:
        self.max_value = (1 << bit_depth) - 1
        self.dtype = np.uint8 if bit_depth == 8 else np.uint16

    def to_srgb(self, samples: np.ndarray) -> Tensor:
        """Convert (height, width, channels) samples to (1, 3, height, width) float32."""
        return self._normalize_samples(samples).expand(-1, 3, -1, -1).contiguous()

    def from_srgb(self, pixels: Tensor) -> np.ndarray:
        """Convert (1, 3, height, width) to (height, width, 3 | 4), clipped to the color space."""
        levels = pixels[0].clamp(0, 1).mul_(self.max_value).round_()
        return levels.numpy().astype(self.dtype).transpose(1, 2, 0)

    def _normalize_samples(self, samples: np.ndarray) -> Tensor:
        if abs(samples.strides[0]) < abs(samples.strides[1]):  # rotated: gather it in cache first
            samples = samples.transpose(2, 0, 1).copy("K").transpose(1, 2, 0)
        planes = np.divide(samples.transpose(2, 0, 1), self.max_value, dtype=np.float32, order="C")
        return torch.from_numpy(planes)[None]


class DeviceCmykConverter(ColorConverter):
    """CMYK without a profile: R = (1 - C)(1 - K), inverted with maximum black."""

    @override
    def to_srgb(self, samples: np.ndarray) -> Tensor:
        transmittance = 1 - self._normalize_samples(samples)
        return transmittance[:, :3] * transmittance[:, 3:]

    @override
    def from_srgb(self, pixels: Tensor) -> np.ndarray:
        pixels = pixels.clamp(1e-6, 1)
        brightest = pixels.amax(1, keepdim=True)
        return super().from_srgb(1 - torch.cat([pixels / brightest, brightest], 1))


class MatrixConverter(ColorConverter):
    """RGB or gray with a matrix/TRC profile."""

    exceeds_srgb = True

    def __init__(self, bit_depth: int, curves: np.ndarray, matrix: np.ndarray) -> None:
        """`curves` is (3, 2**bit_depth) linear values; `matrix` maps them to linear sRGB."""
        super().__init__(bit_depth)
        self._curves = curves.astype(np.float32)
        self._matrix = torch.from_numpy(matrix).float()
        self._inverse_matrix = torch.from_numpy(np.linalg.inv(matrix)).float()
        # Indexed by the square root of the linear value, for resolution in the shadows.
        roots, levels = np.linspace(0, 1, INVERSE_TABLE_SIZE), np.arange(self.max_value + 1)
        inverses = np.stack([np.interp(roots, np.sqrt(curve), levels) for curve in curves])
        self._inverse_curves = inverses.round().astype(self.dtype)

    @override
    def to_srgb(self, samples: np.ndarray) -> Tensor:
        planes = np.broadcast_to(samples.transpose(2, 0, 1), (3, *samples.shape[:2]))
        linear = torch.from_numpy(_look_up_planes(self._curves, planes))
        return encode_srgb(torch.tensordot(self._matrix, linear, 1)[None])

    @override
    def from_srgb(self, pixels: Tensor) -> np.ndarray:
        linear = torch.tensordot(self._inverse_matrix, decode_srgb(pixels)[0], 1)
        indices = linear.clamp_(0, 1).sqrt_().mul_(INVERSE_TABLE_SIZE - 1).round_().long()
        return _look_up_planes(self._inverse_curves, indices.numpy()).transpose(1, 2, 0)


class LutConverter(ColorConverter):
    """RGB or CMYK with a LUT profile, through CIELAB. Relative colorimetric intent, with BPC."""

    exceeds_srgb = True

    def __init__(self, bit_depth: int, profile: bytes) -> None:
        super().__init__(bit_depth)
        self._profile = profile
        self._is_cmyk = icc.get_data_color_space(profile) == b"CMYK"
        self._srgb_to_xyz = torch.from_numpy(icc.SRGB_TO_XYZ / icc.D50_XYZ[:, None]).float()
        self._options = {"pcs": "lab", "intent": "relative", "black_point_compensation": True}

    @override
    def to_srgb(self, samples: np.ndarray) -> Tensor:
        channel_count, interpretation = (4, "cmyk") if self._is_cmyk else (3, "rgb16")
        levels = (
            self._normalize_samples(samples)[0].expand(channel_count, -1, -1).movedim(0, -1) * 65535
        )
        image = self._attach_profile(levels.round().numpy().astype(np.uint16), interpretation)
        lab = torch.from_numpy(image.icc_import(embedded=True, **self._options).numpy())
        roots = (lab + LAB_OFFSET) @ LAB_FROM_CUBE_ROOTS.inverse().T
        xyz = torch.where(roots > LAB_DELTA, roots**3, 3 * LAB_DELTA**2 * (roots - 4 / 29))
        return encode_srgb(
            torch.tensordot(self._srgb_to_xyz.inverse(), xyz.movedim(-1, 0), 1)[None]
        )

    @override
    def from_srgb(self, pixels: Tensor) -> np.ndarray:
        xyz = decode_srgb(pixels)[0].movedim(0, -1) @ self._srgb_to_xyz.T
        roots = torch.where(xyz > LAB_DELTA**3, xyz ** (1 / 3), xyz / (3 * LAB_DELTA**2) + 4 / 29)
        image = self._attach_profile((roots @ LAB_FROM_CUBE_ROOTS.T - LAB_OFFSET).numpy(), "lab")
        levels = image.icc_export(depth=16, **self._options).numpy().astype(np.float32)
        return super().from_srgb(torch.from_numpy(levels).movedim(-1, 0)[None] / 65535)

    def _attach_profile(self, array: np.ndarray, interpretation: str) -> Any:
        pyvips = import_pyvips()
        image = pyvips.Image.new_from_array(array).copy(interpretation=interpretation)
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", self._profile)
        return image


@lru_cache(8)
def get_color_converter(profile: bytes | None, is_cmyk: bool, bit_depth: int) -> ColorConverter:
    """Return the converter for `profile`. A damaged or mismatched profile is ignored."""
    profile = profile or b""
    tags, color_space = icc.read_tags(profile), icc.get_data_color_space(profile)
    # A display profile can hold both models; the matrix is used unless the LUT is invertible.
    uses_lut = b"A2B0" in tags and (b"B2A0" in tags or b"rTRC" not in tags)
    if uses_lut and color_space == (b"CMYK" if is_cmyk else b"RGB "):
        return LutConverter(bit_depth, profile)
    if is_cmyk:
        return DeviceCmykConverter(bit_depth)
    levels = np.linspace(0, 1, 1 << bit_depth)
    try:
        curves, matrix = icc.read_curves_and_matrix(tags, levels)
    except (struct.error, LookupError, ValueError):
        return ColorConverter(bit_depth)
    curve_error = np.abs(encode_srgb(torch.from_numpy(curves)).numpy() - levels).max()
    is_srgb = max(curve_error, np.abs(matrix - np.eye(3)).max()) < SRGB_TOLERANCE
    if is_srgb or not np.isfinite(curves).all() or abs(np.linalg.det(matrix)) < MIN_DETERMINANT:
        return ColorConverter(bit_depth)
    return MatrixConverter(bit_depth, curves, matrix)


def _look_up_planes(tables: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Index (3, entries) `tables` by (3, height, width) `indices`, plane by plane."""
    return np.stack([table.take(plane) for table, plane in zip(tables, indices, strict=True)])
