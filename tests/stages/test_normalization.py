"""The normalization stage: per-image exposure, white balance and haze."""

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image

from devkit import samples
from devkit.samples import change_exposure
from vdc.data.loading import build_dataset
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.stages.normalization import fit_normalization

EXAMPLE = samples.load_photo("astronaut", 240, 360)
PORTRAIT = samples.load_photo("coffee", 330, 220)


def create_bracketed_pairs():
    frames = [EXAMPLE[..., n : n + 200, 2 * n : 2 * n + 300] for n in (0, 14, 28)]
    befores = list(map(change_exposure, frames, (-1.5, 0, -0.7)))
    return befores, [quantize_image(samples.apply_grade(frame)) for frame in frames]


@pytest.fixture(scope="module")
def normalized_edit():
    torch.manual_seed(0)
    return learn_pixel_edit(*create_bracketed_pairs()).edit


def test_pairs_that_differ_in_exposure_give_a_normalization_and_no_detail_stage(normalized_edit):
    assert get_stage_kinds(normalized_edit) == ["metering", "look"]
    for stops in (-2, -0.3):
        result = apply_pixel_edit(normalized_edit, change_exposure(EXAMPLE, stops))
        assert compute_psnr(result, samples.apply_grade(EXAMPLE)) > 30


def test_a_small_blinking_light_does_not_change_the_rest_of_the_frame(normalized_edit):
    frames = change_exposure(PORTRAIT, -1).repeat(2, 1, 1, 1)
    frames[:, :, 40:56, 30:46] = torch.tensor([0.02, 1.0]).view(2, 1, 1, 1)
    light_off, light_on = apply_pixel_edit(normalized_edit, frames)[:, :, 70:]
    assert (light_on - light_off).abs().max() < 1 / 255


def test_accelerator_fit_equals_the_cpu_fit(accelerator):
    def fit_on_device(device):
        torch.manual_seed(0)
        dataset = build_dataset(*create_bracketed_pairs(), ignore_progress, None, device)
        return fit_normalization(dataset.subsampled_pairs, lambda: None)

    expected, actual = fit_on_device(None), fit_on_device(accelerator)
    assert actual.light_target.device == accelerator
    assert actual.corrections == expected.corrections == ["exposure"]
    assert actual.exposure == pytest.approx(expected.exposure, abs=1e-3)
    torch.testing.assert_close(actual.light_target.cpu(), expected.light_target)
