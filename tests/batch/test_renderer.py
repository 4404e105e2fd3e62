"""Rendering a file in strips gives the result of applying the edit to the whole tensor."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import apply_pixel_edit
from image_variants import build_exif
from PIL.ExifTags import Base as Tag
from simulated_device import accelerator, simulated_device  # noqa: F401

from devkit import samples
from vdc.batch.renderer import ImageRenderer
from vdc.execution import ExecutionContext
from vdc.image_io import read_image
from vdc.ops.conversion import to_pil
from vdc.ops.geometry import downsample_image, downsample_strips
from vdc.planning import ApplyOptions
from vdc.serialization.condition import load_condition

# A look with a vignette and clarity, then detail, grain and an overlay.
CONDITION_PATH = Path(__file__).parents[1] / "frozen" / "0.2.0" / "condition.safetensors"


def test_strips_match_the_whole_tensor(tmp_path, accelerator):  # noqa: F811
    edit, path = load_condition(CONDITION_PATH), tmp_path / "a.png"
    to_pil(samples.load_photo("coffee", 96, 160)).save(path, exif=build_exif({Tag.Orientation: 6}))
    image = read_image(path)
    pixels = apply_pixel_edit(edit, image.to_pixels(), stages="finish alone")
    expected = image.with_pixels(pixels).samples.astype(int)
    for execution in (ExecutionContext(tile_px=96), ExecutionContext(accelerator)):
        renderer = ImageRenderer(edit, ApplyOptions(stages="finish alone"), execution)
        with torch.no_grad():
            actual = renderer.render_image(image, lambda: None).samples
        assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("size", [(50, 70), (700, 900), (1601, 1703)])
def test_downsampling_strips_matches_downsampling_the_image(size):
    image = torch.rand(1, 3, *size)
    actual = downsample_strips(lambda rows: image[:, :, rows], *size)
    assert torch.equal(actual, downsample_image(image))
