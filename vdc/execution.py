"""The device, models and progress callback that learning and applying run with."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from .errors import VDCError
from .models.encoder import ENCODER_FILE_NAME, NO_ENCODER, EncoderProvider
from .progress import ProgressCallback, ignore_progress
from .steering.model import DiffusionModel
from .steering.stage import SteeringStage

type Device = str | torch.device
# (stage, longer image side in px, function): loads the stage's model, and returns
# function(model, tile side in px).
type RunWithModel = Callable[[SteeringStage, int, Callable[[DiffusionModel, int], Tensor]], Tensor]


def raise_missing_model(stage: SteeringStage, *_: object) -> NoReturn:
    raise VDCError(
        f"This edit uses a diffusion model, which runs only in ComfyUI: connect one of the "
        f"{stage.origin.family} family to model and its VAE to vae, or set stages to "
        '"finish alone".'
    )


@dataclass(frozen=True)
class ExecutionContext:
    device: torch.device | None = None  # None: the device of the input images
    run_with_model: RunWithModel = raise_missing_model
    progress: ProgressCallback = ignore_progress
    tile_px: int | None = None  # None: the fastest for the device
    encoder: EncoderProvider = NO_ENCODER


def get_default_encoder_path() -> Path:
    """Return where the encoder is looked for outside ComfyUI. The file may be absent."""
    return Path.home() / ".cache" / "vdc" / ENCODER_FILE_NAME


def create_execution_context(
    device: Device | None = None,
    encoder_path: str | os.PathLike[str] | None = None,
    progress: ProgressCallback = ignore_progress,
    image: object = None,
) -> ExecutionContext:
    """Return the context outside ComfyUI.

    The default device is that of `image` if it is a tensor, and otherwise the accelerator, if any.
    """
    if device is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = image.device if isinstance(image, Tensor) else accelerator or "cpu"
    try:
        resolved = torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise VDCError(f"device is {device!r}, which is unavailable: give another.") from error
    if encoder_path is not None and not Path(encoder_path).is_file():
        raise VDCError(f"encoder is {encoder_path}, which is not a file: check the path.")
    encoder = EncoderProvider(Path(encoder_path or get_default_encoder_path()))
    return ExecutionContext(resolved, progress=progress, encoder=encoder)
