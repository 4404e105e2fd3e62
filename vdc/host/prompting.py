"""Prepares a prompt model and a grid for ComfyUI's stock samplers, and decodes the result."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ..errors import VAE_NAN_HINT, VDCError, require_finite
from ..incontext.boxes import compute_boxes, map_boxes_to_cell
from ..incontext.color_transfer import fit_color_transform
from ..incontext.grid import GridLayout, build_target_mask, split_cells
from ..incontext.model import PromptModel, PromptModelConfig, build_conditioning_grid
from ..incontext.model_file import load_prompt_model
from ..incontext.vit import compute_image_tokens, load_vit
from . import families, unet
from .denoiser import SIZE_CONDITIONING, Conditioning
from .images import ResizedMasks

MAX_CELL_SCALE = 1.5  # ratio between a cell's side and the trained side, in either direction
ENCODER_MEMORY_BYTES = 2 << 30


@dataclass(frozen=True)
class PromptPipeline:
    """The value of a prompt_model socket."""

    model: PromptModel
    vit: nn.Module


class SamplerInputs(NamedTuple):
    model: ModelPatcher
    positive: Conditioning
    negative: Conditioning
    latent: dict[str, Tensor]


def load_prompt_pipeline(model_path: Path, vit_path: Path) -> PromptPipeline:
    model = load_prompt_model(model_path)
    return PromptPipeline(model, load_vit(model.config.vit_config, model.config.vit_name, vit_path))


def encode_prompt(
    model: ModelPatcher,
    vae: comfy.sd.VAE,
    pipeline: PromptPipeline,
    layout: GridLayout,
    grids: Tensor,
    regions: Tensor | None,
) -> SamplerInputs:
    """`grids` is (batch, 3, *layout.size) in 0..1; `regions` has one mask, or one per example."""
    prompt_model, config = pipeline.model, pipeline.model.config
    _require_compatible(model, config, layout)
    families.require_vae(model, vae)
    layout.require_size(grids.shape[2], grids.shape[3], "grid")
    boxes = _compute_region_boxes(layout, regions)
    cells = split_cells(grids, layout.row_count)[:, :-1]
    if config.uses_color_transfer:
        cells = _transfer_colors(cells)
    # Cells are encoded separately, as in training: a VAE's normalization mixes their colors.
    latents = _encode_cells(cells, lambda images: vae.encode(images.movedim(1, -1)).float().cpu())
    latent_format = model.get_model_object("latent_format")
    latents = latent_format.process_in(require_finite(latents, "VAE encoding", VAE_NAN_HINT))
    conditioning = build_conditioning_grid(latents)
    contexts = _compute_contexts(pipeline, cells, boxes, model.load_device)

    model = comfy.sd.load_lora_for_models(model, None, prompt_model.lora, 1.0, 0.0)[0]
    sampling = unet.build_velocity_sampling(model, config.zero_terminal_snr)
    model.add_object_patch("model_sampling", sampling)
    residual = prompt_model.networks.input_projection(conditioning)
    patches = unet.build_grid_patches(model, residual, prompt_model.null.context, layout)
    for name, patch in patches.items():
        model.set_model_patch(patch, name)
    samples = latent_format.process_out(conditioning[:, : latents.shape[2]])
    extras: dict[str, Any] = SIZE_CONDITIONING | prompt_model.null.extras
    return SamplerInputs(
        model,
        [[contexts, extras]],
        [[prompt_model.networks.encoder.null_context.detach(), extras]],
        {"samples": samples, "noise_mask": build_target_mask(samples, layout.row_count)},
    )


def decode_target(vae: comfy.sd.VAE, layout: GridLayout, latents: Tensor) -> Tensor:
    """Decode the target cells of latent grids to (batch, 3, *layout.query_size) in 0..1."""
    scale = vae.spacial_compression_decode()
    layout.require_size(scale * latents.shape[-2], scale * latents.shape[-1], "samples, decoded,")
    cell_height, cell_width = layout.cell_size
    target = latents[..., -cell_height // scale :, -cell_width // scale :]
    require_finite(target, "sampling", "check the model and the sampler's cfg")
    images = require_finite(vae.decode(target), "VAE decoding", VAE_NAN_HINT)
    return layout.restore_query_frame(images.flatten(0, -4).movedim(-1, 1))


def _compute_contexts(
    pipeline: PromptPipeline, cells: Tensor, boxes: Tensor, device: torch.device
) -> Tensor:
    """Return (batch, tokens, context width) on the CPU, computed on `device`."""
    comfy.model_management.free_memory(ENCODER_MEMORY_BYTES * (device.type != "cpu"), device)
    # Copies, so that the device's memory is released on return.
    vit = copy.deepcopy(pipeline.vit).to(device)
    encoder = copy.deepcopy(pipeline.model.networks.encoder).to(device)
    tokens = _encode_cells(cells, lambda images: compute_image_tokens(vit, images.to(device)))
    return torch.cat([encoder(each, boxes.to(device)) for each in tokens.split(1)]).cpu()


def _transfer_colors(cells: Tensor) -> Tensor:
    """Apply each grid's color transform to its befores and query, in (batch, cells, 3, h, w)."""
    check_cancelled = comfy.model_management.throw_exception_if_processing_interrupted
    cells = cells.float().cpu()
    result = cells.clone()
    for index, grid in enumerate(cells):
        if index == 0 or not torch.equal(grid[:-1], cells[index - 1, :-1]):
            transform = fit_color_transform(grid[:-1:2], grid[1::2], check_cancelled)
        result[index, ::2] = transform(grid[::2])
    return result


