"""Noise models. Each `sample_*` function returns one degradation, to apply to many images."""

import math

import cv2
import numpy as np

from .sampling import Degradation, ImageArray, Sampler, blur_image, compute_luma, sharpen_image

RAW_WHITE, RAW_BLACK = 16_000, 16_000  # uint16 range and offset; negative noise is not clipped
DEMOSAIC_METHODS = (cv2.COLOR_BayerRGGB2RGB, cv2.COLOR_BayerRGGB2RGB_EA)


def _generate_noise(rng: Sampler, image: ImageArray, sigma_px: float, chroma: float) -> np.ndarray:
    """Return noise of about unit variance. `chroma` is 0 for gray, 1 for independent channels."""
    noise = chroma * rng.sample_normal(*image.shape)
    if chroma < 1:
        noise += math.sqrt(1 - chroma**2) * rng.sample_normal(*image.shape[:2], 1)
    return blur_image(noise, sigma_px) * max(1.0, 3.3 * sigma_px) if sigma_px else noise


def sample_gaussian_noise(rng: Sampler) -> Degradation:
    deviation = rng.choice((rng.sample_log_uniform(0.008, 0.22), rng.uniform(0.03, 0.16)))
    sigma_px = rng.uniform(0.4, 1.2) if rng.sample_bool(0.2) else 0.0
    chroma = rng.choice((1.0, 1.0, 1.0, 1.0, 0.0, rng.random()))

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        noise = _generate_noise(rng, image, sigma_px, chroma)
        return image + severity * deviation * rng.sample_factor(1.2) * noise

    return degrade_image


def sample_sensor_noise(rng: Sampler) -> Degradation:
    """Shot, read and row noise on a Bayer mosaic, through a camera's processing pipeline.

    Only the noise is demosaiced, as in a pair whose after is the mean of many frames.
    """
    shot_variance = rng.sample_log_uniform(1e-4, 2e-2)
    read_deviation = shot_variance * rng.sample_log_uniform(0.3, 3) + 3e-4
    row_fraction = rng.choice((0.0, 0.0, rng.uniform(0, 0.3)))
    white_balance = np.array([rng.uniform(1.2, 2.5), 1, rng.uniform(1.2, 2.8)], np.float32)
    saturation, method = rng.uniform(1, 1.7), rng.choice(DEMOSAIC_METHODS)
    color_matrix = (saturation * np.eye(3) + (1 - saturation) / 3) * white_balance
    chroma_sigma_px = rng.choice((0.0, rng.sample_log_uniform(0.7, 4)))
    luma_sigma_px = rng.choice((0.0, 0.0, rng.uniform(0.4, 1.0)))
    sharpening, gamma = rng.choice((0.0, rng.uniform(0, 1.2))), rng.uniform(1.7, 2.3)

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        # The offset gives the transfer function a finite slope at black, like that of sRGB.
        linear = (image + 0.05) ** gamma
        raw = (linear - 0.05**gamma).clip(0) / white_balance
        mosaic = raw[..., 1].copy()
        mosaic[::2, ::2], mosaic[1::2, 1::2] = raw[::2, ::2, 0], raw[1::2, 1::2, 2]
        noise = np.sqrt(shot_variance * mosaic + read_deviation**2)
        noise *= rng.sample_normal(*mosaic.shape)
        noise += row_fraction * read_deviation * rng.sample_normal(len(mosaic), 1)
        noise *= severity * rng.sample_factor(1.5)
        encoded = (RAW_BLACK + RAW_WHITE * noise).clip(0, 65_535).astype(np.uint16)
        noise = (cv2.demosaicing(encoded, method).astype(np.float32) - RAW_BLACK) / RAW_WHITE
        noise = np.asarray(cv2.transform(noise, color_matrix))
        noise = (linear + noise).clip(0.05**gamma) ** (1 / gamma) - 0.05 - image
        if chroma_sigma_px:
            luma = compute_luma(noise)
            noise = luma + blur_image(noise - luma, chroma_sigma_px)
        if luma_sigma_px:
            noise = blur_image(noise, luma_sigma_px)
        return image + sharpen_image(noise, 1.2, sharpening)

    return degrade_image


def sample_low_light_noise(rng: Sampler) -> Degradation:
    """Correlated noise and coarse quantization, as in a dark 8-bit file that was brightened."""
    shot_variance = rng.sample_log_uniform(1e-4, 1.5e-2)
    read_deviation = rng.sample_log_uniform(1e-3, 3e-2)
    sigma_px, chroma = rng.uniform(0.3, 0.9), rng.uniform(0.5, 1.0)
    chroma_amount, level_count = rng.uniform(0, 0.7), rng.sample_log_uniform(12, 160)

    def degrade_image(image: ImageArray, severity: float) -> ImageArray:
        linear = image**2
        coarse = _generate_noise(rng, image, 2.5 * sigma_px + 0.5, 1.0)
        noise = _generate_noise(rng, image, sigma_px, chroma)
        noise += chroma_amount * (coarse - compute_luma(coarse))
        gain = severity * rng.sample_factor(1.6)
        noisy = linear + gain * np.sqrt(shot_variance * linear + read_deviation**2) * noise
        return np.round(np.sqrt(noisy.clip(0)) * (level_count / gain)) * (gain / level_count)

    return degrade_image
