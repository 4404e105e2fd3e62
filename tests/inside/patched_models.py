"""Variants of a model and a VAE that differ only in the content of their weights or patches."""

import comfy.model_management
import comfy.sd
import torch
from comfy.patcher_extension import CallbacksMP
from comfy_extras.nodes_freelunch import FreeU
from comfy_extras.nodes_model_advanced import ModelSamplingDiscrete

from devkit import random_models
from vdc.host.fingerprint import compute_model_fingerprint


def add_random_lora(model, seed):
    """Every seed gives the same keys, shapes and strength."""
    weights, generator = model.model_state_dict(), torch.Generator().manual_seed(seed)
    key = next(key for key in weights if key.endswith("attn1.to_v.weight"))
    name, width = key.removesuffix(".weight"), len(weights[key])
    lora = {
        f"{name}.lora_{side}.weight": torch.randn(shape, generator=generator)
        for side, shape in (("up", (width, 4)), ("down", (4, width)))
    }
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


def copy_weights_on_load(model):
    """Loading then replaces each weight's storage, as moving it to a GPU does."""

    def copy_weights(patcher, *_):
        for weight in patcher.model.parameters():
            weight.data = weight.data.clone()

    model = add_random_lora(model, 0)  # so that ComfyUI loads it again
    model.add_callback(CallbacksMP.ON_LOAD, copy_weights)
    return model


def unload_models(model):
    comfy.model_management.unload_all_models()
    return model


def compute_variant_fingerprints():
    """Return the variants' fingerprints: unloaded, and while a patched clone is loaded."""
    model, other_model = (random_models.create_diffusion_model("sd1") for _ in range(2))
    vae, other_vae = (random_models.create_vae("sd1") for _ in range(2))
    for module in (other_model.model.diffusion_model, other_vae.first_stage_model):
        next(module.parameters()).data.view(-1)[-1] += 1

    def compute_fingerprints():
        models = [model, other_model, add_random_lora(model, 1), add_random_lora(model, 2)]
        models += [FreeU().patch(model, scale, 1.2, 0.9, 0.2)[0] for scale in (1.1, 1.3)]
        models += [ModelSamplingDiscrete().patch(model, k, False)[0] for k in ("eps", "x0")]
        variants = [(model, other_vae), *((each, vae) for each in models)]
        return [compute_model_fingerprint(*variant) for variant in variants]

    unloaded = compute_fingerprints()
    comfy.model_management.load_models_gpu([add_random_lora(model, 3)], force_full_load=True)
    return unloaded, compute_fingerprints()