def _encode_cells(cells: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `encode` to (batch, cells, 3, h, w). Examples shared with grid 0 are encoded once."""
    encoded: list[Tensor] = []
    for grid in cells:
        is_shared = encoded and torch.equal(grid[:-1], cells[0, :-1])
        examples = encoded[0][:-1] if is_shared else encode(grid[:-1])
        encoded.append(torch.cat([examples, encode(grid[-1:])]))
    return torch.stack(encoded)


def _require_compatible(model: ModelPatcher, config: PromptModelConfig, layout: GridLayout) -> None:
    base, family = config.base, families.get_family(model)
    is_same_network = (
        family == base.family
        and unet.describe_base_model(model, "model").layer_digest == base.layer_digest
    )
    if not is_same_network:
        raise VDCError(
            f"prompt_model was trained for {base.name} ({base.family}), and model is a "
            f"different {family} network: connect {base.name}, or a fine-tune of it."
        )
    area_ratio = math.prod(layout.cell_size) / config.cell_px**2
    if not MAX_CELL_SCALE**-2 <= area_ratio <= MAX_CELL_SCALE**2:
        raise VDCError(
            f"prompt_model was trained on cells of {config.cell_px} px, and the grid's are "
            f"{layout.cell_size[1]}x{layout.cell_size[0]}: connect it to the grid, "
            f"or set cell_size to {config.cell_px}."
        )


def _compute_region_boxes(layout: GridLayout, regions: Tensor | None) -> Tensor:
    """Return (1, examples * BOXES_PER_EXAMPLE, 4), in fractions of a cell's sides."""
    image_boxes = layout.image_boxes[:-1]
    templates = [torch.empty(0, box.height, box.width) for box in image_boxes]
    masks = None if regions is None else ResizedMasks([regions], templates, "example pairs")
    boxes = []
    for index, image_box in enumerate(image_boxes):
        mask = None if masks is None else masks[index]
        if mask is not None and (mask > 0.5).any():
            boxes.append(map_boxes_to_cell(compute_boxes(mask), image_box, layout.cell_size))
        else:
            boxes.append(compute_boxes(None))
    return torch.cat(boxes)[None]
