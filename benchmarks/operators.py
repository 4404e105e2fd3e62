"""Counts the operator calls of the steering's training, which bound its speed on a fast GPU.

Runs inside the server.
"""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch.utils._python_dispatch import TorchDispatchMode

from devkit import samples
from vdc.config import PRESETS
from vdc.host.editing import ModelInputs, learn_from_images
from vdc.progress import ignore_progress

from .scaled import FULL_SCHEDULE, scale_preset

SIDE_PX = 128  # with micro-batches scaled equally, the count is that of 512 px


class _OperatorCounter(TorchDispatchMode):
    call_count = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.call_count += 1
        return function(*args, **kwargs or {})


def count_operator_calls(model: ModelPatcher, vae: VAE) -> int:
    pair = samples.create_pair("blur", "astronaut", SIDE_PX, SIDE_PX)
    before, after = (image.movedim(1, -1) for image in pair)
    overrides = scale_preset("standard", SIDE_PX, 1.0) | FULL_SCHEDULE
    overrides |= {"finish": False, "micro_batch_side_px": SIDE_PX}
    config = PRESETS["standard"].with_overrides(overrides)
    with _OperatorCounter() as counter:
        learn_from_images(
            ModelInputs(model, vae), [before], [after], None, config, 0, ignore_progress
        )
    return counter.call_count
