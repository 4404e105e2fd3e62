"""The DINOv2-small image encoder (Oquab et al. 2023), read from one safetensors file.

It is implemented here because importing transformers takes longer than applying most edits.
"""

import hashlib
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import VDCError
from ..ops.geometry import get_mean_side, resize_image

ENCODER_FILE_NAME = "dinov2-small.safetensors"
ENCODER_URL = "https://huggingface.co/facebook/dinov2-small/resolve/main/model.safetensors"
PATCH_PX, CHANNEL_COUNT, HEAD_COUNT, LAYER_COUNT = 14, 384, 6, 12
POSITION_GRID_SIDE = 37  # tokens
MAX_CACHED_RESULTS = 24  # up to 12 MB each
NORM_EPSILON = 1e-6

# Substrings of the stored keys, and their replacements in parameter names.
_KEY_REPLACEMENTS = {
    "embeddings.cls_token": "class_token",
    "embeddings.position_embeddings": "positions",
    "embeddings.patch_embeddings.projection.": "projection.",
    "layernorm.": "norm.",
    "encoder.layer.": "layers.",
    "attention.attention.": "",
    "attention.output.dense.": "output.",
    "layer_scale1.lambda1": "attention_scale",
    "layer_scale2.lambda1": "mlp_scale",
    "mlp.fc": "linear",
}


def normalize_imagenet(images: Tensor) -> Tensor:
    """Standardize (count, 3, height, width) in 0..1 by ImageNet's channel statistics."""
    mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return (images - mean[:, None, None]) / deviation[:, None, None]


class _TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = CHANNEL_COUNT
        self.norm1, self.norm2 = (nn.LayerNorm(width, NORM_EPSILON) for _ in range(2))
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.linear1, self.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_scale, self.mlp_scale = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norm1(tokens)
        query, key, value = (
            linear(normalized).unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(self.output(attended), self.attention_scale)
        hidden = F.gelu(self.linear1(self.norm2(tokens)))
        return tokens.addcmul(self.linear2(hidden), self.mlp_scale)


class ImageEncoder(nn.Module):
    """Maps each patch of PATCH_PX pixels to a token that describes its content."""

    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, CHANNEL_COUNT, PATCH_PX, PATCH_PX)
        self.class_token = nn.Parameter(torch.zeros(1, 1, CHANNEL_COUNT))
        self.positions = nn.Parameter(torch.zeros(1, 1 + POSITION_GRID_SIDE**2, CHANNEL_COUNT))
        self.layers = nn.ModuleList(_TransformerLayer() for _ in range(LAYER_COUNT))
        self.norm = nn.LayerNorm(CHANNEL_COUNT, NORM_EPSILON)

    @torch.no_grad()
    def forward(self, images: Tensor, depths: Sequence[int] = (LAYER_COUNT,)) -> Tensor:
        """Encode (count, 3, height, width) in 0..1, whose sides are multiples of PATCH_PX.

        Return (count, CHANNEL_COUNT * len(depths), rows, columns): the layer-normalized tokens
        after each of the ascending `depths`, in 1..LAYER_COUNT.
        """
        patches = self.projection(normalize_imagenet(images))
        grid_size = patches.shape[2:]
        positions = self.positions[:, 1:].mT.unflatten(2, (POSITION_GRID_SIDE, -1))
        patches += F.interpolate(positions, grid_size, mode="bicubic")
        class_token = (self.class_token + self.positions[:, :1]).expand(len(images), -1, -1)
        tokens, outputs = torch.cat([class_token, patches.flatten(2).mT], 1), []
        for depth, layer in enumerate(list(self.layers)[: depths[-1]], 1):
            tokens = layer(tokens)
            if depth in depths:
                outputs.append(self.norm(tokens[:, 1:]))
        return torch.cat(outputs, 2).mT.unflatten(2, grid_size)


def read_encoder(path: Path) -> ImageEncoder:
    """Return a new encoder on the CPU, in float32."""
    with torch.device("meta"):
        encoder = ImageEncoder()
    try:
        stored = safetensors.torch.load(path.read_bytes())  # not mapped, so the file stays unlocked
        stored.pop("embeddings.mask_token", None)
        weights = {_get_parameter_name(key): tensor.float() for key, tensor in stored.items()}
        encoder.load_state_dict(weights, assign=True)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise VDCError(
            f"{path} is damaged, or is not DINOv2-small: replace it with {ENCODER_URL}."
        ) from error
    return encoder.requires_grad_(False)


