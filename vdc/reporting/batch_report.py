"""Display text for directory jobs and for example pairs that are loaded from files."""

from collections.abc import Sequence
from pathlib import Path

from ..batch import BatchResult
from ..data.pairing import Pairing
from ..image_io.metadata.omissions import Omission
from .warnings import SHIFT_WARNINGS, describe_match_fallback

MAX_LISTED_PATHS = 5
OMISSION_DESCRIPTIONS = {
    Omission.PREVIEW: "embedded previews of the unedited image",
    Omission.GAIN_MAP: "the HDR gain map",
    Omission.DEPTH_MAP: "the depth map",
    Omission.MOTION_CLIP: "the motion clip",
    Omission.CONTENT_CREDENTIALS: "the C2PA manifest, which an edit invalidates",
    Omission.SECONDARY_IMAGES: "secondary images",
    Omission.LAYERS: "Photoshop layers",
    Omission.LAB_ENCODING: "the CIELAB encoding, replaced by 16-bit ProPhoto RGB",
    Omission.VENDOR_DATA: "proprietary data, which may hold the unedited image",
    Omission.DAMAGED_METADATA: "damaged metadata",
    Omission.UNSUPPORTED_METADATA: "metadata that the chosen format cannot hold",
    Omission.TRANSPARENCY: "transparency, replaced by a white background",
    Omission.EXTRA_CHANNELS: "saved selections and spot colours",
}


def format_batch_report(result: BatchResult) -> list[str]:
    """Return a summary line, then a line for each failure and each kind of remark."""
    counts = {
        "edited": len(result.edited),
        "done before": len(result.already_done),
        "skipped": len(result.skipped),
        "failed": len(result.failed),
    }
    summary = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    directories = " and ".join(
        map(str, sorted(result.result_directories or [result.output_directory]))
    )
    lines = [f"{summary}. The results are in {directories}", *result.failed.values()]
    lines += _format_skipped(result.skipped)
    if renamed := [result.edited[path] for path in result.renamed]:
        lines.append(f"Renamed, since two results would share a name: {_format_paths(renamed)}.")
    for suffix, paths in _group_by_suffix([result.edited[p] for p in result.converted]).items():
        lines.append(
            f"Written as {suffix}, since the source format cannot hold the result: "
            f"{_format_paths(paths)}."
        )
    for omission, description in OMISSION_DESCRIPTIONS.items():
        if paths := result.omissions.get(omission, []):
            lines.append(f"Left out of {_format_paths(paths)}: {description}.")
    for shift, paths in result.shifts.items():
        lines.append(f"{_format_paths(paths)}: each {SHIFT_WARNINGS[shift]}.")
    return lines + describe_match_fallback(result.match_fallback, result.encoder)


def format_pairing_remarks(pairing: Pairing) -> list[str]:
    """Return the lines that name the files outside every pair."""
    unmatched = pairing.unmatched
    lines = [f"No partner was found for {_format_paths(unmatched)}."] if unmatched else []
    return lines + _format_skipped(pairing.unsupported)


def _format_skipped(paths: Sequence[Path]) -> list[str]:
    groups = _group_by_suffix(paths).values()
    return [f"Skipped, not a supported image format: {_format_paths(group)}." for group in groups]


def _format_paths(paths: Sequence[Path]) -> str:
    """Return the first few as "parent/name", and the count of the others."""
    names = ", ".join(f"{path.parent.name}/{path.name}" for path in paths[:MAX_LISTED_PATHS])
    remaining_count = len(paths) - MAX_LISTED_PATHS
    return f"{names} and {remaining_count} more" if remaining_count > 0 else names


def _group_by_suffix(paths: Sequence[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(path.suffix.lower(), []).append(path)
    return groups
