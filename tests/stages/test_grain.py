"""The grain stage: detection, measurement and synthesis."""

from dataclasses import replace

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.edit import Edit
from vdc.ops.color import compute_luma
from vdc.ops.filters import gaussian_blur
from vdc.ops.geometry import resize_image
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.stages.grain import GrainStage, fit_grain

EXAMPLE = samples.load_photo("astronaut", 240, 360)
PORTRAIT = samples.load_photo("coffee", 330, 220)


def convert_to_gray(image):
    return 0.1 + 0.8 * compute_luma(image)


def add_grain(image):
    noise = gaussian_blur(torch.randn_like(image[:, :1]), 0.7)
    return quantize_image((image + 0.04 * noise / noise.std()).expand(-1, 3, -1, -1))


def read_grainy_tiles(device=None):
    torch.manual_seed(0)
    return build_dataset(
        [EXAMPLE], [add_grain(EXAMPLE)], ignore_progress, None, device
    ).read_tiles()


def test_grain_is_measured_apart_from_the_color_and_synthesized_per_image():
    edit = learn_pixel_edit(EXAMPLE, add_grain(convert_to_gray(EXAMPLE))).edit
    assert get_stage_kinds(edit) == ["look", "grey", "grain"]
    frames = torch.full((2, 3, 240, 360), 0.5)
    first, second = apply_pixel_edit(edit, frames)
    assert torch.equal(first, apply_pixel_edit(edit, frames[:1])[0])
    assert torch.allclose(first, apply_pixel_edit(edit, frames[:1], tile=100)[0], atol=1e-5)
    assert first.std() == pytest.approx(0.04, rel=0.25)
    assert (first - second).std() > first.std()
    assert (first.diff().std() / first.std()).item() == pytest.approx(0.89, rel=0.15)
    result = apply_pixel_edit(edit, PORTRAIT)
    assert torch.equal(result.amin(1), result.amax(1))
    assert compute_psnr(gaussian_blur(result, 3), gaussian_blur(convert_to_gray(PORTRAIT), 3)) > 38


@pytest.mark.parametrize("sigma_px", [0, 0.6, 2.5])
@pytest.mark.parametrize("side_px", [96, 192])
def test_grain_in_a_smaller_frame_is_as_strong_as_the_reduced_example(sigma_px, side_px):
    (stage := GrainStage(384, sigma_px, 0)).strengths.fill_(0.05)
    example, actual = (
        apply_pixel_edit(Edit((stage,)), torch.full((1, 3, side, side), 0.5))
        for side in (384, side_px)
    )
    assert 0.9 < actual.std() / resize_image(example, side_px, side_px).std() < 1.3


def test_fit_ignores_pixels_outside_the_training_split():
    tiles = read_grainy_tiles()
    corrupted = [replace(tile, after=tile.after * tile.train_weight) for tile in tiles]
    expected, actual = (fit_grain(each, 300, 0) for each in (tiles, corrupted))
    assert actual.get_stored_settings() == expected.get_stored_settings()
    assert torch.equal(actual.strengths, expected.strengths)


def test_accelerator_fit_equals_the_cpu_fit(accelerator):
    expected, actual = (fit_grain(read_grainy_tiles(each), 300, 0) for each in (None, accelerator))
    assert actual.strengths.device == accelerator
    assert actual.get_stored_settings() == pytest.approx(expected.get_stored_settings())
    torch.testing.assert_close(actual.strengths.cpu(), expected.strengths)
