"""The adaptive look: what it learns, when it is selected, and its guarantees on any image."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image

import vdc
from benchmarks.faults import simulate_faded_print, simulate_negative
from benchmarks.matching import compute_delta_e
from devkit import samples
from vdc.apply import apply_to_batch
from vdc.data.color_sample import ColorSample
from vdc.data.pair import SubsampledPair
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.ops.color import encode_srgb
from vdc.ops.metrics import compute_psnr
from vdc.planning import ApplyOptions
from vdc.seeding import fork_rng
from vdc.serialization.condition import load_condition, serialize_edit
from vdc.stages.adaptive.curves import MAX_SLOPE, CurveMapping
from vdc.stages.adaptive.fit import (
    SINGLE_PAIR_CONFIG,
    PairMoments,
    detect_inversion,
    fit_adaptive_look,
)
from vdc.stages.adaptive.measurement import measure_images
from vdc.stages.adaptive.metered import MeteredMapping
from vdc.stages.adaptive.metered_fit import fit_metered_look
from vdc.stages.adaptive.stage import AdaptiveLookStage

NAMES = ("astronaut", "coffee", "rocket", "immunohistochemistry", "chelsea")
PHOTOS = [samples.load_photo(name, 96, 128) for name in NAMES]


def stretch_levels(image):
    lowest, highest = image.amin((2, 3), keepdim=True), image.amax((2, 3), keepdim=True)
    return quantize_image((image - lowest) / (highest - lowest))


AFTERS = list(map(stretch_levels, PHOTOS))


def simulate_befores(simulate_fault, afters=AFTERS, seed=0):
    with fork_rng(seed):
        return [quantize_image(simulate_fault(after)) for after in afters]


def create_pair(before, after):
    return SubsampledPair(before, after, torch.ones_like(before[:, :1]), before)


def sample_pairs(befores, afters):
    return [ColorSample.from_pair(pair) for pair in map(create_pair, befores, afters)]


def fit_stage(befores, afters, *config):
    colors = sample_pairs(befores, afters)
    return fit_adaptive_look(PairMoments.from_samples(colors, detect_inversion(colors)), *config)


def apply_stage(stage, image, **execution):
    return apply_to_batch(
        Edit((stage,)), image, None, ApplyOptions(), ExecutionContext(**execution)
    )


@pytest.fixture(scope="module")
def stage():
    return fit_stage(simulate_befores(simulate_faded_print), AFTERS)


@pytest.fixture(scope="module")
def film_stage():
    return fit_metered_look(sample_pairs(simulate_befores(simulate_negative), AFTERS), True)


@pytest.fixture(params=["stage", "film_stage"])
def any_stage(request):
    return request.getfixturevalue(request.param)


def test_negatives_at_mixed_exposures_select_the_metered_mapping_and_grain_is_kept():
    afters = [quantize_image(x + 0.03 * torch.randn_like(x[:, :1])) for x in AFTERS[:4]]
    edit = learn_pixel_edit(simulate_befores(simulate_negative)[:4], afters).edit
    assert get_stage_kinds(edit) == ["adaptive look", "grain"]
    assert "inverted" in edit.summary
    look = edit.list_stages()[0]
    assert isinstance(look.mapping, MeteredMapping)
    for query in simulate_befores(simulate_negative, [AFTERS[4]] * 3, seed=1):
        result = apply_stage(look, query)
        assert compute_delta_e(result, AFTERS[4]) < 3
        assert 0.02 < (apply_pixel_edit(edit, query) - result).std() < 0.04


@pytest.mark.parametrize("is_inverted", [False, True])
def test_a_metered_mapping_is_monotonic_and_bounded_for_any_parameters(is_inverted):
    mapping = MeteredMapping(is_inverted)
    mapping.response.normal_(std=0.5)
    mapping.meter_weights.normal_()
    mapping.log_gain_range.copy_(torch.tensor([-3.0, 3.0]))
    for image in (0 * PHOTOS[0], 1 + 0 * PHOTOS[0], PHOTOS[0]):
        transform = mapping.build_transform(measure_images(image))
        for channel in range(3):
            ramp = torch.full((1, 3, 1, 256), 0.5)
            ramp[0, channel, 0] = torch.linspace(0, 1, 256)
            result = transform(ramp)
            assert (result[0, channel].diff() * (-1) ** is_inverted).min() > -1e-6
            assert result.min() >= 0 and result.max() <= 1


def test_a_region_is_learned_after_it():
    masks = [torch.zeros(1, 96, 128) for _ in AFTERS]
    for index, mask in enumerate(masks):
        mask[..., 15 * index : 15 * index + 40] = 1
    afters = [quantize_image(x * (1 - 0.5 * mask)) for x, mask in zip(AFTERS, masks, strict=True)]
    befores = simulate_befores(simulate_negative)
    edit = vdc.learn_edit(befores[:3], afters[:3], region=masks[:3], preset="draft")
    assert get_stage_kinds(edit) == ["adaptive look", "region"]
    assert compute_psnr(vdc.apply_edit(edit, befores[4], region=masks[4]), afters[4]) > 28


def test_a_blank_negative_stays_dark(film_stage):
    assert apply_stage(film_stage, simulate_negative(0 * PHOTOS[0])).max() < 0.2


def test_an_unknown_mapping_is_rejected():
    with pytest.raises(ValueError, match="mapping='spline'"):
        AdaptiveLookStage.from_stored_settings({"inverts": False, "mapping": "spline"})


def test_unevenly_faded_prints_select_it_and_a_logo_is_kept():
    afters = [after.clone() for after in AFTERS]
    for after in afters:
        after[..., 70:86, 96:120] = torch.tensor([1.0, 0.0, 1.0])[:, None, None]
    befores = simulate_befores(simulate_faded_print)
    edit = learn_pixel_edit(befores[:4], afters[:4]).edit
    assert get_stage_kinds(edit) == ["adaptive look", "overlay"]
    assert "colour and tone set for each image" in edit.summary
    assert compute_psnr(apply_pixel_edit(edit, befores[4]), afters[4]) > 28


def test_an_exact_preset_stays_a_look():
    afters = [quantize_image(samples.apply_grade(photo)) for photo in PHOTOS]
    edit = learn_pixel_edit(PHOTOS[:4], afters[:4]).edit
    assert get_stage_kinds(edit) == ["look"]
    assert compute_psnr(apply_pixel_edit(edit, PHOTOS[4]), afters[4]) > 45


@pytest.mark.parametrize("simulate_fault", [simulate_negative, simulate_faded_print])
def test_it_corrects_an_unseen_image_at_any_strength_of_the_fault(simulate_fault):
    stage = fit_stage(simulate_befores(simulate_fault)[:4], AFTERS[:4])
    assert stage.is_inverted == (simulate_fault is simulate_negative)
    queries = simulate_befores(simulate_fault, [AFTERS[4]] * 4, seed=1)
    assert fmean(compute_psnr(apply_stage(stage, query), AFTERS[4]) for query in queries) > 28


def test_features_predict_a_correction_that_no_fixed_weights_can():
    """The bluer an image's cast, the more it is darkened."""
    with fork_rng(0):
        casts = 0.3 * torch.rand(40) - 0.15
    befores = [
        0.7 * AFTERS[index % 5] + 0.15 + cast * torch.tensor([-1.0, 0, 1])[:, None, None]
        for index, cast in enumerate(casts)
    ]
    afters = [before * (0.7 - 2 * cast) for before, cast in zip(befores, casts, strict=True)]
    stage, psnrs = fit_stage(befores[:30], afters[:30]), []
    for _ in range(2):
        results = [apply_stage(stage, before) for before in befores[30:]]
        psnrs.append(fmean(map(compute_psnr, results, afters[30:])))
        stage.mapping.feature_weights.zero_()
    assert psnrs[0] > max(34, psnrs[1] + 2)


