"""Conditions saved by the VDC authors' code, which hold the contexts and nothing else."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..edit import Edit
from ..errors import VDCError
from ..steering.contexts import Steering
from ..steering.sampling import compute_noise_levels
from ..steering.stage import MAX_STEPS, ModelOrigin, NullPrompt, SteeringStage
from .condition import CONDITION_FORMAT

SUFFIX = ".npy"
CONTEXT_SHAPE = (77, 768)
FAMILY = "SD 1.x"
STEPS_IN_ALL = 100  # their path is the last few of this many
SCALE = 7.0


def load_contexts(path: Path) -> Tensor:
    CONDITION_FORMAT.require_size_within_limit(path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # refuses pickles, and reads no data yet
    except Exception as error:  # numpy's header parser lets tokenizer and syntax errors through
        raise CONDITION_FORMAT.build_damage_error(path) from error
    if (
        array.shape[1:] != CONTEXT_SHAPE
        or not 1 < len(array) <= MAX_STEPS
        or array.dtype.kind != "f"
    ):
        raise VDCError(
            f"{path.name} holds {array.dtype} of shape {array.shape}: choose a VDC condition, "
            f"which holds floats of shape (steps, 77, 768), with 2 to {MAX_STEPS} steps."
        )
    contexts = torch.from_numpy(np.array(array, dtype=np.float32, order="C"))
    if not contexts.isfinite().all():
        raise CONDITION_FORMAT.build_damage_error(path)
    return contexts


def build_edit(contexts: Tensor, null: NullPrompt) -> Edit:
    if null.context.shape != contexts.shape[1:]:
        raise VDCError(f"A .npy condition is for {FAMILY}: connect that family's CLIP.")
    levels = compute_noise_levels(len(contexts) / STEPS_IN_ALL, len(contexts))
    steered = SteeringStage(ModelOrigin(FAMILY, null), Steering(contexts, levels, SCALE, True))
    return Edit((steered,), describe_contexts(contexts))


def describe_contexts(contexts: Tensor) -> str:
    return f"A steering of {len(contexts)} steps for {FAMILY}, with no finish."
