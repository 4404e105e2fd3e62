"""Identifies a model, encodes its empty prompt, and checks that its components are compatible."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ..errors import VDCError, require_finite
from ..steering.stage import ModelOrigin, NullPrompt

ZERO_CONTEXT_TOKEN_COUNT = 77
EmbeddingWidths = tuple[int, int | None]  # of the context, and of the pooled output if there is one


def _get_flux_widths(config: dict[str, Any]) -> EmbeddingWidths:
    return config["context_in_dim"], config.get("vec_in_dim")


# By the name of ComfyUI's model class. Files store the family's name, so names never change.
_FAMILIES: dict[str, tuple[str, Callable[[dict[str, Any]], EmbeddingWidths]]] = {
    "SD15": ("SD 1.x", lambda config: (768, None)),
    "SD20": ("SD 2.x", lambda config: (1024, None)),
    "SDXL": ("SDXL", lambda config: (2048, 1280)),
    "SD3": ("SD3", lambda config: (4096, 2048)),
    "Flux": ("Flux", _get_flux_widths),
    "Flux2": ("Flux.2", _get_flux_widths),
    "Lumina2": ("Lumina 2", lambda config: (config["cap_feat_dim"], None)),
    "ZImage": ("Z-Image", lambda config: (config["cap_feat_dim"], None)),
    "QwenImage": ("Qwen-Image", lambda config: (config.get("joint_attention_dim", 3584), None)),
}


def _identify_family(model: ModelPatcher) -> tuple[str, EmbeddingWidths | None]:
    config = model.model.model_config
    for ancestor in type(config).__mro__:
        if ancestor.__name__ in _FAMILIES:
            name, widths = _FAMILIES[ancestor.__name__]
            return name, widths(config.unet_config)
    return type(config).__name__, None


def get_family(model: ModelPatcher) -> str:
    return _identify_family(model)[0]


def get_tile_px(model: ModelPatcher) -> int:
    """Return the largest side that the family generates well and a small GPU can decode."""
    return 768 if get_family(model) in ("SD 1.x", "SD 2.x") else 1024


def resolve_prompt_scale(model: ModelPatcher, prompt_scale: float) -> float:
    """A negative value selects the family's default. CFG oversaturates distilled models."""
    if prompt_scale >= 0:
        return prompt_scale
    return 1.0 if get_family(model) in ("Flux", "Flux.2", "Z-Image") else 3.5


def build_zero_prompt(width: int, pooled_width: int | None = None) -> NullPrompt:
    extras = {"pooled_output": torch.zeros(1, pooled_width)} if pooled_width else {}
    return NullPrompt(torch.zeros(ZERO_CONTEXT_TOKEN_COUNT, width), extras)


def encode_null_prompt(clip: CLIP) -> NullPrompt:
    context, extras = clip.encode_from_tokens_scheduled(clip.tokenize(""))[0]
    require_finite(
        context, "the text encoder", "check its file, or start ComfyUI with --fp32-text-enc"
    )
    tensors = {name: value.cpu() for name, value in extras.items() if torch.is_tensor(value)}
    return NullPrompt(context[0].float().cpu(), tensors)


def build_null_prompt(model: ModelPatcher, clip: CLIP | None) -> NullPrompt:
    """Return the encoded empty prompt, or zeros of the family's widths if `clip` is None."""
    name, widths = _identify_family(model)
    if clip is not None:
        null = encode_null_prompt(clip)
        require_context_width(model, null.context.shape[-1], "The text encoder")
        return null
    if widths is None:
        raise VDCError(f"A {name} model needs its text encoder: connect one to clip.")
    return build_zero_prompt(*widths)


def require_context_width(model: ModelPatcher, width: int, source: str) -> None:
    name, widths = _identify_family(model)
    if widths is not None and width != widths[0]:
        raise VDCError(
            f"{source} gives tokens of width {width} and this {name} model takes {widths[0]}: "
            "use one made for this model."
        )


def compute_layer_digest(model: ModelPatcher) -> str:
    """Return a digest of the linear layers' shapes, invariant to tuning and quantization."""
    shapes = sorted(
        (name, layer.in_features, layer.out_features)
        for name, layer in model.model.diffusion_model.named_modules()
        if hasattr(layer, "in_features")
    )
    return hashlib.sha1(repr(shapes).encode()).hexdigest()[:12]


def build_origin(model: ModelPatcher, clip: CLIP | None) -> ModelOrigin:
    return ModelOrigin(
        get_family(model), build_null_prompt(model, clip), compute_layer_digest(model)
    )


def require_origin(model: ModelPatcher, origin: ModelOrigin) -> None:
    if origin.family != get_family(model):
        raise VDCError(
            f"This edit was learned on {origin.family} and the model is {get_family(model)}: "
            f"connect a model of the {origin.family} family, or learn the edit on this one."
        )
    if origin.layer_digest not in ("", compute_layer_digest(model)):
        raise VDCError(
            f"This edit was learned on another {origin.family} network, with different layers: "
            "connect that checkpoint or a fine-tune of it, or learn the edit on this one."
        )
    require_context_width(model, origin.null.context.shape[-1], "The condition")


def require_channels(model: ModelPatcher, channel_count: int, source: str) -> None:
    expected = model.get_model_object("latent_format").latent_channels
    if channel_count != expected:
        raise VDCError(
            f"{source} has {channel_count} channels and this {get_family(model)} model "
            f"takes {expected}: use the VAE made for this model."
        )


def require_vae(model: ModelPatcher, vae: VAE | None) -> None:
    if vae is None or vae.first_stage_model is None:
        raise VDCError(
            "No VAE is connected, or the checkpoint holds no VAE: connect one from a Load VAE node."
        )
    require_channels(model, vae.latent_channels, "The VAE")
