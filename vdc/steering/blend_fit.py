"""Fits the blend, and selects which of its gates to use."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.splits import Split
from ..data.tiles import PairTile
from ..progress import CancelCheck
from ..selection.candidates import Candidate, select_candidate
from .blend import Blend, decompose_difference

CLOSED_GATE_BIAS = -1000.0
RANDOM_FIELD_CELL_PX = 32


@dataclass(frozen=True)
class BlendConfig:
    iterations: int = 300
    batch_size: int = 1024  # pixels
    learning_rate: float = 0.05
    max_pixel_count: int = 30_000
    synthetic_loss_weight: float = 0.5
    # A steering can memorize its pair's palette, which the validation cells share. So they are
    # weaker evidence for tone and color than for high-frequency luma.
    detail_penalty_factor: float = 1.03
    full_penalty_factor: float = 1.4


DEFAULT_CONFIG = BlendConfig()


class _PixelSamples(NamedTuple):
    """On the CPU, where a network this small trains faster than an accelerator can dispatch it."""

    features: Tensor  # (count, FEATURE_COUNT)
    components: Tensor  # (count, COMPONENT_COUNT, 3)
    target: Tensor  # (count, 3): the after minus the base result

    def select_samples(self, indices: Tensor | slice) -> "_PixelSamples":
        return _PixelSamples(*(tensor[indices] for tensor in self))

    def compute_residuals(self, blend: Blend) -> Tensor:
        return blend.mix_components(self.features, self.components) - self.target


def fit_blend(
    base_tiles: Sequence[PairTile],
    steered_tiles: Sequence[Tensor],
    split: Split,
    check_cancelled: CancelCheck,
    config: BlendConfig = DEFAULT_CONFIG,
) -> Candidate[tuple[Blend, bool]]:
    """Return the blend, on the CPU, and whether it improves on the base result.

    The `before` of each base tile is the base stages' result. The blend is fitted to the pixels of
    `split`, the only ones where both inputs have their generalization error. So its own error is
    estimated by two-fold cross-validation over those pixels.
    """
    real_groups, synthetic_groups = [], []
    for tile, steered in zip(base_tiles, steered_tiles, strict=True):
        check_cancelled()
        indices = tile.get_split_weight(split).flatten().nonzero()[:, 0]
        indices = indices[:: max(1, len(indices) * len(base_tiles) // config.max_pixel_count)]
        images = (tile.before, steered, tile.after)
        real_groups.append(_sample_pixels(*images, indices))
        synthetic_groups += [_sample_pixels(*each, indices) for each in _simulate_failures(*images)]
    real, synthetic = _concatenate_samples(real_groups), _concatenate_samples(synthetic_groups)
    middle = len(real.target) // 2
    folds = [real.select_samples(slice(middle)), real.select_samples(slice(middle, None))]
    *fold_blends, blend = (
        _train_blend(samples, synthetic, config, check_cancelled)
        for samples in (*reversed(folds), real)
    )

    def evaluate_variant(
        build_variant: Callable[[Blend], Blend], penalty_factor: float
    ) -> Candidate[tuple[Blend, bool]]:
        residuals = [
            fold.compute_residuals(build_variant(fold_blend))
            for fold, fold_blend in zip(folds, fold_blends, strict=True)
        ]
        error = _compute_rms(torch.cat(residuals))
        return Candidate((build_variant(blend), True), error, penalty_factor)

    return select_candidate(
        [
            Candidate((blend, False), _compute_rms(real.target)),
            evaluate_variant(_restrict_to_detail, config.detail_penalty_factor),
            evaluate_variant(copy.copy, config.full_penalty_factor),
        ]
    )


def _restrict_to_detail(blend: Blend) -> Blend:
    """Return a copy with the gates of all chroma, and of the two coarsest bands, closed."""
    blend = copy.deepcopy(blend)
    bias = blend.gate_layer.bias.detach()
    bias[1::2] = bias[-4:] = CLOSED_GATE_BIAS
    return blend


def _simulate_failures(
    base: Tensor, steered: Tensor, after: Tensor
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return (base, steered, target) images for the base stages' two failure modes."""
    height, width = base.shape[2:]

    def sample_random_field(channel_count: int) -> Tensor:
        size = (side // RANDOM_FIELD_CELL_PX + 2 for side in (height, width))
        coarse = torch.randn(1, channel_count, *size).to(base.device)
        return F.interpolate(coarse, (height, width), mode="bicubic")

    # The base result retains content that the edit replaces.
    is_replaced = sample_random_field(1) > 0
    target = steered.where(is_replaced, after)
    cases = [
        (unrelated.where(is_replaced, base), steered, target)
        for unrelated in (base.flip(-1, -2), base.roll((height // 3, width // 3), (-2, -1)))
    ]
    # The base result has correct detail and incorrect tone.
    gain, offset = (0.15 * sample_random_field(1)).exp(), 0.04 * sample_random_field(3)
    return [*cases, ((base * gain + offset).clamp(0, 1), steered, after)]


def _sample_pixels(base: Tensor, steered: Tensor, target: Tensor, indices: Tensor) -> _PixelSamples:
    """`indices` address the pixels in row-major order."""
    maps = (*decompose_difference(base, steered), (target - base).movedim(1, -1))
    return _PixelSamples(*(each.flatten(0, 2)[indices].cpu() for each in maps))


def _concatenate_samples(groups: Sequence[_PixelSamples]) -> _PixelSamples:
    return _PixelSamples(*map(torch.cat, zip(*groups, strict=True)))


def _compute_rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def _train_blend(
    real: _PixelSamples, synthetic: _PixelSamples, config: BlendConfig, check_cancelled: CancelCheck
) -> Blend:
    blend = Blend()
    optimizer = torch.optim.Adam(blend.parameters(), config.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.iterations)

    def compute_log_mse(samples: _PixelSamples) -> Tensor:
        batch = samples.select_samples(torch.randint(len(samples.target), (config.batch_size,)))
        return (batch.compute_residuals(blend).square().mean() + 1e-7).log()

    with torch.enable_grad():
        for _ in range(config.iterations):
            check_cancelled()
            loss = compute_log_mse(real) + config.synthetic_loss_weight * compute_log_mse(synthetic)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return blend
