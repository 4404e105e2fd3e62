"""The steering on latents: the sampler, inversion correction, prompts and the guider."""

import pytest
import torch
from helpers import compute_relative_error

from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowError


@pytest.fixture(scope="module")
def latent(server, starter, pair):
    (samples,) = server.fetch_values(starter.encode_image(pair[0]))
    return server.upload_value({"samples": samples})


def create_prompt(seed, **options):
    return call_function("inside.options:create_prompt", seed=seed, **options)


def test_sampler_matches_diffusers(server, tiny_vae_models, pair, latent):
    overrides = {"steps": 10, "iterations": 1, "batch": 1, "finish": False}
    condition = tiny_vae_models.learn_edit(
        *pair, "standard", config=server.upload_value(overrides | {"uses_mean_shift": False})
    )
    expected = call_function(
        "inside.references:sample_with_diffusers", tiny_vae_models.model, condition, latent
    )
    source, expected, actual = server.fetch_values(
        latent, expected, tiny_vae_models.sample_latent(condition, latent)
    )
    assert compute_relative_error(actual - source, expected - source) < 2e-3


def test_correction_lowers_the_reconstruction_error(server, tiny_vae_models, steering, latent):
    inverted = [
        latent,
        tiny_vae_models.invert_latent(steering, latent, 0),
        tiny_vae_models.invert_latent(steering, latent, 20, method="gradient (paper)"),
        tiny_vae_models.invert_latent(steering, latent, 4),
    ]
    source, *results = server.fetch_values(
        latent, *(tiny_vae_models.sample_latent(steering, x, 0.0) for x in inverted)
    )
    implicit, plain, paper, default = ((r - source).square().mean().item() for r in results)
    assert implicit == pytest.approx(plain, rel=1e-3)
    assert paper < plain
    assert default < min(paper / 10, plain / 100)


def test_apply_with_correction_matches_the_latent_nodes(server, starter, steering, pair):
    latent = starter.invert_latent(steering, starter.encode_image(pair[0]), 3)
    plain, corrected, expected = server.fetch_values(
        starter.apply_edit(steering, pair[0]),
        starter.apply_edit(steering, pair[0], inversion_correction=3),
        starter.decode_latent(starter.sample_latent(steering, latent)),
    )
    assert (corrected - expected).abs().max() < 0.1 * (plain - expected).abs().max()


def test_latent_inverted_for_another_path_is_rejected(
    server, tiny_vae_models, steering, pair, latent
):
    deep = tiny_vae_models.learn_edit(*pair, path_depth=0.6, iterations=1, finish=False)
    with pytest.raises(WorkflowError, match="inverted for a condition with another path"):
        server.fetch_values(
            tiny_vae_models.sample_latent(steering, tiny_vae_models.invert_latent(deep, latent, 0))
        )


def test_noise_mask_limits_the_edit(server, tiny_vae_models, steering, latent):
    mask = torch.zeros(1, 64, 64)
    mask[..., 32:] = 1
    masked = create_node("SetLatentNoiseMask", samples=latent, mask=server.upload_value(mask))
    source, unmasked, masked_result = server.fetch_values(
        latent, *(tiny_vae_models.sample_latent(steering, x) for x in (latent, masked))
    )
    assert torch.equal(masked_result[..., :4], source[..., :4])
    assert torch.equal(masked_result[..., 4:], unmasked[..., 4:])


def test_prompt_and_steering_both_affect_the_result(server, tiny_vae_models, steering, latent):
    edit, empty, both, prompt_only = server.fetch_values(
        tiny_vae_models.sample_latent(steering, latent),
        tiny_vae_models.sample_latent(steering, latent, positive=create_prompt(0)),
        tiny_vae_models.sample_latent(steering, latent, positive=create_prompt(1)),
        tiny_vae_models.sample_latent(steering, latent, 0.0, positive=create_prompt(1)),
    )
    assert compute_relative_error(empty, edit) < 1e-4
    assert min(compute_relative_error(both, edit), compute_relative_error(both, prompt_only)) > 1e-3


def test_prompt_of_another_width_is_rejected(server, tiny_vae_models, steering, latent):
    with pytest.raises(WorkflowError, match="The prompt gives tokens of width 2048"):
        server.fetch_values(
            tiny_vae_models.sample_latent(steering, latent, positive=create_prompt(1, width=2048))
        )


