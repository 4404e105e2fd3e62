"""Corrects individual LUT entries near the colors that the example contains.

The smooth color transform generalizes to unseen colors. Dense examples, such as a color chart,
also determine a grade's discontinuous derivatives, which only the entries can represent.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.pair import SubsampledPair
from ...ops.geometry import NormalizedBox
from ...selection.candidates import Candidate, select_candidate
from .config import LookConfig
from .forward import FrameMaps, clip_pixels, compute_limit
from .lut import LUT_SIZE, sample_lut
from .maps import MapSource
from .samples import divide_sample_count, draw_indices
from .stage import LookStage

BLOCKS_PER_SIDE = 12  # every third block of this grid is held out
OVERRELAXATION = 1.5


class _LutSamples(NamedTuple):
    """Each tensor is (3, count), except that `is_held_out` is (1, count) and 0 or 1."""

    inputs: Tensor  # of the LUT, clamped to 0..1
    outputs: Tensor  # of the LUT, unclipped
    targets: Tensor  # for the clipped outputs
    limits: Tensor  # the range that the outputs are clipped to is `floors`..`limits`
    floors: Tensor
    is_held_out: Tensor

    def take_evenly(self, max_count: int) -> "_LutSamples":
        stride = max(1, self.inputs.shape[1] // max_count)
        return _LutSamples(*(tensor[:, ::stride].contiguous() for tensor in self))

    def compute_residuals(self, correction: Tensor) -> Tensor:
        outputs = sample_lut(correction, self.inputs[None, :, None])[0, :, 0].add_(self.outputs)
        return self.targets - outputs.clamp_(self.floors, self.limits)


def refine_lut(
    stage: LookStage,
    pairs: Sequence[SubsampledPair],
    penalty_factor: float,
    config: LookConfig,
    check_cancelled: Callable[[], None],
) -> None:
    """Add coarse-to-fine corrections to `stage.lut`, as far as held-out blocks support them."""
    sizes, samples = config.refinement_sizes, _sample_pairs(stage, pairs, config)
    validation = samples.take_evenly(config.refinement_samples_per_entry * sizes[0] ** 3)

    def measure_error(correction: Tensor) -> float:
        errors = validation.compute_residuals(correction).abs() * validation.is_held_out
        return float(errors.mean() / validation.is_held_out.mean().clamp_min(1e-6))

    def fit_level(correction: Tensor, size: int, uses_held_out: bool) -> Tensor:
        check_cancelled()
        subset = samples.take_evenly(config.refinement_samples_per_entry * size**3)
        weight = torch.ones_like(subset.is_held_out) if uses_held_out else 1 - subset.is_held_out
        return _fit_correction(_resize_lut(correction, size), subset, weight, config)

    correction = zero = stage.lut.new_zeros(3, 2, 2, 2)
    candidates = [Candidate(0, measure_error(zero))]
    for count, size in enumerate(sizes, 1):
        correction = fit_level(correction, size, uses_held_out=False)
        penalty = penalty_factor * config.refinement_penalty**count
        candidates.append(Candidate(count, measure_error(correction), penalty))
        if candidates[-1].error >= (1 - config.min_refinement_gain) * candidates[-2].error:
            break
    correction = zero
    for size in sizes[: select_candidate(candidates).value]:
        correction = fit_level(correction, size, uses_held_out=True)
    stage.lut += _resize_lut(correction, LUT_SIZE)


def _sample_pairs(
    stage: LookStage, pairs: Sequence[SubsampledPair], config: LookConfig
) -> _LutSamples:
    pixel_count = sum(pair.weight.numel() for pair in pairs)
    counts = divide_sample_count(pairs, min(config.max_refinement_sample_count, pixel_count))
    parts = [_sample_pair(stage, *each) for each in zip(pairs, counts, strict=True) if each[1]]
    return _LutSamples(*(torch.cat(tensors, 1) for tensors in zip(*parts, strict=True)))


def _sample_pair(stage: LookStage, pair: SubsampledPair, count: int) -> _LutSamples:
    """The output's residual is attributed to the LUT, as if post-LUT terms had a slope of 1."""
    model, white_level = stage.build_model(), stage.white_level
    limit = compute_limit(pair.before, stage.clip_mode, white_level)
    maps = FrameMaps(model, MapSource(pair.downsampled_image / white_level), limit is not None)
    read_maps = maps.build_reader(NormalizedBox(), pair.before)
    activations = model.run(pair.before / white_level, read_maps, limit)
    residuals = pair.after / white_level - activations.output
    targets = clip_pixels(activations.lut_output, limit) + residuals
    floors, limits = (
        clip_pixels(torch.full_like(pair.weight, bound), limit) for bound in (-torch.inf, torch.inf)
    )
    rows, columns = NormalizedBox().compute_coordinates(pair.weight)
    diagonals = (rows * BLOCKS_PER_SIDE).long()[:, None] + (columns * BLOCKS_PER_SIDE).long()
    is_held_out = (diagonals % 3 == 0).float()[None, None]
    inputs = activations.lut_input.clamp(0, 1)
    indices = draw_indices(pair.weight.flatten(), count)
    images = (inputs, activations.lut_output, targets, limits, floors, is_held_out)
    return _LutSamples(*(x[0].flatten(1).gather(1, indices.expand(x.shape[1], -1)) for x in images))


def _resize_lut(lut: Tensor, size: int) -> Tensor:
    """Trilinear interpolation, one axis at a time."""
    identity = torch.eye(lut.shape[-1], device=lut.device)[None]
    matrix = F.interpolate(identity, size, mode="linear", align_corners=True)[0]
    for _ in range(3):
        lut = lut.movedim(1, -1) @ matrix
    return lut


def _fit_correction(
    initial: Tensor, samples: _LutSamples, weight: Tensor, config: LookConfig
) -> Tensor:
    """Jacobi iterations: each entry moves by the weighted mean residual of the samples near it."""
    size = initial.shape[-1]
    positions = samples.inputs.sqrt() * (size - 1)
    lower = positions.floor().clamp_max_(size - 2)
    fractions = positions - lower
    red, green, blue = torch.stack([1 - fractions, fractions], 1)
    corner_weights = (blue[:, None, None] * green[:, None] * (red * weight)).flatten(0, 2)
    cells = (lower[0] + size * lower[1] + size**2 * lower[2]).long()
    offsets = [r + size * g + size**2 * b for b in (0, 1) for g in (0, 1) for r in (0, 1)]
    corner_indices = [cells + offset for offset in offsets]

    def scatter_values(values: Tensor) -> Tensor:
        total = values.new_zeros(len(values), size**3)
        for indices, corner_weight in zip(corner_indices, corner_weights, strict=True):
            total.index_add_(1, indices, values * corner_weight)
        return total.view(-1, size, size, size)

    prior_weight, correction = config.refinement_prior_weight, initial
    support = scatter_values(torch.ones_like(weight)) + prior_weight
    for _ in range(config.refinement_iteration_count):
        gradient = scatter_values(samples.compute_residuals(correction))
        gradient -= prior_weight * (correction - initial)
        correction = correction + OVERRELAXATION * gradient / support
    return correction
