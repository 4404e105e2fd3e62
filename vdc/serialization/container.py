"""The container of the pack's files: safetensors with a version, JSON settings and a checksum."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import LimitExceededError, VDCError
from ..seeding import fork_rng

type Reader[T] = Callable[[dict[str, Any], dict[str, Tensor]], T]
# What parsing raises on a file whose contents are inconsistent.
PARSE_ERRORS = (
    *(safetensors.SafetensorError, ValueError, LookupError, TypeError),
    *(RuntimeError, AttributeError, OverflowError),
)


@dataclass(frozen=True)
class FileFormat:
    key: str  # of the settings in the metadata; KEY_format holds the version
    version: int
    name: str  # in error messages, as is `writer`
    writer: str
    max_gib: int

    def build_damage_error(self, path: Path) -> VDCError:
        return VDCError(
            f"{path.name} is damaged or is not a {self.name}: copy or download it again."
        )

    def require_size_within_limit(self, path: Path) -> None:
        if path.stat().st_size > self.max_gib << 30:
            raise VDCError(
                f"{path.name} is over {self.max_gib} GiB, so it is not a {self.name}: "
                "choose another file."
            )

    def read_version(self, path: Path, metadata: dict[str, str]) -> int:
        """Return the version in the `metadata` of `path`, or raise if it is not supported."""
        if (version := metadata.get(f"{self.key}_format")) is None:
            raise VDCError(
                f"{path.name} is not a {self.name}: choose a file that {self.writer} wrote."
            )
        if int(version) > self.version:
            raise VDCError(
                f"{path.name} has format {version} and this pack reads up to {self.version}: "
                "update the pack."
            )
        return int(version)


def serialize_container(
    file_format: FileFormat, settings: dict[str, Any], tensors: dict[str, Tensor]
) -> bytes:
    tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    text = json.dumps(settings)
    metadata = {
        f"{file_format.key}_format": str(file_format.version),
        file_format.key: text,
        "crc32": compute_checksum(text, tensors),
    }
    return safetensors.torch.save(tensors, metadata)


def load_container[T](file_format: FileFormat, path: Path, readers: Mapping[int, Reader[T]]) -> T:
    """Verify `path`, and parse it with the entry of `readers` for its version."""
    file_format.require_size_within_limit(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = file_format.read_version(path, metadata)
            # Copies, since Windows cannot move or delete a memory-mapped file.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        text = metadata[file_format.key]
        if metadata["crc32"] != compute_checksum(text, tensors):
            raise ValueError("crc32 does not match the contents")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("a tensor holds NaN or infinity")
        with fork_rng(0):  # initializing layers would advance the user's generator
            return readers[version](json.loads(text), tensors)
    except LimitExceededError as error:
        raise VDCError(f"{path.name} {error}: choose another file.") from error
    except PARSE_ERRORS as error:
        raise file_format.build_damage_error(path) from error


def add_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose key starts with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def compute_checksum(text: str, tensors: dict[str, Tensor]) -> str:
    """Return the CRC-32, in hex, of `text` and of each tensor's key, dtype, shape and bytes."""
    crc = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
