"""Runs two stage sequences on the same input, and mixes their results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from ...ops.color import compand_negatives, expand_negatives
from ...ops.geometry import NormalizedBox
from ..base import (
    Capabilities,
    ImageContext,
    Stage,
    TileTransform,
    collect_stored_tensors,
    list_stored_entries,
)
from ..sequence import StageSequence
from .color_and_tone import build_gray_ramp, measure_gray_response, mix_color_and_tone

MAX_AMOUNT = 2.0


class MixStage(Stage):
    """An amount of 0 gives the result of `start`, and 1 that of `end`."""

    kind = "mix"
    response: Tensor  # as `measure_gray_response` returns; derived, so not stored

    def __init__(self, start: StageSequence, end: StageSequence, color: float, tone: float) -> None:
        """`start` and `end` are on the CPU."""
        super().__init__()
        if not (0 <= color <= MAX_AMOUNT and 0 <= tone <= MAX_AMOUNT):
            raise ValueError(f"the mix has colour={color} and tone={tone}, outside 0..{MAX_AMOUNT}")
        self.start, self.end, self.color, self.tone = start, end, float(color), float(tone)
        ramps = (each.transform_colors(build_gray_ramp()).clamp(0, 1) for each in self.branches)
        self.register_buffer("response", measure_gray_response(*ramps), persistent=False)

    @property
    def branches(self) -> list[StageSequence]:
        return [self.start, self.end]

    @property
    def capabilities(self) -> Capabilities:
        halo_px = max(branch.capabilities.halo_px for branch in self.branches)
        return replace(StageSequence(self.branches).capabilities, halo_px=halo_px)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        transforms = [branch.build_tile_transform(context) for branch in self.branches]

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            results = [transform(tile, box) for transform in transforms]
            if context.is_out_of_range:
                return expand_negatives(self._mix_results(*map(compand_negatives, results)))
            return self._mix_results(*results)

        return transform_tile

    def transform_colors(self, colors: Tensor) -> Tensor:
        results = (branch.transform_colors(colors).clamp(0, 1) for branch in self.branches)
        return self._mix_results(*results)

    def _mix_results(self, start: Tensor, end: Tensor) -> Tensor:
        return mix_color_and_tone(start, end, self.color, self.tone, self.response)

    def get_stored_settings(self) -> dict[str, Any]:
        branches = [list_stored_entries(branch.iterate_stages()) for branch in self.branches]
        return {"colour": self.color, "tone": self.tone, "branches": branches}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for index, branch in enumerate(self.branches):
            tensors |= collect_stored_tensors(f"branches.{index}.", branch.iterate_stages())
        return tensors

    @classmethod
    def from_stored_branches(
        cls, branches: Sequence[StageSequence], settings: dict[str, Any]
    ) -> Self:
        start, end = branches
        return cls(start, end, settings["colour"], settings["tone"])


def mix_stages(
    start: Sequence[Stage], end: Sequence[Stage], color: float, tone: float
) -> list[Stage]:
    """Return the fewest stages for the mix. The amounts multiply those of an earlier mix."""
    match end:
        case [MixStage() as inner] if (
            list_stored_entries(inner.start.stages) == list_stored_entries(start)
            and max(color * inner.color, tone * inner.tone) <= MAX_AMOUNT
        ):
            end, color, tone = inner.end.stages, color * inner.color, tone * inner.tone
    if color == tone == 0 or not (start or end):
        return list(start)
    if color == tone == 1:
        return list(end)
    return [MixStage(StageSequence(start), StageSequence(end), color, tone)]
