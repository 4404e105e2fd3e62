"""Muon (Jordan et al. 2024), which needs far fewer steps on small convolutions than Adam.

torch.optim.Muon orthogonalizes in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 4
UPDATE_RMS = 0.2  # that of Adam's updates, so that its learning rates apply


class Muon:
    """Updates parameters of two or more dimensions, as matrices with a row per output channel."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._momenta = [torch.zeros_like(parameter) for parameter in self._parameters]

    @torch.no_grad()
    def step(self, learning_rate: float, weight_decay: float = 0.0) -> None:
        for parameter, momentum in zip(self._parameters, self._momenta, strict=True):
            assert parameter.grad is not None
            momentum.lerp_(parameter.grad, 1 - MOMENTUM)
            update = _orthogonalize_matrix(parameter.grad.lerp(momentum, MOMENTUM).flatten(1))
            step_size = learning_rate * UPDATE_RMS * max(update.shape) ** 0.5
            parameter.mul_(1 - learning_rate * weight_decay)
            parameter.sub_(update.view(parameter.shape), alpha=step_size)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` toward 1."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
