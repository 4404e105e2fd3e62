"""Applies an edit to images of any size, one tile at a time."""

import copy
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched, count, groupby, product

import torch
from torch import Tensor

from .edit import Edit
from .errors import compute_finite_range, require_finite
from .execution import ExecutionContext
from .ops.geometry import DOWNSAMPLED_SIDE_PX, NormalizedBox, PixelBox, downsample_image, round_up
from .ops.tiling import compute_tiles
from .planning import ApplyOptions, Pass, plan_passes, require_region_inputs
from .stages.baking import bake_color_maps
from .stages.base import LARGE_SIDE_PX, ImageContext, MaskRenderer, TileTransform
from .steering.model import DiffusionModel

APPLYING = "Applying"
STEERING_OVERLAP_PX = 32
HALO_ALIGNMENT_PX = 8  # a multiple of every network's stride, so that all tiles share its grid
# A CPU is fastest on tiles that fit its cache, unless their halos are computed repeatedly.
CPU_TILE_PX, CPU_HALO_TILE_PX = 384, 768
# An accelerator is fastest on few tiles. A stage with a halo may be a network, with many channels.
ACCELERATOR_TILE_PX, ACCELERATOR_HALO_TILE_PX = 2048, 1024
# Pixels transferred to an accelerator at once. They take 24 bytes each, with the result.
MAX_RESIDENT_PIXELS = 26_000_000

type WeightedTile = tuple[PixelBox, Tensor, Tensor]


@dataclass(frozen=True)
class RegionBuffers:
    """The masks that go into and come out of an edit's region stages. Values are in 0..1."""

    supplied: Sequence[Tensor] | None = None  # (height, width) each, in place of the predicted ones
    output: Tensor | None = None  # (count, height, width) zeros; receives the union of those in use


NO_REGIONS = RegionBuffers()


def apply_to_batch(
    edit: Edit,
    images: Tensor,
    masks: Sequence[Tensor] | None,
    options: ApplyOptions,
    execution: ExecutionContext,
    regions: RegionBuffers = NO_REGIONS,
) -> Tensor:
    """Return the edited `images`, (count, 3 or 4, height, width), on their own device.

    Each mask is (height, width) in 0..1, and pixels where it is 0 keep their exact value, as does
    alpha. An image's result does not depend on the other images in the batch.
    """
    passes = plan_passes(edit, options)
    require_region_inputs(passes, execution.encoder, regions.supplied is not None)
    for each in passes:
        run_pass = partial(_run_pass, each, images, masks, regions, options, execution)
        if each.steering is None:
            images = run_pass(None, None)
        else:
            images = execution.run_with_model(each.steering, max(images.shape[2:]), run_pass)
    return images


def _run_pass(
    pass_: Pass,
    images: Tensor,
    masks: Sequence[Tensor] | None,
    regions: RegionBuffers,
    options: ApplyOptions,
    execution: ExecutionContext,
    diffusion: DiffusionModel | None,
    model_tile_px: int | None,
) -> Tensor:
    device, (height, width) = execution.device or images.device, images.shape[2:]
    runner = PassRunner(pass_, height, width, device, options, execution, diffusion, model_tile_px)
    results, occurrences = torch.empty_like(images), Counter[int]()
    results[:, 3:] = images[:, 3:]
    tile_numbers = count(1)

    def report_tile() -> None:
        execution.progress(APPLYING, next(tile_numbers), len(images) * runner.tile_count)

    for index in range(len(images)):
        image, result = images[index, None, :3], results[index, None, :3]
        mask = masks[index].cpu() if masks else None
        if is_additive := runner.is_additive(mask):
            result.copy_(image)
        source = image.to(device) if len(runner.strips) == 1 else image
        context = _build_tensor_context(source, device, execution, occurrences)
        if regions.supplied is not None:
            context.region = regions.supplied[index].to(device, torch.float32)[None, None]
        read_pixels = partial(PixelBox.crop, image=source)
        region = None if regions.output is None else regions.output[index]
        for strip, output in runner.render_strips(read_pixels, context, mask, report_tile, region):
            if is_additive:  # adding a weighted change is exact where the weight is 0
                strip.crop(result).add_(output.to(result.device))
            else:
                strip.crop(result).copy_(output)
    return results


