"""Lossy encoding. Each `sample_*` function returns one degradation, to apply to many images."""

import io

import numpy as np
from PIL import Image

from .sampling import Degradation, ImageArray, Sampler, to_float, to_uint8


def sample_compression(rng: Sampler, min_quality: int = 6) -> Degradation:
    """JPEG or WebP, at a quality from `min_quality` to 90."""
    codec = rng.sample_key({"JPEG": 5, "WEBP": 1})
    quality = rng.sample_log_uniform(min_quality, 90)
    subsampling = rng.sample_key({"4:2:0": 7, "4:2:2": 1, "4:4:4": 2})

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        image_quality = min(95, round(quality * rng.sample_factor(1.15) / severity))
        Image.fromarray(to_uint8(image)).save(
            file := io.BytesIO(), codec, quality=image_quality, subsampling=subsampling, method=0
        )
        return to_float(np.array(Image.open(file)))

    return degrade_image


def sample_banding(rng: Sampler) -> Degradation:
    level_count, dither = rng.sample_log_uniform(6, 48), rng.choice((0, 0, 0.3))

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        step = severity / level_count
        return np.round(image / step + dither * rng.sample_normal(*image.shape)) * step

    return degrade_image