def test_controlnet_matches_the_stock_sampler(server, pair, latent):
    models = Models.from_random_weights("sd1")
    control = call_function("devkit.random_models:create_controlnet", name="sd1")
    steering = models.learn_edit(*pair, iterations=4, augmentation="none", finish=False)
    span = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0}
    prompts = {"positive": create_prompt(1), "negative": create_prompt(0)}
    guided = create_node(
        "ControlNetApplyAdvanced", **prompts, control_net=control, image=pair[0], **span
    )
    inverted = models.invert_latent(steering, latent, 0)
    stock = create_node(
        "CFGGuider", model=models.model, positive=guided, negative=guided[1], cfg=3.5
    )
    expected, actual, uncontrolled, edited = server.fetch_values(
        create_custom_sampler(stock, create_guider(models, steering)[1], inverted),
        models.sample_latent(steering, inverted, 0.0, positive=guided),
        models.sample_latent(steering, inverted, 0.0, positive=create_prompt(1)),
        models.sample_latent(steering, inverted, 1.0, positive=guided),
    )
    assert compute_relative_error(actual, expected) < 1e-4
    assert compute_relative_error(uncontrolled, actual) > 1e-3
    assert compute_relative_error(edited, actual) > 1e-3


def create_guider(models, condition):
    return create_node("VDCSteeringGuider", model=models.model, condition=condition, strength=1.0)


def create_custom_sampler(guider, sigmas, latent):
    inputs = {
        "noise": create_node("DisableNoise"),
        "sampler": create_node("KSamplerSelect", sampler_name="euler"),
    }
    return create_node(
        "SamplerCustomAdvanced", **inputs, guider=guider, sigmas=sigmas, latent_image=latent
    )


@pytest.mark.parametrize("name", ["sd1", "sd3", "qwen"])
def test_guider_in_a_stock_sampler_matches_steered_sample(server, pair, name):
    models = Models.from_random_weights(name)
    condition = models.learn_edit(*pair, iterations=2, augmentation="none", finish=False)
    inverted = models.invert_latent(condition, models.encode_image(pair[0]), 0)
    guider = create_guider(models, condition)
    plain, expected, actual = server.fetch_values(
        models.sample_latent(condition, inverted, 0.0),
        models.sample_latent(condition, inverted),
        create_custom_sampler(guider, guider[1], inverted),
    )
    assert compute_relative_error(actual - plain, expected - plain) < 0.01


def test_inversion_record_persists_through_latent_from_batch(
    server, tiny_vae_models, steering, latent
):
    batch = create_node("RepeatLatentBatch", samples=latent, amount=2)
    one = create_node(
        "LatentFromBatch",
        samples=tiny_vae_models.invert_latent(steering, batch, 3),
        batch_index=1,
        length=1,
    )
    direct = tiny_vae_models.invert_latent(steering, latent, 3)
    assert torch.equal(
        *server.fetch_values(*(tiny_vae_models.sample_latent(steering, x) for x in (one, direct)))
    )


def test_guider_preserves_the_source_outside_the_noise_mask(
    server, tiny_vae_models, steering, latent
):
    mask = torch.zeros(1, 64, 64)
    mask[..., 32:] = 1
    inverted, guider = (
        tiny_vae_models.invert_latent(steering, latent, 0),
        create_guider(tiny_vae_models, steering),
    )
    masked = create_node("SetLatentNoiseMask", samples=inverted, mask=server.upload_value(mask))
    source, unmasked, masked_result = server.fetch_values(
        latent, *(create_custom_sampler(guider, guider[1], x) for x in (inverted, masked))
    )
    assert torch.equal(masked_result[..., :4], source[..., :4])
    assert torch.allclose(masked_result[..., 4:], unmasked[..., 4:], atol=1e-5)


def test_guider_rejects_an_uninverted_latent_with_a_remedy(
    server, tiny_vae_models, steering, latent
):
    guider = create_guider(tiny_vae_models, steering)
    with pytest.raises(WorkflowError, match=r"not inverted.* Inversion Correction first"):
        server.fetch_values(create_custom_sampler(guider, guider[1], latent))


@pytest.mark.parametrize(("name", "scale"), [("sd1", 3.5), ("flux", 1.0)])
def test_prompt_scale_defaults_to_the_family_value(server, pair, name, scale):
    models = Models.from_random_weights(name)
    condition = models.learn_edit(*pair, iterations=1, augmentation="none", finish=False)
    prompt = create_prompt(1, width=768 if name == "sd1" else 4096)
    default, explicit, other = server.fetch_values(
        *(
            models.sample_latent(
                condition, models.encode_image(pair[0]), positive=prompt, **options
            )
            for options in ({}, {"prompt_scale": scale}, {"prompt_scale": 2.0})
        )
    )
    assert torch.equal(default, explicit)
    assert not torch.equal(default, other)


def test_gradient_correction_defaults_to_twenty_iterations(server, pair):
    models = Models.from_random_weights("sd1")
    condition = models.learn_edit(*pair, iterations=1, augmentation="none", finish=False)
    default = server.send_request("/object_info")["VDCInversionCorrection"]["input"]["required"]
    counts = (default["iterations"][1]["default"], 20)
    latent, paper = models.encode_image(pair[0]), {"method": "gradient (paper)"}
    assert torch.equal(
        *server.fetch_values(*(models.invert_latent(condition, latent, n, **paper) for n in counts))
    )
