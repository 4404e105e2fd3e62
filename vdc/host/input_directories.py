"""Lists the directories that a folder input can name."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

import folder_paths

from ..image_io.listing import IGNORED_NAME, get_natural_sort_key, has_image_suffix
from .directories import CONDITIONS, SAMPLES, SAMPLES_NAME

MAX_DIRECTORY_COUNT = 2000  # a link may lead to a whole disk
RESERVED_NAMES = ("3d", "clipspace", CONDITIONS.name, SAMPLES_NAME)


def get_input_directory() -> Path:
    return Path(folder_paths.get_input_directory())


def count_images_by_directory() -> dict[str, int]:
    """Return each directory's name and its image count, with subdirectories. Samples are last."""
    roots = [p for p in _list_children(get_input_directory())[0] if p.name not in RESERVED_NAMES]
    samples = {f"{SAMPLES_NAME}/{path.name}": path for path in _list_children(SAMPLES)[0]}
    return _count_images({path.name: path for path in roots}) | _count_images(samples)


def _count_images(roots: dict[str, Path]) -> dict[str, int]:
    own_counts = dict(islice(_walk_breadth_first(roots), MAX_DIRECTORY_COUNT))
    total_counts = Counter(own_counts)
    for name, image_count in own_counts.items():
        total_counts.update({str(parent): image_count for parent in PurePosixPath(name).parents})
    names = sorted(own_counts, key=lambda name: get_natural_sort_key(Path(name)))
    return {name: total_counts[name] for name in names}


def _walk_breadth_first(roots: dict[str, Path]) -> Iterator[tuple[str, int]]:
    queue = deque((name, path, frozenset[str]()) for name, path in roots.items())
    while queue:
        name, directory, ancestors = queue.popleft()
        if (resolved := os.path.realpath(directory)) not in ancestors:  # else a cycle of links
            subdirectories, image_count = _list_children(directory)
            queue += [(f"{name}/{p.name}", p, ancestors | {resolved}) for p in subdirectories]
            yield name, image_count


def _list_children(directory: Path) -> tuple[list[Path], int]:
    """Return the visible subdirectories and the image count. An unreadable directory has none."""
    subdirectories, image_count = [], 0
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in (entry for entry in entries if not IGNORED_NAME.match(entry.name)):
            with suppress(OSError):  # a link to itself
                if entry.is_dir():
                    subdirectories.append(Path(entry))
                else:
                    image_count += has_image_suffix(Path(entry.name))
    return subdirectories, image_count
