"""The one selection rule: keep the simplest candidate that is about as good as the best."""

from collections.abc import Iterable
from dataclasses import dataclass

ERROR_FLOOR = 0.001  # a quarter of an 8-bit level: smaller errors are all equally good


@dataclass(frozen=True)
class Candidate[T]:
    value: T
    error: float  # in pixel values, measured on pixels that `value` was not fitted to
    penalty_factor: float = 1.0  # how many times lower `error` must be to justify its complexity

    @property
    def cost(self) -> float:
        return (self.error + ERROR_FLOOR) * self.penalty_factor


def select_candidate[T](candidates: Iterable[Candidate[T]]) -> Candidate[T]:
    """Return the candidate of the lowest cost, or the first of several."""
    return min(candidates, key=lambda candidate: candidate.cost)
