"""Simulated originals whose fault differs from image to image, made from finished photographs."""

import torch
from torch import Tensor

from vdc.ops.color import decode_srgb, encode_srgb

# Per channel.
FILM_BASE, FILM_GAMMAS = (0.75, 0.40, 0.22), (0.55, 0.60, 0.68)  # the orange mask's transmittance
FADED_BLACK, FADED_WHITE_LOSS = (0.35, 0.18, 0.14), (0.03, 0.12, 0.25)
FILM_TOE = 0.02  # linear light
MAX_EXPOSURE_STOPS = 1.5


def simulate_negative(image: Tensor) -> Tensor:
    """Return the scan of a color negative of (1, 3, height, width), at a random exposure."""
    light = decode_srgb(image) * 2 ** _draw_uniform(1, -MAX_EXPOSURE_STOPS, MAX_EXPOSURE_STOPS)
    transmittance = (1 + light / FILM_TOE) ** -_to_channels(FILM_GAMMAS)
    return encode_srgb(_to_channels(FILM_BASE) * transmittance)


def simulate_faded_print(image: Tensor) -> Tensor:
    """Return a reddish print of (1, 3, height, width), each dye faded by a random amount."""
    age = _draw_uniform(1, 0.4, 1.2)
    black = age * _to_channels(FADED_BLACK) * _draw_uniform(3, 0.7, 1.3)
    white = 1 - age * _to_channels(FADED_WHITE_LOSS) * _draw_uniform(3, 0.7, 1.3)
    return black + (white - black) * image ** (1 - age * _draw_uniform(3, 0, 0.2))


def _draw_uniform(count: int, lower: float, upper: float) -> Tensor:
    return torch.empty(count, 1, 1).uniform_(lower, upper)


def _to_channels(values: tuple[float, float, float]) -> Tensor:
    return torch.tensor(values)[:, None, None]