class PassRunner:
    """Runs one pass on images of one size, a full-width strip of tiles at a time."""

    def __init__(
        self,
        pass_: Pass,
        height: int,
        width: int,
        device: torch.device,
        options: ApplyOptions,
        execution: ExecutionContext,
        diffusion: DiffusionModel | None = None,
        model_tile_px: int | None = None,
    ) -> None:
        is_cpu, halo_px = device.type == "cpu", pass_.pixel_stages.capabilities.halo_px
        if is_cpu:
            pass_ = replace(pass_, pixel_stages=bake_color_maps(pass_.pixel_stages, height * width))
            default_tile_px = CPU_HALO_TILE_PX if halo_px else CPU_TILE_PX
        else:
            pass_ = copy.deepcopy(pass_)
            (pass_.steering or pass_.pixel_stages).to(device)
            default_tile_px = ACCELERATOR_HALO_TILE_PX if halo_px else ACCELERATOR_TILE_PX
        self._pass, self._device, self._options, self._diffusion = pass_, device, options, diffusion
        tile_px = execution.tile_px or model_tile_px or default_tile_px
        tiles = compute_tiles(
            height, width, tile_px, STEERING_OVERLAP_PX if diffusion else 0, device
        )
        self.tile_count = len(tiles)
        row_count = MAX_RESIDENT_PIXELS // (tile_px * width)
        if height * width <= MAX_RESIDENT_PIXELS:
            row_count = len(tiles)
        self.strips = _group_into_strips(tiles, 1 if is_cpu else row_count)

    def is_additive(self, mask: Tensor | None) -> bool:
        """Whether `render_strips` yields weighted changes to add to the image, and not results."""
        return mask is not None or self._diffusion is not None

    def render_strips(
        self,
        read_pixels: Callable[[PixelBox], Tensor],
        context: ImageContext,
        mask: Tensor | None,
        report_tile: Callable[[], None],
        region_output: Tensor | None = None,
    ) -> Iterator[tuple[PixelBox, Tensor]]:
        """Yield each strip's box and its output on the device.

        `read_pixels` returns (1, 3, height, width) for a full-width box. `region_output`,
        (height, width), is raised to the mask of each region in use wherever that is higher.
        """
        device, is_additive = self._device, self.is_additive(mask)
        mask_renderers: list[MaskRenderer] = []
        context.report_region = mask_renderers.append
        transform = self._pass.pixel_stages.build_tile_transform(context)
        editor = _TileEditor(self._pass, transform, context, self._options, self._diffusion)
        for strip, strip_tiles in self.strips:
            padded = editor.add_halo(strip)
            pixels = read_pixels(padded).to(device)
            originals = strip.relative_to(padded).crop(pixels)
            strip_mask = None if mask is None else strip.crop(mask).to(device)
            output = torch.zeros_like(originals) if is_additive else torch.empty_like(originals)
            for box, row_weights, column_weights in strip_tiles:
                local = box.relative_to(strip)
                if not is_additive:
                    local.crop(output).copy_(editor.edit_tile(pixels, padded, box))
                elif mask is None or box.crop(mask).any():
                    weight = row_weights * column_weights
                    weight = weight if strip_mask is None else weight * local.crop(strip_mask)
                    change = editor.edit_tile(pixels, padded, box) - local.crop(originals)
                    local.crop(output).add_(weight * change)
                report_tile()
            require_finite(output.sum(dtype=torch.float32), "the finish", "learn the edit again")
            if region_output is not None and mask_renderers:
                boxes = [box for box, _, _ in strip_tiles]
                union = _render_union(mask_renderers, originals, strip, boxes, context)
                strip.crop(region_output).clamp_(min=union.to(region_output.device))
            yield strip, output


