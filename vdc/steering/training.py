"""VDC's Algorithm 1: optimizes the context of every step through the whole sampling path."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import TrainingConfig
from ..data.augmentation import (
    GEOMETRIC_AUGMENTATIONS,
    PAPER_AUGMENTATIONS,
    AugmentationName,
    CropBatch,
    sample_crops,
)
from ..data.splits import Split
from ..data.tiles import PairTile
from ..errors import MODEL_NAN_HINT, require_finite
from ..ops.geometry import LATENT_GRID_PX
from ..progress import ProgressCallback
from ..selection.augmentations import select_augmentations
from .contexts import Steering
from .encoded_crops import EncodedCrops, concatenate_crops, encode_crops
from .generators import ContextGenerator
from .linear_decoder import LinearDecoder
from .loss import SteeringLoss
from .model import DiffusionModel
from .sampling import compute_noise_levels

ENCODING, TRAINING = "Encoding the example", "Learning the steering"
CANDIDATE_AUGMENTATIONS = (*GEOMETRIC_AUGMENTATIONS, "transplant", "jitter")
MAX_TRANSLATION_FRACTION = 0.1  # of a crop's side, as in the paper
DIVERGENCE_HINT = f"lower the learning rate in Visual Condition Settings, or {MODEL_NAN_HINT}"


@dataclass(frozen=True)
class SteeringRun:
    steering: Steering  # with the lowest validation loss, on the CPU
    validation_latents: list[Tensor]  # its result on each validation tile
    augmentations: tuple[AugmentationName, ...]
    crop_px: int
    iteration_count: int  # completed


def train_steering(
    diffusion: DiffusionModel,
    tiles: Sequence[PairTile],
    validation_tiles: Sequence[PairTile],
    split: Split,
    null_context: Tensor,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> SteeringRun:
    """Train on the TRAIN pixels of `tiles`, and validate on `split` of `validation_tiles`."""
    if not config.validation_count:
        tiles = [tile.merge_into_train(*Split) for tile in tiles]
    generator = ContextGenerator(
        config.generator, config.steps, null_context, config.starts_from_null, config.text_context
    ).to(diffusion.device)
    levels = compute_noise_levels(config.path_depth, config.steps)
    initial = Steering(
        generator().detach(), levels, config.scale, False, config.inversion_refinements
    )
    if config.verifies_crop_gradient and not _is_crop_gradient_valid(
        diffusion, tiles[0], initial, config
    ):
        config = _switch_to_whole_tiles(config)
    augmentations = _resolve_augmentations(tiles, split, config)
    crops = _encode_training_crops(diffusion, tiles, augmentations, initial, config, progress)
    if config.uses_mean_shift:
        initial = replace(initial, shift=crops.compute_mean_shift())
    loss = SteeringLoss(config)
    if config.color_weight:
        loss = SteeringLoss(config, LinearDecoder.from_samples(crops.target, crops.target_pixels))
    validation_crops = [
        encode_crops(
            diffusion, CropBatch(tile.before, tile.after, tile.get_split_weight(split)), initial
        )
        for tile in validation_tiles
    ]

    validation_interval = math.ceil(config.iterations / max(config.validation_count, 1))
    best_loss, best_steering, best_latents, stale_count = math.inf, initial, list[Tensor](), 0
    updates = _iterate_updates(diffusion, generator, initial, crops, loss)
    for iteration, (steering, latent) in enumerate(updates, 1):
        progress(TRAINING, iteration, config.iterations, diffusion.codec.render_preview(latent))
        if iteration % validation_interval and iteration < config.iterations:
            continue
        latents = [each.sample_steered(diffusion, steering) for each in validation_crops]
        losses = torch.stack(list(map(loss.compute_latent_terms, validation_crops, latents)))
        validation_loss = require_finite(losses, "learning", DIVERGENCE_HINT).sum().item()
        stale_count += 1
        if validation_loss < best_loss:
            best_loss, best_steering, best_latents = validation_loss, steering, latents
            stale_count = 0
        if stale_count >= config.max_stale_validations:
            break
    best_steering = best_steering.to_device(torch.device("cpu"))
    return SteeringRun(best_steering, best_latents, augmentations, config.crop_px, iteration)


def compute_learning_rate(config: TrainingConfig, iteration: int) -> float:
    """Return the rate of `iteration`, counted from 1: a quadratic warmup, then a cosine decay."""
    warmup_count, final_fraction = config.warmup_iterations, config.final_rate_fraction
    if iteration < warmup_count:
        return config.learning_rate * (iteration / warmup_count) ** 2
    phase = (iteration - warmup_count) / (config.iterations + 1 - warmup_count)
    decay = (1 + math.cos(math.pi * phase)) / 2
    return config.learning_rate * (final_fraction + (1 - final_fraction) * decay)


def _iterate_updates(
    diffusion: DiffusionModel,
    generator: ContextGenerator,
    steering: Steering,
    crops: EncodedCrops,
    loss: SteeringLoss,
) -> Iterator[tuple[Steering, Tensor]]:
    """Yield the steering and one edited latent after each update, which synchronizes once."""
    config, crop_count = loss.config, len(crops.target)
    optimizer = torch.optim.Adam(generator.parameters())
    epoch_count = math.ceil(config.iterations * config.batch / crop_count)
    order = torch.cat([torch.randperm(crop_count) for _ in range(epoch_count)])
    batches = order.to(diffusion.device).split(config.batch)[: config.iterations]
    micro_batch_size = _get_micro_batch_size(config, *crops.target_pixels.shape[2:])
    for iteration, batch in enumerate(batches, 1):
        gradient, loss_sum = torch.zeros_like(steering.contexts), crops.target.new_zeros(())
        for indices in batch.split(micro_batch_size):
            micro_batch = crops.select_samples(indices)
            micro_gradient, value, latent = _compute_gradient(
                diffusion, steering, micro_batch, loss
            )
            gradient += micro_gradient * len(indices) / len(batch)
            loss_sum += value
        require_finite(gradient.sum() + loss_sum, "learning", DIVERGENCE_HINT)
        optimizer.zero_grad()
        with torch.enable_grad():
            generator().backward(gradient)
        optimizer.param_groups[0]["lr"] = compute_learning_rate(config, iteration)
        optimizer.step()
        steering = replace(steering, contexts=generator().detach())
        yield steering, latent[:1]


def _compute_gradient(
    diffusion: DiffusionModel, steering: Steering, crops: EncodedCrops, loss: SteeringLoss
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient with respect to the contexts, the scalar loss and the edited latents."""
    with torch.enable_grad():
        contexts = steering.contexts.detach().requires_grad_()
        latent = crops.sample_steered(diffusion, replace(steering, contexts=contexts))
        total = loss.compute_total(diffusion.codec, crops, latent)
        (gradient,) = torch.autograd.grad(total, contexts)
    return gradient, total.detach(), latent.detach()


