"""Adjusting edits of every kind of stage, most of them from the released formats' frozen files."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds

import vdc
from devkit import samples
from vdc.adjustment.adjust import apply_amounts
from vdc.adjustment.amounts import PARTS, Amounts
from vdc.apply import RegionBuffers, apply_to_batch
from vdc.edit import Edit, stack_edits
from vdc.errors import VDCError
from vdc.execution import ExecutionContext
from vdc.ops.color import compute_luma, decode_srgb, encode_srgb
from vdc.ops.filters import gaussian_blur
from vdc.planning import ApplyOptions
from vdc.reporting.preview import select_thumbnail
from vdc.reporting.report_image import draw_thumbnail
from vdc.serialization.condition import compute_edit_digest, serialize_edit
from vdc.stages.affine import AffineStage
from vdc.stages.blur import BlurStage
from vdc.stages.correction.stage import CorrectionStage
from vdc.stages.cube import CubeStage, CubeTable
from vdc.stages.grayscale import GrayscaleStage
from vdc.stages.kernel import KernelStage
from vdc.stages.look.lut import LUT_SIZE, build_color_grid, build_lut_colors
from vdc.stages.look.stage import LookStage
from vdc.stages.mix.color_and_tone import split_luma
from vdc.stages.region.stage import RegionStage
from vdc.stages.sequence import StageSequence
from vdc.steering.stage import SteeringStage

pytestmark = pytest.mark.usefixtures("disable_gradients")
FROZEN = Path(__file__).parents[1] / "frozen"
FILES = {path.stem: path for path in FROZEN.glob("*/cases/*.safetensors")}
FILES |= {path.parent.name: path for path in FROZEN.glob("0.*/condition.safetensors")}
CASES = [
    *("0.1.0", "0.2.0", "adaptive", "adaptive-inverted", "affine-blur", "detail-widths", "grey"),
    *("grain-colour", "kernel", "look-mixed", "look-post-lut", "metering", "overlay-added"),
    *("overlay-removed", "region-supplied", "stack", "cube", "black and white", "correction"),
]
IMAGE = samples.load_photo("astronaut", 32, 48)
REGION = (torch.arange(48) < 24).float().expand(32, -1)
RAMP = torch.linspace(0, 1, 256).repeat(1, 3, 1, 1)
ONE_LEVEL = 1 / 255


def grade_colors(colors):
    """Darker, warmer and muted."""
    tint = torch.tensor([0.05, 0.0, -0.03])[:, None, None]
    return 0.1 + 0.6 * colors.lerp(compute_luma(colors), 0.4) + tint


def create_look(transform):
    look, colors = LookStage(), build_lut_colors(LUT_SIZE, torch.device("cpu"))
    look.lut.copy_((transform(colors) - colors).view_as(look.lut))
    return look


def create_cube(transform, size=17):
    table = CubeTable(3, size, [[0.0] * 3, [1.0] * 3])
    table.entries.copy_(transform(build_color_grid(size))[0, :, 0].T)
    return CubeStage([table])


def create_offset(value):
    (stage := AffineStage()).matrix[:, 3] = value
    return stage


def create_region_edit(base, region):
    return Edit((RegionStage([StageSequence(base), StageSequence(region)], None),))


@cache
def load_case(name):
    if name == "cube":
        return Edit((create_cube(grade_colors),))
    if name == "correction":
        (stage := CorrectionStage("exposure")).example_stops.fill_(1)
        return Edit((stage.fix_stops(),))
    if name == "black and white":
        return Edit((create_look(lambda x: x[:, :1].expand_as(x) ** 1.2), GrayscaleStage()))
    return vdc.load_edit(FILES[name])


def adjust_edit(edit, **amounts):
    return apply_amounts(edit, Amounts(**amounts)).edit


def render_edit(edit, image=IMAGE, **execution):
    """Without the diffusion model, and with the left half as the region."""
    options, regions = ApplyOptions(stages="finish alone"), RegionBuffers([REGION])
    return apply_to_batch(edit, image, None, options, ExecutionContext(**execution), regions)


def reload_edit(edit, directory):
    (path := directory / "edit.safetensors").write_bytes(serialize_edit(edit))
    return vdc.load_edit(path)


def assert_within(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected.expand_as(actual), rtol=0, atol=tolerance)


def test_defaults_return_the_edit_itself():
    assert vdc.adjust_edit(load_case("stack"), tone=1, exposure=0) is load_case("stack")


@pytest.mark.parametrize("name", CASES)
def test_zero_amounts_give_the_input(name):
    adjusted = adjust_edit(load_case(name), **dict.fromkeys(PARTS, 0))
    assert torch.equal(apply_pixel_edit(adjusted, IMAGE), IMAGE)
    assert adjusted.summary.endswith("The edit: nothing.")


@pytest.mark.parametrize("name", CASES)
def test_result_is_continuous_at_the_default(name):
    expected = render_edit(load_case(name))
    for amount in (0.999, 1.001):
        actual = render_edit(adjust_edit(load_case(name), **dict.fromkeys(PARTS, amount)))
        assert (actual - expected).abs().mean() < 0.5 * ONE_LEVEL


@pytest.mark.parametrize("name", CASES)
def test_adjusted_edit_reloads_and_adjusts_again_and_leaves_its_source_unchanged(name, tmp_path):
    edit, amounts = load_case(name), dict(zip(PARTS, [0.4, 1.6] * 5, strict=False))
    digest = compute_edit_digest(edit)
    adjusted = adjust_edit(edit, **amounts, exposure=0.3, warmth=-0.2)
    reloaded = reload_edit(adjusted, tmp_path)
    assert torch.equal(render_edit(reloaded), render_edit(adjusted))
    assert compute_edit_digest(edit) == digest
    assert torch.equal(render_edit(adjust_edit(reloaded, **dict.fromkeys(PARTS, 0))), IMAGE)


@pytest.mark.parametrize("name", ["adaptive", "cube", "black and white", "region-supplied"])
def test_accelerator_tiles_equal_the_whole_image_on_the_cpu(name, accelerator):
    adjusted = adjust_edit(load_case(name), colour=1.5, tone=1.3, regions=0.5, warmth=0.2)
    actual = render_edit(adjusted, IMAGE.to(accelerator), tile_px=32)
    assert_within(actual.cpu(), render_edit(adjusted), 2e-4)


@pytest.mark.parametrize("create_stage", [create_look, create_cube])
@pytest.mark.parametrize("amount", [0, 0.5, 2])
def test_colour_keeps_the_luma_and_tone_keeps_the_chromaticity(create_stage, amount):
    edit, image = Edit((create_stage(grade_colors),)), 0.3 + 0.4 * IMAGE
    luma, chroma = split_luma(render_edit(edit, image))
    color_luma, color_chroma = split_luma(render_edit(adjust_edit(edit, colour=amount), image))
    tone_luma, tone_chroma = split_luma(render_edit(adjust_edit(edit, tone=amount), image))
    assert_within(color_luma, luma, 0.5 * ONE_LEVEL)
    assert_within(tone_chroma, chroma, 0.005)
    assert (color_chroma - chroma).abs().max() > 0.03 < (tone_luma - luma).abs().max()
    if amount == 0:
        assert_within(tone_luma, split_luma(image)[0], 0.5 * ONE_LEVEL)
        assert_within(color_chroma, split_luma(image)[1], 0.005)


def test_black_and_white_keeps_its_tone_without_colour_and_stays_gray_otherwise():
    edit = load_case("black and white")
    colored = adjust_edit(edit, colour=0)
    assert_within(compute_luma(render_edit(colored)), render_edit(edit)[:, :1])
    assert_within(render_edit(adjust_edit(colored, tone=0)), IMAGE)
    assert "black and white" not in colored.summary
    for gray in (adjust_edit(edit, tone=0.3), adjust_edit(edit, colour=2, tone=2)):
        assert_within(render_edit(gray), render_edit(gray)[:, :1])
        assert "black and white" in gray.summary


@pytest.mark.parametrize("create_stage", [create_look, create_cube])
def test_extrapolation_reverses_no_tone_or_hue(create_stage):
    for curve in (torch.sqrt, lambda x: (2 * x).clamp(0.2, 0.9)):
        result = apply_pixel_edit(adjust_edit(Edit((create_stage(curve),)), tone=2), RAMP)
        assert result.diff().min() > -0.2 * ONE_LEVEL
        assert result[..., 64].mean() > curve(RAMP)[..., 64].mean() + 0.1
    muted = Edit((create_stage(lambda x: x.lerp(compute_luma(x), 0.7)),))
    expected = IMAGE.lerp(compute_luma(IMAGE), 1 - 0.3**2)
    assert_within(render_edit(adjust_edit(muted, colour=2)), expected, ONE_LEVEL)


def test_amounts_of_two_adjustments_multiply():
    edit = load_case("adaptive")
    twice = adjust_edit(adjust_edit(edit, colour=0.5, exposure=1), colour=0.5, exposure=-0.5)
    once = adjust_edit(edit, colour=0.25, exposure=0.5)
    assert compute_edit_digest(twice) == compute_edit_digest(once)


@pytest.mark.parametrize(
    ("part", "term_names"),
    [
        ("vignette", {"vignette", "gradient", "tinted vignette", "tinted gradient", "patches"}),
        ("glow", {"glow", "halation"}),
        ("local_contrast", {"clarity", "colour clarity", "recovery", "even light", "division"}),
    ],
)
def test_spatial_amount_scales_only_its_own_terms(part, term_names):
    (look,) = (edit := load_case("look-post-lut")).stages
    (halved,), (removed,) = (adjust_edit(edit, **{part: x}).stages for x in (0.5, 0))
    assert torch.equal(halved.lut, look.lut)
    assert removed.terms == [term for term in look.terms if term.name not in term_names] != []
    assert len(removed.terms) < len(look.terms)
    for term, actual, weights in zip(
        look.terms, halved.get_term_weights(), look.get_term_weights(), strict=True
    ):
        assert torch.equal(actual, weights * (0.5 if term.name in term_names else 1))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("kernel", "detail"), ("detail-widths", "detail"), ("first-network", "detail")),
        *(("grain-colour", "grain"), ("overlay-added", "overlay")),
    ],
)
def test_half_amount_halves_the_change(name, part):
    edit, image = load_case(name), 0.4 + 0.2 * IMAGE
    change = render_edit(edit, image) - image
    assert change.abs().max() > ONE_LEVEL
    assert_within(render_edit(adjust_edit(edit, **{part: 0.5}), image), image + change / 2, 1e-3)


def test_doubled_softening_is_softer_and_not_inverted():
    (stage := KernelStage()).taps[10, 9:12] = torch.tensor([0.25, -0.5, 0.25])
    stage.rms_limit.fill_(100)
    stripes = 0.5 + 0.2 * (torch.arange(48) * 2 * torch.pi / 3).cos().repeat(1, 3, 32, 1)
    result = render_edit(adjust_edit(Edit((stage,)), detail=2), stripes)
    assert_within((result - 0.5)[..., 4:-4], 0.25**2 * (stripes - 0.5)[..., 4:-4], 1e-4)


def test_exposure_and_warmth_are_gains_after_the_edit_and_spare_an_opaque_overlay():
    look, gray = load_case("cube"), torch.full_like(IMAGE, 0.5)
    expected = encode_srgb(decode_srgb(render_edit(look)) / 2)
    assert_within(render_edit(adjust_edit(look, exposure=-1)), expected)
    red, green, blue = decode_srgb(render_edit(adjust_edit(Edit(()), warmth=0.5), gray))[0, :, 0, 0]
    assert red > green > blue
    assert 0.2126 * red + 0.7152 * green + 0.0722 * blue == pytest.approx(0.214, abs=1e-3)
    stamped = stack_edits(look, load_case("overlay-added"))
    assert get_stage_kinds(adjust_edit(stamped, warmth=1)) == ["cube", "gain", "overlay"]


@pytest.mark.parametrize("amount", [0, 0.5, 2])
def test_regions_scales_the_difference_from_the_rest(amount):
    edit, image = (
        create_region_edit([create_offset(0.1)], [create_offset(0.2)]),
        0.3 * RAMP[..., :48],
    )
    image = image.expand(-1, -1, 32, -1)
    adjusted = adjust_edit(edit, regions=amount)
    assert_within(
        render_edit(adjusted, image), image + 0.1 + 0.1 * amount * REGION, 0.5 * ONE_LEVEL
    )
    assert bool(adjusted.list_region_stages()) == bool(amount)


def test_regions_narrows_a_background_blur_and_never_blurs_the_subject():
    edit = create_region_edit([BlurStage(0.08)], [])
    expected = render_edit(create_region_edit([BlurStage(0.04)], []))
    assert torch.equal(render_edit(adjust_edit(edit, regions=0.5)), expected)
    assert adjust_edit(edit, regions=0).stages == ()


def test_normalization_is_scaled_by_part_and_stops_at_a_complete_match():
    (stage,) = (edit := load_case("metering")).list_stages()
    (adjusted,) = adjust_edit(edit, colour=0, tone=2).stages
    assert adjusted.balance == [0, 0, 0] != stage.balance
    assert adjusted.exposure == [min(1, 2 * amount) for amount in stage.exposure]
    assert torch.equal(adjusted.light_target, stage.light_target)  # by which matching finds it


def test_steered_image_follows_colour_tone_and_detail(monkeypatch, tmp_path):
    image = 0.3 + 0.4 * IMAGE
    steered = grade_colors(gaussian_blur(image, 1.0))
    monkeypatch.setattr(SteeringStage, "steer_tile", lambda *_: steered)

    def steer_image(**amounts):
        adjusted = reload_edit(adjust_edit(load_case("steering-alone"), **amounts), tmp_path)
        return adjusted.get_steering_stage().blend_tile(None, image, image, 1.0, 0)

    assert_within(steer_image(colour=0.5, tone=0.5, detail=0.5), image.lerp(steered, 0.5))
    assert_within(compute_luma(steer_image(colour=0)), compute_luma(steered))
    assert_within(compute_luma(steer_image(tone=0)).mean(), compute_luma(image).mean(), 1e-3)


def test_missing_parts_are_named_and_left_out_of_the_summary():
    with pytest.warns(UserWarning, match=r"nothing to adjust for: colour, glow, regions\.$"):
        adjusted = vdc.adjust_edit(
            load_case("grain-colour"), colour=0, glow=2, regions=0, grain=0.5
        )
    assert adjusted.summary == "Adjusted: grain 0.5.\nThe edit: coloured grain."
    assert adjusted.name == "grain-colour (grain 0.5)"


def test_summary_names_what_is_left_of_an_adaptive_look():
    assert adjust_edit(load_case("adaptive"), tone=0).summary.endswith("colour set for each image.")


def test_unlearned_edit_stays_unlearned_when_adjusted_stacked_and_saved(tmp_path):
    adjusted = adjust_edit(Edit((), is_learned=False), warmth=0.5)
    assert adjusted.summary.startswith("Not learned.\nAdjusted: warmth +0.5.")
    assert not reload_edit(stack_edits(load_case("grey"), adjusted), tmp_path).is_learned


def test_summary_describes_the_net_effect():
    summary = adjust_edit(Edit((create_offset(0.1),)), exposure=-2).summary
    assert "darker" in summary
    assert "brighter" not in summary


def test_example_thumbnail_shows_the_adjusted_edit():
    gray = torch.full_like(IMAGE, 0.6)
    edit = replace(Edit((create_offset(0.2),)), thumbnail=draw_thumbnail(gray, gray + 0.2))
    saved = select_thumbnail(adjust_edit(edit, tone=0.5), True, ExecutionContext())
    assert_within(saved.thumbnail / 255, draw_thumbnail(gray, gray + 0.1) / 255, 1.1 * ONE_LEVEL)


@pytest.mark.parametrize(
    ("amounts", "message"),
    [
        ({"grain": -0.1}, "grain is -0.1: give a value from 0.0 to 2.0"),
        ({"exposure": float("nan")}, "exposure is nan"),
        ({"color": 0}, "'color': give one of 'colour'"),
    ],
)
def test_invalid_amount_is_refused(amounts, message):
    with pytest.raises(VDCError, match=message):
        vdc.adjust_edit(Edit(()), **amounts)


def test_result_that_could_not_be_loaded_is_refused():
    with pytest.raises(VDCError, match="65 stages, and the limit is 64"):
        vdc.adjust_edit(Edit((KernelStage(),) * 64), exposure=1)


def test_api_applies_an_adjusted_region_edit_and_names_region_in_its_errors():
    edit = vdc.adjust_edit(create_region_edit([], [create_offset(0.2)]), regions=0.5)
    assert_within(vdc.apply_edit(edit, IMAGE / 2, region=REGION), IMAGE / 2 + 0.1 * REGION)
    with pytest.raises(VDCError, match=r"^region has 2 masks for 1 images"):
        vdc.apply_edit(edit, IMAGE, region=torch.stack([REGION] * 2))
    with pytest.raises(VDCError, match=r"^region is a int"):
        vdc.learn_edit(IMAGE, 1 - IMAGE, region=3)
