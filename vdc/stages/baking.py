"""Replaces a run of color maps by one 3D LUT for a large image, where that is accurate."""

from itertools import groupby

import torch
from torch import Tensor

from ..ops.geometry import NormalizedBox
from .base import Capabilities, ImageContext, Stage, TileTransform
from .look.lut import LutSampler, build_lut_colors
from .sequence import StageSequence

BAKED_LUT_SIZE = 129
MIN_PIXEL_COUNT = 8 * BAKED_LUT_SIZE**3  # building the LUT costs one run over its entries
SLICE_COUNT = 8  # of the LUT, transformed at once so that they fit the cache
PROBE_COUNT = 65_536
MAX_ERROR, MAX_RMS_ERROR = 1 / 255, 0.15 / 255  # over the probe colors


class BakedStage(Stage):
    """Applies `run`, whose stages are all color maps. It is never stored."""

    def __init__(self, run: StageSequence) -> None:
        super().__init__()
        self._run = run

    @property
    def capabilities(self) -> Capabilities:
        return self._run.capabilities

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return self.bind_context(context)[0]

    def bind_context(self, context: ImageContext) -> tuple[TileTransform, ImageContext]:
        """The transform is exact for an image beyond 0..1, and if the LUT would be inaccurate."""
        transform, next_context = self._run.bind_context(context)
        if context.is_out_of_range:
            return transform, next_context
        return _bake_transform(transform) or transform, next_context


def bake_color_maps(sequence: StageSequence, pixel_count: int) -> StageSequence:
    """Return stages for the CPU that give the result of `sequence` to within MAX_ERROR."""
    if pixel_count < MIN_PIXEL_COUNT:
        return sequence
    stages: list[Stage] = []
    for is_color_map, group in groupby(sequence.iterate_stages(), _is_color_map):
        run = list(group)
        # A stage that measures its image converts to linear light and back, which costs more than
        # a lookup. A single fixed color map costs at most that.
        is_slow = len(run) > 1 or not run[0].capabilities.is_pointwise
        stages += [BakedStage(StageSequence(run))] if is_color_map and is_slow else run
    return StageSequence(stages)


def _is_color_map(stage: Stage) -> bool:
    return stage.capabilities.is_pointwise or stage.capabilities.is_pointwise_per_image


def _bake_transform(transform: TileTransform) -> TileTransform | None:
    """Return None if the LUT exceeds the error limits."""
    size, frame = BAKED_LUT_SIZE, NormalizedBox()
    colors = build_lut_colors(size, torch.device("cpu")).view(1, 3, size, size**2)
    # The change is interpolated, as in a look, so that the identity is exact.
    changes = [transform(part.contiguous(), frame) - part for part in colors.split(SLICE_COUNT, 2)]
    sampler = LutSampler(torch.cat(changes, 2).view(3, size, size, size))

    def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
        is_in_range = tile.amin() >= 0 and tile.amax() <= 1  # an earlier stage may not clip
        return sampler(tile).add_(tile) if is_in_range else transform(tile, box)

    probes = torch.rand(1, 3, 1, PROBE_COUNT, generator=torch.Generator().manual_seed(0))
    errors = (transform_tile(probes, frame) - transform(probes, frame)).abs()
    is_accurate = errors.amax() <= MAX_ERROR and errors.square().mean() <= MAX_RMS_ERROR**2
    return transform_tile if is_accurate else None
