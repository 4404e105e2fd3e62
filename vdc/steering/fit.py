"""Fits the steering stage: the contexts, then their blend with the pixel-space stages."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ..config import TrainingConfig
from ..data.dataset import PairDataset
from ..data.splits import Split
from ..data.tiles import PairTile, compute_mse, filter_tiles
from ..progress import ProgressCallback
from ..stages.base import Stage
from ..stages.sequence import StageSequence
from .blend_fit import fit_blend
from .model import DiffusionModel
from .stage import ModelOrigin, SteeringStage, SteeringUse, decode_latent
from .training import SteeringRun, train_steering

BLENDING = "Blending"

type TrainingOutput = tuple[SteeringRun, list[Tensor]]  # with the decoded validation latents


@dataclass(frozen=True)
class TrainingModel:
    """A diffusion model that is loaded on demand."""

    origin: ModelOrigin
    # (function, tile side in px): loads the model with gradients, and returns function(model).
    run: Callable[[Callable[[DiffusionModel], TrainingOutput], int], TrainingOutput]


@dataclass(frozen=True)
class SteeringResult:
    stage: SteeringStage
    input_tiles: list[PairTile]
    result_tiles: list[PairTile]  # the same tiles, with the stage's result as each `before`
    run: SteeringRun
    steering_mse: float  # of the steering alone, on the validation split
    base_mse: float | None  # of the base stages alone; None if `config.finish` is off


def fit_steering_stage(
    model: TrainingModel,
    dataset: PairDataset,
    base_stages: Sequence[Stage],
    config: TrainingConfig,
    progress: ProgressCallback,
) -> SteeringResult:
    """The result's tiles are on the dataset's device, and the stage's own tensors on the CPU."""
    tiles = dataset.read_tiles(config.tile_px, config.max_tile_count)
    split, origin = dataset.resolve_split(Split.VALIDATION), model.origin
    input_tiles = _select_validation_tiles(tiles, split, dataset.resolve_split(Split.TEST))
    input_tiles = input_tiles[: config.validation_tile_count]
    device = tiles[0].before.device

    def train_and_decode(diffusion: DiffusionModel) -> TrainingOutput:
        run = train_steering(
            diffusion, tiles, input_tiles, split, origin.null.context, config, progress
        )
        return run, [decode_latent(diffusion.codec, x).to(device) for x in run.validation_latents]

    run, results = model.run(train_and_decode, max(max(tile.before.shape[2:]) for tile in tiles))
    stage = SteeringStage(origin, run.steering)
    steering_mse, base_mse = compute_mse(input_tiles, split, results), None
    if config.finish:
        base_tiles = dataset.transform_tiles(base_stages, input_tiles)
        base_mse = compute_mse(base_tiles, split)
        check_cancelled = partial(progress, BLENDING, 0, 1)
        blend, is_improvement = fit_blend(base_tiles, results, split, check_cancelled).value
        use: SteeringUse = "blended" if is_improvement else "unused"
        stage = SteeringStage(origin, run.steering, use, StageSequence(base_stages), blend)
        device_blend = copy.deepcopy(blend).to(device)
        results = list(map(device_blend, (tile.before for tile in base_tiles), results))
    result_tiles = [replace(tile, before=x) for tile, x in zip(input_tiles, results, strict=True)]
    return SteeringResult(stage, input_tiles, result_tiles, run, steering_mse, base_mse)


def _select_validation_tiles(
    tiles: list[PairTile], validation_split: Split, test_split: Split
) -> list[PairTile]:
    """Return one tile with test pixels, for the final evaluation, then the validation tiles."""
    test_tiles = filter_tiles(tiles, test_split)
    if not test_tiles:
        return tiles
    others = (tile for tile in filter_tiles(tiles, validation_split) if tile is not test_tiles[0])
    return [test_tiles[0], *others]
