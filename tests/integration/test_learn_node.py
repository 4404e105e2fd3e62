"""Learn Visual Condition, in the server."""

import json
from dataclasses import replace

import pytest
import torch
import websocket
from helpers import LATENT_LOSS_CONFIG

from devkit import samples
from devkit.graph import Models, call_function, create_node, spread_list
from devkit.server import WorkflowCancelled, WorkflowError
from vdc.ops.metrics import compute_psnr
from vdc.reporting.report_image import PANEL_WIDTH_PX
from vdc.steering.sampling import compute_noise_levels

SHORT_TRAINING = {"iterations": 2, "finish": False}


def get_contexts(condition):
    return call_function("inside.references:get_contexts", condition)


def sample_with_ksampler(models, after=()):
    """KSampler and VAE Decode, run once the nodes in `after` have."""
    model = call_function("devkit.exchange:pass_through", models.model, *after, salt=torch.seed())
    prompt = call_function("inside.options:create_prompt", seed=1)
    latent = create_node("EmptyLatentImage", width=64, height=64, batch_size=1)
    options = {"seed": 1, "steps": 2, "cfg": 2.0, "sampler_name": "euler", "scheduler": "normal"}
    inputs = {"model": model, "positive": prompt, "negative": prompt, "latent_image": latent}
    return models.decode_latent(create_node("KSampler", **inputs, **options, denoise=1.0))


def test_steering_generalizes_to_another_image(server, starter, upload_image):
    example = map(upload_image, samples.create_pair("noise", "astronaut", 64, 64))
    condition = starter.learn_edit(
        *example,
        config=server.upload_value(
            LATENT_LOSS_CONFIG | {"iterations": 30, "batch": 1, "crop_count": 8}
        ),
    )
    before, after = (
        starter.encode_image(upload_image(image))
        for image in samples.create_pair("noise", "coffee", 64, 64)
    )
    before, after, steered = server.fetch_values(
        before, after, starter.sample_latent(condition, before)
    )
    assert (steered - after).square().mean() < 0.85 * (before - after).square().mean()


def test_seed_determines_the_condition(server, tiny_vae_models, upload_image):
    pair = [upload_image(image) for image in samples.create_pair("noise", "astronaut", 48, 48)]

    def learn_digest(seed, salt):
        before = call_function("devkit.exchange:pass_through", pair[0], salt=salt)
        condition = tiny_vae_models.learn_edit(
            before, pair[1], seed=seed, iterations=2, finish_steps=2, augmentation="none"
        )
        return call_function("inside.references:compute_tensor_digests", condition)

    first, repeated, other = server.fetch_values(
        learn_digest(1, "a"), learn_digest(1, "b"), learn_digest(2, "a")
    )
    assert first == repeated != other


@pytest.mark.parametrize(
    "change",
    [
        *({"generator": kind} for kind in ("per step, from text", "single", "none")),
        {"generator": "single, told the step"},
        {"pixel_loss": "on"},
        {"condition_steering": False},
        {"augmentation": "paper"},
        {"path_depth": 0.6, "steps": 3},
        {"scale": 3.0},
        {"batch": 1},
    ],
    ids=str,
)
def test_each_setting_changes_what_is_learned(server, tiny_vae_models, pair, change):
    default = SHORT_TRAINING | {"augmentation": "none"}
    baseline, changed = server.fetch_values(
        get_contexts(tiny_vae_models.learn_edit(*pair, **default)),
        get_contexts(tiny_vae_models.learn_edit(*pair, **default | change)),
    )
    assert changed.isfinite().all()
    assert changed.abs().max() > 0
    assert not torch.equal(baseline, changed)


@pytest.mark.parametrize(("preset", "steps"), [("standard", 4), ("paper", 10)])
def test_other_presets_run(server, tiny_vae_models, pair, preset, steps):
    (learned,) = server.fetch_values(
        get_contexts(tiny_vae_models.learn_edit(*pair, preset, iterations=1, finish=False))
    )
    assert learned.shape == (steps, 77, 768)


def test_pixel_loss_backpropagates_through_the_real_vae(server, starter, upload_image):
    pair = [upload_image(image) for image in samples.create_pair("grade", "coffee", 32, 32)]
    options = {"iterations": 1, "batch": 1, "augmentation": "none", "finish": False}
    without, with_pixels = server.fetch_values(
        *(
            get_contexts(starter.learn_edit(*pair, **options, pixel_loss=choice))
            for choice in ("off", "on")
        )
    )
    assert not torch.equal(without, with_pixels)


def test_null_prompt_is_saved_with_the_condition(server, tiny_vae_models, pair, reload_condition):
    clip = call_function("inside.options:create_text_encoder")
    condition = reload_condition(
        replace(tiny_vae_models, clip=clip).learn_edit(*pair, **SHORT_TRAINING)
    )
    empty = create_node("CLIPTextEncode", clip=clip, text="")
    stored, encoded = server.fetch_values(
        call_function("inside.references:get_null_context", condition), empty
    )
    assert torch.equal(stored, encoded[0][0][0])


