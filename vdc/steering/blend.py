"""A gated mix of the base stages' result and the steered image, per pixel and frequency band.

Each band of the result lies between those of the two inputs, and the gates read only local
energies. So the blend cannot add colors or content of its own.
"""

import torch
from torch import Tensor, nn

from ..ops.color import compute_luma
from ..ops.filters import BAND_SIGMAS_PX, gaussian_blur, split_frequency_bands

COMPONENT_COUNT = 2 * (len(BAND_SIGMAS_PX) + 1)  # luma and chroma of each band, finest first
FEATURE_COUNT = COMPONENT_COUNT + 2 * len(BAND_SIGMAS_PX)
HIDDEN_WIDTH = 24
ENERGY_SIGMA_PX = 3.0


class Blend(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden_layer = nn.Linear(FEATURE_COUNT, HIDDEN_WIDTH)
        self.gate_layer = nn.Linear(HIDDEN_WIDTH, COMPONENT_COUNT)

    def forward(self, base: Tensor, steered: Tensor) -> Tensor:
        """Blend two (count, 3, height, width) images. The result is in 0..1."""
        offset = self.mix_components(*decompose_difference(base, steered))
        return (base + offset.movedim(-1, 1)).clamp(0, 1)

    def mix_components(self, features: Tensor, components: Tensor) -> Tensor:
        """Return the gated sum, (..., 3), for the results of `decompose_difference`."""
        gates = self.gate_layer(self.hidden_layer(features).tanh()).sigmoid()
        return (gates[..., None] * components).sum(-2)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            "blend.gates.0.weight": self.hidden_layer.weight.detach(),
            "blend.gates.0.bias": self.hidden_layer.bias.detach(),
            "blend.gates.2.weight": self.gate_layer.weight.detach(),
            "blend.gates.2.bias": self.gate_layer.bias.detach(),
        }


def decompose_difference(base: Tensor, steered: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's log-energy features, and components that sum to `steered - base`.

    Their shapes are (count, height, width, FEATURE_COUNT) and (..., COMPONENT_COUNT, 3).
    """
    band_components = []
    for band in split_frequency_bands(steered - base):
        luma = compute_luma(band)
        band_components += [luma.expand_as(band), band - luma]
    components = torch.stack(band_components, 1)
    lumas = torch.cat([compute_luma(base), compute_luma(steered)], 1)
    luma_bands = torch.cat(split_frequency_bands(lumas)[:-1], 1)
    energies = torch.cat([components.square().mean(2), luma_bands.square()], 1)
    features = (gaussian_blur(energies, ENERGY_SIGMA_PX) + 1e-6).log() / 3 + 3
    return features.movedim(1, -1), components.permute(0, 3, 4, 1, 2)
