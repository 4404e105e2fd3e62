"""Blur and resampling. Each `sample_*` function returns one degradation, for many images."""

import math
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

from .sampling import Degradation, ImageArray, Sampler, sharpen_image, to_float, to_uint8

KERNEL_RADIUS_PX = 10
QUANTIZATION_DEVIATION = 0.0012  # of rounding to 8 bits
DOWNSAMPLING_WEIGHTS = {"BICUBIC": 5, "BILINEAR": 1, "LANCZOS": 2, "BOX": 1}
UPSAMPLING_WEIGHTS = {"BICUBIC": 6, "BILINEAR": 2, "LANCZOS": 1, "NEAREST": 1}


def _sample_kernel_family(rng: Sampler) -> Callable[[float], np.ndarray]:
    """Return a function from a size factor to a Gaussian, defocus or motion kernel."""
    coordinates = np.arange(-KERNEL_RADIUS_PX, KERNEL_RADIUS_PX + 1, dtype=np.float32)
    y, x, angle = coordinates[:, None], coordinates, rng.uniform(0, math.pi)
    along = x * math.cos(angle) + y * math.sin(angle)
    across = y * math.cos(angle) - x * math.sin(angle)
    kind, size = (
        rng.sample_key({"gaussian": 7, "defocus": 1.5, "motion": 1.5}),
        rng.uniform(0.15, 1),
    )
    aspect = rng.uniform(0.4, 1) if rng.sample_bool(0.15) else 1.0

    def build_kernel(factor: float) -> np.ndarray:
        if kind == "gaussian":
            kernel = np.exp(-0.5 * (along**2 + (across / aspect) ** 2) / (3.6 * size * factor) ** 2)
        elif kind == "defocus":
            kernel = (1 + 4.5 * size * factor - np.hypot(x, y)).clip(0, 1)
        else:
            kernel = (1 - np.abs(across)).clip(0) * (1 + 7 * size * factor - abs(along)).clip(0, 1)
        return np.asarray(kernel / kernel.sum(), np.float32)

    return build_kernel


def sample_blur(rng: Sampler) -> Degradation:
    build_kernel = _sample_kernel_family(rng)
    return lambda image, severity: np.asarray(cv2.filter2D(image, -1, build_kernel(severity**0.5)))


def sample_deconvolution_artifacts(rng: Sampler) -> Degradation:
    """The ringing and amplified noise that a Wiener filter leaves, as the kernel stage does."""
    kernel = _sample_kernel_family(rng)(1.0)
    deviation = QUANTIZATION_DEVIATION * rng.choice((1, 1, rng.sample_log_uniform(1, 8)))
    regularization = deviation**2 * rng.sample_log_uniform(100, 1500)

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        padded = np.pad(image.transpose(2, 0, 1), ((0, 0), (8, 8), (8, 8)), "reflect")
        height, width = padded.shape[1:]
        response = np.abs(np.fft.rfft2(kernel, (height, width)))
        frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
        inverse = response / (response**2 + regularization * (frequency / 0.1) ** 2)
        noise = severity * deviation * np.fft.rfft2(rng.sample_normal(*padded.shape))
        spectrum = inverse.astype(np.float32) * (response * np.fft.rfft2(padded) + noise)
        return np.fft.irfft2(spectrum, (height, width))[:, 8:-8, 8:-8].transpose(1, 2, 0)

    return degrade_image


def sample_resampling(rng: Sampler) -> Degradation:
    """Downsampling and upsampling, sometimes followed by the kernel stage's sharpening."""
    factor = rng.choice((2, 3, 4, 4, 4, rng.uniform(1.3, 5)))
    down_filter = Image.Resampling[rng.sample_key(DOWNSAMPLING_WEIGHTS)]
    up_filter = Image.Resampling[rng.sample_key(UPSAMPLING_WEIGHTS)]
    sharpening = rng.uniform(0.3, 1.3) if rng.sample_bool(0.25) else 0.0

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        source = Image.fromarray(to_uint8(image))
        width, height = (round(side / factor ** (severity**0.5)) for side in source.size)
        resampled = source.resize((width, height), down_filter).resize(source.size, up_filter)
        return sharpen_image(to_float(np.array(resampled)), factor / 2.5, sharpening)

    return degrade_image


def sample_halos(rng: Sampler) -> Degradation:
    sigma_px, amount = rng.sample_log_uniform(0.6, 3.0), rng.sample_log_uniform(0.4, 2.5)
    return lambda image, severity: sharpen_image(image, sigma_px, severity * amount)
