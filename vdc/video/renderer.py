"""Applies an edit to the consecutive frames of a video."""

import copy
from dataclasses import replace
from typing import override

from torch import Tensor

from ..batch.renderer import ImageRenderer
from ..edit import Edit
from ..execution import ExecutionContext
from ..image_io import DecodedImage
from ..planning import ApplyOptions
from ..progress import CancelCheck
from ..stages.base import ImageContext
from ..stages.sequence import StageSequence
from .smoothing import FrameClock, insert_smoothing

CLOCK_SIDE_PX = 128
MIN_LUT_PIXEL_COUNT = 500_000  # building the LUT costs as much as 33 such frames


class FrameRenderer(ImageRenderer):
    """Unless the edit is steered, its measurements are smoothed and its grain never repeats."""

    def __init__(
        self, edit: Edit, options: ApplyOptions, execution: ExecutionContext, region: Tensor | None
    ) -> None:
        super().__init__(edit, options, execution, region)
        self._clock = FrameClock()

    def render_frame(
        self, image: DecodedImage, time_s: float, check_cancelled: CancelCheck
    ) -> DecodedImage:
        self._clock.advance_frame(image.to_preview(CLOCK_SIDE_PX), time_s)
        return self.render_image(image, check_cancelled)

    @override
    def _is_lut_faster(self, pixel_count: int) -> bool:
        return pixel_count > MIN_LUT_PIXEL_COUNT

    @override
    def _prepare_stages(self) -> StageSequence:
        insert_smoothing(stages := copy.deepcopy(self._stages), self._clock)
        return stages

    @override
    def _build_context(self, image: DecodedImage, execution: ExecutionContext) -> ImageContext:
        context = super()._build_context(image, execution)
        return replace(context, get_seed=lambda: self._clock.frame_index)
