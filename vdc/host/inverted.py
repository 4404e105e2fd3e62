"""A registry of inverted latents and their sources.

The key is a digest of a sample's content, because other nodes slice, repeat and copy samples, and
a sampler passes only the tensor to its guider.
"""

import hashlib
from dataclasses import dataclass
from weakref import WeakValueDictionary

from torch import Tensor

from ..errors import VDCError
from ..steering.contexts import Steering

RECORDS_KEY = "vdc_inversion"  # a LATENT holds strong references to its records under this key

type PathKey = tuple[tuple[float, ...], bool]  # (levels, short_inversion)


@dataclass(frozen=True)
class InversionRecord:
    source: Tensor
    path_key: PathKey


_registry: WeakValueDictionary[bytes, InversionRecord] = WeakValueDictionary()


def register_inversions(
    samples: Tensor, sources: Tensor, steering: Steering
) -> list[InversionRecord]:
    """Return one record per sample. A record stays registered while it is referenced."""
    path_key = _get_path_key(steering)
    return [
        _registry.setdefault(_compute_digest(sample), InversionRecord(source, path_key))
        for sample, source in zip(samples, sources, strict=True)
    ]


def find_inversions(
    samples: Tensor, steering: Steering | None = None
) -> list[InversionRecord | None]:
    """Return each sample's record, or None. Raise VDCError if its path is not `steering`'s."""
    records = [_registry.get(_compute_digest(sample)) for sample in samples]
    if steering and any(each and each.path_key != _get_path_key(steering) for each in records):
        raise VDCError(
            "This latent was inverted for a condition with another path: "
            "connect the same condition to Inversion Correction and to this node."
        )
    return records


def restore_sources(samples: Tensor) -> Tensor:
    """Return a copy of `samples` with each inverted sample replaced by its source."""
    sources = samples.clone()
    for index, record in enumerate(find_inversions(samples)):
        if record is not None:
            sources[index] = record.source.view_as(sources[index])
    return sources


def _get_path_key(steering: Steering) -> PathKey:
    return steering.levels, steering.short_inversion


def _compute_digest(sample: Tensor) -> bytes:
    return hashlib.sha1(sample.float().cpu().contiguous().numpy().data).digest()
