"""One registered pair: its whole frame subsampled, and full-resolution pixels on demand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from torch import Tensor

from ..models.encoder import NO_ENCODER, EncoderProvider
from ..ops.geometry import NormalizedBox, PixelBox
from ..stages.base import ImageContext, Stage
from ..stages.sequence import StageSequence
from .registration.align import AlignedPair, Registration
from .splits import Split, match_splits, measure_cells, sample_splits
from .tiles import PairTile, divide_frame, sample_boxes

UNHIDDEN_WEIGHT = 0.999  # an interpolated weight below this is next to a hidden pixel


@dataclass(frozen=True)
class SubsampledPair:
    """Every `step`-th pixel of a pair's frame. Tensors are (1, channels, height, width)."""

    before: Tensor
    after: Tensor
    weight: Tensor  # one channel in 0..1: 1 where the pair shows the edit, 0 where it is hidden
    downsampled_image: Tensor  # of the before, for its ImageContext
    step: int = 1

    def transform(self, stages: Sequence[Stage], context: ImageContext | None = None) -> Self:
        """Apply `stages`, which must work at any resolution, to the before."""
        context = context or ImageContext.from_downsampled(self.downsampled_image)
        transform, context = StageSequence(stages).bind_context(context)
        before = transform(self.before, NormalizedBox())
        return replace(self, before=before, downsampled_image=context.downsampled_image)


class TileLayout(NamedTuple):
    side_px: int  # at most
    quota: int  # tiles per pair


@dataclass(frozen=True)
class ImagePair:
    """Holds data of bounded size. Only `load_aligned` reaches the full-size images."""

    index: int  # in the dataset
    registration: Registration
    subsampled: SubsampledPair
    cells: Tensor  # each cell's Split, on the CPU
    export_noise: float  # the MSE that JPEG compression or resampling alone explains
    is_out_of_range: bool  # whether the before has values outside 0..1
    load_aligned: Callable[[], AlignedPair]  # may decode the files again
    cached_tiles: Mapping[TileLayout, list[PairTile]] = field(default_factory=dict)
    # The rest are as in ImageContext.
    encoder: EncoderProvider = NO_ENCODER
    downsample_large: Callable[[], Tensor] | None = None
    region: Tensor | None = None  # of the subsampled size
    branch_mask: Tensor | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the registered frame."""
        return self.registration.size

    def build_context(self) -> ImageContext:
        return ImageContext(
            *self.size,
            lambda: self.subsampled.downsampled_image,
            is_out_of_range=self.is_out_of_range,
            encoder=self.encoder,
            downsample_large=self.downsample_large,
            region=self.region,
            get_branch_mask=lambda: self.branch_mask,
        )

    def read_pixels(
        self, box: PixelBox | None = None, step: int = 1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the before, after and weight of every `step`-th pixel of `box`, or the frame."""
        before, after, weight = self.load_aligned().read_pixels(box, step)
        region = NormalizedBox.from_pixels(box, *self.size) if box else NormalizedBox()
        return before, after, self._hide_pixels(weight, region)

    def read_tiles(self, layout: TileLayout) -> list[PairTile]:
        """Return tiles that sample every split, the most changed first."""
        tiles = self.cached_tiles.get(layout) or self._load_tiles(layout)
        return [replace(tile, weight=self._hide_pixels(tile.weight, tile.box)) for tile in tiles]

    def transform_subsampled(self, stages: Sequence[Stage]) -> SubsampledPair:
        """Apply `stages`, which must work at any resolution, to the subsampled before."""
        return self.subsampled.transform(stages, self.build_context())

    def scale_weight(self, factor: Tensor) -> "ImagePair":
        """Multiply the weight by `factor`, which has the subsampled size. 0 hides a pixel."""
        weight = self.subsampled.weight * factor
        return replace(self, subsampled=replace(self.subsampled, weight=weight))

    def hide_splits(self, *splits: Split) -> "ImagePair":
        pixel_splits = sample_splits(self.cells, NormalizedBox(), self.subsampled.weight)
        return self.scale_weight(~match_splits(pixel_splits, splits))

    def _hide_pixels(self, weight: Tensor, box: NormalizedBox) -> Tensor:
        """Zero the full-resolution `weight` of `box` wherever the subsampled weight is lower."""
        return weight * (box.sample_maps(self.subsampled.weight, weight) > UNHIDDEN_WEIGHT * weight)

    def _load_tiles(self, layout: TileLayout) -> list[PairTile]:
        boxes, grid_size = divide_frame(self.size, layout.side_px)
        subsampled, aligned = self.subsampled, self.load_aligned()
        change, coverage = measure_cells(
            subsampled.before, subsampled.after, subsampled.weight, grid_size
        )
        ranks = change.argsort(descending=True, stable=True).tolist()
        ranked = [boxes[index] for index in ranks if coverage[index] > 0]
        tiles = []
        for pixel_box in sample_boxes(ranked, self.size, self.cells, layout.quota):
            before, after, weight = copy_pixels(aligned, pixel_box)
            box = NormalizedBox.from_pixels(pixel_box, *self.size)
            weight = weight * self.registration.compute_alignment_mask(box, before)
            splits = sample_splits(self.cells, box, before)
            tiles.append(PairTile(before, after, weight, splits, box, self.index))
        return tiles


def copy_pixels(
    aligned: AlignedPair, box: PixelBox | None = None, step: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Read copies, since a view would keep the full-size images in memory."""
    before, after, weight = aligned.read_pixels(box, step)
    return before.clone(), after.clone(), weight
