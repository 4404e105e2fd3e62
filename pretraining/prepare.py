"""Builds the training directory from the unpacked packages that README.md lists."""

import argparse
import io
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file

from .losses import RESNET_FILE, RESNET_LAYERS

RESNET_REPOSITORY = "timm/resnet18.a1_in1k"
MAX_SIDE_PX = {"scenes": 860, "faces": 480, "cutouts": 280}
MIN_CUTOUT_BYTES = 50_000  # smaller stamps are mostly clip art
# Glob under usr/share -> the largest scale that hides the files' own compression and noise.
SCENE_SCALES = {
    "backgrounds/*_by_*.jpg": 0.5,
    "backgrounds/mate/nature/*.jpg": 0.5,
    "backgrounds/mate/abstract/Elephants.jpg": 0.5,
    "wallpapers/*/contents/images/2560x1600.jpg": 0.5,
    "palapeli/collection/*.jpg": 0.6,
    "tuxpaint/templates/*.jpg": 0.6,
    "tuxtype/images/kcas*.jpg": 0.5,
    "scratch/Media/Backgrounds/*/*.jpg": 0.7,
    "plasma/avatars/photos/*.png": 1.0,
    "libjxl-testdata/external/wesaturate/500px/*_srgb8.png": 1.0,
    "gcompris-qt/rcc/erase.rcc": 0.4,
    "gcompris-qt/rcc/explore_*.rcc": 0.55,
    "gcompris-qt/rcc/categorization.rcc": 0.75,
}
SKIMAGE_SCENES = ("astronaut", "rocket", "camera", "brick", "grass", "gravel")
# File name -> the face's (left, top, right, bottom), as fractions of the image.
FACE_BOXES = {
    "obama.jpg": (0.28, 0.02, 0.78, 0.42),
    "biden.jpg": (0.33, 0.05, 0.87, 0.33),
    "obama3.jpg": (0.36, 0.08, 0.68, 0.36),
    "grace_hopper.jpg": (0.15, 0.03, 0.85, 0.65),
}
ASTRONAUT_FACE_BOX_PX = (120, 0, 340, 230)

ScaledImages = Iterator[tuple[Image.Image, float]]


def _read_images(path: Path) -> Iterator[Image.Image]:
    """Yield the image at `path`, or the opaque WebP images of a Qt resource file."""
    if path.suffix != ".rcc":
        yield Image.open(path)
        return
    data = path.read_bytes()
    for match in re.finditer(rb"RIFF(.{4})WEBP", data, re.DOTALL):
        end = match.start() + 8 + int.from_bytes(match[1], "little")
        image = Image.open(io.BytesIO(data[match.start() : end]))
        if image.mode == "RGB":
            yield image


def _read_scenes(packages: Path) -> ScaledImages:
    for pattern, scale in SCENE_SCALES.items():
        paths = sorted(packages.glob(f"usr/share/{pattern}"))
        if not paths:
            raise FileNotFoundError(f"No file matches usr/share/{pattern} in {packages}")
        yield from ((image, scale) for path in paths for image in _read_images(path))
    yield from ((Image.fromarray(getattr(skimage.data, name)()), 0.8) for name in SKIMAGE_SCENES)


def _read_faces(packages: Path) -> ScaledImages:
    yield Image.fromarray(skimage.data.astronaut()).crop(ASTRONAUT_FACE_BOX_PX), 1.0
    for name, (left, top, right, bottom) in FACE_BOXES.items():
        image = Image.open(next(packages.rglob(name)))
        width, height = image.size
        yield image.crop((left * width, top * height, right * width, bottom * height)), 0.8


def _read_cutouts(packages: Path) -> ScaledImages:
    for path in sorted(packages.glob("usr/share/tuxpaint/stamps/**/*.png")):
        if path.stat().st_size > MIN_CUTOUT_BYTES:
            yield Image.open(path), 0.8


def _write_images(images: ScaledImages, directory: Path) -> None:
    directory.mkdir(parents=True)
    for index, (source, scale) in enumerate(images):
        side = min(MAX_SIDE_PX[directory.name], round(scale * max(source.size)))
        source.draft("RGB", (2 * side, side))
        image = source.convert("RGBA" if directory.name == "cutouts" else "RGB")
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
        if image.mode == "RGBA":
            image.save(directory / f"{index}.webp", quality=98, method=1)
        else:
            image.save(directory / f"{index}.jpg", quality=98, subsampling="4:4:4", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="directory of the unpacked packages")
    parser.add_argument("output", type=Path, help="directory to create")
    options = parser.parse_args()
    _write_images(_read_scenes(options.packages), options.output / "scenes")
    _write_images(_read_faces(options.packages), options.output / "faces")
    _write_images(_read_cutouts(options.packages), options.output / "cutouts")
    shutil.copytree(options.packages / "usr/share/fonts/truetype/dejavu", options.output / "fonts")
    resnet = load_file(hf_hub_download(RESNET_REPOSITORY, "model.safetensors"))
    used = {key: value for key, value in resnet.items() if key.startswith(RESNET_LAYERS)}
    save_file(used, options.output / RESNET_FILE)


if __name__ == "__main__":
    main()
