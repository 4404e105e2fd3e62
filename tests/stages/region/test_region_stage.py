"""Applying and storing a region stage."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from region_samples import ENCODER, learn_sunset, load_sample, load_sky_mask

import vdc
from vdc.apply import RegionBuffers, apply_to_batch
from vdc.edit import Edit, stack_edits
from vdc.errors import VDCError
from vdc.execution import ExecutionContext
from vdc.models.encoder import ENCODER_URL, NO_ENCODER
from vdc.ops.conversion import to_pil
from vdc.ops.geometry import NormalizedBox, resize_image
from vdc.planning import ApplyOptions
from vdc.reporting.descriptions import describe_edit
from vdc.serialization.condition import CONDITION_FORMAT, compute_edit_digest, serialize_edit
from vdc.serialization.container import serialize_container
from vdc.serialization.cube import export_cube
from vdc.stages.affine import AffineStage
from vdc.stages.base import list_stored_entries
from vdc.stages.blur import BlurStage
from vdc.stages.kernel import KernelStage
from vdc.stages.look.stage import LookStage
from vdc.stages.region.masks import RegionMasks
from vdc.stages.region.refinement import compute_mask_coefficients, compute_probabilities
from vdc.stages.region.stage import RegionStage
from vdc.stages.sequence import StageSequence


@pytest.fixture(scope="module")
def edit():
    return learn_sunset().edit


def create_gain(gain):
    (stage := AffineStage()).matrix[:, :3] = (gain - 1) * torch.eye(3)
    return stage


def create_edit(*branches, encoder_sha256=None):
    return Edit((RegionStage([StageSequence(stages) for stages in branches], encoder_sha256),))


@torch.no_grad()
def apply_regions(edit, images, region=None, masks=None, strength=1.0, **execution):
    """Return the results and their region masks."""
    output = torch.zeros(len(images), *images.shape[2:])
    buffers = RegionBuffers(None if region is None else list(region[:, 0]), output)
    context = ExecutionContext(**{"encoder": ENCODER} | execution)
    return apply_to_batch(edit, images, masks, ApplyOptions(strength), context, buffers), output


def test_the_sky_of_another_photo_is_found(edit):
    _, (mask,) = apply_regions(edit, load_sample("autumn-before"))
    assert mask[:10].mean() > 0.95
    assert mask[45:].mean() < 0.005  # includes the hazy blue mountain


def test_an_image_without_the_region_gets_only_the_base(edit):
    image = load_sample("coffee-before", (140, 140))
    result, mask = apply_regions(edit, image)
    expected, _ = apply_regions(Edit((edit.stages[0].branches[0],)), image)
    assert not mask.any()
    assert torch.equal(result, expected)


def test_tiles_leave_no_seam(edit):
    image = load_sample("autumn-before")
    whole, tiled = (apply_regions(edit, image, tile_px=side_px) for side_px in (1024, 32))
    torch.testing.assert_close(tiled, whole, atol=1e-4, rtol=0)


def test_a_mask_is_steady_under_noise_and_motion(edit):
    image = load_sample("autumn-before", (120, 190))
    frames = torch.cat([image[..., shift : shift + 180] for shift in (0, 1, 2)])
    _, masks = apply_regions(edit, (frames + 0.005 * torch.randn_like(frames)).clamp(0, 1))
    for shift in (1, 2):
        assert (masks[shift, :, :-shift] - masks[0, :, shift:]).abs().mean() < 0.004


def test_a_supplied_region_replaces_the_predicted_one_and_needs_no_encoder(edit):
    image, region = load_sample("autumn-before"), torch.zeros(1, 1, 120, 180)
    region[..., 90:] = 1
    result, mask = apply_regions(edit, image, region, encoder=NO_ENCODER, tile_px=32)
    base, sky = (apply_regions(Edit((each,)), image)[0] for each in edit.stages[0].branches)
    torch.testing.assert_close(result, base.lerp(sky, region), atol=1e-4, rtol=0)
    torch.testing.assert_close(mask, region[0], atol=1e-4, rtol=0)


def test_a_supplied_region_is_divided_among_several_regions(edit):
    several = create_edit(
        [], [create_gain(0.5)], [create_gain(0.0)], encoder_sha256=ENCODER.get_sha256()
    )
    several.stages[0].classifier[:, 1:] = edit.stages[0].classifier
    image, region = load_sample("autumn-before"), torch.zeros(1, 1, 120, 180)
    region[..., :90] = 1
    gain = apply_regions(several, image, region)[0].sum(1)[0] / image.sum(1)[0]
    parts = gain[:, 92:], gain[60:, :88], gain[:8, :88]
    assert [round(float(part.mean()), 1) for part in parts] == [1.0, 0.5, 0.0]


def test_missing_inputs_are_named(edit):
    image = load_sample("autumn-before")
    with pytest.raises(VDCError, match=ENCODER_URL):
        apply_regions(edit, image, encoder=NO_ENCODER)
    with pytest.raises(VDCError, match="SHA-256 starts with 000000000000"):
        apply_regions(create_edit([], [], encoder_sha256="0" * 64), image)
    with pytest.raises(VDCError, match="connect a mask to region"):
        apply_regions(create_edit([], []), image)


def test_a_blur_does_not_bleed_across_the_boundary():
    region = F.pad(torch.ones(1, 1, 40, 40), (44,) * 4)
    background = torch.tensor([0.0, 0.3, 0.6]).view(1, 3, 1, 1) + 0.2 * torch.rand(1, 1, 128, 128)
    background[:, 0] = 0
    image = background.lerp(torch.tensor([1.0, 0.0, 0.0]).view(1, 3, 1, 1), region)
    result, _ = apply_regions(create_edit([BlurStage(0.04)], []), image, region)
    torch.testing.assert_close(result[:, :1], region, atol=0.002, rtol=0)
    assert result[0, 1, :40].std() < 0.01


def test_a_nested_filter_keeps_its_halo():
    (kernel := KernelStage()).taps.normal_(std=0.003)
    nested, image = create_edit([], [kernel]), load_sample("mountain-before")
    whole, tiled = (apply_regions(nested, image, load_sky_mask(), tile_px=n)[0] for n in (999, 48))
    torch.testing.assert_close(tiled, whole, atol=1e-4, rtol=0)
    assert not torch.allclose(whole, image, atol=1e-3)


def test_strength_masks_and_stacking_compose(edit):
    image, mask = load_sample("autumn-before"), torch.zeros(120, 180)
    mask[:, :90] = 1
    full, region = apply_regions(edit, image)
    half, _ = apply_regions(edit, image, masks=[mask], strength=0.5)
    torch.testing.assert_close(half, image.lerp(full, 0.5 * mask), atol=1e-5, rtol=0)
    darken = Edit((create_gain(0.8),))
    stacked, stacked_region = apply_regions(stack_edits(darken, edit), image)
    expected, expected_region = apply_regions(edit, 0.8 * image)
    torch.testing.assert_close(stacked, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(stacked_region, expected_region, atol=1e-3, rtol=0)
    assert (stacked_region - region).abs().mean() < 0.02


def test_colors_outside_the_gamut_are_kept_outside_the_region(edit):
    sky_only = copy.deepcopy(edit)
    sky_only.stages[0]._branches[0] = StageSequence()
    image = load_sample("autumn-before")
    image[0, :, 100:110, 20:40] = torch.tensor([-0.6, 1.05, 0.2])[:, None, None]
    result, _ = apply_regions(sky_only, image)
    assert torch.equal(result[..., 90:, :], image[..., 90:, :])
    assert not torch.equal(result, image)


@pytest.mark.parametrize("refinement", ["plain", "object"])
def test_any_device_gives_the_same_result(edit, accelerator, refinement):
    edit = copy.deepcopy(edit)
    edit.stages[0].refinement = refinement
    image = load_sample("autumn-before")
    on_device = apply_regions(edit, image, device=accelerator, encoder=ENCODER.with_cache())
    torch.testing.assert_close(on_device, apply_regions(edit, image), atol=0.02, rtol=0)


def test_synchronizations_do_not_depend_on_the_tile_count(edit, simulated_device):
    counts = []
    for tile_px in (128, 32):
        simulated_device.reset_counts()
        execution = {"device": simulated_device.device, "tile_px": tile_px}
        apply_regions(edit, load_sample("autumn-before"), load_sky_mask(), **execution)
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1]


def test_a_saved_edit_is_nested_and_gives_the_same_result(edit, tmp_path):
    edit = copy.deepcopy(edit)
    edit.stages[0].refinement = "object"
    stack = stack_edits(edit, create_edit([BlurStage(0.01), LookStage()], [create_gain(0.5)]))
    vdc.save_edit(stack, path := tmp_path / "edit.safetensors")
    loaded, image = vdc.load_edit(path), load_sample("autumn-before")
    assert compute_edit_digest(loaded) == compute_edit_digest(stack)
    assert loaded.stages[0].encoder_sha256 == ENCODER.get_sha256()
    assert [stage.refinement for stage in loaded.stages] == ["object", "plain"]
    results = (apply_regions(each, image, load_sky_mask())[0] for each in (stack, loaded))
    assert torch.equal(*results)
    header = json.loads(
        (content := serialize_edit(stack))[8 : 8 + int.from_bytes(content[:8], "little")]
    )
    assert {
        "stages.0.classifier",
        "stages.1.branches.0.1.table",
        "stages.1.branches.1.0.matrix",
    } <= set(header)
    assert header["__metadata__"]["vdc_format"] == "5"


def test_the_digest_covers_nested_stages():
    edits = [
        create_edit([], [create_gain(gain), BlurStage(sigma)])
        for gain in (1, 2)
        for sigma in (0.01, 0.02)
    ]
    assert len(set(map(compute_edit_digest, edits))) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"branches": [[]]},
        {"branches": [[], [], []]},
        {"encoder": "../file"},
        {"refinement": "other"},
        {"branches": [[], list_stored_entries(create_edit([], []).stages)]},
        {"branches": [[], [{"kind": "blur", "settings": {"sigma": 50.0}}]]},
    ],
)
def test_an_invalid_region_is_refused(settings, tmp_path):
    def load_region(overrides):
        entry = {"kind": "region", "settings": {"encoder": None, "branches": [[], []]} | overrides}
        tensors = {"stages.0.classifier": torch.zeros(0, 2)}
        content = serialize_container(CONDITION_FORMAT, {"stages": [entry], "summary": ""}, tensors)
        (tmp_path / "edit").write_bytes(content)
        return vdc.load_edit(tmp_path / "edit")

    assert load_region({}).list_region_stages()
    with pytest.raises(VDCError, match="damaged"):
        load_region(settings)


def test_descriptions_and_the_lut_separate_the_region_from_the_rest():
    edit = create_edit([create_gain(0.8)], [BlurStage(0.01), create_gain(0.0)])
    region, rest = describe_edit(edit)
    assert region == "a region (a blur, a flat colour)"
    assert rest.startswith("the rest (darker")
    cube = export_cube(edit, 33)
    assert cube.notes == [f"A LUT cannot hold, and so leaves out: {region}."]
    assert float(cube.content.split()[-1]) == pytest.approx(0.8, abs=1e-3)


def test_files_are_edited_as_tensors_are(edit, tmp_path, monkeypatch):
    image = load_sample("autumn-before")
    to_pil(image).save(source := tmp_path / "autumn.png")
    monkeypatch.setattr(
        "vdc.execution.get_default_encoder_path", lambda: tmp_path / "absent.safetensors"
    )
    with pytest.raises(VDCError, match=r"save it as .*absent\.safetensors"):
        vdc.apply_edit(edit, source, tmp_path / "out")
    monkeypatch.setattr("vdc.execution.get_default_encoder_path", lambda: ENCODER.path)
    vdc.apply_edit(edit, source, tmp_path / "out")
    written = vdc.apply_edit(Edit(()), tmp_path / "out" / "autumn.png")
    torch.testing.assert_close(written, apply_regions(edit, image)[0][0], atol=0.003, rtol=0)


def test_an_edge_stays_sharp_at_a_size_far_above_the_masks():
    """The tiles evaluate the mask on their own pixels, so it has no blocks and no halo."""
    rows, columns = torch.arange(1536)[:, None], torch.arange(1536)
    is_sky = (rows < 600 + (columns - 768).abs() * 0.37).float()[None, None]
    roof = 0.25 + 0.15 * resize_image(torch.rand(1, 3, 200, 200), 1536, 1536)
    image = roof.lerp(torch.tensor([0.5, 0.7, 0.95]).view(1, 3, 1, 1), is_sky)
    coverage = F.avg_pool2d(is_sky, 32)
    probabilities = compute_probabilities(image, torch.cat([1 - coverage, coverage], 1))
    coefficients = compute_mask_coefficients(image, probabilities)
    mask = RegionMasks(coefficients[1:], None).evaluate_union(image, NormalizedBox())
    assert (mask - is_sky).abs().max() < 0.15
    assert (mask - is_sky)[is_sky > 0].abs().max() < 0.01
