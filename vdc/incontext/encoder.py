"""The visual prompt encoder (ImageBrush, section 3.2)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .boxes import FULL_BOX
from .vit import TOKEN_GRID_SIDE

BOX_OCTAVE_COUNT = 6
HEAD_WIDTH = 64


@dataclass(frozen=True)
class EncoderConfig:
    token_width: int
    context_width: int
    layer_count: int = 5  # 0 is the ablation without a prompt encoder
    hidden_width: int = 768
    uses_boxes: bool = True


class PromptEncoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_width
        self.null_context = nn.Parameter(torch.zeros(1, 1, config.context_width))
        if not config.layer_count:
            return
        self.pair_projection = nn.Linear(2 * config.token_width, width)
        self.query_projection = nn.Linear(config.token_width, width)
        self.position_embedding = nn.Parameter(0.3 * torch.randn(TOKEN_GRID_SIDE**2, width))
        self.box_mlp = nn.Sequential(
            nn.Linear(8 * BOX_OCTAVE_COUNT, width), nn.SiLU(), nn.Linear(width, width)
        )
        head_count = width // HEAD_WIDTH
        layers = (
            nn.TransformerEncoderLayer(
                width, head_count, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(config.layer_count)
        )
        self.transformer = nn.Sequential(
            *layers, nn.LayerNorm(width), nn.Linear(width, config.context_width)
        )

    def forward(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """Map `tokens` (batch, cells - 1, tokens, width) and `boxes` (batch, n, 4) to a context.

        A before and its after are concatenated token by token, so examples may come in any number
        and order.
        """
        if not self.config.layer_count:
            return self.null_context.expand(len(tokens), -1, -1)
        before, after, query = tokens[:, :-1:2], tokens[:, 1::2], tokens[:, -1]
        pair_tokens = self.pair_projection(torch.cat([before, after - before], -1))
        if not self.config.uses_boxes:
            boxes = boxes.new_tensor(FULL_BOX).expand_as(boxes)
        frequencies = 2 ** torch.arange(BOX_OCTAVE_COUNT).to(boxes)
        angles = (math.pi * boxes[..., None] * frequencies).flatten(-2)
        sequence = [
            (pair_tokens + self.position_embedding).flatten(1, 2),
            self.query_projection(query) + self.position_embedding,
            self.box_mlp(torch.cat([angles.sin(), angles.cos()], -1)),
        ]
        context: Tensor = self.transformer(torch.cat(sequence, 1))
        return context
