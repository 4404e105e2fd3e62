"""Functions and constants that several test files share."""

import pytest
import torch

from devkit import paths
from vdc.apply import apply_to_batch
from vdc.config import TrainingConfig
from vdc.data.loading import build_dataset
from vdc.execution import ExecutionContext
from vdc.learn import learn_from_dataset
from vdc.ops.conversion import from_pil, to_pil
from vdc.planning import ApplyOptions
from vdc.progress import ignore_progress

FAMILIES = [
    *("sd1", "sd2", "sdxl", "sdxl-v", "sd3", "flux", "lumina2", "z-image", "qwen"),
    pytest.param(
        "flux2",
        marks=pytest.mark.skipif(
            "class Flux2"
            not in (paths.get_host_directory() / "comfy" / "supported_models.py").read_text(
                "utf-8"
            ),
            reason="this ComfyUI has no Flux.2",
        ),
    ),
]

# A steering whose loss is only the distance to the after, so that tests can assert a decrease.
# It has no shift, so only its contexts can lower that loss.
CONTEXT_ONLY_CONFIG = {"texture_weight": 0.0, "color_weight": 0.0, "uses_mean_shift": False}
LATENT_LOSS_CONFIG = CONTEXT_ONLY_CONFIG | {
    "path_depth": 0.4,
    "inversion_refinements": 0,
    "augmentation": "none",
    "finish": False,
}


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def quantize_image(image):
    """Round to 8 bits."""
    return from_pil(to_pil(image))


@torch.no_grad()
def learn_pixel_edit(befores, afters, masks=None, steps=20):
    """Learn the pixel-space stages, from one pair or from lists."""
    sides = (side if isinstance(side, list) else [side] for side in (befores, afters))
    return learn_from_dataset(
        build_dataset(*sides, ignore_progress, masks),
        TrainingConfig(finish_steps=steps),
        ExecutionContext(),
        None,
        "",
    )


@torch.no_grad()
def apply_pixel_edit(edit, images, masks=None, tile=None, **options):
    return apply_to_batch(
        edit, images, masks, ApplyOptions(**options), ExecutionContext(tile_px=tile)
    )


def get_stage_kinds(edit):
    return [stage.kind for stage in edit.list_stages()]
