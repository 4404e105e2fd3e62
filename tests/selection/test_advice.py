"""The verdict describes the edit correctly, and following its advice improves the result."""

import pytest
import torch
from helpers import apply_pixel_edit, learn_pixel_edit, quantize_image
from region_samples import learn_pair, learn_sunset, load_sample

import vdc
from devkit import paths
from devkit.samples import apply_grade, change_exposure, load_photo
from vdc.data.loading import build_dataset
from vdc.models.encoder import NO_ENCODER
from vdc.ops.geometry import resize_image
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.reporting.color_description import describe_color_transform
from vdc.reporting.verdict import ADD_MASK
from vdc.seeding import fork_rng
from vdc.selection.config import CorrectionConfig
from vdc.selection.corrections import measure_correction
from vdc.selection.evaluation import Outcome, Reason

SIDE_PX = 96
EXAMPLE, *EXTRAS, QUERY = (
    load_photo(name, SIDE_PX, SIDE_PX) for name in ("astronaut", "chelsea", "rocket", "coffee")
)


def learn(befores, afters, masks=None):
    return learn_pixel_edit(befores, afters, masks, steps=4)


def learn_with_encoder(before, after):
    return vdc.learn_edit(before, after, preset="draft", encoder=paths.VIT)


def add_spots(image, opacity):
    rows, columns = torch.meshgrid(*map(torch.arange, image.shape[2:]), indexing="ij")
    for row, column in ((20, 130), (70, 30), (120, 90)):
        spot = (-((rows - row) ** 2 + (columns - column) ** 2) / 12).exp()
        image = image * (1 - opacity * spot)
    return quantize_image(image)


def test_a_negative_is_called_inverted_and_gets_no_advice():
    film_base = torch.tensor([0.9, 0.62, 0.45]).view(3, 1, 1)
    negative, query = (quantize_image(film_base * (1 - 0.6 * x)) for x in (EXAMPLE, QUERY))
    edit = learn(negative, EXAMPLE).edit
    assert edit.summary.startswith("Learned.\nThe edit: inverted.\n")
    assert compute_psnr(apply_pixel_edit(edit, query, match="exposure"), QUERY) > 32


def test_a_darker_result_is_called_darker_although_its_midtones_rise():
    before = quantize_image(0.62 + 0.38 * EXAMPLE)
    after = quantize_image(0.62 + 0.2 * (before - 0.5))
    effects = learn(before, after).edit.summary.splitlines()[1]
    assert "darker" in effects and "brighter" not in effects


def test_an_s_curve_is_neither_brighter_nor_darker():
    effects = describe_color_transform(lambda colors: torch.sigmoid(7 * (colors - 0.46)))
    assert "more contrast" in effects and not {"brighter", "darker"} & set(effects)


def test_an_exposure_change_is_no_change_of_saturation():
    effects = describe_color_transform(lambda colors: change_exposure(colors, 1.0))
    assert "brighter" in effects and not {"richer colour", "muted colour"} & set(effects)


@pytest.mark.parametrize(
    ("opacity", "expected"),
    [(0.02, Reason.NO_DIFFERENCE), (0.15, Reason.SPOT_REMOVAL), (0.8, Reason.SPOT_REMOVAL)],
)
def test_spot_removal_is_reported_as_not_learned(opacity, expected):
    clean = load_photo("chelsea", 160, 160)
    result = learn(add_spots(clean, opacity), clean)
    assert (result.evaluation.outcome, result.evaluation.reason) == (Outcome.NOT_LEARNED, expected)
    assert ("spot removal is not learned" in result.edit.summary) == (
        expected is Reason.SPOT_REMOVAL
    )


