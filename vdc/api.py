"""The public Python API. It needs no ComfyUI, and raises VDCError on invalid input."""

import os
import warnings
from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor

from .adjustment.adjust import apply_amounts
from .adjustment.amounts import Amounts
from .apply import RegionBuffers, apply_to_batch
from .batch import BatchResult, edit_directory
from .batch.job import DEFAULT_QUALITY
from .config import PRESETS
from .data.sources import ImageSource, InMemoryImage, PathLike, list_images, list_masks, to_batch
from .edit import Edit
from .errors import VDCError, require_choice, require_in_range
from .execution import (
    Device,
    ExecutionContext,
    create_execution_context,
    raise_missing_model,
)
from .image_io import read_pixels
from .image_io.export import ExportSettings, resolve_export_settings
from .learn import LearnResult, learn_from_pairs
from .learn_directories import learn_from_directories
from .planning import ApplyOptions, MatchMode, StageMode, list_active_steering
from .progress import ProgressCallback, ignore_progress
from .reporting.preview import select_thumbnail
from .selection.evaluation import Outcome
from .serialization.atomic import replace_file, require_writable
from .serialization.condition import serialize_edit
from .serialization.cube import CUBE_SIZES, CUBE_SUFFIX, export_cube
from .serialization.loading import load_edit_file
from .stages.matching.target import prepare_reference
from .video import VideoResult, edit_video_file, has_video_suffix

MAX_SEED = 2**64 - 1


