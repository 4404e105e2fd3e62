"""Encodes each training pair once, into a file with the keys "latents", "tokens" and "boxes"."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..data.pairing import PairPaths, find_dataset_pairs
from ..errors import VDCError
from ..image_io import read_pixels
from ..ops.geometry import crop_reflected, resize_image
from ..serialization.atomic import replace_file
from .boxes import compute_boxes
from .color_transfer import ColorTransform, fit_color_transform

PIXELS_PER_BATCH = 1 << 20
COLOR_PAIR_COUNT = 4  # an edit's color transform is fitted to its first pairs
# Maps images (count, 3, cell_px, cell_px) in 0..1 to tensors with `count` rows, by stored key.
type ImageEncoder = Callable[[Tensor], dict[str, Tensor]]


class CacheEntry(NamedTuple):
    pair: PairPaths
    color_pairs: tuple[PairPaths, ...]
    path: Path


def find_edits(directory: Path) -> list[list[PairPaths]]:
    """Return the pairs of each `directory`/EDIT/{before,after,mask}/NAME.png; mask is optional."""
    children = (path for path in sorted(directory.glob("[!.]*")) if path.name != "__MACOSX")
    edits = [find_dataset_pairs(path) for path in children if path.is_dir()]
    if not edits:
        raise VDCError(
            f"{directory} holds no edits: give each edit a directory with before/ and after/."
        )
    for pairs in edits:
        if len(pairs) < 2:
            raise VDCError(
                f"{pairs[0].before.parents[1]} has one pair: add another, to serve as the query."
            )
    return edits


def list_cache_entries(
    cache_directory: Path, edit: Sequence[PairPaths], encoder_key: str
) -> list[CacheEntry]:
    """Return an entry for each pair. Its file name depends on the images and on `encoder_key`."""
    color_pairs = tuple(edit[:COLOR_PAIR_COUNT])
    color_stats = [stat for pair in color_pairs for stat in _stat_files(pair)]

    def build_entry(pair: PairPaths) -> CacheEntry:
        key = f"({[*_stat_files(pair), *color_stats]!r}, {encoder_key!r})"
        digest = hashlib.sha1(key.encode()).hexdigest()
        return CacheEntry(pair, color_pairs, cache_directory / f"{digest}.safetensors")

    return list(map(build_entry, edit))


def fill_cache(
    entries: Sequence[CacheEntry], cell_px: int, encode: ImageEncoder, worker_count: int = 0
) -> Iterator[int]:
    """Write the missing files of `entries`. Yields increments of the number of cached pairs."""
    missing: Any = [entry for entry in entries if not entry.path.exists()]
    yield len(entries) - len(missing)
    batch_size = max(1, PIXELS_PER_BATCH // (2 * cell_px**2))
    read_batch = partial(_read_batch, cell_px=cell_px)
    loader = DataLoader(missing, batch_size, num_workers=worker_count, collate_fn=read_batch)
    for images, boxes, paths in loader:
        encoded = {key: tensor.cpu().half().split(2) for key, tensor in encode(images).items()}
        for index, path in enumerate(paths):
            tensors = {key: pairs[index].contiguous() for key, pairs in encoded.items()}
            replace_file(path, safetensors.torch.save(tensors | {"boxes": boxes[index]}))
        yield len(paths)


def _list_files(pair: PairPaths) -> list[Path]:
    return [path for path in (pair.before, pair.after, pair.mask) if path]


def _stat_files(pair: PairPaths) -> list[tuple[tuple[str, ...], int, int]]:
    """Return (last three path components, size in bytes, mtime in ns) for each file."""
    stats = ((path, path.stat()) for path in _list_files(pair))
    return [(path.parts[-3:], stat.st_size, stat.st_mtime_ns) for path, stat in stats]


def _read_batch(entries: list[CacheEntry], cell_px: int) -> tuple[Tensor, Tensor, list[Path]]:
    """Return (color-transformed befores interleaved with afters, boxes, cache paths)."""
    pairs, boxes = zip(*(_read_pair(entry.pair, cell_px) for entry in entries), strict=True)
    for images, entry in zip(pairs, entries, strict=True):
        images[:1] = _fit_edit_colors(entry.color_pairs, cell_px)(images[:1])
    return torch.cat(pairs), torch.stack(boxes), [entry.path for entry in entries]


@lru_cache(1)  # an edit's pairs are consecutive
def _fit_edit_colors(pairs: tuple[PairPaths, ...], cell_px: int) -> ColorTransform:
    befores, afters = torch.stack([_read_pair(pair, cell_px)[0] for pair in pairs]).unbind(1)
    return fit_color_transform(befores, afters, lambda: None)


def _read_pair(pair: PairPaths, cell_px: int) -> tuple[Tensor, Tensor]:
    """Return (images (2, 3, cell_px, cell_px), boxes)."""
    before, after, *masks = (_read_center_square(path, cell_px) for path in _list_files(pair))
    return torch.cat([before, after]), compute_boxes(masks[0][0].mean(0) if masks else None)


def _read_center_square(path: Path, side_px: int) -> Tensor:
    image = read_pixels(path)[:, :3]
    extent = min(image.shape[2:])
    top, left = ((length - extent) // 2 for length in image.shape[2:])
    return resize_image(crop_reflected(image, top, left, extent, extent), side_px, side_px)
