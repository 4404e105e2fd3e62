"""Stops the pack's work at a chosen stage, and inspects what importing it does."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import comfy.model_management
import torch

from vdc.config import TrainingConfig
from vdc.data.loading import build_dataset
from vdc.host.editing import ModelInputs, apply_to_images, learn_from_images
from vdc.planning import ApplyOptions
from vdc.progress import ignore_progress
from vdc.steering.fit import fit_steering_stage


def learn_and_apply(model, vae, before, after, stop_at=None, fault=None, finish=False):
    def interrupt_at_stage(stage, *_):
        if stage == stop_at and fault == "memory":
            raise torch.OutOfMemoryError("out of memory")
        if stage == stop_at:
            comfy.model_management.interrupt_current_processing()
            comfy.model_management.throw_exception_if_processing_interrupted()

    config = TrainingConfig(
        steps=2, iterations=1, crop_px=64, augmentation="none", finish_steps=1, finish=finish
    )
    model_inputs = ModelInputs(model, vae)
    edit = learn_from_images(
        model_inputs, [before], [after], None, config, 0, interrupt_at_stage
    ).edit
    return apply_to_images(
        model_inputs, edit, ApplyOptions(stages="steering alone"), before, None, interrupt_at_stage
    )[0]


def create_broadcast_image(shape):
    """An IMAGE that takes no memory."""
    return torch.zeros(3).expand(*shape, 3)


def list_attributes_changed_by_import():
    from benchmarks.speed import time_import

    def snapshot_attributes():
        modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "comfy"]
        classes = [
            value
            for module in modules
            for value in vars(module).values()
            if type(value) is type and value.__module__ == module.__name__
        ]
        return {(str(o), name): id(v) for o in modules + classes for name, v in vars(o).items()}

    before = snapshot_attributes()
    time_import()
    return [key for key, value in snapshot_attributes().items() if before.get(key) != value]


def apply_with_little_memory(edit, images):
    """On a Windows machine with 1 GiB free, whose performance counters are disabled."""
    memory = SimpleNamespace(available=1 << 30)
    with (
        patch("psutil.virtual_memory", lambda: memory),
        patch("psutil.swap_memory", side_effect=RuntimeError("PdhAddEnglishCounterW failed")),
    ):
        return apply_to_images(ModelInputs(), edit, ApplyOptions(), images, None, ignore_progress)


def count_loaded_copies_after_learning(model, vae, before, after):
    """Count loaded copies of the static delegate. Dynamic VRAM is stubbed, as it needs a GPU."""
    management, static, dynamic = comfy.model_management, model.clone(), model.clone()
    dynamic.is_dynamic, dynamic.get_non_dynamic_delegate = lambda: True, lambda: static
    dynamic.cached_patcher_init = object()
    # ComfyUI 0.3.75 has neither dynamic VRAM nor this function.
    unload = getattr(
        management, "unload_model_and_clones", lambda _: management.unload_all_models()
    )
    config = TrainingConfig(steps=2, iterations=1, crop_px=64, augmentation="none", finish=False)
    dataset = build_dataset([before.movedim(-1, 1)], [after.movedim(-1, 1)], ignore_progress)
    with patch.object(management, "unload_model_and_clones", unload, create=True):
        fit_steering_stage(
            ModelInputs(dynamic, vae).create_training_model(config),
            dataset,
            [],
            config,
            ignore_progress,
        )
    return sum(loaded.model is model.model for loaded in management.loaded_models())