def _render_union(
    renderers: Sequence[MaskRenderer],
    pixels: Tensor,
    strip: PixelBox,
    boxes: Sequence[PixelBox],
    context: ImageContext,
) -> Tensor:
    """Return the maximum of the masks over `strip`, which `pixels` fills and `boxes` tile."""
    union = torch.zeros(pixels.shape[2:], device=pixels.device)
    for box, render_mask in product(boxes, renderers):
        local = box.relative_to(strip)
        frame_box = NormalizedBox.from_pixels(box, context.height, context.width)
        local.crop(union).clamp_(min=render_mask(local.crop(pixels).float(), frame_box)[0, 0])
    return union


@dataclass(frozen=True)
class _TileEditor:
    """Applies one pass to the tiles of one image."""

    pass_: Pass
    transform: TileTransform
    context: ImageContext
    options: ApplyOptions
    diffusion: DiffusionModel | None

    def add_halo(self, box: PixelBox) -> PixelBox:
        halo_px = round_up(self.pass_.pixel_stages.capabilities.halo_px, HALO_ALIGNMENT_PX)
        return box.dilate(halo_px, self.context.height, self.context.width)

    def edit_tile(self, pixels: Tensor, pixels_box: PixelBox, box: PixelBox) -> Tensor:
        """Return the result for `box`. `pixels` is the part of the image in `pixels_box`."""
        padded, context, strength = self.add_halo(box), self.context, self.options.strength
        tile = padded.relative_to(pixels_box).crop(pixels).float().contiguous()
        result = self.transform(
            tile, NormalizedBox.from_pixels(padded, context.height, context.width)
        )
        original, result = (box.relative_to(padded).crop(x) for x in (tile, result))
        if strength != 1:
            scaled = original.lerp(result, strength)
            limit = result.clamp_min(1)  # a stage that does not clip may exceed 1
            result = scaled if context.is_out_of_range else scaled.clamp_min_(0).minimum(limit)
        if self.diffusion and self.pass_.steering:
            iterations = self.options.inversion_correction
            return self.pass_.steering.blend_tile(
                self.diffusion, original, result, strength, iterations
            )
        return result


def _group_into_strips(
    tiles: Sequence[WeightedTile], row_count: int
) -> list[tuple[PixelBox, list[WeightedTile]]]:
    """Return full-width strips of `row_count` tile rows (at least 1), each with its tiles."""

    def iterate_strips() -> Iterator[list[WeightedTile]]:
        rows = (list(row) for _, row in groupby(tiles, lambda tile: tile[0].top))
        for group in batched(rows, max(1, row_count)):
            yield [tile for row in group for tile in row]

    return [(strip[0][0].extend_to(strip[-1][0]), strip) for strip in iterate_strips()]


def _build_tensor_context(
    image: Tensor, device: torch.device, execution: ExecutionContext, occurrences: Counter[int]
) -> ImageContext:
    low, high = compute_finite_range(image, "the input image")
    return build_image_context(
        size=(image.shape[2], image.shape[3]),
        downsample=lambda side_px: downsample_image(image, side_px).to(device),
        subsample=lambda row_step, column_step: image[..., ::row_step, ::column_step],
        is_out_of_range=low < 0 or high > 1,
        execution=execution,
        occurrences=occurrences,
    )


def build_image_context(
    size: tuple[int, int],
    downsample: Callable[[int], Tensor],
    subsample: Callable[[int, int], Tensor],
    is_out_of_range: bool,
    execution: ExecutionContext,
    occurrences: Counter[int],
) -> ImageContext:
    """Return the context of an image of `size`, (height, width).

    `downsample` takes the maximum mean side in pixels. The seed depends on the pixels that
    `subsample(row_step, column_step)` returns, and on their `occurrences` in the batch so far.
    """

    @cache
    def compute_seed() -> int:
        samples = subsample(*(max(1, side // 64) for side in size)).cpu().float()
        checksum = zlib.crc32((samples * 255).round().contiguous().numpy().data)
        occurrences[checksum] += 1
        return checksum + occurrences[checksum]

    return ImageContext(
        height=size[0],
        width=size[1],
        downsample=partial(downsample, DOWNSAMPLED_SIDE_PX),
        downsample_large=partial(downsample, LARGE_SIDE_PX),
        get_seed=compute_seed,
        is_out_of_range=is_out_of_range,
        encoder=execution.encoder,
    )
