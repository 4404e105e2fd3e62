"""The regularized least-squares solver that every fit uses.

Products over samples run on the samples' device. The resulting small systems are solved on the CPU
in float64, which MPS lacks, so every device takes the same code path.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class NormalEquations:
    """The system `gram @ weights = moment`. Leading dimensions index independent systems."""

    gram: Tensor  # (..., weights, weights)
    moment: Tensor  # (..., weights, targets)

    @classmethod
    def from_samples(cls, design: Tensor, target: Tensor, weight: Tensor | None = None) -> Self:
        """Accumulate `design` (..., samples, weights) and `target` (..., samples, targets).

        `weight` (..., samples) scales each sample's squared error. The result is CPU float64.
        """
        weighted = design.mT if weight is None else design.mT * weight[..., None, :]
        return cls((weighted @ design).cpu().double(), (weighted @ target).cpu().double())

    def __add__(self, other: Self) -> Self:
        return type(self)(self.gram + other.gram, self.moment + other.moment)

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.gram - other.gram, self.moment - other.moment)

    def regularize(self, precision: Tensor | float = 0.0, damping: float = 0.0) -> Tensor:
        """Return the system matrix.

        `precision` is that of a zero-mean Gaussian prior on the weights: a scalar (ridge), a
        diagonal (weights,) or a matrix. `damping` is Marquardt's, relative to the diagonal.
        """
        diagonal = damping * self.gram.diagonal(0, -2, -1)
        if isinstance(precision, Tensor) and precision.ndim > 1:
            return self.gram + precision + diagonal.diag_embed()
        return self.gram + (diagonal + precision).diag_embed()

    def solve(self, precision: Tensor | float = 0.0, damping: float = 0.0) -> Tensor:
        """Return the weights (..., weights, targets), on the device and in the dtype of `gram`."""
        weights: Tensor = torch.linalg.solve(self.regularize(precision, damping), self.moment)
        return weights

    def invert(self, precision: Tensor | float = 0.0, damping: float = 0.0) -> Tensor:
        """Return the posterior covariance of the weights: the inverse of the system matrix."""
        covariance: Tensor = torch.linalg.inv(self.regularize(precision, damping))
        return covariance


def solve_least_squares(
    design: Tensor, target: Tensor, weight: Tensor | None = None, precision: Tensor | float = 0.0
) -> Tensor:
    """Return the weights that best map `design` to `target`, on the device of `design`."""
    weights = NormalEquations.from_samples(design, target, weight).solve(precision)
    return weights.to(design.dtype).to(design.device)
