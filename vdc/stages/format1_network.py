"""The network that files of format 1 hold. It can be applied, but not trained."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.filters import compute_blur_radius, gaussian_blur
from ..ops.geometry import crop_reflected, round_up
from .base import Capabilities, ImageContext, Stage, TileTransform

OUTER_WIDTH, INNER_WIDTH = 40, 64  # channels at strides 2 and 4
STRIDE_PX = 4
PADDING_PX = 16
INPUT_SIGMA_PX = 2.0  # separates the input's detail from its color
OUTPUT_SIGMA_PX = 4.0  # of the optional high-pass filter
DETAIL_GAIN = 8


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features).relu_())


class Format1NetworkStage(Stage):
    kind = "first network"
    background: Tensor  # (4, 1, 1): RGB and opacity of a flat layer under the network's residual

    def __init__(self) -> None:
        super().__init__()
        self.is_high_pass = False  # the residual leaves low frequencies unchanged
        self.averages_flips = False
        self.detail_input = nn.Conv2d(3, OUTER_WIDTH, 6, stride=2, padding=2, bias=False)
        self.color_input = nn.Conv2d(3, OUTER_WIDTH, 2, stride=2)
        self.encoder = _ResidualBlock(OUTER_WIDTH)
        self.downsample = nn.Conv2d(OUTER_WIDTH, INNER_WIDTH, 2, stride=2, bias=False)
        self.bottleneck = _ResidualBlock(INNER_WIDTH)
        self.upsample = nn.ConvTranspose2d(INNER_WIDTH, OUTER_WIDTH, 2, stride=2, bias=False)
        self.decoder = _ResidualBlock(OUTER_WIDTH)
        self.output = nn.Conv2d(OUTER_WIDTH, 12, 3, padding=1, bias=False)
        self.register_buffer("background", torch.zeros(4, 1, 1))

    @property
    def capabilities(self) -> Capabilities:
        # A padded convolution reads `padding` cells beyond a cell of its input.
        outer_layers = (*self.encoder.children(), *self.decoder.children(), self.output)
        halo_px = compute_blur_radius(INPUT_SIGMA_PX) + _sum_paddings(self.detail_input)
        halo_px += 2 * _sum_paddings(*outer_layers) + 4 * _sum_paddings(*self.bottleneck.children())
        halo_px += STRIDE_PX - 1  # from a pixel to the far edge of its cell
        halo_px += compute_blur_radius(OUTPUT_SIGMA_PX) if self.is_high_pass else 0
        return Capabilities(halo_px=halo_px)

    def compute_residual(self, image: Tensor) -> Tensor:
        """Run the network on (count, 3, height, width), whose sides are multiples of 4."""
        image = image.contiguous(memory_format=torch.channels_last)
        blurred = gaussian_blur(image, INPUT_SIGMA_PX)
        detail = DETAIL_GAIN * (image - blurred)
        features = self.encoder(self.detail_input(detail) + self.color_input(blurred - 0.5))
        features = features + self.upsample(self.bottleneck(self.downsample(features)))
        return F.pixel_shuffle(self.output(self.decoder(features)), 2) / DETAIL_GAIN

    def forward(self, image: Tensor) -> Tensor:
        """Return the unclipped result. The network sees `image` clipped to 0..1, as in training."""
        height, width = image.shape[-2:]
        padded_size = (round_up(side, STRIDE_PX) + 2 * PADDING_PX for side in (height, width))
        padded = crop_reflected(image.clamp(0, 1), -PADDING_PX, -PADDING_PX, *padded_size)
        flips = [(), (-1,), (-2,), (-2, -1)] if self.averages_flips else [()]
        residuals = [self.compute_residual(padded.flip(axes)).flip(axes) for axes in flips]
        residual = torch.stack(residuals).mean(0)
        if self.is_high_pass:
            residual = residual - gaussian_blur(residual, OUTPUT_SIGMA_PX)
        base = image.lerp(self.background[:3], self.background[3])
        return base + crop_reflected(residual, PADDING_PX, PADDING_PX, height, width)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return lambda tile, box: context.clip_result(self(tile))

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """The two flags are stored as scalars, which are copies."""
        modules = {
            "detail": self.detail_input,
            "colour": self.color_input,
            "encode.first": self.encoder.first,
            "encode.second": self.encoder.second,
            "down": self.downsample,
            "middle.first": self.bottleneck.first,
            "middle.second": self.bottleneck.second,
            "up": self.upsample,
            "decode.first": self.decoder.first,
            "decode.second": self.decoder.second,
            "out": self.output,
        }
        tensors = {
            "detail_only": torch.tensor(float(self.is_high_pass)),
            "sheet": self.background,
            "mirrored": torch.tensor(float(self.averages_flips)),
        }
        for key, module in modules.items():
            tensors |= module.state_dict(prefix=f"{key}.")
        return tensors

    @classmethod
    def from_stored(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        stage = super().from_stored(settings, tensors)
        stage.is_high_pass = bool(tensors["detail_only"])
        stage.averages_flips = bool(tensors["mirrored"])
        return stage


def _sum_paddings(*convolutions: nn.Module) -> int:
    return sum(int(each.padding[0]) for each in convolutions if isinstance(each, nn.Conv2d))
