"""ComfyUI's real architectures with random weights. Runs where `comfy` can be imported."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_management
import comfy.sd
import comfy.sd1_clip
import comfy.supported_models
import torch
from comfy.ldm.flux.model import FluxParams
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import ClipTarget
from torch import nn

from vdc.seeding import fork_rng


def _build_unet_config(
    width: int, multipliers: list[int], block_count: int, depths: list[int], middle_depth: int
) -> dict[str, Any]:
    return {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": width,
        "channel_mult": multipliers,
        "num_res_blocks": [block_count] * len(multipliers),
        "transformer_depth": [depth for depth in depths for _ in range(block_count)],
        "transformer_depth_output": [depth for depth in depths for _ in range(block_count + 1)],
        "transformer_depth_middle": middle_depth,
        "use_spatial_transformer": True,
        "legacy": False,
    }


def _build_flux_config(**config: Any) -> dict[str, Any]:
    """Drop the keys that this version of ComfyUI does not accept."""
    field_names = {field.name for field in dataclasses.fields(FluxParams)}
    return {name: value for name, value in config.items() if name in field_names}


_SD2 = {"context_dim": 1024, "use_linear_in_transformer": True}
_SDXL = _SD2 | {"context_dim": 2048, "adm_in_channels": 2816, "num_classes": "sequential"}
_FLUX = _build_flux_config(
    in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, hidden_size=3072,
    mlp_ratio=4.0, num_heads=24, depth=19, depth_single_blocks=38, axes_dim=[16, 56, 56],
    theta=10000, patch_size=2, qkv_bias=True, guidance_embed=True, txt_ids_dims=[],
)  # fmt: skip
_SMALL_FLUX = _FLUX | {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}
_SMALL_FLUX2 = _SMALL_FLUX | _build_flux_config(
    in_channels=128, out_channels=128, vec_in_dim=None, context_in_dim=7680, mlp_ratio=3.0,
    axes_dim=[32] * 4, theta=2000, patch_size=1, qkv_bias=False, global_modulation=True,
    mlp_silu_act=True, ops_bias=False, txt_ids_dims=[3],
)  # fmt: skip
_LUMINA = {
    "in_channels": 16, "dim": 192, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2,
    "qk_norm": True, "cap_feat_dim": 2304, "axes_dims": [32] * 3, "axes_lens": [300, 512, 512],
}  # fmt: skip
_Z_IMAGE = _LUMINA | {
    "dim": 256, "cap_feat_dim": 2560, "axes_dims": [32, 48, 48], "z_image_modulation": True,
    "time_scale": 1000.0, "pad_tokens_multiple": 32,
}  # fmt: skip
_SD3 = {
    "in_channels": 16, "patch_size": 2, "depth": 2, "input_size": None, "adm_in_channels": 2048,
    "num_patches": 1024, "pos_embed_max_size": 32, "pos_embed_scaling_factor": None,
    "context_embedder_config": {
        "target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 128}
    },
}  # fmt: skip
_KL_AUTOENCODER = {
    "ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "resolution": 256, "z_channels": 4,
    "in_channels": 3, "out_ch": 3, "double_z": True, "attn_resolutions": [],
}  # fmt: skip
_SMALL_UNET = _build_unet_config(64, [1, 1], 1, [1, 1], 1)

# name: (class in comfy.supported_models, its configuration)
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "sd1": ("SD15", _SMALL_UNET | {"context_dim": 768}),
    "inpaint": ("SD15", _SMALL_UNET | {"context_dim": 768, "in_channels": 9}),
    "sd2": ("SD20", _SMALL_UNET | _SD2),
    "sdxl": ("SDXL", _SMALL_UNET | _SDXL),
    "sdxl-v": ("SDXL", _SMALL_UNET | _SDXL),
    "sd3": ("SD3", _SD3),
    "flux": ("Flux", _SMALL_FLUX),
    "flux2": ("Flux2", _SMALL_FLUX2),
    "lumina2": ("Lumina2", _LUMINA),
    "z-image": ("ZImage", _Z_IMAGE),
    "qwen": ("QwenImage", {"num_layers": 1, "num_attention_heads": 1}),
    "narrow sd1": (
        "SD15",
        _build_unet_config(32, [1, 2, 4, 4], 2, [1, 1, 1, 0], 1) | {"context_dim": 768},
    ),
    "full sd1": (
        "SD15",
        _build_unet_config(320, [1, 2, 4, 4], 2, [1, 1, 1, 0], 1) | {"context_dim": 768},
    ),
    "full sdxl": ("SDXL", _build_unet_config(320, [1, 2, 4], 2, [0, 2, 10], 10) | _SDXL),
    "full flux": ("Flux", _FLUX),
}


@contextmanager
def allocate_weights_eagerly() -> Iterator[None]:
    """Under dynamic VRAM, layers otherwise have no weights until a state dict is loaded."""
    module = getattr(comfy, "memory_management", comfy)
    with patch.object(module, "aimdo_enabled", False, create=True):
        yield


def randomize_weights(module: nn.Module, seed: int = 0) -> nn.Module:
    """Initialize `module` in place, at scales that keep its activations finite."""
    with fork_rng(seed), torch.no_grad():
        for name, weight in module.state_dict().items():
            if not weight.is_floating_point() or weight.is_meta or "running_" in name:
                continue
            noise = torch.randn(weight.shape)
            if weight.squeeze().ndim > 1:
                weight.copy_(noise.mul_(0.7 / weight[0].numel() ** 0.5))
            else:
                weight.copy_(0.02 * noise + (0 if name.endswith(("bias", "shift")) else 1))
    return module


@allocate_weights_eagerly()
def create_diffusion_model(
    name: str, dtype: str | None = None, cast: str | None = None, device: str | None = None
) -> ModelPatcher:
    """Weights are stored as `dtype`, by default ComfyUI's choice, and cast to `cast` per call."""
    class_name, unet_config = ARCHITECTURES[name]
    config = getattr(comfy.supported_models, class_name)(dict(unet_config))
    stored_dtype = getattr(torch, dtype) if dtype else comfy.model_management.unet_dtype()
    config.set_inference_dtype(stored_dtype, getattr(torch, cast) if cast else None)
    markers = {"v_pred": torch.zeros(0)} if name.endswith("-v") else {}
    model = config.get_model(markers, device=torch.device(device) if device else None)
    randomize_weights(model.diffusion_model)
    management = comfy.model_management
    return ModelPatcher(model, management.get_torch_device(), management.unet_offload_device())


