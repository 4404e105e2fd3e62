"""The pretrained hypernetwork, which predicts a detail network from example pairs.

Each residual convolution is a shared kernel plus a mixture of expert kernels (CondConv, Yang et al.
2019). The mixture is computed once per edit, so applying and saving need only a plain network.
"""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .detail_network import WIDTHS, DetailNetwork, ResidualBlock

EXPERT_COUNT = 8
EMBEDDING_SIZE = 128
# (output channels, kernel size, stride) of each layer of the pair encoder
ENCODER_LAYERS = ((32, 4, 2), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 1))
ENCODER_RECEPTIVE_FIELD_PX = 40
DEFAULT_PERCEPTUAL_LEVEL = 0.5
# A feature that also reads hidden pixels, which show no edit, understates the edit.
COVERAGE_EXPONENT = 16


class BlockWeights(NamedTuple):
    """The parameters of one residual block of width C, for each of E edits."""

    conv1_weight: Tensor  # (E, C, C, 3, 3)
    conv1_bias: Tensor  # (E, C)
    conv2_weight: Tensor  # (E, C, C, 3, 3)


class BlockGenerator(nn.Module):
    """Maps edit embeddings to the parameters of one residual block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.experts = nn.ParameterList(
            torch.zeros(EXPERT_COUNT * width, width * 9) for _ in range(2)
        )
        self.router = nn.Linear(EMBEDDING_SIZE, 2 * EXPERT_COUNT)
        self.film = nn.Linear(EMBEDDING_SIZE, 2 * width)
        nn.init.normal_(self.film.weight, std=0.01)
        nn.init.zeros_(self.film.bias)

    def forward(self, block: ResidualBlock, embeddings: Tensor) -> BlockWeights:
        coefficients = (0.5 * self.router(embeddings).tanh()).chunk(2, 1)
        weight1, weight2 = (
            conv.weight + (mixture @ experts.view(EXPERT_COUNT, -1)).view(-1, *conv.weight.shape)
            for conv, mixture, experts in zip(
                (block.conv1, block.conv2), coefficients, self.experts, strict=True
            )
        )
        gain, offset = self.film(embeddings).chunk(2, 1)
        weight1 = weight1 * (1 + gain[..., None, None, None])
        return BlockWeights(weight1, block.conv1.bias + offset, weight2)


class DetailHypernetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = DetailNetwork()
        widths = [width for width, _, _ in ENCODER_LAYERS]
        # No padding, so that the pooled features do not depend on the tile size.
        self.pair_encoder = nn.ModuleList(
            nn.Conv2d(input_width, *layer)
            for input_width, layer in zip((12, *widths), ENCODER_LAYERS, strict=False)
        )
        self.embedder = nn.Sequential(
            nn.Linear(sum(widths), 384),
            nn.SiLU(),
            nn.Linear(384, 384),
            nn.SiLU(),
            nn.Linear(384, EMBEDDING_SIZE),
            nn.LayerNorm(EMBEDDING_SIZE),
        )
        self.perceptual_embedding = nn.Parameter(0.3 * torch.randn(EMBEDDING_SIZE))
        self.generators = nn.ModuleList(map(BlockGenerator, (*WIDTHS, *reversed(WIDTHS))))

    def encode_pairs(self, before: Tensor, after: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return mean features (B, F) of pairs (B, 3, H, W) in [0, 1], which may be averaged.

        `mask` (B, 1, H, W) weights the pixels.
        """
        differences = torch.cat([_high_pass(before), _high_pass(after), after - before], 1)
        # asinh compresses the range, so that both faint noise and strong edges are resolved.
        x = torch.cat([(30 * differences).asinh(), 2 * before - 1], 1)
        if min(x.shape[2:]) < ENCODER_RECEPTIVE_FIELD_PX:
            repeats = [-(-ENCODER_RECEPTIVE_FIELD_PX // side) for side in x.shape[2:]]
            x, mask = x.tile(repeats), mask if mask is None else mask.tile(repeats)
        x = x.contiguous(memory_format=torch.channels_last)
        means = []
        for layer, (_, kernel_size, stride) in zip(self.pair_encoder, ENCODER_LAYERS, strict=True):
            x = layer(x).relu_()
            if mask is None:
                means.append(x.mean((2, 3)).float())
            else:
                mask = F.avg_pool2d(mask, kernel_size, stride)
                peak = mask.amax((2, 3), keepdim=True).clamp_min(1e-6)
                weight = (mask / peak) ** COVERAGE_EXPONENT
                means.append((x * weight).sum((2, 3)) / weight.sum((2, 3)).clamp_min(1e-6))
        return torch.cat(means, 1)

    def generate_weights(self, features: Tensor, perceptual_levels: Tensor) -> list[BlockWeights]:
        """Return each block's parameters for `features` (E, F) and `perceptual_levels` (E,)."""
        embeddings = self.embedder((features + 0.02).log() + 1.5)
        embeddings = embeddings + (2 * perceptual_levels[:, None] - 1) * self.perceptual_embedding
        return [
            generator(block, embeddings)
            for generator, block in zip(self.generators, self.network.blocks, strict=True)
        ]

    @torch.no_grad()
    def build_network(
        self, features: Tensor, perceptual_level: float = DEFAULT_PERCEPTUAL_LEVEL
    ) -> DetailNetwork:
        """Return an independent network for the edit with `features` (F,).

        `perceptual_level` runs from 0 (least squared error) to 1 (most texture).
        """
        network = copy.deepcopy(self.network)
        generated = self.generate_weights(features[None], features.new_tensor([perceptual_level]))
        for block, weights in zip(network.blocks, generated, strict=True):
            block.get_parameter("conv1.weight").copy_(weights.conv1_weight[0])
            block.get_parameter("conv1.bias").copy_(weights.conv1_bias[0])
            block.get_parameter("conv2.weight").copy_(weights.conv2_weight[0])
        return network


def _high_pass(image: Tensor) -> Tensor:
    return image - F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
