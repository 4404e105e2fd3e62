"""Builds a PairDataset: validates, matches and registers the pairs, one at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import PairError, VDCError, compute_finite_range
from ..ops.geometry import DOWNSAMPLED_SIDE_PX, compute_mean_side, downsample_image, resize_image
from ..progress import ProgressCallback
from ..stages.base import LARGE_SIDE_PX
from .dataset import PairDataset, plan_tiles
from .export_noise import estimate_export_noise
from .pair import ImagePair, SubsampledPair, copy_pixels
from .registration.align import AlignedPair, Registration, align_pair
from .registration.config import DEFAULT_CONFIG, RegistrationConfig
from .registration.similarity import match_by_content
from .splits import assign_splits

REGISTERING = "Registering the example"
MIN_SIDE_PX = 32
MAX_PAIRS = 64
MIN_WEIGHTED_PIXELS = 256
MAX_BLANK_STD = 0.002
MIN_OPACITY = 0.9  # relative to a mask's or an alpha's maximum; fainter pixels are partly edited
MAX_PAIR_PIXELS = 400_000  # subsampled pixels of one pair
MAX_DATASET_PIXELS = 1_600_000  # of all pairs
MAX_FULL_CONTEXTS = 32  # beyond this many pairs, their downsampled images share a constant area


@dataclass(frozen=True)
class LazySequence[T](Sequence[T]):
    """Calls a loader on every access, and caches nothing."""

    loaders: Sequence[Callable[[], T]]

    def __len__(self) -> int:
        return len(self.loaders)

    def __getitem__(self, index: Any) -> Any:
        loaders = self.loaders[index]
        return LazySequence(loaders) if isinstance(index, slice) else loaders()


def require_pair_count(befores: Sequence[Tensor], afters: Sequence[Tensor], max_count: int) -> None:
    if len(befores) != len(afters):
        raise VDCError(
            f"There are {len(befores)} before images and {len(afters)} after images: "
            "give one after for each before."
        )
    if not 0 < len(befores) <= max_count:
        raise VDCError(f"There are {len(befores)} pairs: give between 1 and {max_count}.")


def build_dataset(
    befores: Sequence[Tensor],
    afters: Sequence[Tensor],
    progress: ProgressCallback,
    masks: Sequence[Tensor] | None = None,
    device: torch.device | None = None,
    config: RegistrationConfig = DEFAULT_CONFIG,
    regions: Sequence[Tensor] | None = None,
) -> PairDataset:
    """Return the registered pairs on `device`, by default that of the images.

    An image is (1, 3 or 4, height, width). A mask or a region is (height, width) in 0..1, and is
    resized to its before. The sequences may be lazy: each item is read once if the afters are in
    order. Only the first pair stays in memory at full size, for overlays and the report.
    """
    require_pair_count(befores, afters, MAX_PAIRS)
    loader = _PairLoader(_ImageSource(befores, afters, masks, device, regions), progress, config)
    register_pair, indices = cache(loader.register_pair), range(len(befores))
    for index in indices:
        register_pair(index, index)
    if not loader.has_difference:
        raise VDCError(
            "before and after are the same image, so they show no edit: "
            "connect the edited copy to after."
        )
    before_thumbnails, after_thumbnails = zip(*loader.thumbnails.values(), strict=True)
    order = match_by_content(before_thumbnails, after_thumbnails, config)
    pairs = []
    for index in indices:
        # An after that is cropped as well as out of order is found only by registering it.
        for other in indices[index:]:
            if pair := register_pair(index, order[other]):
                order[index], order[other] = order[other], order[index]
                pairs.append(pair)
                break
        else:
            raise PairError.from_unrelated_images(index)
    return PairDataset(pairs, masks is not None, tuple(order))


@dataclass(frozen=True)
class _ImageSource:
    """The caller's sequences, and the device to load them to."""

    befores: Sequence[Tensor]
    afters: Sequence[Tensor]
    masks: Sequence[Tensor] | None
    device: torch.device | None
    regions: Sequence[Tensor] | None

    def load_images(self, index: int, after_index: int) -> tuple[Tensor, Tensor]:
        before, after = self.befores[index], self.afters[after_index]
        device = self.device or before.device
        return before.to(device), after.to(device)

    def attach_weights(self, index: int, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        mask = self.masks[index] if self.masks else None
        return attach_weight(before, mask), attach_weight(after, None)

    def reload_pair(self, index: int, after_index: int, registration: Registration) -> AlignedPair:
        images = self.attach_weights(index, *self.load_images(index, after_index))
        return registration.align_images(*images)


class _PairLoader:
    """Registers pairs, and records what matching them by content needs."""

    def __init__(
        self, source: _ImageSource, progress: ProgressCallback, config: RegistrationConfig
    ) -> None:
        self._config = config
        self._source, self._progress, self._pair_count = source, progress, len(source.befores)
        scale = min(1.0, math.sqrt(MAX_FULL_CONTEXTS / self._pair_count))
        self._context_side_px = DOWNSAMPLED_SIDE_PX * scale
        self.thumbnails: dict[int, tuple[Tensor, Tensor]] = {}  # in the input order, on the CPU
        self.has_difference = False

    def register_pair(self, index: int, after_index: int) -> ImagePair | None:
        """Return None if before `index` and after `after_index` are unrelated."""
        check_cancelled = partial(self._progress, REGISTERING, index, self._pair_count)
        check_cancelled()
        before, after = self._source.load_images(index, after_index)
        if index == after_index:
            self._inspect_images(index, before, after)
        aligned = align_pair(
            *self._source.attach_weights(index, before, after), check_cancelled, self._config
        )
        if aligned is None:
            return None
        require_size(index, *aligned.size)
        check_cancelled()
        pair = self._subsample_pair(index, aligned)
        if layout := plan_tiles(self._pair_count).get(index):
            pair = replace(pair, cached_tiles={layout: pair.read_tiles(layout)})
        reload_pair = partial(self._source.reload_pair, index, after_index, aligned.registration)
        load_aligned = reload_pair if index else pair.load_aligned
        return replace(
            pair,
            load_aligned=load_aligned,
            downsample_large=cache(lambda: _downsample_frame(load_aligned(), LARGE_SIDE_PX)),
        )

    def _inspect_images(self, index: int, before: Tensor, after: Tensor) -> None:
        require_size(index, *before.shape[2:], *after.shape[2:])
        for image in (before, after):
            compute_finite_range(image, f"pair {index + 1}")
        self.has_difference = self.has_difference or not torch.equal(before, after)
        before, after = (
            downsample_image(image[:, :3], self._context_side_px).to("cpu", copy=True)
            for image in (before, after)
        )
        self.thumbnails[index] = before, after
        require_content(index, before, after)

    def _subsample_pair(self, index: int, aligned: AlignedPair) -> ImagePair:
        pixel_count = min(MAX_PAIR_PIXELS, MAX_DATASET_PIXELS / self._pair_count)
        step = math.ceil(compute_mean_side(*aligned.size) / math.sqrt(pixel_count))
        before, after, weight = copy_pixels(aligned, step=min(step, *aligned.size))
        require_coverage(index, weight)
        regions = self._source.regions
        region = _align_region(regions[index], aligned, step) if regions else None
        if region is not None and not float(region.min()) < 0.5 < float(region.max()):
            raise VDCError(
                f"The region of pair {index + 1} is all black or all white: paint it white where "
                "the edit differs from the rest, or disconnect it."
            )
        frame = before if aligned.registration.is_moved else aligned.before[:, :3]
        downsampled_image = downsample_image(frame, self._context_side_px).clone()
        return ImagePair(
            index=index,
            registration=aligned.registration,
            subsampled=SubsampledPair(before, after, weight, downsampled_image, step),
            cells=assign_splits(before, after, weight),
            export_noise=estimate_export_noise(aligned),
            is_out_of_range=bool(((before < 0) | (before > 1)).any()),
            load_aligned=lambda: aligned,
            region=region,
        )


def _downsample_frame(aligned: AlignedPair, side_px: int) -> Tensor:
    if not aligned.registration.is_moved:
        return downsample_image(aligned.before[:, :3], side_px).clone()
    step = max(1, int(compute_mean_side(*aligned.size) / (2 * side_px)))
    return downsample_image(aligned.read_pixels(step=step)[0], side_px)


def _align_region(region: Tensor, aligned: AlignedPair, step: int) -> Tensor:
    """Return the before's `region` in the registered frame, as the subsampled pair has it."""
    image = resize_image(region.to(aligned.before.device)[None, None], *aligned.before.shape[2:])
    moved = replace(aligned, before=image.expand(-1, 3, -1, -1))
    return moved.read_pixels(step=min(step, *aligned.size))[0][:, :1].clamp(0, 1)


def require_size(index: int, *sides_px: int) -> None:
    if min(sides_px) < MIN_SIDE_PX:
        message = (
            f"A side of pair {index + 1} is {min(sides_px)} pixels: use images of at least "
            f"{MIN_SIDE_PX}x{MIN_SIDE_PX} to learn from."
        )
        raise PairError(message, index, f"a side is shorter than {MIN_SIDE_PX} pixels")


def require_content(index: int, before: Tensor, after: Tensor) -> None:
    if after.std((2, 3)).max() < MAX_BLANK_STD <= before.std((2, 3)).max():
        message = (
            f"The after of pair {index + 1} is blank, so it shows no edit: "
            "check the file, or the node that made it."
        )
        raise PairError(message, index, "the after is blank")


def require_coverage(index: int, weight: Tensor) -> None:
    if weight.sum() < MIN_WEIGHTED_PIXELS:
        message = (
            f"The mask or the alpha of pair {index + 1} leaves next to nothing to learn from: "
            "paint the mask white where the edit shows, or disconnect it."
        )
        raise PairError(message, index, "the mask or the alpha leaves next to nothing")


def attach_weight(image: Tensor, mask: Tensor | None) -> Tensor:
    """Return RGB, with a binary fourth channel only if its alpha or `mask` excludes pixels."""
    opacities = list(image[0, 3:])
    if mask is not None:
        opacities.append(resize_image(mask.to(image.device)[None, None], *image.shape[2:])[0, 0])
    if all(opacity.min() >= MIN_OPACITY * opacity.max() > 0 for opacity in opacities):
        return image[:, :3]
    is_opaque = torch.stack([opacity > MIN_OPACITY * opacity.max() for opacity in opacities]).all(0)
    # Eroded by one pixel, since editors antialias the edge of a selection.
    weight = -F.max_pool2d(-is_opaque.float()[None, None], 3, 1, 1)
    return torch.cat([image[:, :3], weight], 1)
