"""The prompt model, through stock samplers."""

import pytest
import safetensors.torch
import torch

from benchmarks.features import compute_frechet_distance
from devkit import incontext, paths, samples
from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowError
from vdc.incontext.boxes import FULL_BOX, compute_boxes
from vdc.incontext.color_transfer import fit_color_transform
from vdc.incontext.vit import sanitize_config
from vdc.ops.filters import gaussian_blur
from vdc.ops.metrics import compute_psnr

# Color transfer explains the first two, and leaves the others to the model.
EDITS = {
    "negative": lambda image: 1 - image,
    "darker": lambda image: image**2.2,
    "blur": lambda image: gaussian_blur(image, 3.5),
    "outline": samples.draw_outlines,
}


def test_the_small_model_applies_the_edit_of_its_example(server, starter, upload_image):
    # Cells of 128x64 are the smallest that the model accepts. The VAE dominates the test's time.
    example, query = samples.load_photo("chelsea", 64, 128), samples.load_photo("coffee", 64, 128)
    grids = [
        incontext.create_grid(*map(upload_image, (example, edit(example), query)), cell_size=96)
        for edit in EDITS.values()
    ]
    outputs = server.fetch_values(
        *(incontext.complete_grid(starter, incontext.load_prompt_model(), g) for g in grids)
    )
    results = [image.movedim(-1, 1) for image in outputs]
    for edit, right, wrong in zip(EDITS.values(), results, results[::-1], strict=True):
        assert compute_psnr(right, edit(query)) > max(
            compute_psnr(wrong, edit(query)) + 3, compute_psnr(query, edit(query))
        )


def test_color_transfer_applies_only_if_it_explains_the_example():
    example, query = (
        samples.load_photo("astronaut", 128, 128),
        samples.load_photo("coffee", 128, 128),
    )
    graded, outlined = (
        fit_color_transform(example, edit(example), lambda: None)(query)
        for edit in (samples.apply_grade, samples.draw_outlines)
    )
    assert compute_psnr(graded, samples.apply_grade(query)) > 35
    assert torch.equal(outlined, query)


def test_each_query_of_a_batch_gets_its_own_prompt_and_regions_change_it(
    server, tiny_vae_models, pair, upload_image
):
    def encode_positive(queries, **regions):
        grid = incontext.create_grid(*pair, upload_image(queries))
        return incontext.encode_prompt(
            tiny_vae_models, incontext.load_prompt_model(), grid, **regions
        )[1]

    queries, mask = torch.rand(2, 3, 50, 50), torch.zeros(1, 64, 64)
    empty_mask = server.upload_value(mask)
    mask[:, 8:30, 8:30] = 1
    prompts = server.fetch_values(
        encode_positive(queries),
        encode_positive(queries[1:]),
        encode_positive(queries[1:], regions=empty_mask),
        encode_positive(queries[1:], regions=server.upload_value(mask)),
    )
    batch, single, without_region, with_region = (prompt[0][0] for prompt in prompts)
    assert torch.equal(batch[1:], single)
    assert torch.equal(without_region, single)
    assert not torch.equal(with_region, single)


def test_boxes_bound_the_largest_components_of_a_mask():
    mask = torch.zeros(10, 20)
    mask[0, 0] = mask[2:6, 10:15] = 1
    large, small = [0.5, 0.2, 0.75, 0.6], [0, 0, 0.05, 0.1]
    torch.testing.assert_close(compute_boxes(mask), torch.tensor([large, small, large, small]))
    assert compute_boxes(None).tolist() == [list(FULL_BOX)] * 4


def test_the_prompt_enters_only_the_middle_block_where_there_is_one(server):
    (outputs,) = server.fetch_values(call_function("inside.grids:trace_prompt_routing", name="sd1"))
    assert outputs == [[("middle", 0)], True]


def test_mismatched_inputs_are_rejected(server, tiny_vae_models, pair):
    prompt_model, grid = incontext.load_prompt_model(), incontext.create_grid(*pair, pair[0])
    wrong_encoder_path = server.base_directory / "models" / "clip_vision" / "other.safetensors"
    wrong_encoder_path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"weight": torch.ones(1)}, wrong_encoder_path)
    cases = {
        r"trained for vdc-starter.* a different SD 1\.x": (
            Models.from_random_weights("sd1"),
            prompt_model,
            grid,
        ),
        "a different SDXL": (Models.from_random_weights("sdxl"), prompt_model, grid),
        "set cell_size to 128": (
            tiny_vae_models,
            prompt_model,
            incontext.create_grid(*pair, pair[0], 512),
        ),
        r"other\.safetensors is not the image encoder .* facebook/dinov2-small": (
            tiny_vae_models,
            create_node(
                prompt_model.kind,
                model_name=paths.STARTER_PROMPT.name,
                image_encoder=wrong_encoder_path.name,
            ),
            grid,
        ),
    }
    for message, inputs in cases.items():
        with pytest.raises(WorkflowError, match=message):
            server.fetch_values(incontext.encode_prompt(*inputs)[1])


def test_a_model_file_cannot_name_code_to_run():
    config = {"model_type": "vit", "hidden_size": 8, "attn_implementation": "someone/kernel"}
    assert sanitize_config(config | {"auto_map": {"a": "b"}}) == {
        "model_type": "vit",
        "hidden_size": 8,
    }


def test_the_frechet_distance_matches_its_definition():
    first, second = torch.randn(50, 4).double(), (2 * torch.randn(40, 4) + 1).double()
    a, b = first.T.cov(), second.T.cov()
    root = torch.linalg.eigvals(a @ b).real.sqrt().sum()
    expected = (first.mean(0) - second.mean(0)).square().sum() + (a + b).trace() - 2 * root
    assert compute_frechet_distance(first, second) == pytest.approx(expected.item())


def test_a_batch_of_queries_has_its_example_encoded_once(
    server, tiny_vae_models, pair, upload_image
):
    grid = incontext.create_grid(*pair, upload_image(torch.rand(3, 3, 50, 50)))
    inputs = (
        tiny_vae_models.model,
        tiny_vae_models.vae,
        incontext.load_prompt_model(),
        grid,
        grid[2],
    )
    assert server.fetch_values(call_function("inside.grids:count_encoded_cells", *inputs)) == [
        2 + 3
    ]
