"""The forward model, its Jacobians, its stored settings, and its behavior on an accelerator."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import apply_pixel_edit, quantize_image
from look_helpers import EXAMPLE, QUERY, create_pair, create_random_look, create_term, fit_look

from devkit import samples
from vdc.edit import Edit
from vdc.ops.filters import blur_small_maps, gaussian_blur
from vdc.ops.geometry import NormalizedBox
from vdc.ops.metrics import compute_psnr
from vdc.stages.base import ImageContext
from vdc.stages.look.color_basis import WEIGHT_COUNT
from vdc.stages.look.config import DEFAULT_CONFIG
from vdc.stages.look.fit import fit_color_look, fit_initial_look, search_look
from vdc.stages.look.lut import LUT_SIZE, remove_black_reversal, sample_lut
from vdc.stages.look.model import LookFit, LookProblem
from vdc.stages.look.samples import sample_pixels
from vdc.stages.look.stage import LookStage
from vdc.stages.look.terms import TERM_TYPES

ALL_TERMS = [create_term(name, index % 2 == 0) for index, name in enumerate(TERM_TYPES)]


def create_random_fit(terms):
    image = 0.25 + 0.5 * EXAMPLE
    pixels = sample_pixels([create_pair(image, image)], 256, 1.0)
    problem = LookProblem(pixels, 1.0, "never", DEFAULT_CONFIG, lambda: None)
    term_weights = {term: 0.01 * torch.randn(term.weight_shape) for term in terms}
    return image, LookFit(problem, 0.005 * torch.randn(WEIGHT_COUNT), term_weights, gamut_width=0.6)


@pytest.mark.parametrize("height", [1, 7, 32])
def test_lut_sampling_is_trilinear(height):
    lut, image = torch.rand(3, 9, 9, 9), (1.2 * torch.rand(1, 3, height, 50) - 0.1).clamp(0, 1)
    grid = 2 * image.sqrt().movedim(1, -1)[None] - 1
    expected = F.grid_sample(lut[None], grid, align_corners=True)[:, :, 0]
    torch.testing.assert_close(sample_lut(lut, image), expected, rtol=0, atol=1e-4)


def test_fitted_output_equals_the_stage_output_at_the_samples():
    image, fit = create_random_fit(ALL_TERMS)
    result = apply_pixel_edit(Edit((fit.build_stage(),)), image)
    assert (result - image).abs().mean() > 0.01
    expected = fit.problem.samples.read_maps([result])
    torch.testing.assert_close(fit.activations.output, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("is_post_lut", [False, True])
@pytest.mark.parametrize("name", TERM_TYPES)
def test_term_jacobian_predicts_the_change_in_output(name, is_post_lut):
    term = create_term(name, is_post_lut)
    _, fit = create_random_fit([term])
    step = 0.01 * torch.randn(term.weight_shape)
    actual = (
        fit.residuals - replace(fit, term_weights={term: fit.term_weights[term] + step}).residuals
    )
    predicted = torch.tensordot(step.flatten(), fit.compute_term_jacobian(term), 1)
    assert (predicted - actual).norm() < 0.03 * actual.norm()


def test_color_jacobian_predicts_the_change_in_output():
    _, fit = create_random_fit([create_term("vignette", True)])
    step = 1e-3 * torch.randn(WEIGHT_COUNT)
    actual = fit.residuals - replace(fit, color_weights=fit.color_weights + step).residuals
    predicted = torch.tensordot(step, fit.compute_color_jacobian(), 1)
    assert (predicted - actual).norm() < 0.03 * actual.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"white": 0.5}, "white=0.5"),
        ({"clips": "sometimes"}, "clips='sometimes'"),
        ({"terms": [{"name": "blur", "late": True, "shape": {}}]}, "name='blur'"),
        ({"terms": [{"name": "glow", "late": True, "shape": {}}]}, "shape keys"),
        ({"terms": [{"name": "glow", "late": True, "shape": {"radius": 9}}]}, "radius=9"),
        ({"terms": [{"name": "patches", "late": True, "shape": {}}] * 17}, "17 terms"),
    ],
)
def test_invalid_stored_setting_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        LookStage.from_stored_settings(LookStage().get_stored_settings() | change)


@pytest.mark.parametrize("offset", [0.0, -0.2], ids=["in gamut", "out of gamut"])
def test_applying_on_an_accelerator_equals_the_cpu(accelerator, offset):
    stage, image = create_random_look(ALL_TERMS), QUERY + offset
    stage.lut.uniform_(-0.02, 0.02)
    actual = apply_pixel_edit(Edit((stage,)), image.to(accelerator), tile=64)
    expected = apply_pixel_edit(Edit((stage,)), image, tile=64)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("is_out_of_range", [False, True])
def test_tiles_need_no_synchronization_or_upload(simulated_device, is_out_of_range):
    stage = deepcopy(create_random_look(ALL_TERMS)).to(simulated_device.device)
    image = QUERY.to(simulated_device.device)
    context = ImageContext(*image.shape[2:], lambda: image, is_out_of_range=is_out_of_range)
    transform = stage.build_tile_transform(context)
    simulated_device.reset_counts()
    transform(image[..., :60, :], NormalizedBox(height=0.5))
    assert (simulated_device.synchronization_count, simulated_device.upload_count) == (0, 0)


def test_fitting_on_an_accelerator_equals_the_cpu(accelerator):
    after = quantize_image(samples.apply_preset(EXAMPLE))
    expected = fit_look(create_pair(EXAMPLE, after))
    actual = fit_look(create_pair(EXAMPLE.to(accelerator), after.to(accelerator)))
    assert actual.lut.device == accelerator
    assert "vignette" in {term.name for term in actual.terms}
    results = [apply_pixel_edit(Edit((stage.cpu(),)), QUERY) for stage in (actual, expected)]
    assert compute_psnr(*results) > 48


@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_fitting_follows_the_relative_weight(scale):
    """The unedited part has more pixels and more colors, at a fiftieth of the weight."""
    is_edited = torch.zeros_like(EXAMPLE[:, :1])
    is_edited[..., 40:100] = 1
    after = quantize_image(EXAMPLE.lerp(samples.apply_grade(EXAMPLE), is_edited))
    pair = create_pair(EXAMPLE, after, scale * is_edited.clamp_min(0.02))
    result = fit_look(pair, allow_positional=False).transform_colors(QUERY)
    assert compute_psnr(result, samples.apply_grade(QUERY)) > 40


@pytest.mark.parametrize("weight", [0.0, 0.01])
def test_pair_with_little_weight_has_little_influence(weight):
    graded = create_pair(EXAMPLE, samples.apply_grade(EXAMPLE))
    inverted = create_pair(QUERY, 1 - QUERY, torch.full_like(QUERY[:, :1], weight))
    result = fit_color_look([inverted, graded], lambda: None).transform_colors(QUERY)
    assert compute_psnr(result, samples.apply_grade(QUERY)) > 40


def test_config_steers_the_search():
    pairs = [create_pair(EXAMPLE, quantize_image(samples.apply_preset(EXAMPLE)))]
    initial = fit_initial_look(pairs, lambda: None, replace(DEFAULT_CONFIG, max_term_count=1))
    terms = search_look(initial, pairs, True, True).fit.term_weights
    assert [term.name for term in terms] == ["vignette"]


def test_black_reversal_is_removed_and_other_entries_are_kept():
    expected = torch.full((3, LUT_SIZE, LUT_SIZE, LUT_SIZE), 0.05)
    lut = expected.clone()
    lut[0, 0, 0, 0] = 0.2
    remove_black_reversal(lut)
    expected[0, 0, 0, 0] = 0.05 + (6 / 32) ** 2
    torch.testing.assert_close(lut, expected)


@pytest.mark.parametrize("size", [(1, 1), (40, 70), (3, 900)])
def test_blur_of_small_maps_equals_the_gaussian_blur(size):
    maps = torch.rand(2, 3, *size)
    torch.testing.assert_close(blur_small_maps(maps, 2.4), gaussian_blur(maps, 2.4))
