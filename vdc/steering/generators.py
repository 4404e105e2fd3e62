"""The condition generators (VDC, section 3.3), and their ablations from its Table 2."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from .contexts import estimate_context_scale

# Workflows store these values.
GeneratorKind = Literal[
    "per step", "per step, from text", "single", "single, told the step", "none"
]
FOURIER_FREQUENCY_COUNT = 256
FOURIER_SCALE = 10.0
HIDDEN_WIDTH = 128
NULL_INITIALIZATION_GAIN = 0.1  # of the last layer, when the output starts at the empty prompt


class ContextGenerator(nn.Module):
    """Returns the contexts of all steps, (steps, tokens, width)."""

    inputs: Tensor
    base_context: Tensor

    def __init__(
        self,
        kind: GeneratorKind,
        step_count: int,
        null_context: Tensor,
        starts_from_null: bool,
        text_context: Tensor | None = None,
    ) -> None:
        super().__init__()
        token_count, width = null_context.shape
        self.step_count = step_count
        self.output_scale = estimate_context_scale(null_context) if starts_from_null else 1.0
        base_context = null_context.clone() if starts_from_null else torch.zeros_like(null_context)
        self.register_buffer("base_context", base_context)
        gain = NULL_INITIALIZATION_GAIN if starts_from_null else 1.0
        if kind == "none":
            self.register_buffer("inputs", torch.zeros(step_count, token_count, width))
            self.layers = nn.Sequential(_Bias(0.1 * gain * torch.randn_like(self.inputs)))
            return
        text_context = null_context if text_context is None else text_context
        self.register_buffer("inputs", _build_inputs(kind, step_count, text_context, token_count))
        network_count = step_count if kind.startswith("per step") else 1
        self.layers = nn.Sequential(
            _BatchedLinear(network_count, self.inputs.shape[-1], HIDDEN_WIDTH),
            nn.ReLU(),
            _BatchedLinear(network_count, HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
            _BatchedLinear(network_count, HIDDEN_WIDTH, width, gain),
        )

    def forward(self) -> Tensor:
        contexts = self.base_context + self.output_scale * self.layers(self.inputs)
        return contexts.expand(self.step_count, -1, -1)


def _build_inputs(
    kind: GeneratorKind, step_count: int, text_context: Tensor, token_count: int
) -> Tensor:
    """Return the fixed network input, (1 or steps, tokens, features)."""
    if kind == "per step, from text":
        tokens = text_context[torch.arange(token_count) % len(text_context)]
        return tokens[None] / estimate_context_scale(text_context)
    positions = torch.arange(token_count) / token_count
    if kind == "single, told the step":
        times = torch.arange(step_count) / step_count
        coordinates = torch.cartesian_prod(times, positions).view(step_count, token_count, 2)
    else:
        coordinates = positions.view(1, token_count, 1)
    frequencies = FOURIER_SCALE * torch.randn(coordinates.shape[-1], FOURIER_FREQUENCY_COUNT)
    angles = 2 * math.pi * coordinates @ frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)


class _BatchedLinear(nn.Module):
    """`count` independent linear layers, with nn.Linear's initialization times `gain`."""

    def __init__(self, count: int, in_features: int, out_features: int, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain / math.sqrt(in_features)
        self.weight, self.bias = (
            nn.Parameter(torch.empty(count, row_count, out_features).uniform_(-bound, bound))
            for row_count in (in_features, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class _Bias(nn.Module):
    def __init__(self, initial_value: Tensor) -> None:
        super().__init__()
        self.bias = nn.Parameter(initial_value)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias
