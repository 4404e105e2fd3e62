"""Progress reporting, which is also where long operations are cancelled."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

type CancelCheck = Callable[[], None]  # raises if the user has cancelled


class ProgressCallback(Protocol):
    def __call__(self, stage: str, done: int, total: int, preview: Tensor | None = None) -> None:
        """Report `done` of `total` steps of `stage`. Raises if the user has cancelled."""


def ignore_progress(stage: str, done: int, total: int, preview: Tensor | None = None) -> None:
    """The no-op ProgressCallback."""


def forward_cancellation(check_cancelled: CancelCheck) -> ProgressCallback:
    """Return a callback for a nested operation, which can be cancelled but reports nothing."""
    return lambda stage, done, total, preview=None: check_cancelled()