@allocate_weights_eagerly()
def create_controlnet(name: str) -> comfy.controlnet.ControlNet:
    """Return a ControlNet for the UNet architecture `name`."""
    config = create_diffusion_model(name).model.model_config.unet_config
    network = comfy.cldm.cldm.ControlNet(**config, hint_channels=3)
    device = comfy.model_management.get_torch_device()
    return comfy.controlnet.ControlNet(randomize_weights(network), load_device=device)


@allocate_weights_eagerly()
def create_clip(layer_count: int = 12) -> comfy.sd.CLIP:
    """Return SD 1.x's text encoder, CLIP-L, with its real tokenizer."""
    config_path = Path(comfy.sd1_clip.__file__).with_name("sd1_clip_config.json")
    config = json.loads(config_path.read_text("utf-8")) | {"num_hidden_layers": layer_count}
    target = ClipTarget(comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel)
    clip = comfy.sd.CLIP(
        target, model_options={"clip_l_model_config": config, "dtype": torch.float32}
    )
    randomize_weights(clip.cond_stage_model)
    return clip


def create_vae(name: str) -> comfy.sd.VAE:
    """Return a VAE for the architecture `name`. Small models get a TAESD where one fits."""
    from comfy.ldm.models.autoencoder import AutoencoderKL
    from comfy.ldm.wan.vae import WanVAE
    from comfy.taesd.taesd import TAESD

    if name == "qwen":
        network = WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    elif name == "full sd1":
        network = AutoencoderKL(ddconfig=_KL_AUTOENCODER, embed_dim=4)
    elif name == "flux2":
        config = _KL_AUTOENCODER | {"z_channels": 32, "batch_norm_latent": True}
        network = AutoencoderKL(ddconfig=config, embed_dim=32)
    else:
        network = TAESD(latent_channels=ARCHITECTURES[name][1].get("out_channels", 16))
    return comfy.sd.VAE(randomize_weights(network).state_dict())
