"""A prompt model: the prompt encoder, and the weights that adapt a UNet to grids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..steering.stage import NullPrompt
from .encoder import EncoderConfig, PromptEncoder
from .grid import build_target_mask, join_cells


@dataclass(frozen=True)
class BaseModelInfo:
    """Identifies the checkpoint that a prompt model adapts."""

    name: str
    family: str
    layer_digest: str  # of the layer shapes, which fine-tunes share
    latent_channels: int
    model_channels: int  # of the UNet's first convolution


@dataclass(frozen=True)
class PromptModelConfig:
    base: BaseModelInfo
    encoder: EncoderConfig
    vit_name: str
    vit_config: dict[str, Any]
    cell_px: int
    guidance: float = 1.0
    zero_terminal_snr: bool = True
    uses_color_transfer: bool = True  # on the befores and the query, ahead of the encoders


class PromptNetworks(nn.Module):
    def __init__(self, config: PromptModelConfig) -> None:
        super().__init__()
        self.encoder = PromptEncoder(config.encoder)
        # Equivalent to extra input channels of the UNet's first convolution.
        self.input_projection = nn.Conv2d(
            config.base.latent_channels + 3, config.base.model_channels, 3, padding=1, bias=False
        )
        nn.init.zeros_(self.input_projection.weight)


@dataclass(frozen=True)
class PromptModel:
    config: PromptModelConfig
    networks: PromptNetworks
    lora: dict[str, Tensor]  # by the keys of ComfyUI's LoRA loader
    null: NullPrompt  # the context of the blocks that do not receive the visual prompt


def build_conditioning_grid(latents: Tensor) -> Tensor:
    """Map `latents` (batch, cells - 1, channels, h, w) to (batch, channels + 3, height, width).

    The channels are the latent grid with the query copied into the target cell, the target mask,
    and the y and x coordinates within each cell, in -1..1.
    """
    cells = torch.cat([latents, latents[:, -1:]], 1)
    batch_size, cell_count, _, height, width = cells.shape
    axes = (torch.linspace(-1, 1, side).to(latents) for side in (height, width))
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    coordinate_grid = join_cells(coordinates.expand(batch_size, cell_count, -1, -1, -1))
    grid = join_cells(cells)
    return torch.cat([grid, build_target_mask(grid, cell_count // 2), coordinate_grid], 1)
