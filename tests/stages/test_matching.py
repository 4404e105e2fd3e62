"""The `match` option: matched patches, the prior, the reference frame and what is stored."""

from dataclasses import replace

import pytest
import torch
from helpers import get_stage_kinds, quantize_image

import vdc
from devkit import paths
from devkit.samples import apply_grade, change_exposure, load_photo
from vdc.apply import apply_to_batch
from vdc.cli import main
from vdc.execution import ExecutionContext
from vdc.models.encoder import NO_ENCODER, EncoderProvider
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr
from vdc.planning import ApplyOptions
from vdc.reporting.warnings import list_batch_warnings
from vdc.stages.matching.patches import PatchSet
from vdc.stages.normalization import MIDTONE_AMOUNTS

BOTH = "exposure and white balance"
ENCODER = EncoderProvider(paths.VIT)
SCENE = load_photo("astronaut", 300, 300)
EXAMPLE, REFRAMED = SCENE[..., :250, :270], SCENE[..., 60:, 70:]
SMALL_EXAMPLE = load_photo("astronaut", 96, 96)
OTHER = load_photo("coffee", 160, 240)
FAULT_STOPS = (-1.1, -1.5, -1.85)


def learn(befores, afters):
    return vdc.learn_edit(befores, afters, preset="draft", encoder=paths.VIT)


@torch.no_grad()
def apply(edit, image, match=BOTH, encoder=ENCODER, device=None, **options):
    execution = ExecutionContext(device, encoder=encoder)
    return apply_to_batch(edit, image, None, ApplyOptions(match=match, **options), execution)


def with_target(edit, target):
    return replace(edit, statistics=replace(edit.statistics, match_target=target))


@pytest.fixture(scope="module")
def edit():
    return learn(EXAMPLE, quantize_image(apply_grade(EXAMPLE)))


def test_a_reframed_frame_gets_the_example_exposure_and_white_balance(edit):
    faulty = change_exposure(REFRAMED, FAULT_STOPS)
    off_db, exposure_db, both_db = (
        compute_psnr(apply(edit, faulty, match), apply_grade(REFRAMED))
        for match in ("off", "exposure", BOTH)
    )
    assert off_db + 8 < exposure_db < both_db - 6
    assert both_db > 36


def test_a_tight_and_a_wide_crop_get_the_same_colors(edit):
    wide = change_exposure(SCENE, FAULT_STOPS)
    tight = apply(edit, wide[..., 20:180, 60:220])
    assert compute_psnr(tight, apply(edit, wide)[..., 20:180, 60:220]) > 40


@pytest.mark.parametrize("encoder", [ENCODER, NO_ENCODER], ids=["encoder", "no encoder"])
def test_correct_frames_of_other_scenes_are_unchanged(edit, encoder):
    product = torch.ones_like(OTHER)
    product[..., 50:110, 80:160] = OTHER[..., 50:110, 80:160]
    frames = torch.cat([OTHER, product, load_photo("chelsea", 160, 240)])
    difference = apply(edit, frames, encoder=encoder) - apply(edit, frames, "off")
    assert difference.abs().max() < 1 / 255


def test_a_clearly_dark_frame_of_another_scene_is_brightened_and_not_tinted(edit):
    dark, expected = change_exposure(OTHER, -2.0), apply_grade(OTHER)
    result = apply(edit, dark)
    assert compute_psnr(result, expected) > compute_psnr(apply(edit, dark, "off"), expected) + 6
    assert torch.equal(result, apply(edit, dark, "exposure"))


def test_clipped_whites_stay_neutral_and_bright(edit):
    frame = change_exposure(REFRAMED, (1.0, 0.7, 0.4))
    is_white = frame[0].amin(0) == 1
    whites = apply(replace(edit, stages=()), frame)[0][:, is_white]
    assert (whites.amax(0) - whites.amin(0)).max() < 1 / 255
    assert whites.min() > change_exposure(torch.ones(1, 3, 1, 1), -0.7).max()


def test_the_correction_is_steady_across_a_noisy_pan(edit):
    dark, offsets = change_exposure(SCENE, FAULT_STOPS), (0, 4, 8, 12)
    frames = torch.cat([dark[..., 40:, left : left + 260] for left in offsets])
    results = apply(edit, (frames + 0.005 * torch.randn_like(frames)).clamp(0, 1))
    shared = [
        result[..., 12 - left : 260 - left] for result, left in zip(results, offsets, strict=True)
    ]
    assert torch.stack(shared).mean((2, 3)).diff(dim=0).abs().max() < 1.5 / 255


def test_an_edit_that_lifts_a_dark_example_does_not_overexpose_a_brighter_frame():
    edit = learn(change_exposure(SMALL_EXAMPLE, -3.0), SMALL_EXAMPLE)
    frame = change_exposure(OTHER, -1.0)
    assert compute_psnr(apply(edit, frame), OTHER) > 40


def test_a_low_key_example_leaves_dark_frames_dark():
    night = change_exposure(SMALL_EXAMPLE, -2.5)
    edit = learn(night, change_exposure(night, (-0.6, 0.0, 0.6)))
    for frame in (change_exposure(OTHER, -2.5), OTHER):
        assert compute_psnr(apply(edit, frame), apply(edit, frame, "off")) > 50


