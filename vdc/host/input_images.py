"""Reads the image that an upload widget names, and the mask that was painted on it."""

from pathlib import Path

import folder_paths
import torch
from torch import Tensor

from ..errors import VDCError
from ..image_io import read_image
from ..image_io.listing import has_image_suffix, list_files
from ..serialization.file_names import split_relative_path
from .images import require_memory

MASK_EDITOR_PREFIX = "clipspace-"  # of the files in which the mask editor stores a mask as alpha
MAX_BYTES_PER_PIXEL = 16  # float32 RGBA


def list_input_images() -> list[str]:
    paths = list_files(Path(folder_paths.get_input_directory()))
    return [path.name for path in paths if has_image_suffix(path)]


def resolve_input_image(name: str) -> Path:
    """`name` is relative to the input directory, unless it ends in an annotation such as [temp]."""
    relative_name, directory = folder_paths.annotated_filepath(name)
    remediation_hint = "an image that you upload with the node's button"
    parts = split_relative_path(relative_name, f"The image {name!r}", remediation_hint)
    path = Path(directory or folder_paths.get_input_directory(), *parts)
    if not path.is_file():
        raise VDCError(f"There is no image named {name!r}: use {remediation_hint}.")
    return path


def load_image(path: Path, remediation_hint: str) -> Tensor:
    """Return an IMAGE: (1, height, width, 3 | 4) sRGB in 0..1."""
    image = read_image(path)
    height, width = image.size
    require_memory(MAX_BYTES_PER_PIXEL * height * width, f"Reading {path.name}", remediation_hint)
    return image.to_pixels().clamp_(0, 1).movedim(1, -1)


def load_image_and_mask(path: Path) -> tuple[Tensor, Tensor]:
    """Return an IMAGE, and a MASK that is 1 in the painted area, or everywhere if there is none."""
    image = load_image(path, "scale the image down")
    if path.name.startswith(MASK_EDITOR_PREFIX) and image.shape[-1] == 4:
        image, mask = image[..., :3], 1 - image[..., 3]
        if mask.any():
            return image, mask
    return image, torch.ones(image.shape[:3])