def test_pairs_may_be_a_list_of_mixed_sizes_with_alpha(server, tiny_vae_models, upload_image):
    pairs = [
        samples.create_pair("grade", "astronaut", 96, 131),
        samples.create_pair("grade", "rocket", 77, 50),
    ]
    befores = [torch.cat([before, torch.ones_like(before[:, :1])], 1) for before, _ in pairs]
    before, after = (
        spread_list(call_function("devkit.exchange:build_list", *map(upload_image, images)))
        for images in (befores, [after for _, after in pairs])
    )
    condition = Models().learn_edit(before, after)
    query, expected = samples.create_pair("grade", "coffee", 64, 64)
    (result,) = server.fetch_values(tiny_vae_models.apply_edit(condition, upload_image(query)))
    assert compute_psnr(result.movedim(-1, 1), expected) > 38


def test_one_condition_learns_two_edits_from_a_batch(server, upload_image):
    models = Models.from_random_weights("sd1")
    pairs = [
        samples.create_pair("rain", "astronaut", 64, 64),
        samples.create_pair("grade", "coffee", 64, 64),
    ]
    before, after = (upload_image(torch.cat(side)) for side in zip(*pairs, strict=True))
    condition = models.learn_edit(
        before,
        after,
        config=server.upload_value(LATENT_LOSS_CONFIG | {"iterations": 30, "batch": 2}),
    )
    target, *results = server.fetch_values(
        models.encode_image(after),
        *(
            models.sample_latent(condition, models.encode_image(before), strength)
            for strength in (0.0, 1.0)
        ),
    )
    default, steered = ((result - target).flatten(1).norm(dim=1) for result in results)
    assert (steered < default).all()


def test_finish_is_learned_and_summarized_without_a_model(server, upload_image):
    before = samples.load_photo("astronaut", 160, 240)
    learned = Models().learn_edit(
        upload_image(before), upload_image(samples.apply_preset(before)), "standard", 3
    )
    (ui_output,), (report, summary) = (
        server.run_nodes(learned),
        server.fetch_values(learned[1], learned[2]),
    )
    assert ui_output["text"] == [summary]
    assert summary.startswith("Learned.")
    phrases = ("more contrast", "a vignette", "standard, seed 3", "no diffusion model", "held back")
    assert [each for each in phrases if each not in summary] == []
    assert report.shape[2] > 2 * PANEL_WIDTH_PX
    assert report.std() > 0.05


def test_unused_model_is_reported_and_not_loaded(
    server, tiny_vae_models, upload_image, reload_condition
):
    before, after = map(upload_image, samples.create_pair("grade", "astronaut", 96, 96))
    learned = tiny_vae_models.learn_edit(before, after, iterations=1)
    summary = server.run_nodes(learned)[0]["text"][0]
    assert all(part in summary for part in ("did not help", "steering alone", "finish alone"))
    (
        broken := server.base_directory / "models" / "checkpoints" / "broken.safetensors"
    ).parent.mkdir(parents=True, exist_ok=True)
    broken.write_text("loading this would fail")
    edit, unloadable = reload_condition(learned), Models.from_checkpoint(broken)
    results = server.fetch_values(
        *(models.apply_edit(edit, before) for models in (Models(), unloadable))
    )
    broken.unlink()
    assert torch.equal(*results)
    with pytest.raises(WorkflowError, match=r"only in ComfyUI: connect one of the SD 1\.x"):
        server.fetch_values(Models().apply_edit(edit, before, stages="finish and steering"))


def test_ineffective_steering_is_not_reported_as_identity(server, tiny_vae_models, pair):
    (summary,) = server.fetch_values(
        tiny_vae_models.learn_edit(*pair, iterations=1, finish=False)[2]
    )
    assert summary.startswith("Not learned: the steered image is no closer")
    assert "left alone" not in summary


@pytest.mark.parametrize("level", [None, 0.0, 0.5, 1.0])
def test_identical_before_and_after_are_rejected(server, pair, upload_image, level):
    image = pair[0] if level is None else upload_image(torch.full((1, 3, 40, 40), level))
    with pytest.raises(WorkflowError, match="are the same image"):
        server.run_nodes(Models().learn_edit(image, image))


def test_missing_model_is_named(server, tiny_vae_models, pair):
    for learned in (
        Models(vae=tiny_vae_models.vae).learn_edit(*pair),
        Models().learn_edit(*pair, finish=False),
    ):
        with pytest.raises(WorkflowError, match="needs a diffusion model: connect one to model"):
            server.run_nodes(learned)


