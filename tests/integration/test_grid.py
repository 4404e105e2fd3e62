"""The in-context grid, and its attention patch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from devkit import incontext, samples
from devkit.graph import Models, call_function, create_node, spread_list
from devkit.server import WorkflowError
from vdc.incontext import grid
from vdc.incontext.attention import compute_cloned_attention
from vdc.ops.metrics import compute_psnr

SIDES_PX = st.integers(1, 300)


@given(SIDES_PX, SIDES_PX, st.integers(1, 8), st.sampled_from([64, 128]), st.integers(0, 4))
def test_cells_are_multiples_of_64_and_keep_the_query_aspect_ratio(
    height, width, example_count, cell_px, border_px
):
    images, query = [torch.rand(1, 3, 9, 14)] * example_count, torch.rand(2, 3, height, width)
    grids, masks, layout = grid.build_grids(images, images, query, cell_px, border_px, "query")
    assert grids.shape == (2, 3, *layout.size)
    assert layout.cell_size[0] % 64 == layout.cell_size[1] % 64 == 0
    assert masks[0].sum() == (layout.cell_size[0] - 2 * border_px) * (
        layout.cell_size[1] - 2 * border_px
    )
    image_box = layout.image_boxes[-1]
    assert abs(image_box.height * width - image_box.width * height) <= max(height, width)
    assert grid.extract_target(layout, grids).shape == query.shape


@pytest.mark.parametrize(("target", "fill"), [("grey", 0.5), ("black", 0.0)])
def test_each_image_is_in_its_cell_with_white_gutters(server, upload_image, target, fill):
    levels = (0.1, 0.2, 0.3, 0.4, 0.7)
    sizes = ((50, 90), (25, 45), (64, 64), (64, 64), (64, 64))
    before_1, after_1, before_2, after_2, query = (
        upload_image(torch.full((1, 4, *size), level))
        for level, size in zip(levels, sizes, strict=True)
    )
    before, after = (
        spread_list(call_function("devkit.exchange:build_list", *side))
        for side in ((before_1, before_2), (after_1, after_2))
    )
    grid_node = incontext.create_grid(before, after, query, 64, gutter=2, target=target)
    pixels, mask = server.fetch_values(grid_node, grid_node[1])
    assert pixels.shape == (1, 192, 128, 3)
    assert pixels[0, 32::64, 32::64, 0].flatten().tolist() == pytest.approx([*levels, fill])
    assert pixels[0, 63:65].min() == pixels[0, :, 63:65].min() == 1
    assert mask[0, 129:191, 65:127].min() == 1
    assert mask.sum() == 62 * 62


def test_extracting_returns_each_query_without_a_shift(server, upload_image, pair):
    queries = [samples.load_photo("coffee", 101, 67), samples.load_photo("chelsea", 60, 130)]
    query_list = spread_list(
        call_function("devkit.exchange:build_list", *map(upload_image, queries))
    )
    grid_node = incontext.create_grid(*pair, query_list, 256)
    (results,) = server.fetch_lists(
        create_node("VDCGridResult", layout=grid_node[2], image=grid_node)
    )
    for result, query in zip(results, queries, strict=True):
        shifted = [compute_psnr(query.roll(1, axis), query) for axis in (2, 3)]
        assert compute_psnr(result.movedim(-1, 1), query) > max(shifted) + 8


def test_invalid_grid_inputs_are_rejected(server, upload_image, pair):
    nine_images, wide_image = (
        upload_image(torch.rand(9, 3, 8, 8)),
        upload_image(torch.rand(1, 3, 8, 16)),
    )
    grid_node, large_batch = (
        incontext.create_grid(*pair, pair[0]),
        upload_image(torch.rand(20, 3, 8, 8)),
    )
    cases = {
        "9 pairs: give between 1 and 8": incontext.create_grid(nine_images, nine_images, pair[0]),
        "9 before images and 1 after": incontext.create_grid(nine_images, pair[1], pair[0]),
        "pair 1 differ in shape": incontext.create_grid(pair[0], wide_image, pair[0]),
        "20 grids of 4096x4096 are over": incontext.create_grid(*pair, large_batch, 2048),
        "is 64x64 and the layout is for 256x256": create_node(
            "VDCGridResult", layout=grid_node[2], image=pair[0]
        ),
    }
    for message, output in cases.items():
        with pytest.raises(WorkflowError, match=message):
            server.fetch_values(output)


@pytest.mark.parametrize(("height", "width", "row_count"), [(2, 2, 2), (6, 10, 2), (8, 6, 4)])
def test_cloned_attention_equals_editing_the_dense_scores(height, width, row_count):
    q, k, v = torch.randn(3, 2, 4, height * width, 8)
    scores = (q @ k.mT / 8**0.5).unflatten(-1, (height, width)).unflatten(2, (height, width))
    target_top, cell_width = height // row_count * (row_count - 1), width // 2
    examples, query, left, right = (
        slice(target_top),
        slice(target_top, None),
        slice(cell_width),
        slice(cell_width, None),
    )
    for a, b in ((examples, query), (query, examples)):
        scores[:, :, a, right, b, right] = 1.3 * scores[:, :, a, left, b, left]
    expected = scores.flatten(4).flatten(2, 3).softmax(-1) @ v
    actual = compute_cloned_attention(q, k, v, (height, width), row_count, 1.3)
    torch.testing.assert_close(actual, expected)


def patch_attention(model, grid_node, **overrides):
    settings = {"gain": 1.3, "first_block": 0.0, "last_block": 1.0, "prompt_target_only": True}
    return create_node("VDCGridAttention", model=model, layout=grid_node[2], **settings | overrides)


@pytest.mark.parametrize(("name", "width"), [("sd1", 768), ("sdxl", 2048)])
def test_the_patch_in_a_stock_sampler_equals_dense_attention(server, upload_image, name, width):
    models, examples = Models.from_random_weights(name), upload_image(torch.rand(2, 3, 64, 64))
    grid_node = incontext.create_grid(
        examples, examples, upload_image(torch.rand(1, 3, 64, 64)), 64
    )
    latent = create_node(
        "SetLatentNoiseMask", samples=models.encode_image(grid_node), mask=grid_node[1]
    )
    prompts = [
        call_function("inside.options:create_prompt", seed=seed, width=width) for seed in (1, 0)
    ]
    dense = call_function("inside.grids:patch_dense_attention", models.model, row_count=3)
    unpatched, expected, actual = server.fetch_values(
        *(
            incontext.create_sampler(model, *prompts, latent, 2.0, steps=2)
            for model in (models.model, dense, patch_attention(models.model, grid_node))
        )
    )
    assert (actual - expected).norm() < 1e-3 * (unpatched - expected).norm()


def test_the_default_blocks_are_analogists(server, pair):
    (blocks,) = server.fetch_values(
        call_function("inside.grids:list_default_blocks", incontext.create_grid(*pair, pair[0])[2])
    )
    inputs, outputs = [("input", n) for n in (5, 7, 8)], [("output", n) for n in (3, 4, 5, 6)]
    assert blocks == [*inputs, ("middle", 0), *outputs]


def test_the_patch_rejects_other_architectures_and_latent_sizes(server, tiny_vae_models, pair):
    grid_node, prompt = (
        incontext.create_grid(*pair, pair[0]),
        call_function("inside.options:create_prompt", seed=1),
    )
    with pytest.raises(WorkflowError, match="needs a UNet and the model is SD3"):
        server.fetch_values(patch_attention(Models.from_random_weights("sd3").model, grid_node))
    small_latent = tiny_vae_models.encode_image(pair[0])
    with pytest.raises(WorkflowError, match="is 64x64 and the layout is for 256x256"):
        server.fetch_values(
            incontext.create_sampler(
                patch_attention(tiny_vae_models.model, grid_node), prompt, prompt, small_latent, 1.0
            )
        )


def test_an_after_of_another_shape_is_registered_to_its_before(server, upload_image):
    before = samples.load_photo("astronaut", 200, 260)
    after = samples.apply_grade(before)[..., 10:190, 50:]
    (grid,) = server.fetch_values(
        incontext.create_grid(*map(upload_image, (before, after, before)))
    )
    before_cell, after_cell = grid.movedim(-1, 1)[:, :, : grid.shape[1] // 2].chunk(2, 3)
    assert compute_psnr(samples.apply_grade(before_cell), after_cell) > 35
