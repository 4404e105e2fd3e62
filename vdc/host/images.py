"""Validates ComfyUI's IMAGE and MASK tensors, and converts them to the pack's layout."""

from collections.abc import Sequence
from contextlib import suppress

import comfy.utils
import psutil
from torch import Tensor

from ..errors import VDCError, compute_finite_range
from ..ops.geometry import MAX_MEGAPIXELS

MAX_BATCH_MEGAPIXELS = 4096


def to_channels_first(images: Tensor) -> Tensor:
    """Return a CPU view of an IMAGE as (count, 3 or 4, height, width)."""
    if images.ndim != 4 or images.shape[-1] not in (1, 3, 4) or images.numel() == 0:
        raise VDCError(
            f"The image has shape {tuple(images.shape)}: connect a grey, RGB or RGBA image."
        )
    count, height, width, _ = images.shape
    if height * width > MAX_MEGAPIXELS * 1e6:
        raise VDCError(
            f"A {width}x{height} image is over the limit of {MAX_MEGAPIXELS} megapixels: "
            "scale it down or cut it up."
        )
    if count * height * width > MAX_BATCH_MEGAPIXELS * 1e6:
        raise VDCError(
            f"{count} images of {width}x{height} are over the limit of {MAX_BATCH_MEGAPIXELS} "
            "megapixels in one batch: send fewer at a time."
        )
    images = images.cpu().movedim(-1, 1)
    return images.expand(-1, 3, -1, -1) if images.shape[1] == 1 else images


def split_batches(batches: Sequence[Tensor]) -> list[Tensor]:
    return [image for batch in batches for image in to_channels_first(batch).split(1)]


def require_memory(byte_count: int, operation: str, remediation_hint: str) -> None:
    """Raise if `byte_count` exceeds the free memory and swap, before the allocator fails."""
    free_byte_count = psutil.virtual_memory().available
    with suppress(RuntimeError, OSError):  # Windows, with its performance counters disabled
        free_byte_count += psutil.swap_memory().free
    if byte_count > free_byte_count:
        raise VDCError(
            f"{operation} needs {byte_count / 2**30:.1f} GiB of memory, and "
            f"{free_byte_count / 2**30:.1f} GiB is free: {remediation_hint}."
        )


class ResizedMasks(Sequence[Tensor]):
    """One (height, width) mask for each image, resized to it on access."""

    def __init__(self, batches: Sequence[Tensor], images: Sequence[Tensor], item_name: str) -> None:
        self._masks = [mask for batch in batches for mask in batch.reshape(-1, *batch.shape[-2:])]
        self._sizes = [image.shape[-2:] for image in images]
        if len(self._masks) not in (1, len(images)):
            raise VDCError(
                f"There are {len(self._masks)} masks for {len(images)} {item_name}: "
                "give one mask, or one each."
            )
        for batch in batches:
            compute_finite_range(batch, "the mask")

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        size, mask = self._sizes[index], self._masks[index % len(self._masks)]
        resized: Tensor = comfy.utils.reshape_mask(mask.cpu().float(), (1, 1, *size))
        return resized[0, 0].clamp(0, 1)
