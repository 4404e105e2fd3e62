"""Makes the channels of a result exactly equal, which a fitted LUT or network only approximates."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..data.pair import SubsampledPair
from ..ops.metrics import compute_weighted_mean
from .base import Capabilities, ImageContext, Stage, TileTransform


class GrayscaleStage(Stage):
    kind = "grey"

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(is_pointwise=True, transforms_colors=True, updates_image_context=True)

    def transform_colors(self, colors: Tensor) -> Tensor:
        # A negative channel, outside the sRGB gamut, would turn a bright color black.
        return colors.clamp_min(0).mean(1, keepdim=True).repeat(1, 3, 1, 1)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return lambda tile, box: self.transform_colors(tile)


@dataclass(frozen=True)
class GrayscaleConfig:
    max_gray_chroma: float = 0.01  # highest minus lowest channel; JPEG rounding stays below it
    min_before_color_fraction: float = 0.05  # a gray before is no evidence of a conversion
    max_after_color_fraction: float = 0.001


DEFAULT_CONFIG = GrayscaleConfig()


def is_grayscale_conversion(
    pairs: Sequence[SubsampledPair], config: GrayscaleConfig = DEFAULT_CONFIG
) -> bool:
    """Return whether some before has color and no after has, over the pixels with weight."""

    def compute_color_fraction(image: Tensor, weight: Tensor) -> float:
        chroma = image.amax(1, keepdim=True) - image.amin(1, keepdim=True)
        return float(compute_weighted_mean((chroma > config.max_gray_chroma).float(), weight))

    before_fraction = max(compute_color_fraction(pair.before, pair.weight) for pair in pairs)
    after_fraction = max(compute_color_fraction(pair.after, pair.weight) for pair in pairs)
    return (
        before_fraction > config.min_before_color_fraction
        and after_fraction < config.max_after_color_fraction
    )