def test_matching_corrects_what_the_edits_own_normalization_misjudges():
    frames = [EXAMPLE[..., n : n + 220, n : n + 240] for n in (0, 14, 28)]
    befores = list(map(change_exposure, frames, (-1.5, 0.0, -0.7)))
    edit = learn(befores, [quantize_image(apply_grade(frame)) for frame in frames])
    assert get_stage_kinds(edit) != ["look"]
    crop = SCENE[..., 100:280, 100:290]
    assert compute_psnr(apply(edit, change_exposure(crop, -1.0)), apply_grade(crop)) > 36


def test_matching_keeps_highlights_that_the_edits_normalization_would_clip(edit):
    normalization = edit.statistics.normalization.with_amounts(exposure=MIDTONE_AMOUNTS)
    normalized, crop = replace(edit, stages=(normalization,)), SCENE[..., 100:280, 100:290]
    assert compute_psnr(apply(normalized, crop, "off"), crop) < 25
    assert compute_psnr(apply(normalized, crop), crop) > 36


def test_a_reference_replaces_the_example_even_without_stored_statistics(edit):
    edit, frame = replace(edit, statistics=None), OTHER[..., 20:, 30:]
    faulty = change_exposure(frame, (-0.4, -0.7, -1.0))
    result = vdc.apply_edit(edit, faulty, reference=OTHER, encoder=paths.VIT)
    assert compute_psnr(result, apply(edit, frame, "off")) > 40


@pytest.mark.parametrize(
    ("reference", "message"),
    [(OTHER.repeat(2, 1, 1, 1), "reference has 2 images"), (OTHER * torch.nan, "NaN")],
)
def test_an_invalid_reference_is_refused(edit, reference, message):
    with pytest.raises(vdc.VDCError, match=message):
        vdc.apply_edit(edit, OTHER, reference=reference)


def test_a_job_restarts_when_its_reference_or_encoder_changes(edit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("vdc.execution.get_default_encoder_path", lambda: tmp_path / "absent")
    for name, stops in (("a.png", 0.0), ("b.png", -0.5)):
        to_pil(change_exposure(OTHER, stops)).save(tmp_path / name)
    vdc.save_edit(edit, edit_path := tmp_path / "edit.safetensors")
    command = ["apply", edit_path, tmp_path / "b.png", "-q", "-o", tmp_path / "out", "--reference"]
    encoder, reports = ["--encoder", paths.VIT], []
    for name, flags in (("a.png", encoder), ("a.png", encoder), ("b.png", encoder), ("a.png", [])):
        assert main(list(map(str, [*command, tmp_path / name, *flags]))) == 0
        reports.append(capsys.readouterr().out)
    summaries = [report.partition(".")[0] for report in reports]
    assert summaries == ["1 edited", "1 done before", "1 edited", "1 edited"]
    assert ["encoder is missing" in report for report in reports] == [False, False, False, True]


def test_patches_from_another_encoder_are_not_used_and_the_user_is_told(edit):
    foreign = with_target(edit, replace(edit.statistics.match_target, encoder_sha256="0" * 64))
    frame, options = change_exposure(REFRAMED, -0.5), ApplyOptions(match=BOTH)
    assert list_batch_warnings(edit, frame, None, options, ENCODER) == []
    for each in (foreign, with_target(edit, None)):
        assert compute_psnr(apply(each, frame), apply(edit, frame, "off")) > 80
        (warning,) = list_batch_warnings(each, frame, None, options, ENCODER)
        assert "give the example's before as reference" in warning


def test_saved_patches_are_small_hold_no_positions_and_match_as_before(edit, tmp_path):
    vdc.save_edit(edit, path := tmp_path / "edit.safetensors")
    loaded, faulty = vdc.load_edit(path), change_exposure(REFRAMED, FAULT_STOPS)
    tensors = loaded.statistics.match_target.get_stored_tensors()
    assert sorted(tensors) == ["0.descriptors", "0.stops"]
    assert sum(tensor.nbytes for tensor in tensors.values()) < 28_000
    assert (tensors["0.stops"].sum(1).diff() <= 0).all()
    assert torch.equal(apply(loaded, faulty), apply(edit, faulty))


def test_a_file_with_malformed_patches_is_refused(edit, tmp_path):
    patches = PatchSet(torch.zeros(5, 3, dtype=torch.int8), torch.zeros(5, 3))
    target = replace(edit.statistics.match_target, patch_sets=(patches,))
    vdc.save_edit(with_target(edit, target), path := tmp_path / "edit.safetensors")
    with pytest.raises(vdc.VDCError, match="is damaged"):
        vdc.load_edit(path)


def test_tiny_flat_and_wide_gamut_images_are_handled(edit):
    edit = replace(edit, stages=())
    for image in (torch.full((1, 3, 1, 1), 0.9), torch.zeros(1, 3, 2, 300)):
        torch.testing.assert_close(apply(edit, image), image)
    wide = REFRAMED.clone()
    wide[..., :8, :8] = torch.tensor([-0.3, 1.2, 0.1]).view(3, 1, 1)
    torch.testing.assert_close(apply(edit, wide), wide, atol=0.02, rtol=0)


def test_an_accelerator_gives_the_cpu_result(edit, accelerator):
    faulty = change_exposure(REFRAMED, FAULT_STOPS)
    assert compute_psnr(apply(edit, faulty, device=accelerator), apply(edit, faulty)) > 55
