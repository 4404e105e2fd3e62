"""The outcome and reason of a learning run, and their text."""

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image

from devkit import samples
from vdc.ops.color import compute_luma
from vdc.ops.geometry import resize_image
from vdc.ops.metrics import compute_psnr
from vdc.reporting.verdict import describe_evaluation
from vdc.selection.evaluation import EvaluationResult, Outcome, Reason


def convert_to_gray(image):
    return compute_luma(image).expand_as(image)


def test_pairs_without_a_common_edit_give_the_identity():
    names = ("astronaut", "chelsea", "rocket", "coffee")
    images = [samples.load_photo(name, 96, 96) for name in names]
    result = learn_pixel_edit(list(map(convert_to_gray, images)), images, steps=4)
    query = samples.load_photo("camera", 96, 96)
    assert result.evaluation.outcome is Outcome.NOT_LEARNED
    assert torch.equal(apply_pixel_edit(result.edit, query), query)


def test_colorization_is_not_learned_and_advises_a_model():
    image = samples.load_photo("astronaut")
    result = learn_pixel_edit(quantize_image(convert_to_gray(image)), image)
    assert get_stage_kinds(result.edit) == []
    assert result.evaluation.reason is Reason.COLORIZATION
    assert result.edit.summary.startswith("Not learned: the colours cannot be told from the greys")
    assert "connect a diffusion model" in result.edit.summary


def test_exposure_correction_from_one_pair_advises_matching():
    image = samples.load_photo("chelsea")
    result = learn_pixel_edit(quantize_image(0.3 * image), image)
    assert result.evaluation.reason is Reason.IMAGE_SPECIFIC_EXPOSURE
    assert get_stage_kinds(result.edit) == ["correction", "look"]
    assert "use match" in result.edit.summary


def add_haze(image, density):
    """Blend toward light gray, more at the top of the frame."""
    opacity = density * torch.linspace(1.1, 0.9, image.shape[2])[:, None]
    depth_noise = resize_image(torch.rand(1, 1, 24, 24), *image.shape[2:]) - 0.5
    return quantize_image(image.lerp(torch.tensor(0.85), opacity * (1 + 0.4 * depth_noise)))


def test_haze_removal_is_scaled_to_each_image():
    example, query = (samples.load_photo(name, 128, 128) for name in ("astronaut", "coffee"))
    result = learn_pixel_edit(add_haze(example, 0.55), example)
    assert get_stage_kinds(result.edit) == ["correction"]
    assert result.evaluation.outcome is Outcome.PARTLY_LEARNED
    before = add_haze(query, 0.2)
    psnr = compute_psnr(apply_pixel_edit(result.edit, before), query)
    assert psnr > compute_psnr(before, query) + 5


def test_grade_with_local_gains_is_partly_learned():
    image = samples.load_photo("chelsea")
    gains = 0.6 + 0.2 * resize_image(torch.rand(1, 1, 12, 12), 256, 256)
    result = learn_pixel_edit(image, quantize_image(samples.apply_grade(image) * gains))
    assert result.evaluation.outcome is Outcome.PARTLY_LEARNED
    assert result.edit.summary.startswith("Partly learned: ")


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_text(reason):
    evaluation = EvaluationResult(Outcome.NOT_LEARNED, reason, 20.0, 20.0)
    text = describe_evaluation(evaluation, has_model=True)
    assert text.startswith("Not learned: ") and text.endswith(".")
    assert "connect a diffusion model" not in text
