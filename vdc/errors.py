"""Errors whose message is shown to the user."""

from collections.abc import Collection

import torch
from torch import Tensor

MODEL_NAN_HINT = "check the checkpoint and its LoRAs, or start ComfyUI with --fp32-unet"
VAE_NAN_HINT = "check the VAE file, or start ComfyUI with --fp32-vae"


class VDCError(Exception):
    """Invalid input or a failed operation. The message names the cause and the remedy."""


class PairError(VDCError):
    """One example pair is unusable. `reason` says why in a clause, without the pair's number."""

    def __init__(self, message: str, index: int, reason: str) -> None:
        super().__init__(message)
        self.index, self.reason = index, reason

    @classmethod
    def from_unrelated_images(cls, index: int) -> "PairError":
        message = (
            f"The before and after of pair {index + 1} look like unrelated images: connect "
            "one image and an edited copy that shows at least a quarter of it."
        )
        return cls(message, index, "the before and the after look like unrelated images")


class LimitExceededError(ValueError):
    """A count in a file exceeds the supported limit."""

    def __init__(self, quantity: str, limit: int) -> None:
        super().__init__(f"has {quantity}, and the limit is {limit}")


def require_finite(tensor: Tensor, source: str, remediation_hint: str) -> Tensor:
    """Return `tensor`, or raise if it holds NaN or infinity. Synchronizes with its device."""
    if not tensor.isfinite().all():
        raise VDCError(f"NaN or infinity appeared in {source}: {remediation_hint}.")
    return tensor


def compute_finite_range(tensor: Tensor, name: str) -> tuple[float, float]:
    """Return the minimum and maximum of an input, without copying it. Raise unless finite."""
    extremes = torch.stack([tensor.amin(), tensor.amax()]).cpu()
    low, high = require_finite(extremes, name, "check the node that made it").tolist()
    return low, high


def require_choice[T](name: str, value: T, choices: Collection[T]) -> T:
    if value not in choices:
        raise VDCError(f"{name} is {value!r}: give one of {', '.join(map(repr, choices))}.")
    return value


def require_in_range[T: (int, float)](name: str, value: T, low: T, high: T) -> T:
    if not low <= value <= high:
        raise VDCError(f"{name} is {value!r}: give a value from {low} to {high}.")
    return value
