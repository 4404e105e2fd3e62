"""Learning and applying, with ComfyUI's device and, if the user connected one, its model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import comfy.model_management
import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import Tensor

from ..apply import RegionBuffers, apply_to_batch
from ..config import TrainingConfig
from ..edit import Edit
from ..errors import VDCError
from ..execution import ExecutionContext, raise_missing_model
from ..learn import LearnResult, learn_from_pairs
from ..ops.geometry import round_up
from ..planning import ApplyOptions, list_active_steering, plan_passes
from ..progress import ProgressCallback
from ..reporting.warnings import UNUSED_REGION_WARNING, list_batch_warnings
from ..steering.fit import TrainingModel
from ..steering.model import DiffusionModel
from ..steering.sampling import compute_noise_levels
from ..steering.stage import MIN_MODEL_SIDE_PX, SteeringStage
from . import families
from .denoiser import require_plain_guidance
from .encoder import find_encoder
from .fingerprint import compute_model_fingerprint
from .images import ResizedMasks, require_memory, split_batches, to_channels_first
from .session import run_with_model
from .trainable import require_trainable

PIXEL_STAGE_BYTE_COUNT = 1 << 30  # of free device memory


@dataclass(frozen=True)
class ModelInputs:
    """A node's model inputs. Each is None if it is unconnected, or absent from the checkpoint."""

    model: ModelPatcher | None = None
    vae: VAE | None = None
    clip: CLIP | None = None

    def create_execution_context(self, progress: ProgressCallback) -> ExecutionContext:
        device = comfy.model_management.get_torch_device()
        if device.type != "cpu":
            comfy.model_management.free_memory(PIXEL_STAGE_BYTE_COUNT, device)
        return ExecutionContext(device, self._run_with_model, progress, encoder=find_encoder())

    def require_compatible_model(self, edit: Edit, options: ApplyOptions) -> None:
        """Raise, before any computation, if the model that `edit` needs is missing or different."""
        for stage in list_active_steering(edit, options):
            if self.model is None:
                raise_missing_model(stage)
            families.require_origin(self.model, stage.origin)
            families.require_vae(self.model, self.vae)

    def compute_fingerprint(self, edit: Edit, options: ApplyOptions) -> str:
        """Identify the model, its LoRAs and the VAE. Empty if `edit` does not use them."""
        if not list_active_steering(edit, options):
            return ""
        return compute_model_fingerprint(self.model, self.vae)

    def _run_with_model(
        self,
        stage: SteeringStage,
        longer_side_px: int,
        function: Callable[[DiffusionModel, int], Tensor],
    ) -> Tensor:
        tile_px = families.get_tile_px(self.model)
        null, levels = stage.origin.null, stage.steering.levels
        side_px = min(tile_px, round_up(max(longer_side_px, MIN_MODEL_SIDE_PX)))
        return run_with_model(
            self.model, self.vae, null, levels, lambda model: function(model, tile_px), side_px
        )

    def create_training_model(self, config: TrainingConfig) -> TrainingModel | None:
        if self.model is None:
            if self.vae is not None or self.clip is not None or not config.finish:
                raise VDCError(
                    "The steering needs a diffusion model: connect one to model. To learn "
                    "without one, disconnect clip and vae, and leave the settings' finish on."
                )
            return None
        families.require_vae(self.model, self.vae)
        require_trainable(self.model)
        require_plain_guidance(self.model.model_options)
        origin = families.build_origin(self.model, self.clip)
        levels = compute_noise_levels(config.path_depth, config.steps)
        window_px = config.pixel_window_px * config.pixel_loss
        return TrainingModel(
            origin,
            lambda function, side_px: run_with_model(
                self.model,
                self.vae,
                origin.null,
                levels,
                function,
                side_px,
                min(window_px, side_px),
            ),
        )


def learn_from_images(
    model_inputs: ModelInputs,
    befores: Sequence[Tensor],
    afters: Sequence[Tensor],
    masks: Sequence[Tensor] | None,
    config: TrainingConfig,
    seed: int,
    progress: ProgressCallback,
    settings: str = "",
    regions: Sequence[Tensor] | None = None,
) -> LearnResult:
    befores, afters = split_batches(befores), split_batches(afters)
    training_model = model_inputs.create_training_model(config)
    masks, regions = (ResizedMasks(x, befores, "pairs") if x else None for x in (masks, regions))
    execution = model_inputs.create_execution_context(progress)
    return learn_from_pairs(
        befores, afters, masks, config, execution, training_model, settings, seed, regions
    )


def apply_to_images(
    model_inputs: ModelInputs,
    edit: Edit,
    options: ApplyOptions,
    images: Tensor,
    mask: Tensor | None,
    progress: ProgressCallback,
    region: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[str]]:
    """Return the edited IMAGE, the MASK of the edit's regions, and warnings for the user."""
    inputs = to_channels_first(images)
    masks, regions = (
        None if x is None else ResizedMasks([x], inputs.unbind(), "images") for x in (mask, region)
    )
    model_inputs.require_compatible_model(edit, options)
    (count, _, height, width), copy_count = inputs.shape, min(2, len(plan_passes(edit, options)))
    byte_count = copy_count * inputs.numel() * inputs.element_size()
    remediation_hint = "send fewer frames at a time, or use Edit Folder"
    require_memory(byte_count, f"Editing {count} images of {width}x{height}", remediation_hint)
    # Unlike torch.zeros, this takes no memory until it is written.
    found = torch.from_numpy(np.zeros((count, height, width), np.float32))
    execution = model_inputs.create_execution_context(progress)
    results = apply_to_batch(edit, inputs, masks, options, execution, RegionBuffers(regions, found))
    warnings = list_batch_warnings(edit, inputs, masks, options, execution.encoder)
    if region is not None and not edit.list_region_stages():
        warnings.append(UNUSED_REGION_WARNING)
    return results.movedim(1, -1), found, warnings
