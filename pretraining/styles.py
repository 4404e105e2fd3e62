"""Deliberate changes to detail. Each `sample_*` function returns one filter, for many images."""

import cv2
import numpy as np

from .blur import sample_blur, sample_halos
from .sampling import Filter, ImageArray, Sampler, blur_image, compute_luma, to_float, to_uint8


def sample_smoothing(rng: Sampler) -> Filter:
    """An edge-preserving filter: bilateral, guided or median."""
    kind = rng.sample_key({"bilateral": 13, "guided": 4, "median": 3})
    sigma_px, range_sigma = rng.uniform(1.5, 7), rng.sample_log_uniform(0.025, 0.2)

    def smooth(image: ImageArray) -> ImageArray:
        if kind == "bilateral":
            diameter = 2 * min(round(2 * sigma_px), 11) + 1
            # OpenCV sums the absolute differences of the three 8-bit channels.
            pixels = cv2.bilateralFilter(to_uint8(image), diameter, 600 * range_sigma, sigma_px)
            return to_float(pixels)
        if kind == "median":
            return to_float(cv2.medianBlur(to_uint8(image), 2 * round(sigma_px / 2) + 1))
        window_px = sigma_px / 1.5
        mean = blur_image(image, window_px)
        variance = (blur_image(image**2, window_px) - mean**2).mean(2, keepdims=True)
        gain = variance / (variance + range_sigma**2)
        return blur_image(gain, window_px) * image + blur_image((1 - gain) * mean, window_px)

    return smooth


def _sample_line_detector(rng: Sampler, kind_weights: dict[str, float]) -> Filter:
    """Return a function from an image to line opacity (H, W, 1) in [0, 1]."""
    kind, sigma_px = rng.sample_key(kind_weights), rng.sample_log_uniform(0.6, 2.0)
    threshold, ramp = rng.sample_log_uniform(0.005, 0.05), rng.sample_log_uniform(0.012, 0.1)
    dodge_sigma_px, exponent = rng.uniform(1.5, 8), rng.sample_log_uniform(1, 4.5)

    def detect_lines(image: ImageArray) -> ImageArray:
        luma = compute_luma(image)
        if kind == "dodge":
            ratio = (luma + 0.002) / (blur_image(luma, dodge_sigma_px) + 0.002)
            return 1 - ratio.clip(0, 1) ** exponent
        if kind == "gradient":
            response = np.hypot(*np.gradient(blur_image(luma, sigma_px), axis=(0, 1)))
        else:
            response = 2 * (blur_image(luma, 1.6 * sigma_px) - blur_image(luma, sigma_px))
        return ((response - threshold) / ramp).clip(0, 1)

    return detect_lines


def sample_outlines(rng: Sampler) -> Filter:
    detect_lines = _sample_line_detector(rng, {"gradient": 4, "laplacian": 2, "dodge": 1})
    opacity, gain = rng.uniform(0.5, 1.0), rng.choice((1.0, rng.uniform(1, 1.4)))
    smooth = sample_smoothing(rng) if rng.sample_bool(0.7) else np.asarray

    def draw_outlines(image: ImageArray) -> ImageArray:
        smoothed = smooth(image)
        return gain * smoothed * (1 - opacity * detect_lines(smoothed))

    return draw_outlines


def sample_line_drawing(rng: Sampler) -> Filter:
    detect_lines = _sample_line_detector(rng, {"gradient": 1, "laplacian": 1, "dodge": 2})
    return lambda image: (1 - detect_lines(image)).repeat(3, 2)


def sample_linear_filter(rng: Sampler) -> Filter:
    """Sharpening or blur."""
    degrade_image = rng.choice((sample_halos, sample_blur))(rng)
    return lambda image: degrade_image(image, 1.0)


def sample_morphology(rng: Sampler) -> Filter:
    operation = rng.choice((cv2.MORPH_ERODE, cv2.MORPH_DILATE, cv2.MORPH_OPEN, cv2.MORPH_CLOSE))
    element = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (rng.choice((3, 5, 7)),) * 2)
    return lambda image: np.asarray(cv2.morphologyEx(image, operation, element))


def sample_band_curves(rng: Sampler) -> Filter:
    """A random gain for small and for large amplitudes in each of three frequency bands."""
    gains = rng.uniform(0.3, 1) * rng.sample_uniform(-1, 1.2, 3, 2)
    knee = rng.sample_log_uniform(0.01, 0.08)

    def apply_curves(image: ImageArray) -> ImageArray:
        result = finer = image
        for sigma_px, (small_gain, large_gain) in zip((0.8, 2, 4), gains, strict=True):
            coarser = blur_image(image, sigma_px)
            band, finer = finer - coarser, coarser
            small = band.clip(-knee, knee)
            result = result + small_gain * small + large_gain * (band - small)
        return result

    return apply_curves
