"""A wide Gaussian blur. Inside a region it reads only that region, so no color bleeds in."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.filters import gaussian_blur
from ..ops.geometry import downsample_image, get_mean_side
from .base import Capabilities, ImageContext, Stage, TileTransform

MIN_SIGMA, MAX_SIGMA = 0.002, 0.1  # fractions of the mean side
SIGMA_PX = 4.0  # a wider blur runs at a lower resolution
WEIGHT_EXPONENT = 6  # excludes pixels that the mask is unsure of
MIN_WEIGHT = 1e-4  # far from any weight, the blur reads every pixel


class BlurStage(Stage):
    kind = "blur"

    def __init__(self, sigma: float = MIN_SIGMA) -> None:
        """`sigma` is a fraction of the image's mean side."""
        super().__init__()
        if not MIN_SIGMA <= sigma <= MAX_SIGMA:
            raise ValueError(f"the blur has sigma={sigma}, outside {MIN_SIGMA}..{MAX_SIGMA}")
        self.sigma = float(sigma)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(updates_image_context=True)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        blurred = self.blur_image(context.large_image, context.get_branch_mask())
        return lambda tile, box: box.sample_maps(blurred, tile)

    def blur_image(self, image: Tensor, mask: Tensor | None) -> Tensor:
        """Return the blur of `image` under a one-channel `mask`. Each size spans the frame."""
        weight = torch.ones_like(image[:, :1])
        if mask is not None:
            weight = F.interpolate(mask, image.shape[2:], mode="bilinear") ** WEIGHT_EXPONENT
            weight += MIN_WEIGHT
        weighted = downsample_image(torch.cat([image * weight, weight], 1), SIGMA_PX / self.sigma)
        blurred = gaussian_blur(weighted, self.sigma * get_mean_side(weighted))
        return blurred[:, :3] / blurred[:, 3:]

    def get_stored_settings(self) -> dict[str, Any]:
        return {"sigma": self.sigma}

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(settings["sigma"])
