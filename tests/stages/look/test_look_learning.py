"""Looks that are learned from one photograph, and applied to one of another shape."""

import pytest
import torch
import torch.nn.functional as F
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image
from look_helpers import create_pair, fit_look
from PIL import Image, ImageDraw
from torchvision.transforms.functional import adjust_hue

from devkit import samples
from vdc.ops.color import compute_luma
from vdc.ops.conversion import from_pil
from vdc.ops.filters import gaussian_blur
from vdc.ops.geometry import NormalizedBox, get_mean_side, resize_image
from vdc.ops.metrics import compute_psnr
from vdc.reporting.color_description import describe_color_transform
from vdc.reporting.descriptions import describe_edit
from vdc.stages.look.lut import build_color_grid

EXAMPLE = samples.load_photo("astronaut", 240, 360)
PORTRAIT = samples.load_photo("coffee", 330, 220)


def apply_graduated_filter(image):
    rows, _ = NormalizedBox().compute_coordinates(image)
    return image * (0.55 + 0.45 * (12 * rows[:, None] - 5).sigmoid())


def apply_glow(image):
    highlights = gaussian_blur((image - 0.5).relu(), 0.03 * get_mean_side(image))
    return 1 - (1 - image) * (1 - highlights)


def learn_transform(transform, before=EXAMPLE):
    return learn_pixel_edit(before, quantize_image(transform(before))).edit


def draw_page(word):
    page, text = Image.new("RGB", (260, 300), "white"), "\n".join([f"{word} " * 9] * 16)
    ImageDraw.Draw(page).text((9, 9), text, (25, 25, 30), font_size=13)
    return from_pil(page)


@pytest.mark.parametrize(
    ("transform", "description", "min_psnr"),
    [
        (samples.apply_preset, "a vignette", 38),
        (apply_graduated_filter, "a graduated filter", 40),
        (apply_glow, "a glow", 40),
    ],
)
def test_look_transfers_to_another_aspect_ratio_and_size(transform, description, min_psnr):
    edit, large = learn_transform(transform), resize_image(PORTRAIT, 1320, 880)
    small_result, tiled = apply_pixel_edit(edit, PORTRAIT), apply_pixel_edit(edit, large, tile=200)
    assert description in describe_edit(edit)
    assert compute_psnr(small_result, transform(PORTRAIT)) > min_psnr
    assert compute_psnr(F.avg_pool2d(tiled, 4), small_result) > 38
    assert torch.allclose(tiled, apply_pixel_edit(edit, large, tile=2000), atol=1e-4)


@pytest.mark.parametrize("extrapolation", ["clip channels", "clip luma"])
def test_clipped_local_contrast_keeps_a_flat_white_area_white(extrapolation):
    def apply_local_contrast(image):
        luma = compute_luma(image)
        contrast = 0.8 * (luma - gaussian_blur(luma, 0.03 * get_mean_side(image)))
        if extrapolation == "clip luma":
            return (image + (luma + contrast).clamp(0, 1) - luma).clamp(0, 1)
        return 0.08 + 0.85 * (image + contrast).clamp(0, 1)

    example, white = (
        (1.15 * samples.load_photo("coffee", 160, 240)).clamp(0, 1),
        torch.ones(1, 3, 9, 9),
    )
    look = fit_look(create_pair(example, quantize_image(apply_local_contrast(example))))
    assert look.extrapolation == extrapolation
    assert [term.name for term in look.terms] == ["clarity"]
    assert (look.transform_colors(white) - apply_local_contrast(white)).abs().max() < 0.012


def test_illumination_correction_transfers_to_another_gradient():
    example, query = draw_page("minimum"), draw_page("of a kind")
    rows, columns = NormalizedBox().compute_coordinates(example)
    edit = learn_pixel_edit(quantize_image(example * (0.9 - 0.4 * rows[:, None])), example).edit
    assert compute_psnr(apply_pixel_edit(edit, query * (0.4 + 0.3 * columns)), query) > 28


def test_hald_chart_determines_a_piecewise_grade():
    def apply_grade(image):
        return adjust_hue(samples.apply_grade(image), 0.06)

    edit = learn_transform(apply_grade, quantize_image(build_color_grid(64).view(1, 3, 512, 512)))
    assert get_stage_kinds(edit) == ["look"]
    assert compute_psnr(apply_pixel_edit(edit, PORTRAIT), apply_grade(PORTRAIT)) > 45


def test_black_is_preserved_and_unseen_colors_follow_the_trend():
    edit = learn_transform(samples.apply_grade, 0.2 + 0.7 * samples.load_photo("chelsea"))
    colors = build_color_grid(3)
    result = apply_pixel_edit(edit, colors)
    assert (result - samples.apply_grade(colors)).abs().max() < 0.12
    assert compute_luma(result)[..., 0] < 0.02


def test_mask_restricts_learning_to_the_edited_region():
    mask = torch.zeros(240, 360)
    mask[20:150, 100:230] = 1
    after = quantize_image(EXAMPLE.lerp(samples.apply_grade(EXAMPLE), mask))
    result = apply_pixel_edit(learn_pixel_edit(EXAMPLE, after, [mask]).edit, PORTRAIT)
    assert compute_psnr(result, samples.apply_grade(PORTRAIT)) > 38


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (torch.clone, []),
        (lambda image: image + 0.1, ["brighter", "lifted blacks"]),
        (lambda image: image * torch.tensor([1.04, 1.0, 0.94])[:, None, None], ["warmer"]),
        (lambda image: compute_luma(image).lerp(image, 0.5), ["muted colour"]),
        (lambda image: image.roll(1, 1), ["shifted hues"]),
        (lambda image: 1 - image, ["inverted"]),
    ],
)
def test_color_description_lists_the_visible_effects(transform, expected):
    assert describe_color_transform(transform) == expected
