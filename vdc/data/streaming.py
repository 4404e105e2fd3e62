"""Reads any number of pairs of files at reduced size, and keeps only a ColorSample of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import PairError
from ..execution import ExecutionContext
from ..image_io import ImageFileError, read_reduced_pixels
from ..ops.color import compute_luma
from ..ops.geometry import resize_image
from ..progress import CancelCheck
from ..stages.adaptive.measurement import resize_for_measurement
from .color_sample import ColorSample
from .loading import attach_weight, require_content, require_coverage, require_size
from .pair import SubsampledPair
from .pairing import PairPaths
from .registration.align import align_pair
from .registration.config import RegistrationConfig

READING = "Reading the pairs"
REDUCED_SIDE_PX = 256  # at least, of the shorter side
MIN_IN_PLACE_CORRELATION = 0.5  # of the gradients; below it, a pair is registered


class _ReducedImage(NamedTuple):
    image: Tensor  # with its weight as a fourth channel, if any pixel is excluded
    square: Tensor  # RGB, resized for measurement


@dataclass(frozen=True)
class PairFiles:
    """Pairs of files, by index, and how to read them at reduced size."""

    paths: Sequence[PairPaths]
    masks: Sequence[Tensor] | None
    device: torch.device | None  # None: the CPU
    config: RegistrationConfig

    def read_pair(self, index: int, check_cancelled: CancelCheck) -> SubsampledPair:
        """Return the pair in one frame. Raises ImageFileError or PairError."""
        before, after, is_in_place = self._read_images(index)
        if not is_in_place:
            return self._register_images(index, before.image, after.image, check_cancelled)
        after_image = resize_image(after.image, *before.image.shape[2:])
        return _build_opaque_pair(before.image, after_image)

    def sample_pair(self, index: int, check_cancelled: CancelCheck) -> ColorSample:
        """As `ColorSample.from_pair` of `read_pair`, but faster."""
        before, after, is_in_place = self._read_images(index)
        if not is_in_place:
            pair = self._register_images(index, before.image, after.image, check_cancelled)
            return ColorSample.from_pair(pair)
        size = before.image.shape[2], before.image.shape[3]
        return ColorSample.from_pair(_build_opaque_pair(before.square, after.square), size)

    def _read_images(self, index: int) -> tuple[_ReducedImage, _ReducedImage, bool]:
        """Return the before, the after, and whether they are opaque and need no registration."""
        paths = self.paths[index].before, self.paths[index].after
        before, after = (read_reduced_pixels(x, REDUCED_SIDE_PX).to(self.device) for x in paths)
        require_size(index, *before.shape[2:], *after.shape[2:])
        mask = self.masks[index] if self.masks else None
        before, after = attach_weight(before, mask), attach_weight(after, None)
        squares = [resize_for_measurement(image[:, :3]) for image in (before, after)]
        require_content(index, *squares)
        is_opaque = before.shape[1] == after.shape[1] == 3
        is_in_place = is_opaque and _correlate_gradients(*squares) > MIN_IN_PLACE_CORRELATION
        return _ReducedImage(before, squares[0]), _ReducedImage(after, squares[1]), is_in_place

    def _register_images(
        self, index: int, before: Tensor, after: Tensor, check_cancelled: CancelCheck
    ) -> SubsampledPair:
        if (aligned := align_pair(before, after, check_cancelled, self.config)) is None:
            raise PairError.from_unrelated_images(index)
        before, after, weight = aligned.read_pixels()
        require_coverage(index, weight)
        return SubsampledPair(before, after, weight, before)


def sample_pairs(
    files: PairFiles, execution: ExecutionContext
) -> tuple[dict[int, ColorSample], dict[int, str]]:
    """Return, by index, the sample of each usable pair, and why each other pair is unusable."""
    # Small tensors that outlive each pair's large ones would fragment the heap, by 0.5 MB a pair.
    buffers = list[Tensor]()
    sizes, failures = {}, {}
    for index in range(len(files.paths)):
        report_progress = partial(execution.progress, READING, index, len(files.paths))
        report_progress()
        try:
            sample = files.sample_pair(index, report_progress)
        except PairError as error:  # keeping the error itself would keep the images
            failures[index] = error.reason
        except ImageFileError as error:
            failures[index] = f"{error.path.parent.name}/{error.path.name} {error.reason}"
        else:
            tensors = sample.before, sample.after, sample.weight, sample.measurement
            buffers = buffers or [x.new_empty(len(files.paths), *x.shape) for x in tensors]
            for buffer, tensor in zip(buffers, tensors, strict=True):
                buffer[index] = tensor
            sizes[index] = sample.size
    samples = {}
    for index, size in sizes.items():
        before, after, weight, measurement = (buffer[index] for buffer in buffers)
        samples[index] = ColorSample(before, after, weight, measurement, size)
    return samples, failures


def _build_opaque_pair(before: Tensor, after: Tensor) -> SubsampledPair:
    return SubsampledPair(before, after, torch.ones_like(before[:, :1]), before)


def _correlate_gradients(before: Tensor, after: Tensor) -> float:
    """Return the absolute correlation of the luma gradients of two images of one size."""
    luma = compute_luma(torch.cat([before, after]))
    gradients = torch.cat([luma.diff(dim=axis).flatten(1) for axis in (2, 3)], 1)
    gradients = gradients.sign() * gradients.abs().sqrt()  # so that no few edges dominate
    return abs(float(F.cosine_similarity(gradients[0], gradients[1], 0)))