def test_a_fit_to_one_pair_leaves_no_tone_error_for_the_detail_stage():
    before = 0.3 * PHOTOS[0] ** 1.5
    stage = fit_stage([before], [PHOTOS[0]], SINGLE_PAIR_CONFIG)
    assert compute_psnr(apply_stage(stage, before), PHOTOS[0]) > 40


@pytest.mark.parametrize("is_inverted", [False, True])
def test_curves_are_monotonic_and_bounded_for_any_weights_and_image(is_inverted):
    mapping = CurveMapping(is_inverted)
    mapping.weights.normal_()
    mapping.feature_weights.normal_(std=0.3)
    flat = [torch.full_like(PHOTOS[0], level) for level in (0.0, 0.5, 1.0)]
    images = torch.cat([*flat, *PHOTOS, 0.02 * PHOTOS[0], torch.rand_like(PHOTOS[0]).round()])
    slopes = 255 * mapping.compute_curves(measure_images(images)).diff() * (-1) ** is_inverted
    assert slopes.diagonal(0, 1, 2).min() > 0
    assert slopes.sum(1).min() > 0  # along the gray axis
    assert slopes.abs().max() < 2.01 * MAX_SLOPE


def test_a_smooth_ramp_has_no_bands(stage):
    ramp = torch.linspace(0.3, 0.8, 4096).expand(1, 3, 8, -1)
    steps = apply_stage(stage, ramp)[..., 512:-512].diff()
    assert steps.min() > 0
    assert steps.max() < 3 * steps.mean()


