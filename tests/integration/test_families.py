"""Each family's real architecture, with random weights, from learning to applying."""

from dataclasses import replace

import pytest
import torch
from helpers import FAMILIES, LATENT_LOSS_CONFIG

from devkit.graph import Models, call_function
from devkit.server import WorkflowError

SHORT_TRAINING = {
    "iterations": 6,
    "warmup_iterations": 4,
    "learning_rate": 1e-3,
    "batch": 1,
    "crop_count": 1,
    "validation_count": 0,
}
SHORT_TRAINING |= {"pixel_loss": True, "pixel_window_px": 32}


@pytest.mark.parametrize("name", FAMILIES)
def test_learn_save_load_and_apply(server, pair, reload_condition, name):
    models, (before, after) = Models.from_random_weights(name), pair
    models = replace(
        models, clip=call_function("inside.options:create_stub_text_encoder", models.model)
    )
    config = server.upload_value(LATENT_LOSS_CONFIG | SHORT_TRAINING)
    learned = models.learn_edit(before, after, config=config)
    owners = (models.model, models.vae)
    initial_state = server.fetch_values(
        *(call_function("inside.references:capture_state", owner) for owner in owners)
    )
    # ComfyUI caches only the previous workflow's outputs, so each request repeats its inputs.
    direct, *final_state = server.fetch_values(
        models.apply_edit(learned, before),
        *(call_function("inside.references:capture_state", owner, learned) for owner in owners),
    )
    assert final_state == initial_state
    loaded, latent = reload_condition(learned), models.encode_image(before)
    applied, target, plain, steered = server.fetch_values(
        models.apply_edit(loaded, before),
        models.encode_image(after),
        *(models.sample_latent(loaded, latent, strength) for strength in (0.0, 1.0)),
    )
    assert applied.shape == (1, 64, 64, 3)
    assert torch.equal(applied, direct)
    assert (steered - target).norm() < (plain - target).norm()


def test_family_mismatch_error_names_both_families(server, steering, pair):
    with pytest.raises(WorkflowError, match=r"learned on SD 1\.x and the model is SDXL"):
        server.fetch_values(Models.from_random_weights("sdxl").apply_edit(steering, pair[0]))


def test_vae_of_another_family_is_rejected(server, tiny_vae_models, pair):
    mixed = Models(
        Models.from_random_weights("sd3").model, tiny_vae_models.clip, tiny_vae_models.vae
    )
    with pytest.raises(WorkflowError, match="The VAE has 4 channels and this SD3 model takes 16"):
        server.run_nodes(mixed.learn_edit(*pair))


def test_text_encoder_of_another_family_is_rejected(server, tiny_vae_models, pair):
    mixed = Models(
        Models.from_random_weights("sd2").model,
        call_function("inside.options:create_text_encoder"),
        tiny_vae_models.vae,
    )
    with pytest.raises(WorkflowError, match=r"width 768 and this SD 2\.x model takes 1024"):
        server.run_nodes(mixed.learn_edit(*pair))
