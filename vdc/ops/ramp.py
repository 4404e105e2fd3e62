"""Soft thresholds."""

from torch import Tensor

type Ramp = tuple[float, float]  # the values that map to 0 and to 1, in either order


def apply_ramp(values: Tensor, ramp: Ramp) -> Tensor:
    start, end = ramp
    return ((values - start) / (end - start)).clamp(0, 1)