def test_images_unlike_any_example_keep_their_character(stage):
    product = torch.ones_like(PHOTOS[0])
    product[..., 32:64, 48:80] = PHOTOS[1][..., 32:64, 48:80]
    assert apply_stage(stage, product)[..., :16].min() > 0.9
    assert apply_stage(stage, 0.1 * PHOTOS[0]).mean() < 0.3
    noise = 0.5 + 0.004 * torch.randn_like(product)
    assert apply_stage(stage, noise).std((2, 3)).max() < 0.025


def test_zero_weights_keep_wide_gamut_colors():
    colors = encode_srgb(torch.tensor([(-0.21, 0.586, 0.018), (1.225, -0.042, -0.02)]))
    images = colors[:, :, None, None].repeat(1, 1, 8, 8)
    torch.testing.assert_close(
        apply_stage(AdaptiveLookStage(CurveMapping()), images), images, rtol=0, atol=1e-3
    )


def test_hidden_pixels_of_the_after_are_not_read():
    pair = create_pair(PHOTOS[0], AFTERS[0])
    pair.weight[..., 30:61, 41:90] = 0
    altered = replace(pair, after=pair.after.where(pair.weight > 0, 1.0))
    assert torch.equal(ColorSample.from_pair(pair).after, ColorSample.from_pair(altered).after)


def test_file_has_a_constant_size_and_gives_the_same_pixels(any_stage, tmp_path):
    stage = any_stage
    (path := tmp_path / "edit.safetensors").write_bytes(serialize_edit(Edit((stage,))))
    assert path.stat().st_size < 6000
    (loaded,) = load_condition(path).stages
    assert torch.equal(apply_stage(loaded, PHOTOS[0]), apply_stage(stage, PHOTOS[0]))


def test_accelerator_fits_and_applies_as_the_cpu_does(stage, accelerator):
    befores = simulate_befores(simulate_faded_print)
    fitted = fit_stage(*([each.to(accelerator) for each in side] for side in (befores, AFTERS)))
    actual = apply_stage(fitted, befores[0].to(accelerator), tile_px=48)
    torch.testing.assert_close(actual.cpu(), apply_stage(stage, befores[0]), rtol=0, atol=2e-3)


def test_tiles_add_no_synchronization(any_stage, simulated_device):
    stage, counts = any_stage, []
    for tile_px in (128, 48):
        simulated_device.reset_counts()
        apply_stage(stage, PHOTOS[0], device=simulated_device.device, tile_px=tile_px)
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1]
