"""Smooths over time the stages that measure each frame, which would otherwise flicker."""

import math
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.geometry import NormalizedBox
from ..ops.ramp import apply_ramp
from ..stages.adaptive.stage import AdaptiveLookStage
from ..stages.base import Capabilities, ImageContext, Stage, TileTransform
from ..stages.correction.stage import CorrectionStage
from ..stages.look.lut import LUT_SIZE, build_lut_colors, sample_lut
from ..stages.matching.stage import MatchingStage
from ..stages.normalization import NormalizationStage

# Given a frame's context, each maps colors alike at every position.
MEASURING_STAGE_TYPES = (AdaptiveLookStage, CorrectionStage, MatchingStage, NormalizationStage)
TIME_CONSTANT_S = 0.5
CELLS_PER_SIDE = 8
# Changes in 0..1 over which smoothing ends: of most cells since the last frame, as at a cut, and
# of the light since the time that the smoothed result stands for.
CUT_RAMP, DRIFT_RAMP = (0.015, 0.04), (0.008, 0.03)


class FrameClock:
    """Decides how far each frame's measurement replaces the smoothed one."""

    def __init__(self) -> None:
        self.frame_index, self.update_weight = -1, 1.0
        self._time_s, self._cells, self._drift = 0.0, torch.empty(0), torch.zeros(3)

    def __deepcopy__(self, memo: object) -> "FrameClock":
        """Stages are copied to an accelerator, and the copies must follow the same clock."""
        return self

    def advance_frame(self, image: Tensor, time_s: float) -> None:
        """`image` is (1, 3, height, width) on the CPU, and may be small."""
        cells = F.adaptive_avg_pool2d(image, CELLS_PER_SIDE).view(3, -1)
        if self.frame_index >= 0:
            # Medians ignore an object that enters, and respond to light and cuts.
            change = cells - self._cells
            self._drift += change.median(1).values
            self.update_weight = max(
                1 - math.exp((self._time_s - time_s) / TIME_CONSTANT_S),
                float(apply_ramp(change.abs().median(1).values.max(), CUT_RAMP)),
                float(apply_ramp(self._drift.abs().max(), DRIFT_RAMP)),
            )
            self._drift *= 1 - self.update_weight
        self.frame_index, self._time_s, self._cells = self.frame_index + 1, time_s, cells


class SmoothedStage(Stage):
    """Adds to `stage` the difference between the moving average of its LUT and its current one."""

    def __init__(self, stage: Stage, clock: FrameClock) -> None:
        super().__init__()
        self._stage, self._clock, self._frame_index = stage, clock, -1
        # One for each call in a frame, since a parent stage may bind several contexts.
        self._averages: dict[int, Tensor] = {}
        self._call_index = 0

    @property
    @override
    def capabilities(self) -> Capabilities:
        return self._stage.capabilities

    @override
    def transform_colors(self, colors: Tensor) -> Tensor:
        return self._stage.transform_colors(colors)

    @override
    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        transform = self._stage.build_tile_transform(context)
        colors = build_lut_colors(LUT_SIZE, context.downsampled_image.device)
        lut = transform(colors, NormalizedBox()).reshape(3, *[LUT_SIZE] * 3)
        is_same_frame = self._frame_index == self._clock.frame_index
        index = self._call_index + 1 if is_same_frame else 0
        self._frame_index, self._call_index = self._clock.frame_index, index
        self._averages[index] = self._averages.get(index, lut).lerp(lut, self._clock.update_weight)
        difference = self._averages[index] - lut
        return lambda tile, box: context.clip_result(
            transform(tile, box) + sample_lut(difference, tile.clamp(0, 1))
        )


def insert_smoothing(module: nn.Module, clock: FrameClock) -> None:
    """Wrap, in place, each stage under `module` that measures the frame."""
    for name, child in list(module.named_children()):
        if isinstance(child, MEASURING_STAGE_TYPES):
            module.add_module(name, SmoothedStage(child, clock))
        else:
            insert_smoothing(child, clock)
