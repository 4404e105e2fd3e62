"""The overlay stage: signatures, borders and the removal of watermarks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image
from PIL import Image, ImageDraw

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.selection.evaluation import Outcome
from vdc.stages.overlay.fit import detect_overlays

EXAMPLE = samples.load_photo("astronaut", 240, 360)


def add_text(image, opacity):
    """The text scales with the shorter side, and is anchored to the bottom right."""
    unit_px, page = min(image.shape[2:]), to_pil(image)
    position = (page.width - 0.6 * unit_px, page.height - 0.25 * unit_px)
    mask = Image.new("L", page.size)
    ImageDraw.Draw(mask).text(position, "PROOF", opacity, font_size=unit_px // 6)
    return from_pil(Image.composite(Image.new("RGB", page.size, "white"), page, mask))


def add_border(image):
    return F.pad(image[..., 12:-12, 12:-12], (12,) * 4, value=0.95)


def detect_one_overlay(after, weight=1.0, device=None):
    def apply_identity(tile, box):
        return tile

    (pair,) = build_dataset([EXAMPLE], [after], ignore_progress, None, device).pairs
    pair = pair.scale_weight(weight)
    (overlay,) = detect_overlays(pair, apply_identity, lambda: apply_identity, lambda: None)
    return overlay


PAIR_FACTORIES = {
    "signature": lambda image: (image, add_text(samples.apply_grade(image), 140)),
    "border": lambda image: (image, add_border(samples.apply_grade(image))),
    "watermark removal": lambda image: (add_text(image, 110), image),
}


@pytest.mark.parametrize("name", PAIR_FACTORIES)
def test_overlay_keeps_its_distance_to_the_edges_at_another_aspect_ratio(name):
    edit = learn_pixel_edit(*map(quantize_image, PAIR_FACTORIES[name](EXAMPLE))).edit
    before, after = PAIR_FACTORIES[name](samples.load_photo("coffee", 400, 240))
    assert "overlay" in get_stage_kinds(edit)
    assert compute_psnr(apply_pixel_edit(edit, before), after) > 38
    if name == "watermark removal":
        assert torch.equal(apply_pixel_edit(edit, after), after)


def test_a_retouched_spot_is_not_an_overlay():
    after = EXAMPLE.clone()
    after[..., 40:80, 250:300] = EXAMPLE[..., 150:190, 60:110]
    result = learn_pixel_edit(EXAMPLE, after)
    assert (get_stage_kinds(result.edit), result.evaluation.outcome) == ([], Outcome.NOT_LEARNED)


def test_detection_ignores_pixels_without_weight():
    after, weight = add_text(EXAMPLE, 140), torch.ones(1, 1, 240, 360)
    weight[..., 180:, 300:] = 0
    expected, actual = (detect_one_overlay(each, weight) for each in (after, after * weight))
    assert actual.box == expected.box
    assert torch.equal(actual.layer, expected.layer)
    assert (actual.compute_opacity(EXAMPLE) * (1 - weight)).max() < 1e-4


def test_accelerator_detection_equals_the_cpu_detection(accelerator):
    after = add_text(EXAMPLE, 140)
    expected, actual = (detect_one_overlay(after, device=each) for each in (None, accelerator))
    assert actual.layer.device == accelerator
    assert actual.get_stored_settings() == expected.get_stored_settings()
    torch.testing.assert_close(actual.layer.cpu(), expected.layer)
