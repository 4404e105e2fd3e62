"""Exports the color transform of an edit as a 3D LUT in Adobe's .cube format."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..edit import Edit
from ..ops.least_squares import solve_least_squares
from ..reporting.descriptions import describe_spatial_effects
from ..stages.look.lut import build_color_grid
from ..stages.sequence import StageSequence

CUBE_SUFFIX = ".cube"
COLOR_SPACE_COMMENT = "# Input and output colour space: sRGB (IEC 61966-2-1), full range"
MAX_TITLE_BYTES = 200  # the format limits a line to 250
CUBE_SIZES = (33, 65)  # entries per axis
PROBE_COUNT = 65  # per axis; the darkest are consecutive 8-bit levels
PROBE_GAMMA = 1.7
# The weight of an entry's exact value, relative to that of one probe. Black keeps its value.
ENTRY_PRECISION, BLACK_PRECISION = 0.3, 1e4
MIN_REPORTED_ERROR = 2  # levels of 255

type ColorFunction = Callable[[Tensor], Tensor]  # of (1, 3, height, width) in 0..1


@dataclass(frozen=True)
class Cube:
    content: bytes
    notes: list[str]  # for the user, on what the LUT omits


def export_cube(edit: Edit, size: int, title: str = "Visual edit") -> Cube | None:
    """Return a LUT of `size` entries per axis, or None if `edit` transforms no colors."""
    sequence = StageSequence(edit.stages)
    if not sequence.capabilities.transforms_colors:
        return None

    def transform_colors(colors: Tensor) -> Tensor:
        return sequence.transform_colors(colors).clamp(0, 1)

    lut, buffer = _fit_lut(transform_colors, size), io.BytesIO()
    header = f'TITLE "{_sanitize_title(title)}"\n{COLOR_SPACE_COMMENT}\nLUT_3D_SIZE {size}\n'
    buffer.write(header.encode())
    np.savetxt(buffer, lut.flatten(1).T.numpy(), "%.6f")
    notes = []
    if omitted := describe_spatial_effects(edit):
        notes.append(f"A LUT cannot hold, and so leaves out: {', '.join(omitted)}.")
    max_error, gray_level = _measure_gray_errors(lut, transform_colors).max(0)
    if max_error >= MIN_REPORTED_ERROR:
        notes.append(
            f"Its colours differ from the edit's by up to {max_error:.0f} levels of 255, at "
            f"the grey of level {int(gray_level)}, where the curve bends between its points."
        )
    return Cube(buffer.getvalue(), notes)


def _sanitize_title(title: str) -> str:
    """The format has no escapes, so a quote or a line break would end the title."""
    text = "".join(char if char.isprintable() else " " for char in title.replace('"', "'"))
    return text.encode()[:MAX_TITLE_BYTES].decode(errors="ignore")


def _fit_lut(transform_colors: ColorFunction, size: int) -> Tensor:
    """Return the (3, blue, green, red) entries whose trilinear interpolation has the least error.

    Exact samples would underestimate a concave curve between every two entries.
    """
    indices = torch.arange(PROBE_COUNT)
    levels = torch.maximum(indices, (255 * (indices / indices[-1]) ** PROBE_GAMMA).round()) / 255
    probes = torch.cartesian_prod(levels, levels, levels).flip(1).T[None, :, None].contiguous()
    targets = transform_colors(probes).view(3, PROBE_COUNT, PROBE_COUNT, PROBE_COUNT)
    samples = transform_colors(build_color_grid(size)).view(3, size, size, size)
    # Trilinear interpolation is separable, and so is its least-squares inverse.
    interpolation = _build_interpolation_matrix(levels, size)
    precision = torch.full((size,), ENTRY_PRECISION)
    precision[0] = BLACK_PRECISION
    inverse = solve_least_squares(interpolation, torch.eye(PROBE_COUNT), precision=precision)
    residuals = targets - _multiply_each_axis(interpolation, samples)
    return (samples + _multiply_each_axis(inverse, residuals)).clamp(0, 1)


def _measure_gray_errors(lut: Tensor, transform_colors: ColorFunction) -> Tensor:
    """Return the largest channel error of `lut` for each 8-bit gray, in levels of 255."""
    levels = torch.arange(256) / 255
    weights = _build_interpolation_matrix(levels, lut.shape[-1])
    actual = torch.einsum("cbgr,nb,ng,nr->cn", lut, weights, weights, weights)
    expected = transform_colors(levels.repeat(1, 3, 1, 1))[0, :, 0]
    return 255 * (actual - expected).abs().amax(0)


def _build_interpolation_matrix(levels: Tensor, size: int) -> Tensor:
    """Return the linear interpolation weights of `size` entries at `levels`, as (levels, size)."""
    return (1 - (levels[:, None] * (size - 1) - torch.arange(size)).abs()).relu()


def _multiply_each_axis(matrix: Tensor, lut: Tensor) -> Tensor:
    for _ in range(3):
        lut = torch.tensordot(lut, matrix, ([1], [1]))
    return lut
