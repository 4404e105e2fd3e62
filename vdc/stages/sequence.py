"""A sequence of stages, which is itself a stage."""

from collections.abc import Iterable, Iterator
from typing import cast

from torch import Tensor, nn

from ..ops.geometry import NormalizedBox
from .base import Capabilities, ImageContext, Stage, TileTransform


class StageSequence(Stage):
    """Applies its stages in order. An empty sequence is the identity."""

    def __init__(self, stages: Iterable[Stage] = ()) -> None:
        super().__init__()
        self._stages = nn.ModuleList(stages)

    @property
    def stages(self) -> list[Stage]:
        return cast(list[Stage], list(self._stages))

    @property
    def capabilities(self) -> Capabilities:
        parts = [stage.capabilities for stage in self.stages]
        return Capabilities(
            halo_px=sum(part.halo_px for part in parts),
            is_pointwise=all(part.is_pointwise for part in parts),
            transforms_colors=any(part.transforms_colors for part in parts),
            updates_image_context=any(part.updates_image_context for part in parts),
            needs_model=any(part.needs_model for part in parts),
            needs_encoder=any(part.needs_encoder for part in parts),
        )

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return self.bind_context(context)[0]

    def bind_context(self, context: ImageContext) -> tuple[TileTransform, ImageContext]:
        transforms = []
        for stage in self.stages:
            transform, context = stage.bind_context(context)
            transforms.append(transform)

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            for transform in transforms:
                tile = transform(tile, box)
            return tile

        return transform_tile, context

    def transform_colors(self, colors: Tensor) -> Tensor:
        for stage in self.stages:
            colors = stage.transform_colors(colors)
        return colors

    def iterate_stages(self) -> Iterator[Stage]:
        for stage in self.stages:
            yield from stage.iterate_stages()
