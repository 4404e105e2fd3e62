"""Random image transforms. Each `sample_*` function draws the parameters of one.

A transform maps a (1, 3, height, width) image in 0..1 to an unclamped image of the same shape.
"""

import math
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchvision.transforms.functional import adjust_hue

from devkit.samples import draw_outlines
from vdc.ops.color import compute_luma
from vdc.ops.filters import gaussian_blur

Transform = Callable[[Tensor], Tensor]


def sample_tint(rng: random.Random) -> Transform:
    gains = torch.tensor([math.exp(rng.uniform(-0.7, 0.5)) for _ in range(3)])
    return lambda image: image * gains[:, None, None]


def sample_hue_rotation(rng: random.Random) -> Transform:
    return partial(adjust_hue, hue_factor=rng.uniform(-0.5, 0.5))


def sample_saturation(rng: random.Random) -> Transform:
    factor = max(0.0, rng.uniform(-0.7, 2.2))
    return lambda image: compute_luma(image).lerp(image, factor)


def sample_gamma(rng: random.Random) -> Transform:
    exponent = math.exp(rng.choice((-1, 1)) * rng.uniform(0.3, 1.0))
    return lambda image: image**exponent


def sample_haze(rng: random.Random) -> Transform:
    airlight, opacity = _sample_color(rng, 0.4, 1.0), rng.uniform(0.25, 0.6)
    return lambda image: image.lerp(airlight, opacity)


def sample_duotone(rng: random.Random) -> Transform:
    shadow, highlight = _sample_color(rng, 0.0, 0.4), _sample_color(rng, 0.55, 1.0)
    return lambda image: shadow.lerp(highlight, compute_luma(image))


def sample_blur(rng: random.Random) -> Transform:
    return partial(gaussian_blur, sigma_px=rng.uniform(1.0, 4.0))


def sample_outline(rng: random.Random) -> Transform:
    background = _sample_color(rng, 0.75, 1.0)
    return lambda image: draw_outlines(image) * background


def sample_negative(rng: random.Random) -> Transform:
    return lambda image: 1 - image


def _sample_color(rng: random.Random, low: float, high: float) -> Tensor:
    return torch.tensor([rng.uniform(low, high) for _ in range(3)])[:, None, None]
