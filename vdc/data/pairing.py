"""Matches before files with after files by name."""

import re
import unicodedata
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import VDCError
from ..image_io.listing import (
    HEIC_SUFFIXES,
    get_natural_sort_key,
    has_image_suffix,
    has_sidecar_suffix,
    list_files,
)

BEFORE_MARKER = re.compile(r"[-_ .]*(?<![a-z])(before|original|orig)(?![a-z])[-_ .]*")
AFTER_MARKER = re.compile(r"[-_ .]*(?<![a-z])(after|edited|edit)(?![a-z])[-_ .]*")
IOS_EDITED_NAME = re.compile(r"(?<=img_)e(\d+)")  # iOS exports the edit of IMG_1234 as IMG_E1234
WORD_BOUNDARY = re.compile(r"[\W_]|(?<=\d)(?=[^\W\d])")


class PairPaths(NamedTuple):
    before: Path
    after: Path
    mask: Path | None = None


class Pairing(NamedTuple):
    pairs: list[PairPaths]  # in the natural order of the befores
    unmatched: list[Path]  # images without a partner
    unsupported: list[Path]  # files that are neither images nor sidecars


def match_pairs(before_directory: Path, after_directory: Path) -> Pairing:
    """Pair the images of two directories, or of one directory that is given twice.

    An after's name is its before's, optionally with words added: DSC_1-Edit, edited_DSC_1. One
    before and one after are paired whatever their names. Raises VDCError on an ambiguous name.
    """
    is_shared = (
        before_directory.is_dir() and before_directory.resolve() == after_directory.resolve()
    )
    before_files = list_files(before_directory)
    after_files = [] if is_shared else list_files(after_directory)
    befores, afters = _select_images(before_files), _select_images(after_files)
    if is_shared:
        befores, afters = _split_by_role(befores)
    if len(befores) == len(afters) == 1:
        pairs, unmatched = [PairPaths(befores[0], afters[0])], list[Path]()
    else:
        pairs, unmatched = _match_by_name(befores, afters)
    files = before_files + after_files
    unsupported = [p for p in files if not (has_image_suffix(p) or has_sidecar_suffix(p))]
    return Pairing(pairs, unmatched, unsupported)


def find_dataset_pairs(directory: Path) -> list[PairPaths]:
    """Pair `directory`/{before,after,mask}/NAME.png. Every image must have a partner."""
    befores, afters, masks = (
        _select_images(list_files(directory / name)) for name in ("before", "after", "mask")
    )
    pairs, unmatched = _match_by_name(befores, afters)
    masked, unmasked = _match_by_name(befores, masks)
    if unmatched := unmatched + [path for path in unmasked if path.parent.name == "mask"]:
        raise VDCError(f"{unmatched[0]} has no partner of the same name: add one, or remove it.")
    if not pairs:
        raise VDCError(f"{directory} holds no pairs: put images in its before/ and after/.")
    mask_paths = {pair.before: pair.after for pair in masked}
    return [pair._replace(mask=mask_paths.get(pair.before)) for pair in pairs]


def _select_images(paths: Sequence[Path]) -> list[Path]:
    """A HEIC file beside another image of the same name is the same photograph, and is ignored."""
    images = list(filter(has_image_suffix, paths))
    others = [path for path in images if path.suffix.lower() not in HEIC_SUFFIXES]
    names = set(map(_normalize_name, others))
    duplicates = {path for path in set(images) - set(others) if _normalize_name(path) in names}
    return [path for path in images if path not in duplicates]


def _split_by_role(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the befores and the afters of a directory that holds both."""
    names = {path: _normalize_name(path) for path in paths}
    marked = {path for path in paths if BEFORE_MARKER.search(names[path])}
    keys, marked_keys = set(map(_get_before_key, paths)), set(map(_get_before_key, marked))

    def is_after(path: Path) -> bool:
        if path in marked:
            return False
        name = names[path]
        extends_other = _find_before_key(name, keys - {name}) is not None
        is_only_other = len(paths) == 2 and bool(marked or AFTER_MARKER.search(name))
        return extends_other or name in marked_keys or is_only_other

    afters = list(filter(is_after, paths))
    return [path for path in paths if path not in afters], afters


def _match_by_name(
    befores: Sequence[Path], afters: Sequence[Path]
) -> tuple[list[PairPaths], list[Path]]:
    before_by_key: dict[str, Path] = {}
    for path in befores:
        if (other := before_by_key.setdefault(_get_before_key(path), path)) != path:
            raise VDCError(f"{path} and {other.name} share a name: remove one.")
    after_by_key: dict[str, Path] = {}
    unmatched = []
    for path in afters:
        if (key := _find_before_key(_normalize_name(path), before_by_key)) is None:
            unmatched.append(path)
        elif (other := after_by_key.setdefault(key, path)) != path:
            raise VDCError(
                f"{path} and {other.name} both look like the after of "
                f"{before_by_key[key].name}: remove one."
            )
    unmatched += [path for key, path in before_by_key.items() if key not in after_by_key]
    pairs = [PairPaths(before_by_key[key], path) for key, path in after_by_key.items()]
    return sorted(pairs, key=lambda pair: get_natural_sort_key(pair.before)), unmatched


def _normalize_name(path: Path) -> str:
    return IOS_EDITED_NAME.sub(r"\1-e", unicodedata.normalize("NFC", path.stem).casefold())


def _get_before_key(path: Path) -> str:
    name = _normalize_name(path)
    return BEFORE_MARKER.sub("_", name).strip("_") or name


def _find_before_key(after_name: str, keys: Container[str]) -> str | None:
    """Return the longest key that is a run of whole words in `after_name`: DSC_10 lacks DSC_1."""
    matches = []
    for name in (after_name, AFTER_MARKER.sub("_", after_name).strip("_")):
        breaks = [match.start() for match in WORD_BOUNDARY.finditer(name)]
        starts, ends = [0, *(index + 1 for index in breaks)], [*breaks, len(name)]
        matches += [name[start:end] for start in starts for end in ends if name[start:end] in keys]
    return max(matches, key=len, default=None)
