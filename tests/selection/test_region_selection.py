"""Learning region edits, and leaving other edits as they are."""

import pytest
import torch
from helpers import quantize_image
from region_samples import ENCODER, learn_pair, learn_sunset, load_sample, load_sky_mask

import vdc
from devkit import samples
from vdc.data.pair import SubsampledPair
from vdc.errors import VDCError
from vdc.models.encoder import ENCODER_URL, NO_ENCODER, EncoderProvider
from vdc.ops.filters import gaussian_blur, masked_blur
from vdc.ops.geometry import get_mean_side, resize_image
from vdc.ops.metrics import compute_psnr
from vdc.selection.evaluation import Outcome, Reason
from vdc.stages.region.recovery import RecoveryConfig, find_mixture
from vdc.stages.region.samples import compute_error_map

BEFORE, SKY = load_sample("mountain-before"), load_sky_mask()


def apply_edit(edit, image, **options):
    return vdc.apply_edit(edit, image, encoder=ENCODER.path, **options)


def list_branch_kinds(edit):
    (stage,) = edit.stages
    return [[nested.kind for nested in branch.stages] for branch in stage.branches]


def recover_masks(*afters):
    """Return the masks of the first pair, against a look that changes nothing."""
    weight = torch.ones_like(SKY)
    pairs = [SubsampledPair(BEFORE, quantize_image(after), weight, BEFORE) for after in afters]
    recovery = find_mixture(pairs, compute_error_map(pairs), RecoveryConfig(), lambda: None)
    return recovery and resize_image(recovery.mixture.masks, *SKY.shape[2:])[0]


def apply_nonlinear_grade(image):
    """An S-curve, with greens made less saturated."""
    greenness = (image[:, 1:2] - image[:, ::2].amax(1, keepdim=True)).clamp_min(0)
    return torch.sigmoid(8 * (image + greenness * torch.tensor([1, 0, 1]).view(3, 1, 1) - 0.5))


def test_a_sunset_is_learned_and_its_report_shows_the_region():
    result = learn_sunset()
    assert result.evaluation.outcome is Outcome.LEARNED
    assert list_branch_kinds(result.edit) == [["affine"], ["affine"]]
    assert "a region (" in result.edit.summary
    assert compute_psnr(apply_edit(result.edit, BEFORE), load_sample("mountain-sunset")) > 35
    is_white_mask = (result.report[0, :, -520:-150, 640:] == 1).all(0)
    assert 0.1 < is_white_mask.float().mean() < 0.35


def test_three_treatments_are_recovered():
    patch = torch.zeros_like(SKY)
    patch[..., 80:100, 110:140] = 1  # 3% of the frame
    masks = recover_masks((1.15 * BEFORE).lerp(0.6 * BEFORE, SKY).lerp(BEFORE.flip(1), patch))
    assert len(masks) == 3
    for expected in (SKY[0], patch[0]):
        assert (masks - expected).abs().mean((1, 2)).min() < 0.01


def test_a_region_is_recovered_under_a_nonlinear_grade():
    patch = torch.zeros_like(SKY)
    patch[..., 15:100, 110:150] = 1  # it has the colors of the rest
    masks = recover_masks(apply_nonlinear_grade(BEFORE.lerp(0.85 * BEFORE, patch)))
    assert len(masks) == 2
    assert (masks - patch[0]).abs().mean((1, 2)).min() < 0.02


def test_highlights_that_an_exposure_clips_are_not_a_further_region():
    patch = torch.zeros_like(SKY)
    patch[..., :100, 60:150] = 1
    assert len(recover_masks((0.6 * BEFORE).lerp(0.95 * (1.35 * BEFORE).clamp_max(1), patch))) == 2


def test_a_backdrop_may_have_a_gradient():
    backdrop = torch.linspace(0.5, 0.9, BEFORE.shape[3]).expand_as(BEFORE)
    patch = torch.zeros_like(SKY)
    patch[..., 15:100, 60:120] = 1
    masks = recover_masks(backdrop.lerp(BEFORE, patch))
    assert (masks - patch[0]).abs().mean((1, 2)).min() < 0.02


def test_pairs_that_differ_in_exposure_have_no_regions():
    assert recover_masks(0.6 * BEFORE, 0.9 * BEFORE) is None


