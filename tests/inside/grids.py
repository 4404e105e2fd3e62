"""Reference implementations and probes for the grid's model patches. They run inside ComfyUI."""

from unittest.mock import patch

import torch

import nodes
from devkit.random_models import create_diffusion_model, create_vae
from vdc.host import unet
from vdc.host.prompting import encode_prompt
from vdc.incontext.lora import LoRA

GAIN = 1.3


def patch_dense_attention(model, row_count):
    """Return a clone that implements Analogist as its paper does, on the full score matrix."""

    def build_patch(is_cross_attention):
        def run_attention(q, k, v, options):
            q, k, v = (x.unflatten(2, (options["n_heads"], -1)).transpose(1, 2) for x in (q, k, v))
            height, width = options["activations_shape"][2:]
            cells = torch.arange(height * width).view(row_count, -1, 2, width // 2).transpose(1, 2)
            before, after = cells[:-1, 0].flatten(), cells[:-1, 1].flatten()
            query, target = cells[-1, 0].flatten(), cells[-1, 1].flatten()
            scores = q @ k.mT / q.shape[-1] ** 0.5
            if not is_cross_attention:
                scores[:, :, after[:, None], target] = GAIN * scores[:, :, before[:, None], query]
                scores[:, :, target[:, None], after] = GAIN * scores[:, :, query[:, None], before]
            weights = scores.softmax(-1)
            if is_cross_attention:
                weights[:, :, torch.cat([before, after, query])] = 0
            return (weights @ v).transpose(1, 2).flatten(2)

        return run_attention

    model = model.clone()
    for block in unet.list_attention_blocks(model):
        model.set_model_attn1_replace(build_patch(is_cross_attention=False), *block)
        model.set_model_attn2_replace(build_patch(is_cross_attention=True), *block)
    return model


def list_default_blocks(layout):
    """Return the blocks of a full-size SD 1.5 that Guide Grid Attention patches by default."""
    inputs = nodes.NODE_CLASS_MAPPINGS["VDCGridAttention"].INPUT_TYPES()["required"]
    depth_range = [inputs[name][1]["default"] for name in ("first_block", "last_block")]
    model = create_diffusion_model("full sd1", device="meta")
    model = unet.patch_grid_attention(model, layout, 1.0, depth_range, True)
    patches = model.model_options["transformer_options"]["patches_replace"]["attn1"]
    options = {"n_heads": 1, "activations_shape": [1, 4, 2, 2], "original_shape": [1, 4, 32, 32]}
    for run_attention in patches.values():  # newer hosts may pass more keyword arguments
        run_attention(*torch.rand(3, 1, 4, 4), options, unknown_argument=1)
    return list(patches)


def trace_prompt_routing(name):
    """Return [the blocks that receive the prompt, whether every LoRA layer gets a gradient]."""
    with torch.inference_mode(False):
        model, prompted_blocks = create_diffusion_model(name), []
        network, prompt = model.model.diffusion_model, torch.randn(1, 5, 768)

        def record_block(q, k, v, options):
            if k.shape == prompt.shape:
                prompted_blocks.append(options["block"])
            return q, k, v

        lora = LoRA(network, 2)
        patches = unet.build_grid_patches(model, torch.zeros(1, 64, 8, 8), torch.randn(77, 768))
        patch_lists = {key: [function] for key, function in patches.items()}
        patch_lists["attn2_patch"].append(record_block)
        noisy, options = torch.randn(1, 4, 8, 8), {"patches": patch_lists}
        network(noisy, torch.ones(1), prompt, transformer_options=options).square().sum().backward()
        return [prompted_blocks, all(weight.grad.any() for weight in lora.up_weights)]


def run_trainer(arguments, random_model_name=""):
    """Run train.py's training in this process, which has already imported ComfyUI.

    `random_model_name` replaces --checkpoint by a small network that no loader detects.
    """
    import comfy.model_management

    from train import parse_options
    from vdc.host.memory import override_attribute
    from vdc.host.training_checkpoint import TrainingCheckpoint
    from vdc.incontext.cache import find_edits
    from vdc.incontext.run import train_prompt_model

    options = parse_options(arguments)
    with (
        torch.inference_mode(False),
        override_attribute(comfy.model_management, "in_training", False),
    ):
        if name := random_model_name:
            model, vae = create_diffusion_model(name), create_vae(name)
            checkpoint = TrainingCheckpoint(model, None, vae, name)
        else:
            checkpoint = TrainingCheckpoint.load_files(options.checkpoint, options.vae)
        train_prompt_model(checkpoint, find_edits(options.directory), options)


def count_encoded_cells(model, vae, pipeline, grids, layout):
    with patch.object(vae, "encode", wraps=vae.encode) as encode:
        encode_prompt(model, vae, pipeline, layout, grids.movedim(-1, 1), None)
    return sum(len(call.args[0]) for call in encode.call_args_list)
