"""Random sampling and the array operations that the data generators share."""

import math
import random
from collections.abc import Callable, Mapping

import cv2
import numpy as np

ImageArray = np.ndarray  # float32 (H, W, 3) in [0, 1]
Filter = Callable[[ImageArray], ImageArray]
# (image, severity) -> degraded image. Severity 1 is the strength that was sampled.
Degradation = Callable[[ImageArray, float], ImageArray]


class Sampler(random.Random):
    """A seeded source of random scalars and arrays."""

    def __init__(self, seed: int | str) -> None:
        super().__init__(seed)
        self.arrays = np.random.default_rng(self.getrandbits(63))

    def sample_log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def sample_factor(self, max_ratio: float) -> float:
        """Return a log-uniform factor in [1 / `max_ratio`, `max_ratio`]."""
        return self.sample_log_uniform(1 / max_ratio, max_ratio)

    def sample_bool(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def sample_key[T](self, weights: Mapping[T, float]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def sample_normal(self, *shape: int) -> np.ndarray:
        return self.arrays.standard_normal(shape, np.float32)

    def sample_uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return low + (high - low) * self.arrays.random(shape, np.float32)


def blur_image(image: ImageArray, sigma_px: float) -> ImageArray:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma_px)).reshape(image.shape)


def sharpen_image(image: ImageArray, sigma_px: float, amount: float) -> ImageArray:
    return image + amount * (image - blur_image(image, sigma_px))


def compute_luma(image: ImageArray) -> np.ndarray:
    """Return the (H, W, 1) Rec. 601 luma of `image`."""
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[..., None]


def to_uint8(image: ImageArray) -> np.ndarray:
    return (image.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def to_float(pixels: np.ndarray) -> ImageArray:
    return pixels.astype(np.float32) / 255
