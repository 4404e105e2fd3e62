"""The steering with the patches and VAE variants that users connect."""

from dataclasses import replace

import pytest
from helpers import compute_relative_error

from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowError

SHORT_TRAINING = {"iterations": 1, "augmentation": "none", "finish": False}


def test_static_copy_of_a_dynamic_model_is_unloaded_after_training(server, pair):
    models = Models.from_random_weights("sd1")
    loaded_count = call_function(
        "inside.faults:count_loaded_copies_after_learning", models.model, models.vae, *pair
    )
    assert server.fetch_values(loaded_count) == [0]


@pytest.mark.parametrize("kind", ["with_fused_norm", "with_alpha"])
def test_vae_with_fused_kernels_or_alpha_gives_the_same_edit(server, pair, kind):
    plain = Models.from_random_weights("sd1")
    other = replace(plain, vae=call_function(f"inside.options:{kind}", plain.vae))
    results = (
        m.apply_edit(m.learn_edit(*pair, pixel_loss="on", **SHORT_TRAINING), pair[0])
        for m in (other, plain)
    )
    assert compute_relative_error(*server.fetch_values(*results)) < 1e-4


def test_null_contexts_are_the_identity_under_an_image_prompt(server, pair):
    plain = Models.from_random_weights("sd1")
    models = replace(plain, model=call_function("inside.options:with_image_prompt", plain.model))
    identity = call_function(
        "inside.references:with_empty_contexts", models.learn_edit(*pair, **SHORT_TRAINING)
    )
    latent = models.encode_image(pair[0])
    steered, unsteered, unpatched = server.fetch_values(
        *(
            m.sample_latent(identity, latent, s)
            for m, s in ((models, 1.0), (models, 0.0), (plain, 0.0))
        )
    )
    assert compute_relative_error(steered, unsteered) < 1e-5
    assert compute_relative_error(unpatched, unsteered) > 1e-4


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("PerturbedAttentionGuidance", {"scale": 3.0}),
        ("SelfAttentionGuidance", {"scale": 0.5, "blur_sigma": 2.0}),
        ("RescaleCFG", {"multiplier": 0.7}),
    ],
)
def test_guidance_patches_are_rejected_by_name(
    server, tiny_vae_models, steering, pair, kind, inputs
):
    patched = replace(
        tiny_vae_models, model=create_node(kind, model=tiny_vae_models.model, **inputs)
    )
    guider = create_node("VDCSteeringGuider", model=patched.model, condition=steering, strength=1.0)
    for output in (patched.learn_edit(*pair)[1], patched.apply_edit(steering, pair[0]), guider):
        with pytest.raises(WorkflowError, match=f"{kind} changes the model's guidance"):
            server.fetch_values(output)


def test_model_with_other_layer_shapes_is_rejected(server, steering, pair):
    with pytest.raises(WorkflowError, match=r"another SD 1\.x network, with different layers"):
        server.fetch_values(Models.from_random_weights("sd1").apply_edit(steering, pair[0]))