def _get_micro_batch_size(config: TrainingConfig, height: int, width: int) -> int:
    return max(1, config.micro_batch_side_px**2 // (height * width))


def _resolve_augmentations(
    tiles: Sequence[PairTile], split: Split, config: TrainingConfig
) -> tuple[AugmentationName, ...]:
    if config.augmentation == "checked":
        return select_augmentations(
            tiles, split, CANDIDATE_AUGMENTATIONS, config.selection.augmentation
        )
    return PAPER_AUGMENTATIONS if config.augmentation == "paper" else ()


def _encode_training_crops(
    diffusion: DiffusionModel,
    tiles: Sequence[PairTile],
    augmentations: tuple[AugmentationName, ...],
    steering: Steering,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> EncodedCrops:
    height, width = (
        min(config.crop_px, max(tile.before.shape[axis] for tile in tiles)) for axis in (2, 3)
    )
    crop_count = min(config.crop_count, config.iterations * config.batch)
    translation = 0.0 if config.augmentation == "none" else MAX_TRANSLATION_FRACTION
    micro_batch_size = _get_micro_batch_size(config, height, width)
    batch_size = 2 * micro_batch_size  # inversion has one branch, where a steered step has two
    batches = []
    for start in range(0, crop_count, batch_size):
        count = min(batch_size, crop_count - start)
        crops = sample_crops(tiles, count, (height, width), augmentations, translation)
        batches.append(encode_crops(diffusion, crops, steering, micro_batch_size))
        progress(ENCODING, start + count, crop_count, crops.before[:1])
    return concatenate_crops(batches)


def _is_crop_gradient_valid(
    diffusion: DiffusionModel, tile: PairTile, steering: Steering, config: TrainingConfig
) -> bool:
    """Return whether the gradient on the quadrants of `tile` agrees with that on the whole tile."""
    height, width = (
        side // (2 * LATENT_GRID_PX) * LATENT_GRID_PX for side in tile.before.shape[2:]
    )
    if 2 * max(height, width) <= config.crop_px:
        return True

    def split_quadrants(image: Tensor) -> Tensor:
        return torch.cat([quadrant for half in image.chunk(2, 2) for quadrant in half.chunk(2, 3)])

    def compute_flat_gradient(crops: CropBatch) -> Tensor:
        encoded = encode_crops(diffusion, crops, steering, len(crops.before))
        loss = SteeringLoss(replace(config, pixel_loss=False))
        return _compute_gradient(diffusion, steering, encoded, loss)[0].flatten()

    images = (tile.before, tile.after, tile.train_weight)
    whole = CropBatch(*(image[..., : 2 * height, : 2 * width] for image in images))
    quadrants = CropBatch(*map(split_quadrants, whole))
    whole_gradient, quadrant_gradient = map(compute_flat_gradient, (whole, quadrants))
    cosine = F.cosine_similarity(whole_gradient, quadrant_gradient, dim=0, eps=1e-20)
    return bool(cosine >= config.min_crop_gradient_cosine)


def _switch_to_whole_tiles(config: TrainingConfig) -> TrainingConfig:
    """Return a configuration with the same pixel count, and so cost, in tile-sized crops."""
    area_ratio = (config.tile_px / config.crop_px) ** 2
    batch = math.ceil(config.batch / area_ratio)
    return replace(
        config,
        crop_px=config.tile_px,
        batch=batch,
        crop_count=math.ceil(config.crop_count / area_ratio),
        iterations=math.ceil(config.iterations * config.batch / area_ratio / batch),
    )
