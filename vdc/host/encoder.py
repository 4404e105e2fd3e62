"""Finds the image encoder among ComfyUI's models, and loads it through its memory management."""

from functools import lru_cache
from pathlib import Path

import comfy.model_management
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher

from ..models.encoder import (
    ENCODER_FILE_NAME,
    EncoderProvider,
    FileVersion,
    ImageEncoder,
    read_encoder,
)
from .directories import IMAGE_ENCODERS

ENCODER_BYTE_COUNT = 88_249_960
ACTIVATION_BYTE_COUNT = 256 << 20


def find_encoder() -> EncoderProvider:
    """Look for the file by name, then by size, since it downloads as model.safetensors."""
    names = sorted(
        IMAGE_ENCODERS.list_names(), key=lambda name: Path(name).name != ENCODER_FILE_NAME
    )
    for name in names:
        path = Path(folder_paths.get_full_path(IMAGE_ENCODERS.name, name) or "")
        if path.is_file() and (
            path.name == ENCODER_FILE_NAME or path.stat().st_size == ENCODER_BYTE_COUNT
        ):
            return EncoderProvider(path, _load_managed)
    return EncoderProvider(IMAGE_ENCODERS.default_path / ENCODER_FILE_NAME, _load_managed)


def get_encoder_fingerprint() -> str:
    """Return a value for `fingerprint_inputs` that changes when the file is added or replaced."""
    encoder = find_encoder()
    return repr(encoder.get_version()) if encoder.is_available else ""


@lru_cache(maxsize=1)
def _create_patcher(version: FileVersion, device: torch.device) -> ModelPatcher:
    offload_device = comfy.model_management.text_encoder_offload_device()
    return ModelPatcher(read_encoder(version.path), device, offload_device)


def _load_managed(version: FileVersion, device: torch.device) -> ImageEncoder:
    with torch.inference_mode():  # as when ComfyUI later offloads it
        patcher = _create_patcher(version, device)
        # Its layers cannot cast weights on use, so it cannot be loaded in part.
        comfy.model_management.load_models_gpu(
            [patcher], ACTIVATION_BYTE_COUNT, force_full_load=True
        )
        encoder: ImageEncoder = patcher.model.to(device)  # --novram overrides force_full_load
    return encoder
