"""A linear filter, shared by the color channels, that is attenuated where it would ring."""

import torch
from torch import Tensor

from ...ops.filters import compute_blur_radius, gaussian_blur
from ...ops.geometry import pad_reflected
from ..base import Capabilities, ImageContext, Stage, TileTransform

RADIUS_PX = 10
SIDE_PX = 2 * RADIUS_PX + 1
RMS_SIGMA_PX = 3.0
ATTENUATION_ORDER = 6


class KernelStage(Stage):
    kind = "kernel"
    taps: Tensor  # (21, 21), of output minus input; they sum to 0, so flat colors are unchanged
    rms_limit: Tensor  # scalar: the local RMS at which the residual is halved

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("taps", torch.zeros(SIDE_PX, SIDE_PX))
        self.register_buffer("rms_limit", torch.ones(()))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(halo_px=RADIUS_PX + compute_blur_radius(RMS_SIGMA_PX))

    @property
    def is_sharpening(self) -> bool:
        """Whether the filter amplifies stripes with a period of about 12 px."""
        phase = torch.arange(4 * SIDE_PX, device=self.taps.device) / 2
        stripes = phase.sin().expand(1, 1, 4, -1)
        return bool(sum((self.compute_residual(x) * x).sum() for x in (stripes, stripes.mT)) > 0)

    def compute_residual(self, image: Tensor) -> Tensor:
        """Return the cross-correlation of (..., height, width) with `taps`."""
        # An FFT is faster than a 21x21 convolution, and a GPU does not round it to TF32.
        padded = pad_reflected(image, RADIUS_PX)
        size = padded.shape[-2:]
        spectrum = torch.fft.rfft2(padded) * torch.fft.rfft2(self.taps, size).conj()
        return torch.fft.irfft2(spectrum, size)[..., : image.shape[-2], : image.shape[-1]]

    def forward(self, image: Tensor) -> Tensor:
        """Return the unclipped result for (count, 3, height, width)."""
        residual = self.compute_residual(image)
        # A deblurring filter rings on an image that is already sharp.
        attenuation = 1 + (compute_local_rms(residual) / self.rms_limit) ** ATTENUATION_ORDER
        return image + residual / attenuation

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return lambda tile, box: context.mix_pixels(tile, self)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"taps": self.taps, "limit": self.rms_limit}


def compute_local_rms(residual: Tensor) -> Tensor:
    """Return (count, 1, height, width): the RMS over the channels and a Gaussian window."""
    return gaussian_blur(residual.square().mean(1, keepdim=True), RMS_SIGMA_PX).sqrt()
