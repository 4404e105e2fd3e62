"""The images that matching moves others toward: the example's befores, or a reference frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ...errors import LimitExceededError, VDCError, compute_finite_range
from ...models.encoder import EncoderProvider
from ...ops.geometry import downsample_image
from .patches import PatchGrid, PatchSet

MAX_TARGET_IMAGES = 4  # each costs one pass of the encoder while learning


@dataclass(frozen=True)
class MatchTarget:
    """On the CPU."""

    encoder_sha256: str
    patch_sets: tuple[PatchSet, ...]  # one for each image

    @classmethod
    def from_images(cls, images: Sequence[Tensor], encoder: EncoderProvider) -> Self | None:
        """Describe each (1, 3, height, width) on its device. Return None without the encoder."""
        if not encoder.is_available:
            return None
        grids = (PatchGrid.from_image(image, encoder) for image in images)
        return cls(encoder.get_sha256(), tuple(x.discard_positions().to("cpu") for x in grids))

    @classmethod
    def from_stored(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        image_count = settings["images"]
        if image_count > MAX_TARGET_IMAGES:
            raise LimitExceededError(f"patches of {image_count} images", MAX_TARGET_IMAGES)
        patch_sets = tuple(
            PatchSet.from_stored(tensors[f"{index}.descriptors"], tensors[f"{index}.stops"])
            for index in range(image_count)
        )
        return cls(str(settings["encoder"]), patch_sets)

    def get_stored_settings(self) -> dict[str, Any]:
        return {"encoder": self.encoder_sha256, "images": len(self.patch_sets)}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{key}": tensor
            for index, patches in enumerate(self.patch_sets)
            for key, tensor in (("descriptors", patches.descriptors), ("stops", patches.stops))
        }

    def is_compatible(self, encoder: EncoderProvider) -> bool:
        return encoder.is_available and encoder.get_sha256() == self.encoder_sha256

    def load_patch_sets(self, encoder: EncoderProvider, device: torch.device) -> list[PatchSet]:
        """Return none unless `encoder` made them."""
        return [each.to(device) for each in self.patch_sets] if self.is_compatible(encoder) else []


def prepare_reference(images: Tensor) -> Tensor:
    """Return the user's reference, (1, 3 or 4, height, width), as a small RGB image on the CPU."""
    if len(images) != 1:
        raise VDCError(f"reference has {len(images)} images: give one.")
    compute_finite_range(images, "reference")
    return downsample_image(images[:, :3].detach()).cpu()
