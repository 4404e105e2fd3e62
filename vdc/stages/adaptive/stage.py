"""The adaptive look as a stage of an edit."""

from typing import Any, Self

from torch import Tensor

from ...ops.geometry import NormalizedBox
from ..base import Capabilities, ImageContext, Stage, TileTransform
from ..look.gamut import compress_gamut, compute_compression
from .curves import CurveMapping
from .mapping import ColorMapping
from .measurement import measure_images
from .metered import MeteredMapping

MAPPING_TYPES = {each.name: each for each in (CurveMapping, MeteredMapping)}


class AdaptiveLookStage(Stage):
    """Measures an image, and transforms its colors as `mapping` derives from that measurement."""

    kind = "adaptive look"

    def __init__(self, mapping: ColorMapping) -> None:
        super().__init__()
        self.mapping = mapping

    @property
    def is_inverted(self) -> bool:
        return self.mapping.is_inverted

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            is_pointwise_per_image=True, transforms_colors=True, updates_image_context=True
        )

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        transform = self.mapping.build_transform(measure_images(context.downsampled_image))

        def transform_extended_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            compression = compute_compression(tile)
            tile = compress_gamut(tile, compression)
            result = transform(tile)
            if not self.is_inverted:
                result += tile - tile.clamp(0, 1)
            return compress_gamut(result, -compression)

        if context.is_out_of_range:
            return transform_extended_tile
        return lambda tile, box: transform(tile)

    def transform_colors(self, colors: Tensor) -> Tensor:
        """As in a typical example image."""
        return self.mapping.build_transform(self.mapping.measurement_range[1:2])(colors)

    def get_stored_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"inverts": self.is_inverted}
        if not isinstance(self.mapping, CurveMapping):
            settings["mapping"] = self.mapping.name
        return settings

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return self.mapping.get_stored_tensors()

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        is_inverted, name = settings["inverts"], settings.get("mapping", CurveMapping.name)
        if not isinstance(is_inverted, bool):
            raise ValueError(f"the adaptive look has inverts={is_inverted!r}, not a boolean")
        if name not in list(MAPPING_TYPES):
            raise ValueError(f"the adaptive look has mapping={name!r}, not in {[*MAPPING_TYPES]}")
        return cls(MAPPING_TYPES[name](is_inverted))
