"""Apply Visual Edit and the score node, in the server."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from devkit import samples
from devkit.graph import Models, call_function, create_node, spread_list
from devkit.server import WorkflowError
from vdc.ops.metrics import compute_psnr


@pytest.fixture(params=["steering", "grade"])
def condition(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", ["astronaut", "coffee"], ids=["example", "reference"])
def test_match_corrects_a_dark_frame(server, grade, name):
    frame = samples.load_photo(name, 128, 128)
    correct, dark = map(server.upload_image, (frame, samples.change_exposure(frame, -0.7)))
    options = {"match": "exposure"} if name == "astronaut" else {"reference": correct}
    nodes = Models().apply_edit(grade, dark, **options), Models().apply_edit(grade, correct)
    assert compute_psnr(*server.fetch_values(*nodes)) > 40


def test_size_and_alpha_are_preserved(server, tiny_vae_models, condition):
    images = [torch.rand(1, *size) for size in ((1, 1, 3), (7, 7, 4), (3, 801, 3), (67, 93, 4))]
    image_list = spread_list(
        call_function("devkit.exchange:build_list", *map(server.upload_value, images))
    )
    (results,) = server.fetch_lists(tiny_vae_models.apply_edit(condition, image_list))
    for image, result in zip(images, results, strict=True):
        assert result.shape == image.shape
        assert torch.equal(result[..., 3:], image[..., 3:])
        assert not torch.equal(result, image)


def test_result_is_independent_of_the_batch(server, tiny_vae_models, condition):
    images = torch.rand(3, 40, 56, 3)
    batched, single = server.fetch_values(
        *(
            tiny_vae_models.apply_edit(condition, server.upload_value(batch))
            for batch in (images, images[1:2].clone())
        )
    )
    assert torch.equal(batched[1:2], single)


def test_pixels_outside_the_mask_are_unchanged(server, tiny_vae_models, condition):
    images, mask = torch.rand(3, 40, 56, 3), torch.zeros(1, 40, 56)
    mask[:, 5:17, 9:30] = 1
    source = server.upload_value(images)
    full, masked = server.fetch_values(
        tiny_vae_models.apply_edit(condition, source),
        tiny_vae_models.apply_edit(condition, source, mask=server.upload_value(mask)),
    )
    assert torch.equal(masked, full.where(mask[..., None] > 0, images))


@pytest.mark.parametrize("shape", [(1, 64, 64), (64, 64)])
def test_empty_mask_of_another_size_changes_nothing(server, tiny_vae_models, steering, shape):
    image = torch.rand(1, 96, 128, 3)
    applied = tiny_vae_models.apply_edit(
        steering, server.upload_value(image), mask=server.upload_value(torch.zeros(shape))
    )
    assert "has an empty mask" in server.run_nodes(applied)[0]["text"][0]
    assert torch.equal(image, *server.fetch_values(applied))


def test_mask_count_mismatch_is_rejected(server, tiny_vae_models, grade):
    images, masks = (
        server.upload_value(torch.rand(3, 8, 8, 3)),
        server.upload_value(torch.rand(2, 8, 8)),
    )
    with pytest.raises(WorkflowError, match="2 masks for 3 images"):
        server.fetch_values(tiny_vae_models.apply_edit(grade, images, mask=masks))


def test_strength_zero_returns_the_input(server, tiny_vae_models, condition, pair):
    assert torch.equal(
        *server.fetch_values(pair[0], tiny_vae_models.apply_edit(condition, pair[0], 0.0))
    )


def test_grade_preserves_fine_detail_and_never_calls_the_model(
    server, tiny_vae_models, grade, upload_image
):
    image = samples.load_photo("coffee", 90, 130)
    image[..., 20:40:2, 10:100:3] = 0.1
    model = call_function(
        "inside.options:with_fault", tiny_vae_models.model, after_calls=0, fault="memory"
    )
    full, half = server.fetch_values(
        *(
            replace(tiny_vae_models, model=model).apply_edit(grade, upload_image(image), s)
            for s in (1.0, 0.5)
        )
    )
    assert compute_psnr(full.movedim(-1, 1), samples.apply_grade(image)) > 40
    assert compute_psnr(half.movedim(-1, 1), (image + samples.apply_grade(image)) / 2) > 40


def test_nan_from_the_model_raises(server, tiny_vae_models, steering, pair):
    model = call_function(
        "inside.options:with_fault", tiny_vae_models.model, after_calls=4, fault="nan"
    )
    with pytest.raises(WorkflowError, match=r"NaN .* in steered sampling"):
        server.fetch_values(replace(tiny_vae_models, model=model).apply_edit(steering, pair[0]))


def test_score_matches_scikit_image(server, upload_image):
    before, after = samples.create_pair("noise", "coffee", 70, 600)
    score = create_node("VDCScore", image=upload_image(before), reference=upload_image(after))
    actual_psnr, actual_ssim, difference = server.fetch_values(score, score[1], score[2])
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    ssim = structural_similarity(before[0].numpy(), after[0].numpy(), data_range=1, **options)
    assert actual_psnr == pytest.approx(compute_psnr(before, after), abs=1e-3)
    assert actual_ssim == pytest.approx(ssim, abs=1e-3)
    assert torch.allclose(difference.movedim(-1, 1), (4 * (before - after).abs()).clamp(max=1))


def test_score_size_mismatch_names_both_sizes(server):
    image, reference = (
        server.upload_value(torch.rand(1, 8, 9, 3)),
        server.upload_value(torch.rand(1, 8, 8, 3)),
    )
    with pytest.raises(WorkflowError, match="1 of 9x8 and reference has 1 of 8x8"):
        server.run_nodes(create_node("VDCScore", image=image, reference=reference))


@settings(max_examples=12)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 90), st.booleans())
def test_mask_of_any_size_is_resized_to_the_image(
    server, tiny_vae_models, grade, height, width, mask_side, is_2d
):
    image, mask = torch.rand(2, height, width, 4), torch.ones(1, mask_side, mask_side)
    source = server.upload_value(image)
    masked = tiny_vae_models.apply_edit(
        grade, source, mask=server.upload_value(mask[0] if is_2d else mask)
    )
    torch.testing.assert_close(
        *server.fetch_values(masked, tiny_vae_models.apply_edit(grade, source))
    )


def test_nan_mask_is_rejected(server, grade, pair):
    mask = server.upload_value(torch.full((1, 8, 8), torch.nan))
    with pytest.raises(WorkflowError, match=r"NaN .* in the mask"):
        server.fetch_values(Models().apply_edit(grade, pair[0], mask=mask))


def test_half_precision_images_are_edited(server, grade):
    """As --fp16-intermediates makes them. Their sum overflows."""
    image = samples.load_photo("coffee").movedim(1, -1)
    half, full = server.fetch_values(
        *(Models().apply_edit(grade, server.upload_value(x)) for x in (image.half(), image))
    )
    assert half.dtype == torch.half
    assert compute_psnr(half, full) > 55


def test_out_of_distribution_image_gets_a_warning(server, upload_image):
    dim = 0.3 * samples.load_photo("chelsea", 96, 96)
    learned = Models().learn_edit(upload_image(dim), upload_image(samples.apply_grade(dim)))
    in_distribution, out_of_distribution = server.run_nodes(
        *(Models().apply_edit(learned, upload_image(x)) for x in (dim, 1 - dim))
    )
    assert not in_distribution.get("text")
    assert "far from any that the example showed" in out_of_distribution["text"][0]


def test_stack_equals_its_edits_in_sequence(
    server, tiny_vae_models, grade, steering, reload_condition, pair
):
    stack = create_node(
        "VDCStackEdits",
        first=grade,
        second=create_node("VDCStackEdits", first=steering, second=grade),
    )
    sequential = pair[0]
    for edit in (grade, steering, grade):
        sequential = tiny_vae_models.apply_edit(edit, sequential)
    expected, actual = server.fetch_values(
        sequential, tiny_vae_models.apply_edit(reload_condition(stack), pair[0])
    )
    assert torch.equal(actual, expected)
    (ui_output,) = server.run_nodes(
        create_node("VDCExportLUT", condition=stack, filename_prefix="stack")
    )
    assert "leaves out: changes made by a SD 1.x model" in ui_output["text"][2]


def test_latent_node_rejects_an_edit_without_steering(server, tiny_vae_models, grade, pair):
    with pytest.raises(WorkflowError, match=r"no steering.* connect model, clip and vae"):
        server.fetch_values(
            tiny_vae_models.sample_latent(grade, tiny_vae_models.encode_image(pair[0]))
        )
