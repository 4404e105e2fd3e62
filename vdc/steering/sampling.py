"""Noise levels, and the Euler integrator that sampling and inversion share.

A level is the noise-to-signal ratio, so `x = clean + level * noise`. In that variable DDIM and a
flow model's Euler sampler are the same update, so one path serves every model family.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

TIMESTEP_COUNT = 1000
BETA_RANGE = (0.00085, 0.012)  # Stable Diffusion's scaled linear schedule

type NoisePredictor = Callable[[Tensor, int], Tensor]  # (x, step index) -> dx / dlevel


def compute_noise_levels(path_depth: float, step_count: int) -> tuple[float, ...]:
    """Return `step_count + 1` decreasing levels over the last `path_depth` of SD's schedule.

    A depth of 0.1 in ten steps gives the paper's timesteps 91, 81, ..., 1, followed by 0.
    """
    first_root, last_root = (beta**0.5 for beta in BETA_RANGE)
    betas = torch.linspace(first_root, last_root, TIMESTEP_COUNT, dtype=torch.float64) ** 2
    levels = (1 / (1 - betas).cumprod(0) - 1).sqrt()
    span = path_depth * TIMESTEP_COUNT
    first_timestep = round(span) - 9
    stride = min(span / step_count, (first_timestep - 1) / max(step_count - 1, 1))
    timesteps = [round(first_timestep - step * stride) for step in range(step_count)]
    return tuple(levels[[*timesteps, 0]].tolist())


def level_to_flow_sigma(level: float) -> float:
    """Return a flow model's sigma, in 0..1. That model's own latent is `x * (1 - sigma)`."""
    return level / (1 + level)


def integrate_euler(predict_noise: NoisePredictor, x: Tensor, levels: Sequence[float]) -> Tensor:
    """DDIM (Song et al. 2021) from `levels[0]` to `levels[-1]`, in either direction."""
    for step, (level, next_level) in enumerate(pairwise(levels)):
        x = x + (next_level - level) * predict_noise(x, step)
    return x