def test_a_backdrop_is_a_region_although_a_lut_separates_its_colors():
    rows, columns = torch.meshgrid(*map(torch.arange, SKY.shape[2:]), indexing="ij")
    subject = (torch.hypot(rows - 60.0, columns - 90.0) < 35).float()
    red = 0.4 * BEFORE.flip(2) + torch.tensor([0.6, 0.0, 0.0]).view(3, 1, 1)
    before = quantize_image(BEFORE.lerp(red, subject))
    after = quantize_image(torch.full_like(before, 0.9).lerp(before, subject))
    assert learn_pair(before, after, NO_ENCODER).evaluation.reason is Reason.NEEDS_ENCODER


@pytest.mark.parametrize(
    "edit",
    [samples.apply_grade, samples.apply_preset, lambda x: x.roll(1, 1), apply_nonlinear_grade],
)
def test_a_look_stays_a_look_and_is_encoded_only_for_matching(edit):
    encoded_sides_px = []

    def encode_images(images, depths):
        encoded_sides_px.append(get_mean_side(images))
        return ENCODER.load(ENCODER.get_version(), images.device)(images, depths)

    encoder = EncoderProvider(ENCODER.path, lambda *_: encode_images)
    result = learn_pair(BEFORE, quantize_image(edit(BEFORE)), encoder)
    assert [stage.kind for stage in result.edit.stages] == ["look"]
    assert encoded_sides_px == [pytest.approx(252, abs=14)]  # a region classifier reads 728 px


def test_rain_on_flat_colors_is_not_taken_for_flat_backdrops():
    clean = torch.tensor([0.1, 0.15, 0.1]).view(1, 3, 1, 1).lerp(torch.full((1, 3, 1, 1), 0.3), SKY)
    result = learn_pair(quantize_image(samples.add_rain(clean)), quantize_image(clean))
    assert not result.edit.list_region_stages()


def test_a_blurred_region_gets_a_blur_of_its_radius():
    meadow = ((BEFORE[:, 1:2] - BEFORE[:, 2:]) > 0.03).float()
    meadow = (gaussian_blur(meadow, 3.0) > 0.3).float()
    after = BEFORE.lerp(masked_blur(BEFORE, meadow, 3.0), meadow)
    edit = learn_pair(BEFORE, quantize_image(after)).edit
    (blur,) = (stage for branch in edit.stages[0].branches for stage in branch.stages)
    assert blur.sigma * (120 * 180) ** 0.5 == pytest.approx(3.0, rel=0.1)


def test_without_the_encoder_only_the_shared_part_is_kept(tmp_path):
    after = quantize_image((0.8 * BEFORE).lerp(0.4 * BEFORE, SKY))
    result = learn_pair(BEFORE, after, EncoderProvider(tmp_path / "encoder.safetensors"))
    assert result.evaluation.reason is Reason.NEEDS_ENCODER
    assert ENCODER_URL in result.edit.summary and str(tmp_path) in result.edit.summary
    image = load_sample("autumn-before")
    assert compute_psnr(vdc.apply_edit(result.edit, image), 0.8 * image) > 45


def test_a_supplied_region_needs_no_encoder_and_may_hold_a_look_and_a_filter():
    graded = BEFORE + 0.12 * torch.sin(8 * BEFORE)
    blurred = (graded.roll(1, 3) + graded.roll(-1, 3)) / 2  # a look has only isotropic terms
    after = quantize_image((graded + 0.4 * (graded - blurred)).lerp(BEFORE, SKY))
    edit = learn_pair(BEFORE, after, NO_ENCODER, region=1 - SKY).edit
    unchanged, treated = list_branch_kinds(edit)
    assert unchanged == [] and treated[0] == "look" and len(treated) > 1
    assert compute_psnr(vdc.apply_edit(edit, BEFORE, region=1 - SKY[0]), after) > 35


def test_a_supplied_region_follows_a_cropped_after():
    before, after = (load_sample(f"mountain-{x}", (240, 360)) for x in ("before", "sunset"))
    region = load_sky_mask((240, 360))
    edit = learn_pair(before, after[..., 12:, 30:], NO_ENCODER, region).edit
    assert compute_psnr(vdc.apply_edit(edit, before, region=region[0]), after) > 35


def test_a_blank_region_is_refused():
    with pytest.raises(VDCError, match="all black or all white"):
        learn_pair(BEFORE, 0.5 * BEFORE, region=torch.zeros_like(SKY))


def test_learning_runs_on_any_device(accelerator):
    after = load_sample("mountain-sunset")
    edit = learn_pair(BEFORE, after, ENCODER.with_cache(), device=accelerator).edit
    assert compute_psnr(*(apply_edit(x, BEFORE) for x in (edit, learn_sunset().edit))) > 45