def test_zero_scale_selects_the_preset_and_depth_adds_steps(server, tiny_vae_models, pair):
    learned = tiny_vae_models.learn_edit(
        *pair, "standard", scale=0.0, path_depth=0.6, iterations=1, finish=False
    )
    (settings,) = server.fetch_values(
        call_function("inside.references:get_steering_settings", learned)
    )
    assert settings["scale"] == 7
    assert settings["levels"] == list(compute_noise_levels(0.6, 10))
    assert settings["levels"][0] > 4 * compute_noise_levels(0.1, 4)[0]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (torch.rand(3, 3, 64, 64), torch.rand(2, 3, 64, 64), "3 before images and 2 after"),
        (torch.rand(1, 3, 7, 64), torch.rand(1, 3, 7, 64), "at least 32x32"),
        (torch.rand(65, 3, 32, 32), torch.rand(65, 3, 32, 32), "between 1 and 64"),
        (torch.rand(1, 3, 64, 64) * torch.nan, torch.rand(1, 3, 64, 64), "NaN .* in pair 1"),
        (samples.load_photo("astronaut"), torch.ones(1, 3, 256, 256), "after of pair 1 is blank"),
        (
            samples.load_photo("astronaut"),
            samples.load_photo("coffee"),
            "look like unrelated images",
        ),
    ],
    ids=["counts", "tiny", "too many", "NaN", "blank", "unrelated"],
)
def test_invalid_pairs_are_rejected_before_the_model_runs(
    server, tiny_vae_models, upload_image, before, after, message
):
    model = call_function(
        "inside.options:with_fault", tiny_vae_models.model, after_calls=0, fault="memory"
    )
    with pytest.raises(WorkflowError, match=message):
        server.run_nodes(
            replace(tiny_vae_models, model=model).learn_edit(
                upload_image(before), upload_image(after)
            )
        )


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", "NaN .* in learning"), ("memory", "(?i)out of memory")]
)
def test_failure_saves_nothing_and_leaves_the_model_unchanged(
    server, tiny_vae_models, pair, fault, message
):
    state = call_function("inside.references:capture_state", tiny_vae_models.model)
    expected_image, state_before = server.fetch_values(sample_with_ksampler(tiny_vae_models), state)
    model = call_function(
        "inside.options:with_fault", tiny_vae_models.model, after_calls=40, fault=fault
    )
    learned = replace(tiny_vae_models, model=model).learn_edit(
        *pair, iterations=30, batch=1, augmentation="none", finish=False
    )
    with pytest.raises(WorkflowError, match=message):
        server.run_nodes(
            create_node("VDCSaveCondition", condition=learned, filename_prefix="failed")
        )
    assert not list(server.base_directory.rglob("failed*"))
    repeated, state_after = server.fetch_values(sample_with_ksampler(tiny_vae_models), state)
    assert torch.equal(expected_image, repeated)
    assert [row[2:] for row in state_after[0]] == [row[2:] for row in state_before[0]]
    assert state_after[1:] == state_before[1:]


@pytest.mark.parametrize(("part", "stage"), [("encoder", "encoding"), ("decoder", "decoding")])
def test_nan_from_the_vae_is_named(server, tiny_vae_models, pair, part, stage):
    broken = replace(
        tiny_vae_models,
        vae=call_function("inside.options:create_nan_vae", tiny_vae_models.vae, part=part),
    )
    with pytest.raises(WorkflowError, match=f"NaN .* in VAE {stage}"):
        server.run_nodes(broken.learn_edit(*pair, **SHORT_TRAINING))


def test_ksampler_result_is_unchanged_after_learning(server, tiny_vae_models, pair):
    models = Models.from_random_weights("sd1")
    model = call_function("inside.options:with_lora", models.model)
    models = replace(
        models, model=call_function("inside.patched_models:copy_weights_on_load", model)
    )
    (expected_image,) = server.fetch_values(sample_with_ksampler(models))
    unloaded = call_function("inside.patched_models:unload_models", models.model)
    learned = replace(models, model=unloaded).learn_edit(*pair, **SHORT_TRAINING, pixel_loss="on")
    assert torch.equal(
        expected_image, *server.fetch_values(sample_with_ksampler(models, [learned]))
    )


def test_progress_reports_remaining_time_and_a_preview_until_cancelled(server, pair):
    models = Models.from_random_weights("sd1")
    (expected_image,) = server.fetch_values(sample_with_ksampler(models))
    connection = websocket.create_connection(
        f"ws://127.0.0.1:{server.port}/ws?clientId={server.client_id}", 120, http_no_proxy=["*"]
    )
    queued = server.queue_nodes(
        models.learn_edit(*pair, "paper", iterations=10_000, steps=2, finish=False)
    )
    received = set()
    while received != {"bar", "preview", "time left"}:
        message = json.loads(connection.recv())
        assert message["type"] not in ("execution_error", "execution_success")
        if message["type"] == "progress":
            received.add("bar")
        elif message["type"] == "vdc.progress":
            progress = message["data"]
            assert progress["prompt_id"] == queued[0]
            if progress.get("image_url", "").startswith("data:image/jpeg;base64,/9j/"):
                received.add("preview")
            if "Learning the steering" in progress["text"] and " left" in progress["text"]:
                received.add("time left")
    connection.close()
    server.send_request("/interrupt", {})
    with pytest.raises(WorkflowCancelled):
        server.wait_for_outputs(*queued)
    assert torch.equal(expected_image, *server.fetch_values(sample_with_ksampler(models)))
