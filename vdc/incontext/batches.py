"""Training batches. A sample depends only on the seed, the step and its index in the batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from .boxes import FULL_BOX

PROMPT_DROPOUT = 0.05
BOX_DROPOUT = 0.3
# A model infers mean color from the noisy latent where it can (Lin et al. 2023), and in sampling
# that mean depends on the seed. Pure noise and offset noise remove this shortcut.
PURE_NOISE_PROBABILITY = 0.25
OFFSET_NOISE_SIGMA = 0.1
SINGLE_EXAMPLE_PROBABILITY = 0.6  # other steps draw the example count uniformly


class Batch(NamedTuple):
    latents: Tensor  # (batch, cells, channels, height, width); the last cell is the target
    tokens: Tensor  # (batch, cells - 1, tokens, token width)
    boxes: Tensor  # (batch, examples * BOXES_PER_EXAMPLE, 4)
    has_prompt: Tensor  # (batch,) bool
    time: Tensor  # (batch,) in 0..1, where 1 is pure noise
    noise: Tensor  # shaped like `latents`
    offset_noise: Tensor  # (batch, cells, channels, 1, 1)

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))


@dataclass(frozen=True)
class BatchDataset:
    """Maps a step to its batch."""

    edits: Sequence[Sequence[Path]]  # the cache files of each edit's pairs
    seed: int
    max_example_count: int
    sample_indices: range  # this process's part of each batch

    def __getitem__(self, step: int) -> Batch:
        rng = random.Random(f"{self.seed} {step}")
        is_single = rng.random() < SINGLE_EXAMPLE_PROBABILITY
        example_count = 1 if is_single else rng.randint(1, self.max_example_count)
        seeds = (f"{self.seed} {step} {index}" for index in self.sample_indices)
        samples = (self._draw_sample(seed, example_count) for seed in seeds)
        return Batch(*map(torch.stack, zip(*samples, strict=True)))

    def _draw_sample(self, seed: str, example_count: int) -> Batch:
        """Return one sample, without the batch dimension."""
        rng = random.Random(seed)
        edit = rng.choice(self.edits)
        query, *examples = rng.sample(edit, min(example_count + 1, len(edit)))
        paths = [*(examples[index % len(examples)] for index in range(example_count)), query]
        pairs = [safetensors.torch.load(path.read_bytes()) for path in paths]
        latents, tokens = (
            torch.cat([pair[key] for pair in pairs]) for key in ("latents", "tokens")
        )
        boxes = torch.cat([pair["boxes"] for pair in pairs[:-1]])
        if rng.random() < BOX_DROPOUT:
            boxes[:] = torch.tensor(FULL_BOX)
        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        time = torch.tensor(1.0 if rng.random() < PURE_NOISE_PROBABILITY else rng.random())
        has_prompt = torch.tensor(rng.random() >= PROMPT_DROPOUT)
        noise = torch.randn(latents.shape, generator=generator)
        offset = OFFSET_NOISE_SIGMA * torch.randn(*latents.shape[:2], 1, 1, generator=generator)
        return Batch(latents, tokens[:-1], boxes, has_prompt, time, noise, offset)
