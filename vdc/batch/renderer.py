"""Applies an edit to a decoded file, without a full-size float copy unless the edit is steered."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ..apply import PassRunner, RegionBuffers, apply_to_batch, build_image_context
from ..edit import Edit
from ..errors import VDCError
from ..execution import ExecutionContext
from ..image_io import DecodedImage
from ..image_io.color.converters import ColorConverter
from ..image_io.conversion import convert_bit_depth, reduce_image
from ..image_io.image import split_into_strips
from ..ops.geometry import PixelBox, downsample_strips
from ..planning import ApplyOptions, Pass, join_pixel_stages, plan_passes, require_region_inputs
from ..progress import forward_cancellation
from ..stages.base import ImageContext
from ..stages.grain import GrainStage
from ..stages.overlay.stage import OverlayStage
from ..stages.sequence import StageSequence
from ..statistics import DistributionShift

MIN_LUT_PIXEL_COUNT = 4_000_000  # building the LUT costs as much as four such images
MAX_CACHED_LUTS = 2  # 64 MiB each
STATISTICS_SIDE_PX = 512


def require_learned_edit(edit: Edit, options: ApplyOptions) -> None:
    """Raise if `edit` was not learned. Formats 1 to 4 show that only by having no active stage."""
    if not (edit.is_learned and plan_passes(edit, ApplyOptions(stages=options.stages))):
        raise VDCError(
            'This edit is empty, or Learn said "Not learned", so no file was written: '
            "follow the advice in its summary, and learn it again."
        )


class ImageRenderer:
    """Renders one edit on many images. `check_cancelled` is called after each tile.

    `region` is (height, width) in 0..1, at any size. Results are reduced to `long_edge_px`.
    """

    def __init__(
        self,
        edit: Edit,
        options: ApplyOptions,
        execution: ExecutionContext,
        region: Tensor | None = None,
        long_edge_px: int = 0,
    ) -> None:
        self._edit, self._options, self._execution = edit, options, execution
        self._region, self._long_edge_px = region, long_edge_px
        self._device = execution.device or torch.device("cpu")
        require_learned_edit(edit, options)
        passes = plan_passes(edit, options)
        require_region_inputs(passes, execution.encoder, region is not None)
        self._is_steered = any(each.steering for each in passes)
        self._stages = join_pixel_stages(passes)
        self._luts: dict[ColorConverter, np.ndarray] = {}
        self._get_runner = lru_cache(2)(self._create_runner)  # landscape and portrait

    def render_image(
        self, image: DecodedImage, check_cancelled: Callable[[], None]
    ) -> DecodedImage:
        """Reduce first, so that grain and overlays are drawn on the delivered pixels.

        An edit that repairs the source's own pixels is applied before the reduction instead.
        """
        execution = replace(self._execution, progress=forward_cancellation(check_cancelled))
        if self._needs_source_pixels():
            result = reduce_image(self._apply_edit(image, execution), self._long_edge_px)
        else:
            result = self._apply_edit(reduce_image(image, self._long_edge_px), execution)
        return convert_bit_depth(result, image.bit_depth)

    def detect_shifts(self, image: DecodedImage) -> list[DistributionShift]:
        """Return how `image` differs from what the edit was learned on."""
        if self._edit.statistics is None:
            return []
        preview = image.to_preview(STATISTICS_SIDE_PX)
        return self._edit.statistics.detect_shifts(self._stages, preview, None, image.size)

    def _needs_source_pixels(self) -> bool:
        depends_on_scale = any(
            (isinstance(stage, OverlayStage) and stage.is_removal)
            or (isinstance(stage, GrainStage) and stage.scaling == 1)
            for stage in self._stages.modules()
        )
        return self._is_steered or depends_on_scale or self._stages.capabilities.halo_px > 0

    def _apply_edit(self, image: DecodedImage, execution: ExecutionContext) -> DecodedImage:
        if self._is_steered:
            regions = RegionBuffers(None if self._region is None else [self._region])
            pixels = apply_to_batch(
                self._edit, image.to_pixels(), None, self._options, execution, regions
            )
            return image.with_pixels(pixels)
        height, width, channel_count = image.samples.shape
        is_rgb8 = (channel_count, image.bit_depth) == (3, 8)
        if (
            is_rgb8
            and self._is_lut_faster(height * width)
            and self._stages.capabilities.is_pointwise
        ):
            return image.with_samples(_look_up_colors(image, self._get_lut(image, execution)))
        return image.with_samples(self._render_strips(image, execution))

    def _render_strips(self, image: DecodedImage, execution: ExecutionContext) -> np.ndarray:
        def read_pixels(strip: PixelBox) -> Tensor:
            return image.read_rows(slice(strip.top, strip.top + strip.height))

        context, runner = self._build_context(image, execution), self._get_runner(*image.size)
        samples = image.allocate_samples()
        report_tile = partial(execution.progress, "", 0, 1)
        for strip, pixels in runner.render_strips(read_pixels, context, None, report_tile):
            image.write_rows(samples, strip.top, pixels.cpu())
        return samples

    def _build_context(self, image: DecodedImage, execution: ExecutionContext) -> ImageContext:
        device, (height, width) = self._device, image.size
        converter, source = image.color_converter, image.orient_samples(image.samples)

        def subsample(row_step: int, column_step: int) -> Tensor:
            return converter.to_srgb(source[::row_step, ::column_step])

        context = build_image_context(
            size=image.size,
            downsample=lambda side_px: downsample_strips(
                image.read_rows, height, width, side_px
            ).to(device),
            subsample=subsample,
            is_out_of_range=converter.exceeds_srgb,
            execution=execution,
            occurrences=Counter(),
        )
        if self._region is not None:
            context.region = self._region.to(device, torch.float32)[None, None]
        return context

    def _create_runner(self, height: int, width: int) -> PassRunner:
        pass_ = Pass(self._prepare_stages())
        return PassRunner(pass_, height, width, self._device, self._options, self._execution)

    def _is_lut_faster(self, pixel_count: int) -> bool:
        return pixel_count > MIN_LUT_PIXEL_COUNT

    def _prepare_stages(self) -> StageSequence:
        return self._stages

    def _get_lut(self, image: DecodedImage, execution: ExecutionContext) -> np.ndarray:
        """Return the result for every 8-bit color. Indices and entries are 0x00BBGGRR."""
        if image.color_converter not in self._luts:
            packed = np.arange(1 << 24, dtype="<u4")
            colors = packed.view(np.uint8).reshape(4096, 4096, 4)[..., :3]
            colors[:] = self._render_strips(
                replace(image, samples=colors, orientation=1), execution
            )
            if len(self._luts) == MAX_CACHED_LUTS:
                del self._luts[next(iter(self._luts))]
            self._luts[image.color_converter] = packed
        return self._luts[image.color_converter]


def _look_up_colors(image: DecodedImage, lut: np.ndarray) -> np.ndarray:
    result = image.allocate_samples()
    for rows in split_into_strips(result):
        red, green, blue = (image.samples[rows, :, index].astype(np.int32) for index in range(3))
        packed = lut.take(blue << 16 | green << 8 | red)
        for index in range(3):
            result[rows, :, index] = packed >> 8 * index
    return result
