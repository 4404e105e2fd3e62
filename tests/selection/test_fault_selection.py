"""Haze and underexposure are corrected by each image's own amount, and a look is not."""

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image

from devkit.samples import apply_grade, change_exposure, load_photo
from vdc.data.loading import build_dataset
from vdc.edit import Edit
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.selection.config import FaultConfig
from vdc.selection.faults import select_correction
from vdc.stages.correction.stage import CorrectionStage
from vdc.stages.look.fit import fit_color_look

pytestmark = pytest.mark.usefixtures("disable_gradients")
EXAMPLE, QUERY = (load_photo(name, 96, 96) for name in ("astronaut", "coffee"))


def add_haze(image, density, depth_range=0.15):
    """The density falls toward the bottom of the frame."""
    depth = torch.linspace(1, 1 - depth_range, image.shape[2])[:, None]
    return quantize_image(image.lerp(torch.tensor(0.88), density * depth))


def add_darkness(image, stops):
    return quantize_image(change_exposure(image, -stops) + 0.006 * torch.randn_like(image))


def select_for_pair(before, after, device=None, masks=None):
    torch.manual_seed(0)
    dataset = build_dataset([before], [after], ignore_progress, masks, device)
    color_look = fit_color_look(dataset.subsampled_pairs, lambda: None)
    return select_correction(dataset, color_look, FaultConfig())


@pytest.mark.parametrize(
    ("add_fault", "example_amount", "query_amounts"),
    [(add_haze, 0.45, (0.25, 0.45, 0.65)), (add_darkness, 5.0, (2.5, 5.0, 6.5))],
)
def test_one_pair_corrects_other_amounts_and_leaves_a_faultless_image(
    add_fault, example_amount, query_amounts
):
    before = add_fault(EXAMPLE, example_amount)
    edit = learn_pixel_edit(before, EXAMPLE, steps=4).edit
    assert get_stage_kinds(edit)[0] == "correction"
    assert compute_psnr(apply_pixel_edit(edit, before), EXAMPLE) > 26
    for amount in query_amounts:
        assert compute_psnr(apply_pixel_edit(edit, add_fault(QUERY, amount)), QUERY) > 23
    assert compute_psnr(apply_pixel_edit(edit, QUERY), QUERY) > 40


def test_a_grade_is_learned_together_with_the_haze():
    edit = learn_pixel_edit(add_haze(EXAMPLE, 0.45), apply_grade(EXAMPLE), steps=4).edit
    assert get_stage_kinds(edit) == ["correction", "look"]
    graded_db, ungraded_db = (
        compute_psnr(apply_pixel_edit(each, add_haze(QUERY, 0.3)), apply_grade(QUERY))
        for each in (edit, Edit(edit.stages[:1]))
    )
    assert graded_db > max(25, ungraded_db + 1)


@pytest.mark.parametrize(
    "add_fault", [lambda x: add_haze(x, 0.4, depth_range=0), lambda x: change_exposure(x, -2)]
)
def test_an_exact_correction_keeps_its_amount_unless_an_image_lacks_the_fault(add_fault):
    edit = learn_pixel_edit(add_fault(EXAMPLE), EXAMPLE, steps=4).edit
    assert edit.list_stages()[0].is_limiter
    assert compute_psnr(apply_pixel_edit(edit, add_fault(QUERY)), QUERY) > 40
    assert compute_psnr(apply_pixel_edit(edit, QUERY), QUERY) > 28


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (EXAMPLE, change_exposure(EXAMPLE, 1.5)),
        (EXAMPLE, quantize_image((1.5 * EXAMPLE - 0.4).clamp(0, 1))),
        (change_exposure(EXAMPLE, -3), apply_grade(change_exposure(EXAMPLE, -3))),
        (add_haze(EXAMPLE, 0.4), apply_grade(add_haze(EXAMPLE, 0.4))),
        (quantize_image(0.7 - 0.4 * EXAMPLE), EXAMPLE),
    ],
    ids=["brightening", "crushed blacks", "graded night", "graded haze", "negative"],
)
def test_a_look_is_not_taken_for_a_correction(before, after):
    assert select_for_pair(before, after) is None


def test_a_masked_edit_is_not_measured_on_the_whole_image():
    assert select_for_pair(add_haze(EXAMPLE, 0.4), EXAMPLE, masks=[torch.ones(96, 96)]) is None


def test_flat_white_and_nearly_black_images_are_left_alone():
    dehazing = Edit((select_for_pair(add_haze(EXAMPLE, 0.45), EXAMPLE),))
    for image in (0.5 + 0.02 * QUERY, 0.85 + 0.15 * QUERY):
        torch.testing.assert_close(apply_pixel_edit(dehazing, image), image)
    brightening = Edit((select_for_pair(add_darkness(EXAMPLE, 5), EXAMPLE),))
    assert apply_pixel_edit(brightening, 0.002 * QUERY).max() < 1 / 255


def test_a_small_blinking_light_hardly_changes_the_amount():
    stage = select_for_pair(add_darkness(EXAMPLE, 5), EXAMPLE)
    frames = change_exposure(QUERY, -4).repeat(2, 1, 1, 1)
    frames[:, :, 4:9, 4:9] = torch.tensor([0.02, 1.0]).view(2, 1, 1, 1)
    light_off, light_on = apply_pixel_edit(Edit((stage,)), frames)[:, :, 12:]
    assert (light_on - light_off).abs().max() < 1.5 / 255


def test_accelerator_correction_equals_the_cpu_correction(accelerator):
    before, query = add_haze(EXAMPLE, 0.45), add_haze(QUERY, 0.3)
    expected, actual = (select_for_pair(before, EXAMPLE, each) for each in (None, accelerator))
    assert actual.stops.device == accelerator
    result = apply_pixel_edit(Edit((actual.cpu(),)), query.to(accelerator), tile=48)
    torch.testing.assert_close(
        result.cpu(), apply_pixel_edit(Edit((expected,)), query), rtol=0, atol=1e-4
    )


def test_an_unknown_fault_is_rejected():
    with pytest.raises(ValueError, match="fault is 'glare'"):
        CorrectionStage.from_stored_settings({"fault": "glare"})
