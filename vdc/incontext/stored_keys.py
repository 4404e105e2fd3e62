"""Maps the keys of prompt model files and state.pt, which must never change, to attributes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

type KeyMap = Mapping[str, str]  # stored key: Python attribute

BASE_MODEL_KEYS: KeyMap = {
    "name": "name",
    "family": "family",
    "shape": "layer_digest",
    "latent_channels": "latent_channels",
    "first_width": "model_channels",
}
ENCODER_KEYS: KeyMap = {
    "token_width": "token_width",
    "context_width": "context_width",
    "layers": "layer_count",
    "width": "hidden_width",
    "boxes": "uses_boxes",
}
PROMPT_MODEL_KEYS: KeyMap = {
    "vit_name": "vit_name",
    "vit": "vit_config",
    "cell": "cell_px",
    "guidance": "guidance",
    "zero_terminal_snr": "zero_terminal_snr",
    "colours_first": "uses_color_transfer",
}
SCHEDULE_KEYS: KeyMap = {
    "steps": "step_count",
    "batch": "batch_size",
    "learning_rate": "learning_rate",
    "most_examples": "max_example_count",
    "seed": "seed",
    "max_seconds": "max_seconds",
}
# Prefixes of tensor keys. The attributes are those of PromptNetworks and LoRA.
WEIGHT_PREFIXES: KeyMap = {
    "networks.encoder.null": "encoder.null_context",
    "networks.encoder.pair.": "encoder.pair_projection.",
    "networks.encoder.query.": "encoder.query_projection.",
    "networks.encoder.position": "encoder.position_embedding",
    "networks.encoder.box.": "encoder.box_mlp.",
    "networks.encoder.layers.": "encoder.transformer.",
    "networks.known.": "input_projection.",
    "lora.downs.": "down_weights.",
    "lora.ups.": "up_weights.",
}


def store_fields(instance: object, keys: KeyMap) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def restore_fields(stored: Mapping[str, Any], keys: KeyMap) -> dict[str, Any]:
    """Return constructor arguments. Raises KeyError if `stored` lacks one of `keys`."""
    return {attribute: stored[key] for key, attribute in keys.items()}


def store_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of a PromptNetworks or a LoRA, by stored key."""
    return {_get_stored_key(name): weight for name, weight in module.state_dict().items()}


def restore_weights(module: nn.Module, stored: Mapping[str, Tensor], assign: bool = False) -> None:
    """Invert `store_weights`. Raises KeyError if `stored` lacks a weight of `module`."""
    weights = {name: stored[_get_stored_key(name)] for name in module.state_dict()}
    module.load_state_dict(weights, assign=assign)


def _get_stored_key(name: str) -> str:
    (key,) = (
        stored_prefix + name.removeprefix(prefix)
        for stored_prefix, prefix in WEIGHT_PREFIXES.items()
        if name.startswith(prefix)
    )
    return key
