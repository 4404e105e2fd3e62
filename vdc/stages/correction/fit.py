"""Fits a fault's model to the pairs, and derives from it the amount for any other image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.color_sample import ColorSample
from ...data.pair import SubsampledPair
from ...ops.ramp import Ramp, apply_ramp
from .models import FAULT_MODELS
from .stage import CorrectionStage, build_knot_levels

SHAPE_COUNT = 21
STOPS_COUNT = 24  # in each round of the search
SEARCH_ROUND_COUNT = 2
# The weights of the typical values, in pairs. An example's level mostly reflects its scene.
TYPICAL_LEVEL_WEIGHT, TYPICAL_SHAPE_WEIGHT = 2.0, 0.5
EXCESS_RAMP_STOPS = (1.5, 0.0)  # beyond `max_stops`: a black or a white frame is left alone
INSEPARABLE_FRACTION = 0.2  # unexplained: at this, the correction cannot be told from the look


class FaultPrior(NamedTuple):
    """Levels are those of `FaultModel.measure_level`, and are taken from ordinary photographs."""

    name: str
    shape_range: tuple[float, float]
    typical_shape: float
    max_stops: float
    typical_level: float  # the median
    extreme_level: float  # few photographs are further from the fault than this
    fault_ramp: Ramp  # from a level that is common without the fault, to one that is rare
    neighborhood_stops: float  # images this near to an example's level take its amount


HAZE = FaultPrior("haze", (0.5, 1.0), 0.9, 2.2, 0.05, 0.0, (0.08, 0.18), 0.03)
UNDEREXPOSURE = FaultPrior("exposure", (0.0, 1.0), 0.4, 9.0, 0.73, 0.9, (0.58, 0.36), 0.2)


@dataclass(frozen=True)
class FaultFit:
    """Its tensors are on the CPU."""

    prior: FaultPrior
    shape: Tensor  # scalar: the mean over the pairs
    stops: Tensor  # (pairs,): each pair's correction
    levels: Tensor  # (pairs,): of the befores
    unexplained_fraction: float  # of the squared change, in the pair that fits worst
    device: torch.device  # of the pairs, and of the stages that it builds

    def build_estimator(self, reproduces_examples: bool) -> CorrectionStage:
        """Return a stage that removes as much of the fault as each image shows.

        With `reproduces_examples`, an image at an example's level gets that example's amount.
        """
        prior, knots, count = self.prior, build_knot_levels(), len(self.stops)
        shape = self.shape.lerp(
            torch.tensor(prior.typical_shape), 1 / (1 + count / TYPICAL_SHAPE_WEIGHT)
        )
        corrected = FAULT_MODELS[prior.name].correct_pixels(self.levels, self.shape, self.stops)
        positions, befores, afters, typical = (
            self._convert_to_stops(levels, shape)
            for levels in (knots, self.levels, corrected, torch.tensor(prior.typical_level))
        )
        target = afters.mean().lerp(typical, 1 / (1 + count / TYPICAL_LEVEL_WEIGHT))

        def estimate_stops(levels: Tensor) -> Tensor:
            needed = (target - self._convert_to_stops(levels, shape)).clamp_min(0)
            is_recoverable = apply_ramp(needed - prior.max_stops, EXCESS_RAMP_STOPS)
            is_faulty = apply_ramp(levels, prior.fault_ramp)
            return needed.clamp_max(prior.max_stops) * is_faulty * is_recoverable

        stops, estimated = estimate_stops(knots), estimate_stops(self.levels)
        if not reproduces_examples:
            return self._build_stage(shape, stops)
        weights = (-((positions[:, None] - befores) / prior.neighborhood_stops).square() / 2).exp()
        stops += weights @ (afters - befores - estimated) / weights.sum(1).clamp_min(1)
        return self._build_stage(shape, stops.clamp(0, prior.max_stops))

    def build_limiter(self) -> CorrectionStage:
        """Return a stage with the pairs' amount, which fades out where it would be implausible."""
        prior, stops = self.prior, self.stops.mean()
        references = torch.tensor([prior.extreme_level, prior.typical_level])
        positions, befores, (extreme, typical) = (
            self._convert_to_stops(levels, self.shape)
            for levels in (build_knot_levels(), self.levels, references)
        )
        start = float(torch.maximum(extreme - stops, befores.amax() + prior.neighborhood_stops))
        ramp = start, max(float(typical), start + float(stops) / 2)
        # The rest of the edit stays, and may darken an image that gets none of the correction.
        separable_fraction = max(
            0.0, 1 - math.sqrt(self.unexplained_fraction / INSEPARABLE_FRACTION)
        )
        fading = separable_fraction * apply_ramp(positions, ramp)
        return self._build_stage(self.shape, stops * (1 - fading))

    def _convert_to_stops(self, levels: Tensor, shape: Tensor) -> Tensor:
        return FAULT_MODELS[self.prior.name].convert_to_stops(levels, shape)

    def _build_stage(self, shape: Tensor, stops: Tensor) -> CorrectionStage:
        stage = CorrectionStage(self.prior.name)
        stage.shape.copy_(shape)
        stage.stops.copy_(stops)
        stage.example_stops.copy_(self.stops.mean())
        return stage.to(self.device)


def fit_fault(pairs: Sequence[SubsampledPair], prior: FaultPrior) -> FaultFit:
    """Search for each pair's amount and shape. The afters are read only where they have weight."""
    model = FAULT_MODELS[prior.name]
    levels = torch.stack([model.measure_level(pair.downsampled_image) for pair in pairs]).cpu()
    shapes, stops, fractions = zip(*(_fit_pair(pair, prior) for pair in pairs), strict=True)
    shape, device = torch.stack(shapes).mean(), pairs[0].before.device
    return FaultFit(prior, shape, torch.stack(stops), levels, max(fractions), device)


def _fit_pair(pair: SubsampledPair, prior: FaultPrior) -> tuple[Tensor, Tensor, float]:
    """Return the shape, the stops and the unexplained fraction, by a grid search."""
    sample = ColorSample.from_pair(pair)
    before, after, weight = (
        image[0].flatten(1).cpu() for image in (sample.before, sample.after, sample.weight)
    )
    shapes = torch.linspace(*prior.shape_range, SHAPE_COUNT)
    best_stops = half_range = torch.tensor(prior.max_stops / 2)
    for _ in range(SEARCH_ROUND_COUNT):
        stops = best_stops + half_range * torch.linspace(-1, 1, STOPS_COUNT)
        results = FAULT_MODELS[prior.name].correct_pixels(
            before, shapes[:, None, None], stops[:, None, None, None]
        )
        errors = ((results.clamp_(0, 1) - after).square_() * weight).sum((2, 3))
        stops_index, shape_index = divmod(int(errors.argmin()), SHAPE_COUNT)
        best_stops, half_range = stops[stops_index], 2 * half_range / (STOPS_COUNT - 1)
    change = ((before - after).square() * weight).sum()
    return shapes[shape_index], best_stops, float(errors.amin() / change.clamp_min(1e-12))
