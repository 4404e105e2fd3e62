"""The tables of a .cube file: per-channel curves, a 3D LUT, or the first and then the second."""

from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from .base import Capabilities, ImageContext, Stage, TileTransform
from .look.gamut import compress_gamut, compute_compression

MAX_SIZES = {1: 65536, 3: 144}  # entries per axis, by dimension count; 144 is a level-12 Hald CLUT
MAX_MAGNITUDE = 1e6
MIN_DOMAIN_SPAN = 1e-6


class CubeTable(nn.Module):
    entries: Tensor  # (size ** dimension_count, 3): the outputs, with red changing fastest
    domain: Tensor  # (2, 3, 1, 1): the inputs of the first and last entries; stored as a setting

    def __init__(self, dimension_count: int, size: int, domain: list[list[float]]) -> None:
        """`domain` is the lowest RGB input and the highest."""
        super().__init__()
        if not 2 <= size <= MAX_SIZES[dimension_count]:
            raise ValueError(f"its size is {size}, outside 2..{MAX_SIZES[dimension_count]}")
        low, high = bounds = torch.tensor(domain, dtype=torch.float32).view(2, 3, 1, 1)
        if not ((high - low > MIN_DOMAIN_SPAN).all() and (bounds.abs() <= MAX_MAGNITUDE).all()):
            raise ValueError(f"its input range of {domain[0]} to {domain[1]} is empty or too wide")
        self.dimension_count, self.size = dimension_count, size
        self.register_buffer("domain", bounds, persistent=False)
        self.register_buffer("entries", torch.zeros(size**dimension_count, 3))

    def look_up_colors(self, colors: Tensor) -> Tensor:
        """Return the unclipped outputs for (1, 3, height, width), clamped to the domain."""
        low, high = self.domain
        position = ((colors[0] - low) / (high - low)).clamp_(0, 1).flatten(1) * (self.size - 1)
        lower = position.long().clamp_max_(self.size - 2)
        fraction = position - lower
        if self.dimension_count == 1:
            curves = self.entries.T
            return (
                curves.gather(1, lower).lerp(curves.gather(1, lower + 1), fraction).view_as(colors)
            )
        return self._interpolate_tetrahedra(lower, fraction).T.contiguous().view_as(colors)

    def _interpolate_tetrahedra(self, lower: Tensor, fraction: Tensor) -> Tensor:
        """Step from a cell's first corner to its last, along axes in order of falling fraction."""
        red, green, blue = fraction
        strides = 1, self.size, self.size**2
        largest, smallest = fraction.amax(0), fraction.amin(0)
        middle = red + green + blue - largest - smallest

        def select_stride(value: Tensor) -> Tensor:
            """On a tie, the vertex that this selects has a weight of 0."""
            other = torch.where(green == value, strides[1], strides[2])
            return torch.where(red == value, strides[0], other)

        first = lower[0] + strides[1] * lower[1] + strides[2] * lower[2]
        last = first + sum(strides)
        result = self.entries.index_select(0, first).mul_((1 - largest)[:, None])
        for index, weight in (
            (first + select_stride(largest), largest - middle),
            (last - select_stride(smallest), middle - smallest),
            (last, smallest),
        ):
            result.addcmul_(self.entries.index_select(0, index), weight[:, None])
        return result


class CubeStage(Stage):
    kind = "cube"

    def __init__(self, tables: Sequence[CubeTable]) -> None:
        super().__init__()
        if [table.dimension_count for table in tables] not in ([1], [3], [1, 3]):
            raise ValueError("the cube needs a 1D table, a 3D table, or both in that order")
        self._tables = nn.ModuleList(tables)

    @property
    def tables(self) -> list[CubeTable]:
        return cast(list[CubeTable], list(self._tables))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(is_pointwise=True, transforms_colors=True, updates_image_context=True)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        transform = self._transform_extended if context.is_out_of_range else self.transform_colors
        return lambda tile, _: transform(tile)

    def transform_colors(self, colors: Tensor) -> Tensor:
        return self._look_up_colors(colors).clamp_(0, 1)

    def _transform_extended(self, tile: Tensor) -> Tensor:
        """Continue the tables by point reflection, so that an identity keeps every value."""
        low, high = self.tables[0].domain
        compression = compute_compression(tile) * (low >= 0).all()
        tile = compress_gamut(tile, compression)
        nearest = tile.clamp(low.clamp_max(0), high.clamp_min(1))
        result = self._look_up_colors(nearest)
        continuation = result - self._look_up_colors(2 * nearest - tile)
        # A pixel in 0..1 is clipped as in any other image.
        lowest, highest = nearest.aminmax(dim=1, keepdim=True)
        result = result.clamp(lowest.clamp_max(0), highest.clamp_min(1))
        return compress_gamut(result + continuation, -compression)

    def _look_up_colors(self, colors: Tensor) -> Tensor:
        for table in self.tables:
            colors = table.look_up_colors(colors)
        return colors

    def get_stored_settings(self) -> dict[str, Any]:
        tables = [
            {
                "dimensions": table.dimension_count,
                "size": table.size,
                "domain": table.domain.flatten(1).tolist(),
            }
            for table in self.tables
        ]
        return {"tables": tables}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {f"table{index}": table.entries for index, table in enumerate(self.tables)}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        first_two = settings["tables"][:2]  # bounds the allocation
        return cls(
            [
                CubeTable(table["dimensions"], int(table["size"]), table["domain"])
                for table in first_two
            ]
        )
