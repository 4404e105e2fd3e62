"""Converts the Python API's image arguments to tensors. Files are decoded on access."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import VDCError
from ..image_io import read_pixels
from ..ops.geometry import resize_image
from .loading import LazySequence

type PathLike = str | os.PathLike[str]
type InMemoryImage = Tensor | Image.Image
type ImageSource = PathLike | InMemoryImage | Sequence[PathLike | InMemoryImage]


def list_images(source: ImageSource, name: str) -> Sequence[Tensor]:
    """Return the images of the parameter `name`, each as (1, 3 or 4, height, width)."""
    items = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    loaders = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            loaders.append(partial(read_pixels, Path(item)))
        else:
            loaders += [partial(Tensor.detach, x) for x in to_batch(item, name).split(1)]
    return LazySequence(loaders)


def list_masks(
    source: ImageSource | None,
    image_count: int,
    size: Sequence[int] | None = None,
    name: str = "mask",
) -> Sequence[Tensor] | None:
    """Return a (height, width) mask of `size` for each image, from one mask or one each."""
    if source is None:
        return None
    if isinstance(source, Tensor) and source.ndim in (2, 3):
        source = source.reshape(-1, 1, *source.shape[-2:]).float()
    masks = list_images(source, name)
    if len(masks) not in (1, image_count):
        raise VDCError(
            f"{name} has {len(masks)} masks for {image_count} images: give 1, or 1 each."
        )

    def load_mask(index: int) -> Tensor:
        mask = masks[index % len(masks)][:, :3].mean(1, keepdim=True)
        return resize_image(mask, *(size or mask.shape[2:]))[0, 0].clamp(0, 1)

    return LazySequence([partial(load_mask, index) for index in range(image_count)])


def to_batch(image: InMemoryImage, name: str) -> Tensor:
    """Return the parameter `name` as floating-point (count, 3 or 4, height, width)."""
    if isinstance(image, Image.Image):
        image = _convert_pillow_image(image)
    if not isinstance(image, Tensor):
        raise VDCError(f"{name} is a {type(image).__name__}: give a path, tensor or Pillow image.")
    batch = image[None] if image.ndim == 3 else image
    is_supported = batch.is_floating_point() or batch.dtype == torch.uint8
    if batch.ndim != 4 or batch.shape[1] not in (1, 3, 4) or not batch.numel() or not is_supported:
        raise VDCError(
            f"{name} is {image.dtype} of shape {tuple(image.shape)}: give floats in 0..1 or uint8, "
            "of shape (channels, height, width) or (count, channels, height, width), with 1, 3 or "
            "4 channels."
        )
    batch = batch / 255 if batch.dtype == torch.uint8 else batch
    return batch.expand(-1, 3, -1, -1) if batch.shape[1] == 1 else batch


def _convert_pillow_image(image: Image.Image) -> Tensor:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it at 255
        return torch.from_numpy(np.array(image, np.float32))[None] / 65535
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return torch.from_numpy(np.array(image.convert(mode))).movedim(-1, 0)
