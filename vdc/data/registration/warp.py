"""Maps each point of the after image to a point of the before image.

A point is (x, y) in -1..1 across its own frame, as grid_sample takes it, so a warp holds at any
resolution. A polynomial covers crops, rotations, flips, keystone, lens distortion and drift.
Points and coefficients are float64 on the CPU; only `compute_grid` works on another device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ...ops.geometry import NormalizedBox, compute_mean_side
from ...ops.least_squares import solve_least_squares

MAX_DEGREE = 7
# The exponents of x and y in each monomial, by ascending degree. The first three are 1, x and y.
EXPONENTS = [(degree - n, n) for degree in range(MAX_DEGREE + 1) for n in range(degree + 1)]
PROBE_POINTS = torch.cartesian_prod(*[torch.linspace(-1, 1, 13, dtype=torch.float64)] * 2)
DISTANCE_QUANTILE = 0.75

type Size = Sequence[int]  # (height, width) in px


def count_monomials(degree: int) -> int:
    return (degree + 1) * (degree + 2) // 2


def compute_monomials(points: Tensor, count: int) -> Tensor:
    """Return the first `count` monomials, (..., count), of `points`, (..., 2)."""
    return (points[..., None, :].double() ** torch.tensor(EXPONENTS[:count])).prod(-1)


def compute_half_size(size: Size) -> Tensor:
    """Return (2,): the pixels in one unit of x and of y."""
    return torch.tensor([size[1], size[0]], dtype=torch.float64) / 2


def compute_axes(box: NormalizedBox, tile: Tensor) -> tuple[Tensor, Tensor]:
    """Return the y of each row and the x of each column of the `tile` at `box`, on its device."""
    rows, columns = box.compute_coordinates(tile)
    return 2 * rows - 1, 2 * columns - 1


@dataclass(frozen=True)
class PolynomialWarp:
    coefficients: Tensor  # (monomials, 2)

    @classmethod
    def from_points(cls, sources: Tensor, targets: Tensor, degree: int) -> Self:
        """Return the least-squares warp of `sources` to `targets`, both (points, 2)."""
        design = compute_monomials(sources, count_monomials(degree))
        return cls(solve_least_squares(design, targets.double()))

    def __call__(self, points: Tensor) -> Tensor:
        return compute_monomials(points, len(self.coefficients)) @ self.coefficients

    @cached_property
    def jacobian(self) -> Tensor:
        """(2, 2), of the nearest affine warp. Its rows are the derivatives by x and by y."""
        return self.from_points(PROBE_POINTS, self(PROBE_POINTS), 1).coefficients[1:]

    @property
    def area_ratio(self) -> float:
        """The area of the after's frame, as a fraction of the before's."""
        return float(self.jacobian.det().abs())

    def compute_grid(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the warp of (..., rows) by (..., columns) as (..., rows, columns, 2).

        The result is float32 on their device. Horner's rule avoids a matrix product, which a GPU
        may round to TF32.
        """
        exponents = EXPONENTS[: len(self.coefficients)]
        degree = sum(exponents[-1])
        table = torch.zeros(degree + 1, degree + 1, 2, 1)  # by the exponents of y, then of x
        x_exponents, y_exponents = zip(*exponents, strict=True)
        table[y_exponents, x_exponents] = self.coefficients[..., None].float()
        by_row = _evaluate_polynomial(table.to(rows.device), rows.float()[..., None, None, :])
        x = columns.float()[..., None, None, :]
        grid = _evaluate_polynomial(by_row.movedim(-3, 0)[..., None], x)
        return torch.stack(grid.unbind(-3), -1)

    def compute_scale(self, before_size: Size, after_size: Size) -> float:
        """Return the number of the before's pixels across one of the after's."""
        side_ratio = compute_mean_side(*before_size) / compute_mean_side(*after_size)
        return float(self.area_ratio**0.5 * side_ratio)

    def compute_distance_px(self, other: "PolynomialWarp", before_size: Size) -> float:
        """Return the upper quartile of the distance to `other`, in the before's pixels."""
        offsets_px = (self(PROBE_POINTS) - other(PROBE_POINTS)) * compute_half_size(before_size)
        return float(offsets_px.norm(dim=1).quantile(DISTANCE_QUANTILE))

    def snap_to_pixels(self, before_size: Size, after_size: Size) -> "PolynomialWarp":
        """Return the nearest affine warp that maps pixel centers to pixel centers."""
        before_half, after_half = compute_half_size(before_size), compute_half_size(after_size)
        jacobian_px = (self.jacobian * before_half / after_half[:, None]).round()
        center_px = self(PROBE_POINTS).mean(0) * before_half
        # The index of the pixel that the after's first pixel maps to, minus `center_px`.
        corner_px = (0.5 - after_half) @ jacobian_px + before_half - 0.5
        center_px = (center_px + corner_px).round() - corner_px
        coefficients_px = torch.cat([center_px[None], jacobian_px * after_half[:, None]])
        return PolynomialWarp(coefficients_px / before_half)


IDENTITY_WARP = PolynomialWarp(torch.eye(3, dtype=torch.float64)[:, 1:])


def _evaluate_polynomial(coefficients: Tensor, x: Tensor) -> Tensor:
    """`coefficients` ascend in degree along the first dimension, and broadcast against `x`."""
    *lower, result = coefficients.unbind()
    for coefficient in reversed(lower):
        result = coefficient.addcmul(result, x)
    return result
