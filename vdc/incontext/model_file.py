"""Reads and writes prompt model files."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..serialization import container
from ..steering.stage import NullPrompt
from .encoder import EncoderConfig
from .model import BaseModelInfo, PromptModel, PromptModelConfig, PromptNetworks
from .stored_keys import (
    BASE_MODEL_KEYS,
    ENCODER_KEYS,
    PROMPT_MODEL_KEYS,
    restore_fields,
    restore_weights,
    store_fields,
    store_weights,
)

PROMPT_MODEL_FORMAT = container.FileFormat("vdc_prompt", 3, "prompt model", "train.py", max_gib=4)
# By format version: the settings that its files do not store.
IMPLICIT_SETTINGS: dict[int, dict[str, Any]] = {
    1: {"zero_terminal_snr": False, "colours_first": False},
    2: {"colours_first": False},
    3: {},
}


def serialize_prompt_model(model: PromptModel) -> bytes:
    """Return the file's content. Trained weights are stored in float16."""
    settings = {
        "base": store_fields(model.config.base, BASE_MODEL_KEYS),
        "encoder": store_fields(model.config.encoder, ENCODER_KEYS),
    } | store_fields(model.config, PROMPT_MODEL_KEYS)
    weights = store_weights(model.networks) | container.add_prefix("lora.", model.lora)
    tensors = {key: weight.half() for key, weight in weights.items()}
    return container.serialize_container(
        PROMPT_MODEL_FORMAT, settings, tensors | model.null.get_stored_tensors()
    )


def load_prompt_model(path: Path) -> PromptModel:
    readers = {version: partial(_parse_model, each) for version, each in IMPLICIT_SETTINGS.items()}
    return container.load_container(PROMPT_MODEL_FORMAT, path, readers)


def _parse_model(
    implicit_settings: dict[str, Any], settings: dict[str, Any], tensors: dict[str, Tensor]
) -> PromptModel:
    config = PromptModelConfig(
        BaseModelInfo(**restore_fields(settings["base"], BASE_MODEL_KEYS)),
        EncoderConfig(**restore_fields(settings["encoder"], ENCODER_KEYS)),
        **restore_fields(settings | implicit_settings, PROMPT_MODEL_KEYS),
    )
    if config.encoder.layer_count > len(tensors):
        raise ValueError(f"layers is {config.encoder.layer_count}, with {len(tensors)} tensors")
    with torch.device("meta"):
        networks = PromptNetworks(config)
    restore_weights(networks, tensors, assign=True)
    lora = container.select_by_prefix("lora.", tensors)
    null = NullPrompt.from_stored_tensors(tensors)
    return PromptModel(config, networks.float().train(False), lora, null)
