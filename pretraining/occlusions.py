"""Rain and dust. Each `sample_*` function returns one degradation, to apply to many images."""

import math

import cv2
import numpy as np

from .sampling import Degradation, ImageArray, Sampler, blur_image, to_float

SUBPIXEL_BITS = 4  # of OpenCV's fixed-point drawing coordinates


def _render_streaks(
    rng: Sampler, side: int, density: float, length_px: float, sigma_px: float
) -> np.ndarray:
    """Return (`side`, `side`) vertical streaks, `density` per pixel, with peaks of about 1.

    Each streak is the outer product of two profiles, so their sum is one matrix product.
    """
    count = 1 + rng.arrays.poisson(density * side * (side + length_px))

    def sample_factors(max_ratio: float) -> np.ndarray:
        return np.exp(math.log(max_ratio) * rng.sample_uniform(-1, 1, count, 1))

    coordinates, sizes = np.arange(side, dtype=np.float32), sample_factors(rng.uniform(1.1, 1.9))
    rows = coordinates - rng.sample_uniform(-length_px / 2, side + length_px / 2, count, 1)
    columns = coordinates - rng.sample_uniform(0, side, count, 1)
    distances = np.abs(rows) / (length_px / 2 * sizes * sample_factors(1.4))
    along = ((1.2 - distances) / rng.uniform(0.2, 1.1)).clip(0, 1)
    # An oscillating drop varies in brightness along its streak.
    phases = rows * sample_factors(1.5) * rng.sample_log_uniform(0.2, 1.2)
    along *= 1 + rng.uniform(0, 0.5) * np.sin(phases + rng.sample_uniform(0, 7, count, 1))
    across = np.exp(-0.5 * np.square(columns / (sigma_px * sizes).clip(0.4)).clip(max=40))
    peaks = np.exp(-rng.uniform(0.7, 3.2) * rng.sample_uniform(0, 1, count, 1))
    return np.asarray((along * peaks).T @ across)


def sample_rain(rng: Sampler) -> Degradation:
    """Bright streaks whose direction, size and density differ between images."""
    density, length_px = rng.sample_log_uniform(1e-3, 8e-3), rng.sample_log_uniform(12, 48)
    sigma_px, brightness = rng.sample_log_uniform(0.42, 1.0), rng.sample_log_uniform(0.2, 0.8)
    max_angle, is_screen_blend = rng.choice((25, 35, 35, 40, 90)), rng.sample_bool(0.3)

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        height, width = image.shape[:2]
        side, angle = math.ceil(math.hypot(height, width)), rng.uniform(-max_angle, max_angle)
        layer_count, rain = rng.choice((1, 1, 2)), np.zeros((height, width), np.float32)
        image_density = density * rng.sample_factor(2.2) / layer_count
        for _ in range(layer_count):
            size = (length_px * rng.sample_factor(1.7), sigma_px * rng.sample_factor(1.5))
            streaks = _render_streaks(rng, side, image_density, *size)
            matrix = cv2.getRotationMatrix2D((side / 2, side / 2), rng.gauss(angle, 3), 1)
            matrix[:, 2] += ((width - side) / 2, (height - side) / 2)
            rain += cv2.warpAffine(streaks, matrix, (width, height), flags=cv2.INTER_CUBIC).clip(0)
        rain *= np.exp(rng.uniform(0, 0.8) * blur_image(rng.sample_normal(height, width), 1.0))
        layer = (severity * brightness * rng.sample_factor(1.8) * rain)[..., None]
        return image + (layer * (1 - image) if is_screen_blend else layer)

    return degrade_image


def sample_dust(rng: Sampler) -> Degradation:
    """Specks, snow, hairs and scratches, in black, white or both."""
    speck_density = rng.sample_log_uniform(3e-4, 6e-3)
    hair_density = rng.choice((0, rng.sample_log_uniform(1e-4, 6e-4)))
    radius_px = rng.sample_log_uniform(0.6, 3.0)
    values, scale = rng.choice(((0,), (1,), (1,), (0, 1))), 2**SUBPIXEL_BITS

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        height, width = image.shape[:2]
        area = severity * rng.sample_factor(2) * height * width
        for value in values:
            alpha = np.zeros((height, width), np.uint8)
            for _ in range(rng.arrays.poisson(speck_density * area / max(radius_px, 1))):
                center = (rng.randrange(scale * width), rng.randrange(scale * height))
                radius = round(scale * radius_px * rng.sample_factor(2))
                opacity = [rng.randint(90, 255)]
                cv2.circle(alpha, center, radius, opacity, -1, cv2.LINE_AA, SUBPIXEL_BITS)
            for _ in range(rng.arrays.poisson(hair_density * area)):
                curvature = rng.uniform(0, 1.5) * rng.sample_normal(10, 2).cumsum(0)
                offsets = (5 * rng.sample_normal(1, 2) + curvature).cumsum(0)
                path = (scale * (rng.arrays.uniform(0, (width, height)) + offsets)).astype(np.int32)
                opacity = [rng.randint(80, 255)]
                cv2.polylines(alpha, [path], False, opacity, 1, cv2.LINE_AA, SUBPIXEL_BITS)
            image = image + blur_image(to_float(alpha), 0.5)[..., None] * (value - image)
        return image

    return degrade_image
