"""Samples clean images: crops of scenes and faces, cutouts, flat graphics and text."""

import string
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .sampling import ImageArray, Sampler, blur_image, compute_luma, to_float, to_uint8

SCENE_SCALES = (1.0, 0.8, 0.62, 0.45, 0.32)
FACE_SCALES = tuple(0.93**power for power in range(14))

_load_font = cache(ImageFont.truetype)


class ImageSource:
    """Reads the `directory` that `pretraining.prepare` wrote, for crops up to `max_crop_px`."""

    def __init__(self, directory: Path, max_crop_px: int) -> None:
        self._scenes = _load_pyramids(directory / "scenes", SCENE_SCALES, max_crop_px)
        self._faces = _load_pyramids(directory / "faces", FACE_SCALES, max_crop_px)
        self._cumulative_weights = list(accumulate(map(_compute_sampling_weight, self._scenes)))
        cutout_paths = sorted((directory / "cutouts").iterdir())
        self._cutouts = [Image.open(path).convert("RGBA") for path in cutout_paths]
        self._font_paths = sorted((directory / "fonts").iterdir())

    def sample_image(self, rng: Sampler, side: int) -> ImageArray:
        """Return a (`side`, `side`, 3) image with random orientation and color."""
        weights = {
            self._sample_scene: 75,
            self._sample_face: 8,
            self._sample_cutouts: 9,
            self._sample_shapes: 5,
            self._sample_text: 3,
        }
        pixels = rng.sample_key(weights)(rng, side)
        pixels = pixels[:, ::-1] if rng.sample_bool() else pixels
        pixels = np.rot90(pixels, rng.randrange(4)) if rng.sample_bool(0.3) else pixels
        image = _jitter_color(rng, to_float(np.ascontiguousarray(pixels)))
        # A camera's full-size image is softer than these downsampled ones.
        return blur_image(image, rng.uniform(0.4, 1.0)) if rng.sample_bool(0.1) else image

    def _sample_scene(self, rng: Sampler, side: int) -> np.ndarray:
        (scene,) = rng.choices(self._scenes, cum_weights=self._cumulative_weights)
        return _sample_crop(rng, scene, side)

    def _sample_face(self, rng: Sampler, side: int) -> np.ndarray:
        return _sample_crop(rng, rng.choice(self._faces), side)

    def _sample_cutouts(self, rng: Sampler, side: int) -> np.ndarray:
        canvas = Image.fromarray(self._sample_scene(rng, side))
        for cutout in rng.choices(self._cutouts, k=rng.randint(1, 2)):
            left, top = (side // 2 - rng.randrange(length) for length in cutout.size)
            canvas.paste(cutout, (left, top), cutout)
        return np.array(canvas)

    def _sample_shapes(self, rng: Sampler, side: int) -> np.ndarray:
        """Flat graphics, from one color to 50 overlapping shapes and lines."""
        scene_colors = self._sample_scene(rng, side).reshape(-1, 3)
        palette = rng.arrays.integers(256, size=(64, 3)) if rng.sample_bool() else scene_colors
        canvas = np.full((2 * side, 2 * side, 3), rng.choice(palette), np.uint8)
        for _ in range(int(rng.sample_log_uniform(0.7, 50))):
            center, size = rng.arrays.integers(2 * side, size=2), rng.sample_log_uniform(6, side)
            corners = (center + size * rng.sample_normal(rng.randint(3, 5), 2)).astype(np.int32)
            kind, color = rng.randrange(4), rng.choice(palette).tolist()
            if kind == 0:
                cv2.circle(canvas, center.tolist(), int(size), color, -1, cv2.LINE_AA)
            elif kind == 1:
                cv2.rectangle(canvas, corners[0].tolist(), corners[1].tolist(), color, -1)
            elif kind == 2:
                cv2.fillPoly(canvas, [corners], color, cv2.LINE_AA)
            else:
                cv2.polylines(canvas, [corners], True, color, rng.randint(1, 6), cv2.LINE_AA)
        return np.asarray(cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA))

    def _sample_text(self, rng: Sampler, side: int) -> np.ndarray:
        blank = to_uint8(np.full((side, side, 3), rng.choice((1.0, rng.random()))))
        background = self._sample_scene(rng, side) if rng.sample_bool(0.4) else blank
        canvas, size = Image.fromarray(background), round(rng.sample_log_uniform(9, 40))
        alphabet = string.ascii_letters + string.digits + " " * 12
        lines = ("".join(rng.choices(alphabet, k=2 * side // size)) for _ in range(side // size))
        minimum = 0 if background.mean() > 127 else 170
        color = tuple(rng.randint(minimum, minimum + 85) for _ in range(3))
        font = _load_font(rng.choice(self._font_paths), size)
        ImageDraw.Draw(canvas).text((0, 0), "\n".join(lines), color, font)
        return np.array(canvas)


def _load_pyramid(path: Path, scales: tuple[float, ...], min_side_px: int) -> list[np.ndarray]:
    image = Image.open(path).convert("RGB")
    sizes = [(round(image.width * scale), round(image.height * scale)) for scale in scales]
    return [
        np.array(image.resize(size, Image.Resampling.LANCZOS))
        for size in sizes
        if min(size) >= min_side_px
    ]


def _load_pyramids(
    directory: Path, scales: tuple[float, ...], min_side_px: int
) -> list[np.ndarray]:
    """Return uint8 arrays of each image in `directory` at each of `scales`."""
    load = partial(_load_pyramid, scales=scales, min_side_px=min_side_px)
    with ThreadPoolExecutor() as executor:
        pyramids = executor.map(load, sorted(directory.iterdir()))
        return [level for pyramid in pyramids for level in pyramid]


def _compute_sampling_weight(pixels: np.ndarray) -> float:
    """Return a weight that grows with the size and the mean gradient of `pixels`."""
    gradient = float(np.abs(np.diff(pixels[::4, :, 1].astype(np.float32))).mean())
    return float((min(gradient, 7) + 0.5) * pixels.size**0.4)


def _sample_crop(rng: Sampler, pixels: np.ndarray, side: int) -> np.ndarray:
    top, left = (rng.randint(0, length - side) for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def _jitter_color(rng: Sampler, image: ImageArray) -> ImageArray:
    if rng.sample_bool(0.12):
        image = np.ascontiguousarray(image[..., rng.sample(range(3), 3)])
    if rng.sample_bool(0.5):
        saturation = max(0.0, rng.uniform(-0.1, 1.25))
        image = saturation * image + (1 - saturation) * compute_luma(image)
    if rng.sample_bool(0.5):
        gamma = rng.sample_factor(1.5) * (1 + 0.06 * rng.sample_normal(3))
        image = image.clip(1e-4, 1) ** gamma * rng.uniform(0.65, 1.15)
    return image.clip(0, 1)