def _get_parameter_name(stored_key: str) -> str:
    for stored, name in _KEY_REPLACEMENTS.items():
        stored_key = stored_key.replace(stored, name)
    return stored_key


class FileVersion(NamedTuple):
    """A cache key that changes when the file does."""

    path: Path
    modified_ns: int
    byte_count: int


@lru_cache(maxsize=4)
def _compute_sha256(version: FileVersion) -> str:
    with version.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=2)
def _load_on_device(version: FileVersion, device: torch.device) -> ImageEncoder:
    with torch.inference_mode(False):
        return read_encoder(version.path).to(device)


@dataclass(frozen=True)
class EncoderProvider:
    """Where the encoder is, or should be saved. Nothing is read until it is used."""

    path: Path | None = None
    load: Callable[[FileVersion, torch.device], ImageEncoder] = _load_on_device
    _cache: dict[object, Any] | None = field(default=None, compare=False, repr=False)

    def with_cache(self) -> Self:
        """Return a provider that keeps the last results of `memoize`, for repeated fits."""
        return replace(self, _cache={})

    @property
    def is_available(self) -> bool:
        return self.path is not None and self.path.is_file()

    @property
    def installation_hint(self) -> str:
        destination = self.path or f"{ENCODER_FILE_NAME}, and pass its path as encoder"
        return f"download {ENCODER_URL} (88 MB) and save it as {destination}"

    def get_version(self) -> FileVersion:
        """Raise if the file is absent."""
        if self.path is None or not self.is_available:
            raise VDCError(
                "This edit depends on image content, and needs the DINOv2-small image encoder: "
                f"{self.installation_hint}."
            )
        status = self.path.stat()
        return FileVersion(self.path, status.st_mtime_ns, status.st_size)

    def get_sha256(self) -> str:
        """Return the file's hash, in hexadecimal."""
        return _compute_sha256(self.get_version())

    def require_sha256(self, expected: str) -> None:
        """Raise unless the file exists and has the hash that an edit recorded."""
        if (actual := self.get_sha256()) != expected:
            raise VDCError(
                f"This edit was learned with an image encoder whose SHA-256 starts with "
                f"{expected[:12]}, but that of {self.path} starts with {actual[:12]}: "
                f"{self.installation_hint}, or learn the edit again."
            )

    def encode_image(
        self, image: Tensor, mean_side_px: float, depths: Sequence[int] = (LAYER_COUNT,)
    ) -> Tensor:
        """Return the tokens of `image` (count, 3, height, width), on its device.

        It is clamped to 0..1, and resized to whole patches with a mean side near `mean_side_px`.
        The result is as for `ImageEncoder.forward`, and its grid spans the whole frame.
        """
        scale = mean_side_px / get_mean_side(image) / PATCH_PX
        height, width = (max(1, round(side * scale)) * PATCH_PX for side in image.shape[2:])
        resized = resize_image(image.float().clamp(0, 1), height, width)
        return self.memoize(lambda: self._run_encoder(resized, depths), tuple(depths), resized)

    def memoize[T](self, compute: Callable[[], T], key: Hashable, *inputs: Tensor) -> T:
        """Return `compute()`. After `with_cache`, reuse it while `key` and `inputs` are equal."""
        if self._cache is None:
            return compute()
        checksums = (zlib.crc32(x.detach().cpu().contiguous().numpy().data) for x in inputs)
        key = (key, *checksums, inputs[0].shape, inputs[0].device)
        result: T = self._cache.pop(key) if key in self._cache else compute()
        self._cache[key] = result
        if len(self._cache) > MAX_CACHED_RESULTS:
            del self._cache[next(iter(self._cache))]
        return result

    def _run_encoder(self, images: Tensor, depths: Sequence[int]) -> Tensor:
        tokens: Tensor = self.load(self.get_version(), images.device)(images, depths)
        return tokens


NO_ENCODER = EncoderProvider()
