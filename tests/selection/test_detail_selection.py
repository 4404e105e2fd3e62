"""Selection of the detail stages, scored on images that they were not fitted to."""

import io

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image
from PIL import Image

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.edit import Edit
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.filters import gaussian_blur
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.selection.augmentations import select_augmentations
from vdc.selection.evaluation import Outcome
from vdc.stages.kernel import fit_kernel

pytestmark = pytest.mark.usefixtures("disable_gradients")


def measure_gain(edit, before, after):
    return compute_psnr(apply_pixel_edit(edit, before), after) - compute_psnr(before, after)


@pytest.mark.parametrize(
    ("name", "min_gain"), [("noise", 7), ("blur", 2), ("rain", 6), ("rain and grade", 6)]
)
def test_restoration_generalizes_to_another_image(name, min_gain):
    result = learn_pixel_edit(*samples.create_pair(name, "chelsea"))
    assert result.evaluation.outcome is not Outcome.NOT_LEARNED
    assert measure_gain(result.edit, *samples.create_pair(name, "coffee")) > min_gain


def test_heavy_jpeg_compression_is_reduced_and_a_clean_image_is_unchanged():
    def compress_image(image):
        to_pil(image).save(file := io.BytesIO(), "JPEG", quality=10)
        return from_pil(Image.open(file))

    example, query = (samples.load_photo(name, 128, 128) for name in ("chelsea", "coffee"))
    edit = learn_pixel_edit(compress_image(example), example, steps=4).edit
    assert measure_gain(edit, compress_image(query), query) > 0.7
    assert compute_psnr(apply_pixel_edit(edit, query), query) > 38


def test_noise_on_a_flat_example_is_not_learned_as_a_blur_or_a_palette():
    def add_noise(image):
        return quantize_image(image + 0.1 * gaussian_blur(torch.randn_like(image), 0.6))

    example = quantize_image(0.1 + 0.3 * gaussian_blur(samples.load_photo("coffee", 128, 128), 4))
    edit = learn_pixel_edit(add_noise(example), example, steps=12).edit
    query = samples.load_photo("astronaut", 128, 128)
    assert measure_gain(edit, add_noise(query), query) > 2
    assert compute_psnr(apply_pixel_edit(edit, query), query) > 38


def test_line_drawing_beats_a_constant_image():
    edit = learn_pixel_edit(*samples.create_pair("outline", "astronaut"), steps=30).edit
    before, after = samples.create_pair("outline", "coffee")
    constant_psnr = compute_psnr(after.mean(), after)
    assert compute_psnr(apply_pixel_edit(edit, before), after) > constant_psnr + 5


def test_rain_on_flat_colors_selects_no_look():
    night = torch.tensor([0.2, 0.27, 0.5])[None, :, None, None].repeat(1, 1, 192, 192)
    night[..., 130:, :], night[..., 30:50, 120:140] = 0.08, 0.98
    edit = learn_pixel_edit(quantize_image(samples.add_rain(night)), quantize_image(night)).edit
    assert get_stage_kinds(edit) == ["detail"]
    assert measure_gain(edit, *samples.create_pair("rain", "coffee")) > 4


def test_added_blur_is_reproduced():
    example, query = samples.load_photo("chelsea"), samples.load_photo("coffee")
    edit = learn_pixel_edit(example, quantize_image(gaussian_blur(example, 1.2))).edit
    assert compute_psnr(apply_pixel_edit(edit, query), gaussian_blur(query, 1.2)) > 42


def test_pairs_with_different_degradations_teach_both():
    pairs = [
        samples.create_pair("rain", "astronaut", 160, 160),
        samples.create_pair("noise", "chelsea", 160, 160),
    ]
    edit = learn_pixel_edit(*map(list, zip(*pairs, strict=True)), steps=70).edit
    for name in ("rain", "noise"):
        assert measure_gain(edit, *samples.create_pair(name, "coffee")) > 4


def test_denoising_is_learned_from_a_pair_outside_srgb():
    def create_wide_gamut_pair(name):
        clean = 1.3 * samples.load_photo(name, 128, 128) - 0.15
        return clean + 0.08 * torch.randn_like(clean), clean

    edit = learn_pixel_edit(*create_wide_gamut_pair("chelsea")).edit
    before, after = create_wide_gamut_pair("coffee")
    result = apply_pixel_edit(edit, before)
    assert result.min() < -0.1 and result.max() > 1.1
    assert compute_psnr(result, after) > compute_psnr(before, after) + 2


def load_tiles(before, after):
    return build_dataset([before], [after], ignore_progress).read_tiles()


def test_clipped_sharpening_is_learned_at_full_strength():
    def sharpen_image(image):
        return quantize_image(image + 5 * (image - gaussian_blur(image, 1.5)))

    before, query = samples.load_photo("astronaut"), samples.load_photo("coffee")
    kernel = fit_kernel(load_tiles(before, sharpen_image(before)), Split.VALIDATION, lambda: None)
    assert compute_psnr(apply_pixel_edit(Edit((kernel,)), query), sharpen_image(query)) > 42


@pytest.mark.parametrize(("name", "expected"), [("noise", ("recolor",)), ("grade", ())])
def test_recoloring_augments_denoising_but_not_a_grade(name, expected):
    tiles = load_tiles(*samples.create_pair(name, "astronaut"))
    assert select_augmentations(tiles, Split.VALIDATION, ["recolor"]) == expected
