"""Statistics of the example's before images, for matching and out-of-distribution detection."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

import torch
from torch import Tensor

from .data.pair import SubsampledPair
from .models.encoder import EncoderProvider
from .ops.geometry import compute_mean_side
from .stages.base import ImageContext, Stage
from .stages.look.stage import LookStage
from .stages.matching.stage import MatchingStage
from .stages.matching.target import MAX_TARGET_IMAGES, MatchTarget
from .stages.normalization import NormalizationStage

BINS_PER_CHANNEL = 8
MIN_BIN_FRACTION = 1e-4  # of the example's pixels, for a color to count as seen
MAX_COLOR_DISTANCE = 0.2  # from the nearest seen color
MAX_UNSEEN_FRACTION = 0.35  # of an image's pixels
MAX_SIZE_RATIO = 3.0  # between an image's mean side and the example's, either way
SAMPLES_PER_SIDE = 32


class DistributionShift(Enum):
    """A way in which an image is outside the training distribution."""

    COLOR = auto()
    SIZE = auto()


@dataclass(frozen=True)
class TrainingStatistics:
    normalization: NormalizationStage  # its targets are the example's
    colors: Tensor  # (count, 3): the centers of the occupied histogram bins
    mean_side_px: float
    match_target: MatchTarget | None = None  # None if the edit was learned without the encoder

    @classmethod
    def from_pairs(
        cls, pairs: Sequence[SubsampledPair], normalization: NormalizationStage, mean_side_px: float
    ) -> Self:
        strides = BINS_PER_CHANNEL ** torch.arange(3)
        counts = torch.zeros(BINS_PER_CHANNEL**3)
        for pair in pairs:
            bins = (pair.before.cpu() * BINS_PER_CHANNEL).long().clamp(0, BINS_PER_CHANNEL - 1)
            indices = (bins[0].flatten(1) * strides[:, None]).sum(0)
            counts += indices.bincount((pair.weight.cpu().flatten() > 0).float(), len(counts))
        occupied = (counts > MIN_BIN_FRACTION * counts.sum()).nonzero()
        colors = (occupied // strides % BINS_PER_CHANNEL + 0.5) / BINS_PER_CHANNEL
        return cls(normalization, colors, mean_side_px)

    def with_match_target(
        self, pairs: Sequence[SubsampledPair], stages: Sequence[Stage], encoder: EncoderProvider
    ) -> Self:
        """Add the patches of evenly spaced befores, after the normalization in `stages`."""
        count = min(len(pairs), MAX_TARGET_IMAGES)
        selected = [pairs[rank * len(pairs) // count] for rank in range(count)]
        images = [self.normalize_image(pair.downsampled_image, stages) for pair in selected]
        return replace(self, match_target=MatchTarget.from_images(images, encoder))

    def find_normalization(self, stages: Sequence[Stage]) -> int | None:
        """Return the index of the stage that normalizes to this example, if there is one."""
        for index, stage in enumerate(stages):
            if isinstance(stage, NormalizationStage) and torch.equal(
                stage.light_target, self.normalization.light_target
            ):
                return index
        return None

    def normalize_image(self, image: Tensor, stages: Sequence[Stage]) -> Tensor:
        """Apply that stage to a small (1, 3, height, width). `stages` are on the CPU."""
        if (index := self.find_normalization(stages)) is None:
            return image
        _, context = stages[index].bind_context(ImageContext.from_downsampled(image.cpu()))
        return context.downsampled_image.to(image.device)

    def detect_shifts(
        self, stage: Stage, image: Tensor, mask: Tensor | None, size: Sequence[int]
    ) -> list[DistributionShift]:
        """Return the shifts that affect `stage` on an image whose (height, width) is `size`.

        `image` is (1, 3, height, width) and may be downsampled. `mask` matches it, if given.
        """
        types = {type(each) for each in stage.iterate_stages()}
        row_step, column_step = (max(1, side // SAMPLES_PER_SIDE) for side in image.shape[2:])
        colors = image[0, :, ::row_step, ::column_step].cpu().flatten(1).T.float().clamp(0, 1)
        if mask is not None:
            colors = colors[mask[::row_step, ::column_step].cpu().flatten() > 0]
        unseen = (torch.cdist(colors, self.colors).amin(1) > MAX_COLOR_DISTANCE).float().mean()
        size_ratio = compute_mean_side(*size) / self.mean_side_px
        shifts = []
        is_normalized = bool(types & {NormalizationStage, MatchingStage})
        if LookStage in types and not is_normalized and unseen > MAX_UNSEEN_FRACTION:
            shifts.append(DistributionShift.COLOR)
        if stage.capabilities.halo_px and not 1 / MAX_SIZE_RATIO < size_ratio < MAX_SIZE_RATIO:
            shifts.append(DistributionShift.SIZE)
        return shifts
