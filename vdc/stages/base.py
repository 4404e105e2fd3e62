"""The interface of a stage, and the per-image context that it receives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from ..models.encoder import NO_ENCODER, EncoderProvider
from ..ops.color import compand_negatives, expand_negatives
from ..ops.geometry import NormalizedBox

# Maps a (1, 3, height, width) tile and its position in the frame to a new tile of the same shape.
type TileTransform = Callable[[Tensor, NormalizedBox], Tensor]
# Maps the same to a (1, 1, height, width) mask.
type MaskRenderer = Callable[[Tensor, NormalizedBox], Tensor]

LARGE_SIDE_PX = 768
RESAMPLING_TOLERANCE = 1e-5  # by which rounding can raise a downsampled white above 1


@dataclass
class ImageContext:
    """Whole-image information for the stages that transform the image's tiles."""

    height: int
    width: int
    downsample: Callable[[], Tensor]
    get_seed: Callable[[], int] = int
    is_out_of_range: bool = False  # whether any value is outside 0..1: wide gamut or linear light
    encoder: EncoderProvider = NO_ENCODER
    downsample_large: Callable[[], Tensor] | None = None  # to LARGE_SIDE_PX; None: `downsample`
    # Masks are (1, 1, height, width) in 0..1, and span the frame at any resolution.
    region: Tensor | None = None  # the user's, in place of the predicted one
    get_branch_mask: Callable[[], Tensor | None] = lambda: None  # where a nested stage shows
    report_region: Callable[[MaskRenderer], None] = lambda _: None  # receives each region in use

    def __post_init__(self) -> None:
        """Cache the callables, so that copies of this context share their results."""
        self.downsample = cache(self.downsample)
        self.downsample_large = self.downsample_large and cache(self.downsample_large)

    @classmethod
    def from_downsampled(cls, image: Tensor) -> Self:
        """Return a context for stages that are independent of resolution."""
        is_out_of_range = bool(((image < 0) | (image > 1 + RESAMPLING_TOLERANCE)).any())
        return cls(image.shape[2], image.shape[3], lambda: image, is_out_of_range=is_out_of_range)

    @property
    def downsampled_image(self) -> Tensor:
        """(1, 3, height, width), computed on first use."""
        return self.downsample()

    def clip_result(self, result: Tensor) -> Tensor:
        """Clamp a stage's `result` to 0..1 in place, unless the image itself exceeds that range."""
        return result if self.is_out_of_range else result.clamp_(0, 1)

    def mix_pixels(self, tile: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the clipped result of a `function` that mixes encoded values, such as a filter.

        It receives companded negative values, which would otherwise outweigh all others.
        """
        if not self.is_out_of_range:
            return self.clip_result(function(tile))
        result = function(compand_negatives(tile))
        return result.where(tile >= 0, expand_negatives(result))

    @property
    def large_image(self) -> Tensor:
        """The same, with a mean side of up to LARGE_SIDE_PX."""
        return (self.downsample_large or self.downsample)()


@dataclass(frozen=True)
class Capabilities:
    """What a stage needs and does. Code branches on these, not on display text."""

    halo_px: int = 0  # input pixels that it reads on each side of an output pixel
    is_pointwise: bool = False  # an output pixel depends on that pixel's color alone
    is_pointwise_per_image: bool = False  # the same, once the image's context is known
    transforms_colors: bool = False  # it overrides `transform_colors`
    updates_image_context: bool = False  # it works at any resolution; later stages see its output
    needs_model: bool = False  # a diffusion model
    needs_encoder: bool = False  # the image encoder


class Stage(nn.Module):
    """Reads an image's context once, then transforms its tiles on the device of its own tensors.

    A file stores `kind`, `get_stored_settings()` and `get_stored_tensors()`. Their keys are string
    literals, independent of Python identifiers.
    """

    kind: ClassVar[str]

    @property
    def capabilities(self) -> Capabilities:
        raise NotImplementedError

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        """The forward model. The transform must not modify its input or synchronize the device."""
        raise NotImplementedError

    def bind_context(self, context: ImageContext) -> tuple[TileTransform, ImageContext]:
        """Return the tile transform, and the context for the next stage."""
        transform = self.build_tile_transform(context)
        if not self.capabilities.updates_image_context:
            return transform, context

        def report_region(render_mask: MaskRenderer) -> None:
            context.report_region(lambda tile, box: render_mask(transform(tile, box), box))

        return transform, replace(
            context,
            downsample=lambda: transform(context.downsampled_image, NormalizedBox()),
            downsample_large=lambda: transform(context.large_image, NormalizedBox()),
            report_region=report_region,
        )

    def transform_colors(self, colors: Tensor) -> Tensor:
        """Map each pixel of (1, 3, height, width) as a uniform patch at the frame's center."""
        return colors

    def iterate_stages(self) -> Iterator["Stage"]:
        """Yield the stages that run one after another: not sequences, or a region's branches."""
        yield self

    def get_stored_settings(self) -> dict[str, Any]:
        return {}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return the stage's own tensors, not copies, by stored key."""
        return {}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        """Return a stage with placeholder tensors. Raise ValueError on an out-of-range setting."""
        return cls()

    @classmethod
    def from_stored(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        stage = cls.from_stored_settings(settings)
        copy_stored_tensors(tensors, stage.get_stored_tensors())
        return stage


def list_stored_entries(stages: Iterable[Stage]) -> list[dict[str, Any]]:
    return [{"kind": stage.kind, "settings": stage.get_stored_settings()} for stage in stages]


def collect_stored_tensors(prefix: str, stages: Iterable[Stage]) -> dict[str, Tensor]:
    """Return the tensors of `stages`, by `prefix`, their stage's index and their own key."""
    return {
        f"{prefix}{index}.{key}": tensor
        for index, stage in enumerate(stages)
        for key, tensor in stage.get_stored_tensors().items()
    }


def copy_stored_tensors(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    """Copy by key. Raise ValueError unless the keys and shapes are equal."""
    actual, expected = ({key: tuple(x.shape) for key, x in d.items()} for d in (source, target))
    if actual != expected:
        raise ValueError(f"the tensors are {actual}, and {expected} were expected")
    for key, tensor in target.items():
        tensor.detach().copy_(source[key])