def test_following_the_exposure_advice_helps():
    before = change_exposure(EXAMPLE, -1.5)
    edit = learn_with_encoder(before, EXAMPLE)
    assert "use match" in edit.summary and "add pairs that differ in exposure" in edit.summary
    frame = EXAMPLE[..., 10:, 10:]
    off_db, matched_db = (
        compute_psnr(
            vdc.apply_edit(edit, change_exposure(frame, -0.5), match=match, encoder=paths.VIT),
            frame,
        )
        for match in ("off", "exposure")
    )
    assert matched_db > off_db + 10

    befores = [before, *map(change_exposure, EXTRAS, (-0.3, -2.5))]
    edits, query = (edit, learn(befores, [EXAMPLE, *EXTRAS]).edit), change_exposure(QUERY, -3.0)
    one_db, three_db = (compute_psnr(apply_pixel_edit(each, query), QUERY) for each in edits)
    assert three_db > one_db + 2


def test_following_the_haze_advice_helps():
    def add_haze(image, density):
        return quantize_image(image.lerp(torch.tensor(0.8), density))

    afters = [EXAMPLE, *EXTRAS]
    befores = list(map(add_haze, afters, (0.25, 0.05, 0.5)))
    one, three = learn(befores[0], afters[0]), learn(befores, afters)
    assert one.evaluation.reason is Reason.IMAGE_SPECIFIC_HAZE
    assert "match" not in one.edit.summary
    one_db, three_db = (
        compute_psnr(apply_pixel_edit(each.edit, add_haze(QUERY, 0.5)), QUERY)
        for each in (one, three)
    )
    assert three_db > one_db + 2


def test_following_the_region_advice_helps():
    mask = (resize_image(torch.rand(1, 1, 6, 6), SIDE_PX, SIDE_PX) > 0.55).float()
    after, expected = (quantize_image(x.lerp(apply_grade(0.6 * x), mask)) for x in (EXAMPLE, QUERY))
    edit = learn_with_encoder(EXAMPLE, after)
    assert "give Apply a mask as its region" in edit.summary
    predicted_db, supplied_db = (
        compute_psnr(vdc.apply_edit(edit, QUERY, region=region, encoder=paths.VIT), expected)
        for region in (None, mask[0, 0])
    )
    assert supplied_db > predicted_db + 10
    edit = vdc.learn_edit(EXAMPLE, after, region=mask, preset="draft")  # as for unpredictable ones
    assert compute_psnr(vdc.apply_edit(edit, QUERY, region=mask), expected) > predicted_db + 10


def test_following_the_mask_advice_helps():
    example, query = (resize_image(x, 64, 64) for x in (EXAMPLE, QUERY))
    with fork_rng(0):
        mask = (2 * resize_image(torch.rand(1, 1, 5, 5), 64, 64) - 0.5).clamp(0, 1)
    after, expected = (quantize_image(x.lerp(0.5 * x, mask)) for x in (example, query))
    unmasked, masked = (learn(example, after, masks).edit for masks in (None, [mask[0, 0]]))
    assert ADD_MASK in unmasked.summary
    unmasked_db = compute_psnr(apply_pixel_edit(unmasked, query), expected)
    assert compute_psnr(apply_pixel_edit(masked, query, [mask[0, 0]]), expected) > unmasked_db + 10


def test_following_the_encoder_advice_helps():
    before, after = load_sample("mountain-before"), load_sample("mountain-sunset")
    result = learn_pair(before, after, NO_ENCODER)
    assert result.evaluation.reason is Reason.NEEDS_ENCODER
    without_db, with_db = (
        compute_psnr(vdc.apply_edit(each.edit, before, encoder=paths.VIT), after)
        for each in (result, learn_sunset())
    )
    assert with_db > without_db + 10


def test_brightening_a_dark_scene_with_white_highlights_is_no_exposure_correction():
    night = quantize_image(EXAMPLE**4)
    night[..., :20, :20] = 1
    for before, is_correction in ((night, False), (0.4 * EXAMPLE, True)):
        dataset = build_dataset([before], [before**0.6], ignore_progress)
        assert (measure_correction(dataset, CorrectionConfig()).log_light > 0) == is_correction
