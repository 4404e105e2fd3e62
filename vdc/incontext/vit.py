"""The frozen vision transformer that converts each image of a grid to tokens."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import VDCError
from ..models.encoder import normalize_imagenet

INPUT_SIDE_PX = 224
TOKEN_GRID_SIDE = 8
PIXEL_FEATURE_COUNT = 15  # RGB means of a token's four quadrants, and its RGB high-pass energy
ALLOWED_STRING_KEYS = ("model_type", "hidden_act")


def sanitize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Keep numbers and ALLOWED_STRING_KEYS. Other strings can make transformers run remote code."""
    return {
        key: value
        for key, value in config.items()
        if key[0] != "_" and (isinstance(value, int | float) or key in ALLOWED_STRING_KEYS)
    }


def load_vit(config: dict[str, Any], model_name: str, weights_path: Path) -> nn.Module:
    """Build the ViT that `config` describes. `model_name` is for the error message."""
    import transformers  # slow to import

    model_config = transformers.AutoConfig.for_model(**sanitize_config(config))
    mismatch_error = VDCError(
        f"image_encoder {weights_path.name} is not the image encoder that this prompt model was "
        f"trained with: put the model.safetensors of {model_name} in models/clip_vision, and "
        "select it."
    )
    try:
        weights = safetensors.torch.load_file(weights_path)
        vit, loading_info = transformers.MODEL_MAPPING[type(model_config)].from_pretrained(
            None, config=model_config, state_dict=weights, output_loading_info=True
        )
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise mismatch_error from error
    if any("pooler" not in key for key in loading_info["missing_keys"]):
        raise mismatch_error
    return vit.float().train(False)  # type: ignore[no-any-return]


def compute_hidden_states(vit: Any, images: Tensor) -> Tensor:
    """Map `images` (count, 3, height, width) in 0..1 to (count, class + patch tokens, width)."""
    resized = F.interpolate(images, (INPUT_SIDE_PX,) * 2, mode="bicubic", antialias=True)
    states: Tensor = vit(pixel_values=normalize_imagenet(resized)).last_hidden_state
    return states.float()


def compute_image_tokens(vit: Any, images: Tensor) -> Tensor:
    """Return (count, TOKEN_GRID_SIDE ** 2, ViT width + PIXEL_FEATURE_COUNT) for images in 0..1.

    ViT features are nearly invariant to color and sharpness, so both are appended.
    """
    side = INPUT_SIDE_PX // vit.config.patch_size
    patches = compute_hidden_states(vit, images)[:, -(side**2) :].mT.unflatten(2, (side, side))
    semantic = F.adaptive_avg_pool2d(patches, TOKEN_GRID_SIDE)
    pixels = F.interpolate(images, (16 * TOKEN_GRID_SIDE,) * 2, mode="bilinear", antialias=True)
    color = F.pixel_unshuffle(F.avg_pool2d(pixels, 8), 2)
    high_pass = pixels - F.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    energy = F.avg_pool2d(high_pass.abs(), 16)
    # The scales give the few pixel features about the norm of the many semantic ones.
    features = [0.3 * F.group_norm(semantic, 1), 8 * (color - 0.5), (energy + 0.002).log() + 4.5]
    return torch.cat(features, 1).flatten(2).mT
