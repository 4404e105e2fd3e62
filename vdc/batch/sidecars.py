"""Finds and copies the XMP sidecars of images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..image_io import ImageFileError
from ..image_io.export import ExportSettings, export_sidecar
from ..image_io.listing import has_image_suffix, has_sidecar_suffix
from ..image_io.metadata.omissions import Omission
from ..image_io.metadata.xmp import sanitize_xmp
from .output import write_file


def match_sidecars(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Map each image among `paths` to its sidecars: a.xmp and a.jpg.xmp for a.jpg."""
    by_stem = defaultdict(list)
    for path in filter(has_sidecar_suffix, paths):
        by_stem[path.parent, path.stem.casefold()].append(path)
    return {
        path: [s for name in (path.stem, path.name) for s in by_stem[path.parent, name.casefold()]]
        for path in filter(has_image_suffix, paths)
    }


def copy_sidecar(
    path: Path, source_path: Path, result_path: Path, export: ExportSettings
) -> set[Omission]:
    """Copy the sidecar `path` of an image beside its result, unless it is there already.

    Returns what was removed beyond what `export` asks for.
    """
    omissions: set[Omission] = set()
    has_extension = path.stem.casefold() == source_path.name.casefold()
    old_stem, new_stem = (p.name if has_extension else p.stem for p in (source_path, result_path))
    target = result_path.with_name((path.stem if old_stem == new_stem else new_stem) + path.suffix)
    try:
        packet = b"" if os.path.lexists(target) or not path.is_file() else path.read_bytes()
    except OSError as error:
        raise ImageFileError(path, f"cannot be opened ({error.strerror}): allow access") from error
    if packet := packet and export_sidecar(sanitize_xmp(packet, omissions), export, omissions):
        write_file(target, packet)
    return omissions
