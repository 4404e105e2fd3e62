"""Runs the image encoder inside ComfyUI."""

import comfy.model_management
import torch

from vdc.host.encoder import find_encoder


def encode_across_an_unload():
    encoder, image = find_encoder(), torch.rand(1, 3, 56, 56)
    with torch.inference_mode(False):  # as while learning
        first = encoder.encode_image(image.clone(), 56)
    loaded = [type(each.model).__name__ for each in comfy.model_management.loaded_models()]
    comfy.model_management.unload_all_models()
    return f"{'ImageEncoder' in loaded} {torch.equal(first, encoder.encode_image(image, 56))}"
