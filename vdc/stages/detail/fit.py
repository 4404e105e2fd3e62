"""Fits a detail network: conditions the pretrained model on the example, and fine-tunes it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ...data.augmentation import AugmentationName, CropBatch, sample_crops
from ...data.tiles import PairTile
from ...errors import require_finite
from ...models.detail_hypernetwork import DetailHypernetwork
from ...models.detail_network import DetailNetwork
from ...ops.geometry import trim_border
from ...ops.metrics import compute_weighted_mean
from ...ops.muon import Muon
from .stage import disable_tf32

WEIGHTS_PATH = Path(__file__).parents[2] / "models" / "detail.safetensors"
CROP_PX = 64
MAX_CROP_SHIFT = 0.15  # beyond a tile's edge, as a fraction of CROP_PX
LOSS_BORDER_PX = 3  # excluded from the loss, since the network lacks context there
LOSS_EPSILON = 1e-5
BATCH_SIZE = 6
BATCHES_PER_SAMPLING = 16
WARMUP_STEPS = 5
ADAM_RATE_FRACTION = 0.25


class TuningSchedule(NamedTuple):
    step_count: int
    learning_rate: float  # the peak, between a linear warmup and a linear decay
    augmentations: tuple[AugmentationName, ...] = ()


def load_pretrained(device: torch.device | None = None) -> DetailHypernetwork:
    model = DetailHypernetwork()
    model.load_state_dict(safetensors.torch.load(WEIGHTS_PATH.read_bytes()))
    return model.to(memory_format=torch.channels_last).to(device)


def condition_network(
    model: DetailHypernetwork, examples: Sequence[tuple[Tensor, Tensor, Tensor]]
) -> DetailNetwork:
    """Predict a network from (before, after, weight) triples, each (1, channels, height, width)."""
    features = []
    for before, after, weight in examples:
        after = after.where(weight > 0, before)  # the encoder's receptive field ignores weights
        with disable_tf32():
            features.append(model.encode_pairs(before.clamp(0, 1), after.clamp(0, 1), weight)[0])
    weights = torch.stack([weight.sum() for _, _, weight in examples])
    return model.build_network(weights @ torch.stack(features) / weights.sum())


def fine_tune_network(
    initial: DetailNetwork,
    tiles: Sequence[PairTile],
    schedule: TuningSchedule,
    report_step: Callable[[int], None],
) -> DetailNetwork:
    """Return a copy of `initial`, trained on the train split of `tiles`. Synchronizes once."""
    network = copy.deepcopy(initial)
    kernels: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in network.parameters():
        is_hidden_kernel = parameter.ndim > 1 and parameter is not network.output_conv.weight
        (kernels if is_hidden_kernel else others).append(parameter)
    muon, adam = Muon(kernels), torch.optim.Adam(others, betas=(0.9, 0.99))
    batches = islice(_iterate_batches(tiles, schedule.augmentations), schedule.step_count)
    for step, crops in enumerate(batches):
        with torch.enable_grad():
            residual = trim_border(network(crops.before) - crops.after, LOSS_BORDER_PX)
            weight = trim_border(crops.weight, LOSS_BORDER_PX)
            (compute_weighted_mean(residual.square(), weight) + LOSS_EPSILON).log().backward()
        rate_fraction = min((step + 1) / WARMUP_STEPS, 1 - step / schedule.step_count)
        muon.step(schedule.learning_rate * rate_fraction)
        adam.param_groups[0]["lr"] = ADAM_RATE_FRACTION * schedule.learning_rate * rate_fraction
        adam.step()
        network.zero_grad()
        report_step(step + 1)
    checksum = torch.stack([parameter.detach().sum() for parameter in network.parameters()])
    require_finite(checksum, "the detail stage", "try another seed")
    return network


def _iterate_batches(
    tiles: Sequence[PairTile], augmentations: Sequence[AugmentationName]
) -> Iterator[CropBatch]:
    crop_count = BATCH_SIZE * BATCHES_PER_SAMPLING
    while True:
        crops = sample_crops(tiles, crop_count, (CROP_PX, CROP_PX), augmentations, MAX_CROP_SHIFT)
        batches = (tensor.clamp(0, 1).split(BATCH_SIZE) for tensor in crops)
        yield from map(CropBatch._make, zip(*batches, strict=True))
