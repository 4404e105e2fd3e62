"""The steering's training loss. Each `latent` is a batch of edited latents of `crops`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import TrainingConfig
from ..ops.geometry import PixelBox, trim_border
from ..ops.metrics import compute_weighted_mean
from .encoded_crops import EncodedCrops
from .linear_decoder import LinearDecoder
from .model import Codec

PIXEL_RANGE_SQUARED = 4  # the paper's pixel loss is in the VAE's range of -1..1
WINDOW_BORDER_PX = 2


@dataclass(frozen=True)
class SteeringLoss:
    config: TrainingConfig
    linear_decoder: LinearDecoder | None = None  # None omits the color term

    def compute_latent_terms(self, crops: EncodedCrops, latent: Tensor) -> Tensor:
        """Return the scalar sum of the terms that do not run the VAE."""

        def compute_mse(residual: Tensor) -> Tensor:
            return compute_weighted_mean(residual**2, crops.weight)

        loss = compute_mse(latent - crops.target)
        if self.config.texture_weight:
            # The latent MSE alone is minimized by a blur wherever detail is unpredictable.
            texture_residual = _measure_texture(latent) - _measure_texture(crops.target)
            loss = loss + self.config.texture_weight * compute_mse(texture_residual)
        if self.linear_decoder is not None:
            color_residual = self.linear_decoder.decode_difference(latent - crops.target)
            loss = loss + self.config.color_weight * compute_mse(color_residual)
        return loss

    def compute_total(self, codec: Codec, crops: EncodedCrops, latent: Tensor) -> Tensor:
        loss = self.compute_latent_terms(crops, latent)
        if self.config.pixel_loss:
            loss = loss + compute_pixel_loss(codec, crops, latent, self.config.pixel_window_px)
        return loss


def compute_pixel_loss(codec: Codec, crops: EncodedCrops, latent: Tensor, window_px: int) -> Tensor:
    """Return the MSE of decoded pixels.

    If `window_px` is less than a crop's side, only one random window of the first crop is decoded.
    """
    height, width = latent.shape[2:]
    window_cells = max(1, window_px * height // crops.target_pixels.shape[2])
    if window_cells >= max(height, width):
        squared_error = (codec.decode(latent) - crops.target_pixels) ** 2
        return PIXEL_RANGE_SQUARED * compute_weighted_mean(squared_error, crops.pixel_weight)
    top, left = (int(torch.randint(max(n - window_cells, 0) + 1, ())) for n in (height, width))
    box = PixelBox(top, left, window_cells, window_cells)
    window, target, weight = (box.crop(each[:1]) for each in (latent, crops.target, crops.weight))
    # A decoder shifts the colors of a small window, so the target is decoded in the same way.
    squared_error = (codec.decode(window) - codec.decode(target)) ** 2
    weight = F.interpolate(weight, squared_error.shape[2:])
    mse = compute_weighted_mean(
        *(trim_border(x, WINDOW_BORDER_PX) for x in (squared_error, weight))
    )
    # At full weight, one window's noisy gradient would dominate the whole batch's latent loss.
    return PIXEL_RANGE_SQUARED * window.numel() / latent.numel() * mse


def _measure_texture(latent: Tensor) -> Tensor:
    """Return the local RMS of the high-pass filtered `latent`, in its shape."""

    def box_blur(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, 3, 1, 1, count_include_pad=False)

    return (box_blur((latent - box_blur(latent)) ** 2) + 1e-4).sqrt()
