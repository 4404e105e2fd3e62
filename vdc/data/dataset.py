"""The example pairs, as fitting and selection see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

import torch

from ..models.encoder import EncoderProvider
from ..stages.base import Stage
from ..stages.sequence import StageSequence
from .color_sample import ColorSample
from .pair import ImagePair, SubsampledPair, TileLayout
from .splits import Split
from .tiles import PairTile

# The default tiles, which are read while each pair is loaded.
TILE_SIDE_PX = 256
TILE_COUNT = 12


class AdaptiveEvidence(NamedTuple):
    """Cross-validation over all pairs, which shows that each needs its own correction."""

    stage: Stage  # an adaptive look, fitted to most of them
    input_psnr: float  # dB: the mean over pairs, of their ColorSamples
    result_psnr: float


@dataclass(frozen=True)
class PairDataset:
    """Built by `loading.build_dataset`. Its tensors are on one device."""

    pairs: list[ImagePair]
    has_mask: bool = False  # whether the user marked where the edit shows
    after_order: tuple[int, ...] = ()  # the input index of each pair's after
    # Of further pairs, which were too many to load. Only the adaptive look learns from them.
    extra_samples: tuple[ColorSample, ...] = ()
    adaptive_evidence: AdaptiveEvidence | None = None
    pair_names: tuple[str, ...] = ()  # of the before files, if the pairs come from directories

    @property
    def device(self) -> torch.device:
        return self.pairs[0].subsampled.before.device

    @property
    def subsampled_pairs(self) -> list[SubsampledPair]:
        return [pair.subsampled for pair in self.pairs]

    @property
    def has_region(self) -> bool:
        """Whether the user marked the region that is treated differently."""
        return self.pairs[0].region is not None

    @cached_property
    def has_held_out_cells(self) -> bool:
        return any(pair.cells.any() for pair in self.pairs)

    @property
    def is_aligned(self) -> bool:
        return all(pair.registration.is_aligned for pair in self.pairs)

    @property
    def export_noise(self) -> float:
        return fmean(pair.export_noise for pair in self.pairs)

    def resolve_split(self, split: Split) -> Split:
        """Return the split to score on: `split`, or TRAIN if no cell is held out."""
        return split if self.has_held_out_cells else Split.TRAIN

    def with_encoder(self, encoder: EncoderProvider) -> "PairDataset":
        return replace(self, pairs=[replace(pair, encoder=encoder) for pair in self.pairs])

    def hide_splits(self, *splits: Split) -> "PairDataset":
        """Return a dataset whose weights are 0 on `splits`."""
        return replace(self, pairs=[pair.hide_splits(*splits) for pair in self.pairs])

    def read_tiles(self, side_px: int = TILE_SIDE_PX, count: int = TILE_COUNT) -> list[PairTile]:
        """Return about `count` tiles of at most `side_px`, from each pair in turn.

        Other than with the default arguments, this loads the pairs again, one at a time.
        """
        layouts = plan_tiles(len(self.pairs), side_px, count)
        groups = [self.pairs[index].read_tiles(layout) for index, layout in layouts.items()]
        return [tile for tile in chain(*zip_longest(*groups)) if tile is not None]

    def transform_tiles(self, stages: Sequence[Stage], tiles: Sequence[PairTile]) -> list[PairTile]:
        """Return `tiles` with `stages` applied to their befores."""
        return self.transform_by_pair(lambda _: stages, tiles)

    def transform_by_pair(
        self, get_stages: Callable[[int], Sequence[Stage]], tiles: Sequence[PairTile]
    ) -> list[PairTile]:
        """As `transform_tiles`, calling `get_stages` once for each pair index among `tiles`."""
        transforms = {}
        for index in sorted({tile.pair_index for tile in tiles}):
            context = self.pairs[index].build_context()
            transforms[index] = StageSequence(get_stages(index)).build_tile_transform(context)
        return [
            replace(tile, before=transforms[tile.pair_index](tile.before, tile.box))
            for tile in tiles
        ]


def plan_tiles(
    pair_count: int, side_px: int = TILE_SIDE_PX, count: int = TILE_COUNT
) -> dict[int, TileLayout]:
    """Return the layout for each pair that supplies tiles: at most `count`, evenly spaced."""
    source_count = min(pair_count, count)
    layout = TileLayout(side_px, count // source_count)
    return {rank * pair_count // source_count: layout for rank in range(source_count)}
