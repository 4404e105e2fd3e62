"""Composites a logo, signature or border over an image, or removes a translucent one."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ...ops.color import compand_negatives, compute_luma, expand_negatives
from ...ops.geometry import NormalizedBox, resize_image, sample_bilinear
from ..base import Capabilities, ImageContext, Stage, TileTransform

# These constants define the result of a stored stage.
MAX_LAYER_SIDE_PX = 4096
MIN_STRETCHED_EXTENT = 0.8  # of a side; a longer overlay stretches with that side, like a border
RIGID_END_FRACTION = 0.4  # of a side, at each end of a stretched overlay
CENTERING_TOLERANCE = 0.1  # of a side, between the two margins of a centered overlay
MIN_EDGE_RESPONSE = 0.5  # of the overlay's own edges, for it to count as present in an image
MAX_REMOVABLE_OPACITY = 0.9


class OverlayStage(Stage):
    kind = "overlay"
    layer: Tensor  # (1, 4, height, width), float16: premultiplied RGB, and opacity

    def __init__(
        self, box: Sequence[float], aspect_ratio: float, size: Sequence[int], is_removal: bool
    ) -> None:
        """`box` is the overlay's NormalizedBox in the example, and `size` its (height, width).

        `aspect_ratio` is the example's width over its height.
        """
        super().__init__()
        self.box = NormalizedBox(*map(float, box))
        self.aspect_ratio = float(aspect_ratio)
        self.is_removal = bool(is_removal)
        height, width = map(int, size)
        is_box_valid = all(0 <= value <= 1 for value in self.box) and min(self.box[2:]) > 0
        is_size_valid = all(0 < side <= MAX_LAYER_SIDE_PX for side in (height, width))
        if not (is_box_valid and is_size_valid and 1e-3 < self.aspect_ratio < 1e3):
            raise ValueError(
                f"box={box}, aspect_ratio={aspect_ratio} and size={size}: use a nonempty box in "
                f"0..1, a ratio in 0.001..1000, and sides in 1..{MAX_LAYER_SIDE_PX}"
            )
        self.register_buffer("layer", torch.zeros(1, 4, height, width, dtype=torch.half))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    @property
    def is_border(self) -> bool:
        return min(self.box.height, self.box.width) > MIN_STRETCHED_EXTENT

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        if self.is_removal and not self._is_present(context.downsampled_image):
            return lambda tile, box: tile
        frame_size = context.height, context.width
        layer = self._downsample_layer(frame_size)

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            if (sampled := self._sample_layer(layer, frame_size, box, tile)) is None:
                return tile
            color, opacity = sampled.split([3, 1], 1)
            if not self.is_removal:
                return context.mix_pixels(tile, lambda pixels: color + (1 - opacity) * pixels)
            transmittance = 1 - opacity.clamp(max=MAX_REMOVABLE_OPACITY)
            if context.is_out_of_range:  # a background can be negative where its composite is not
                return expand_negatives((compand_negatives(tile) - color) / transmittance)
            return context.clip_result((tile - color) / transmittance)

        return transform_tile

    def compute_opacity(self, image: Tensor) -> Tensor:
        """Return the opacity, (1, 1, height, width), over a whole frame of the size of `image`."""
        return self._render_layer(image)[:, 3:]

    def get_stored_settings(self) -> dict[str, Any]:
        return {
            "place": list(self.box),
            "aspect": self.aspect_ratio,
            "size": list(self.layer.shape[2:]),
            "removes": self.is_removal,
        }

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"layer": self.layer}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(settings["place"], settings["aspect"], settings["size"], settings["removes"])

    @property
    def _example_sides(self) -> tuple[float, float]:
        """The example's height and width, in units of the shorter."""
        return max(1.0, 1 / self.aspect_ratio), max(1.0, self.aspect_ratio)

    def _downsample_layer(self, frame_size: tuple[int, int]) -> Tensor:
        """Return the layer at no higher a resolution than the frame's, which prevents aliasing."""
        axes = zip(self.layer.shape[2:], self.box[2:], self._example_sides, strict=True)
        size = (
            min(stored_px, max(1, round(extent * side * min(frame_size))))
            for stored_px, extent, side in axes
        )
        return resize_image(self.layer.float(), *size)

    def _sample_layer(
        self, layer: Tensor, frame_size: tuple[int, int], box: NormalizedBox, tile: Tensor
    ) -> Tensor | None:
        """Return `layer` on the pixels of the `tile` at `box`, or None if they do not overlap."""
        rows, columns = (
            self._map_to_layer(coordinates, axis, frame_size[axis] / min(frame_size))
            for axis, coordinates in enumerate(box.compute_cpu_coordinates(tile))
        )
        if not (_is_in_unit_range(rows).any() and _is_in_unit_range(columns).any()):
            return None
        rows, columns = rows.to(tile.device), columns.to(tile.device)
        is_inside = _is_in_unit_range(rows)[:, None] & _is_in_unit_range(columns)
        return sample_bilinear(layer, rows, columns) * is_inside

    def _map_to_layer(self, coordinates: Tensor, axis: int, side: float) -> Tensor:
        """Convert frame `coordinates` on `axis` to the layer's, keeping its distance to an edge.

        `side` is the frame's length on `axis`, in units of its shorter side.
        """
        start, extent, example_side = self.box[axis], self.box[2 + axis], self._example_sides[axis]
        position = coordinates * side
        anchor: Tensor | float  # 0 follows the frame's start, and 1 its end
        if extent > MIN_STRETCHED_EXTENT:
            rigid_length = RIGID_END_FRACTION * min(side, example_side)
            anchor = ((position - rigid_length) / (side - 2 * rigid_length)).clamp(0, 1)
        else:
            end_margin = 1 - start - extent
            is_centered = abs(start - end_margin) < CENTERING_TOLERANCE
            anchor = 0.5 if is_centered else float(end_margin < start)
        example_coordinates = (position - anchor * (side - example_side)) / example_side
        return (example_coordinates - start) / extent

    def _render_layer(self, image: Tensor) -> Tensor:
        """Return the layer over a whole frame of the size of `image`."""
        size = image.shape[2], image.shape[3]
        sampled = self._sample_layer(self._downsample_layer(size), size, NormalizedBox(), image)
        return image.new_zeros(1, 4, *size) if sampled is None else sampled

    def _is_present(self, image: Tensor) -> bool:
        """Correlate the gradients of `image` with those that the overlay would add to it."""
        layer, luma = self._render_layer(image), compute_luma(image.clamp_min(0))
        added = compute_luma(layer[:, :3]) - layer[:, 3:] * luma
        response, energy = (
            sum((added.diff(dim=axis) * other.diff(dim=axis)).sum() for axis in (2, 3))
            for other in (luma, added)
        )
        return bool(response > MIN_EDGE_RESPONSE * energy)


def _is_in_unit_range(coordinates: Tensor) -> Tensor:
    return (coordinates >= 0) & (coordinates <= 1)