def learn_edit(
    before: ImageSource,
    after: ImageSource,
    *,
    mask: ImageSource | None = None,
    region: ImageSource | None = None,
    preset: str = "standard",
    seed: int = 0,
    device: Device | None = None,
    encoder: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Edit:
    """Learn the edit that turns each `before` into its `after`. Warn if none is learned.

    Args:
        before, after: Two directories of up to 10,000 files, which are paired by name. Or each a
            file, a Pillow image, a tensor of ([count,] channels, height, width) in 0..1, or a list
            of up to 64 of those.
        mask: Where the before was edited, in white: one mask, or one for each pair.
        region: The part that is treated differently from the rest, in white. By default it is
            recovered from the pairs.
        preset: "standard", "draft" or "paper".
        seed: The same seed learns the same edit.
        device: By default that of a `before` tensor, and otherwise the GPU if there is one.
        encoder: The path of dinov2-small.safetensors, for edits that depend on image content.
            By default that file in ~/.cache/vdc.
        progress: Called with (stage, done, total, preview). It cancels by raising.

    Returns:
        The edit, on the CPU. Its `summary` says what was learned, and how well.
    """
    execution = create_execution_context(device, encoder, progress, before)
    result = learn_from_sources(before, after, mask, preset, seed, execution, region)
    if result.evaluation.outcome is Outcome.NOT_LEARNED:
        warnings.warn(result.edit.summary, stacklevel=2)
    return result.edit


def learn_from_sources(
    before: ImageSource,
    after: ImageSource,
    mask: ImageSource | None,
    preset: str,
    seed: int,
    execution: ExecutionContext,
    region: ImageSource | None = None,
) -> LearnResult:
    """As `learn_edit`, with the evaluation and the report."""
    config = PRESETS[require_choice("preset", preset, PRESETS)]
    settings = f"{preset}, seed {require_in_range('seed', seed, 0, MAX_SEED)}"

    paths = [Path(x) for x in (before, after) if isinstance(x, str | os.PathLike)]
    match [path for path in paths if path.is_dir()]:
        case [before_directory, after_directory]:
            return learn_from_directories(
                before_directory, after_directory, config, execution, settings, seed, mask, region
            )
        case [directory]:
            raise VDCError(f"Only {directory} is a directory: give two directories, or two files.")
    befores, afters = list_images(before, "before"), list_images(after, "after")
    masks, regions = list_masks(mask, len(befores)), list_masks(region, len(befores), name="region")
    return learn_from_pairs(
        befores, afters, masks, config, execution, None, settings, seed, regions
    )


def apply_edit(
    edit: Edit,
    image: PathLike | InMemoryImage,
    output: PathLike | None = None,
    *,
    strength: float = 1.0,
    mask: ImageSource | None = None,
    region: ImageSource | None = None,
    stages: StageMode = "as learned",
    match: MatchMode = "off",
    reference: PathLike | InMemoryImage | None = None,
    quality: int = DEFAULT_QUALITY,
    export: str | ExportSettings = "original",
    device: Device | None = None,
    encoder: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Tensor | BatchResult | VideoResult:
    """Apply `edit` at full size, in memory or from files to files.

    Args:
        image: A file, a Pillow image, or a tensor of ([count,] channels, height, width) in 0..1.
            With `output`, an image file, a video file or a directory of images.
        output: The directory for the edited files, which keep their names, formats and metadata.
            Nothing is overwritten: if it holds other files, a numbered directory is made in it.
        strength: From 0, which changes nothing, to 2.
        mask: Where to edit, in white: one mask, or one for each image. Not with `output`.
        region: Likewise, in place of the region that the edit would find. With `output`, one.
        stages: "finish alone" applies a steered edit without its diffusion model.
        match: "exposure" or "exposure and white balance" first matches each image to the example.
        reference: An unedited frame to match to instead. With it, "off" matches both properties.
        quality: Of JPEG and other lossy files, from 1 to 100.
        export: With `output`: "original", "web", "print", or settings of your own.
        device, encoder, progress: As for `learn_edit`.

    Returns:
        With `output`, what happened to each file. Otherwise floats with 3 channels, or 4 with
        alpha, on the input's device; they have a count dimension only if `image` has one.
    """
    frame = None if reference is None else prepare_reference(_load_batch(reference, "reference"))
    options = ApplyOptions(float(strength), stages, match=match, reference=frame)
    for stage in list_active_steering(edit, options):
        raise_missing_model(stage)
    execution = create_execution_context(device, encoder, progress, image)
    if output is None:
        return _edit_in_memory(edit, image, mask, region, options, execution)
    if mask is not None or not isinstance(image, str | os.PathLike):
        raise VDCError("output takes a path as image, and no mask: omit it to get a tensor.")
    return _edit_files(edit, Path(image), Path(output), region, options, execution, quality, export)


def _edit_files(
    edit: Edit,
    source: Path,
    directory: Path,
    region: ImageSource | None,
    options: ApplyOptions,
    execution: ExecutionContext,
    quality: int,
    export: str | ExportSettings,
) -> BatchResult | VideoResult:
    if not source.exists():
        raise VDCError(f"{source} does not exist: give an image file or a directory.")
    require_in_range("quality", quality, 1, 100)
    export = resolve_export_settings(export) if isinstance(export, str) else export
    regions = list_masks(region, 1, name="region")
    region_mask = None if regions is None else regions[0]
    if source.is_file() and has_video_suffix(source):
        return edit_video_file(
            edit, source, directory, options, execution, quality, export, region_mask
        )
    prefix = directory / ((source if source.is_dir() else source.parent).resolve().name or "edited")
    return edit_directory(
        edit, source, prefix, options, execution, quality, "", directory, export, region_mask
    )


def _edit_in_memory(
    edit: Edit,
    image: PathLike | InMemoryImage,
    mask: ImageSource | None,
    region: ImageSource | None,
    options: ApplyOptions,
    execution: ExecutionContext,
) -> Tensor:
    images = _load_batch(image, "image")
    masks = list_masks(mask, len(images), images.shape[2:])
    regions = list_masks(region, len(images), images.shape[2:], "region")
    with torch.no_grad():
        results = apply_to_batch(edit, images, masks, options, execution, RegionBuffers(regions))
    results = results.clone() if results is images else results
    return results if isinstance(image, Tensor) and image.ndim == 4 else results[0]


def _load_batch(image: PathLike | InMemoryImage, name: str) -> Tensor:
    if isinstance(image, str | os.PathLike):
        return read_pixels(Path(image))
    return to_batch(image, name)


def adjust_edit(edit: Edit, **amounts: float) -> Edit:
    """Return `edit` with its parts scaled. Warn of an amount for a part that it lacks.

    Args:
        colour, tone, vignette, local_contrast, glow, detail, grain, overlay, regions: From 0,
            which removes the part, to 2. The default of 1 keeps it as learned.
        exposure: In stops, from -3 to 3.
        warmth: From -1 to 1.
    """
    for name in amounts:
        require_choice("The amount's name", name, [field.name for field in fields(Amounts)])
    adjustment = apply_amounts(edit, Amounts(**{k: float(x) for k, x in amounts.items()}))
    for warning in adjustment.warnings:
        warnings.warn(warning, stacklevel=2)
    return adjustment.edit


def load_edit(path: PathLike) -> Edit:
    """Read a .cube LUT, or an edit that any release of the pack saved."""
    try:
        return load_edit_file(Path(path))
    except OSError as error:
        raise VDCError(f"{path} cannot be opened ({error.strerror}): check the path.") from error


def save_edit(
    edit: Edit, path: PathLike, *, overwrite: bool = False, include_example: bool = False
) -> None:
    """Write `edit` atomically. ComfyUI lists files that end in .safetensors.

    A `path` that ends in .cube gets a LUT, with a warning of anything that this leaves out.

    Args:
        overwrite: Whether to replace an existing file.
        include_example: Whether its thumbnail shows the example, instead of a sample image.
    """
    require_writable(path := Path(path), overwrite)
    if path.suffix.lower() != CUBE_SUFFIX:
        saved = select_thumbnail(edit, include_example, create_execution_context("cpu"))
        replace_file(path, serialize_edit(saved))
    elif cube := export_cube(edit, CUBE_SIZES[-1], path.stem):
        replace_file(path, cube.content)
        for note in cube.notes:
            warnings.warn(note, stacklevel=2)
    else:
        raise VDCError(f"This edit has no colour transform for {path.name}: use .safetensors.")
