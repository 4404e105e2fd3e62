"""Runs a directory job: while one image is edited, the next is read and the previous written."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..edit import Edit
from ..errors import VDCError
from ..execution import ExecutionContext
from ..image_io import DecodedImage, ImageFileError, encode_image, read_image
from ..image_io.export import KEEP_EVERYTHING, ExportSettings
from ..image_io.libraries import require_libraries
from ..image_io.listing import JOB_RECORD_NAME, get_natural_sort_key, list_files
from ..planning import ApplyOptions, detect_match_fallback
from ..progress import ProgressCallback
from ..reporting.job_record import format_job_record
from ..serialization.atomic import replace_file
from ..statistics import DistributionShift
from .journal import Journal, JournalRecord, SourceVersion, compute_job_digest, read_file_status
from .naming import ResultNames
from .output import OutputDirectories, write_file
from .renderer import ImageRenderer
from .result import BatchResult
from .review import record_source_directory
from .sidecars import copy_sidecar, match_sidecars

EDITING = "Editing"
DEFAULT_QUALITY = 95
PREVIEW_SIDE_PX = 512


def edit_directory(
    edit: Edit,
    source: Path,
    output_prefix: Path,
    options: ApplyOptions,
    execution: ExecutionContext,
    quality: int = DEFAULT_QUALITY,
    model_fingerprint: str = "",
    preferred_directory: Path | None = None,
    export: ExportSettings = KEEP_EVERYTHING,
    region: Tensor | None = None,
) -> BatchResult:
    """Edit the image or the directory `source` into `<output_prefix>_NNNNN`, or resume doing so.

    Results go directly into `preferred_directory` instead, unless it holds anything else.
    `execution.progress` receives (EDITING, finished images, all images, preview), and cancels by
    raising. `quality` (1..100) applies to lossy formats. `model_fingerprint` identifies the
    diffusion model of a steered edit. `region` is (height, width) in 0..1, and replaces the edit's
    own in every image. A failure of one file is recorded in the result; a full disk raises
    VDCError.
    """
    require_libraries()
    source_directory = source.parent if source.is_file() else source
    renderer = ImageRenderer(edit, options, execution, region, export.long_edge_px)
    digest = compute_job_digest(
        edit,
        source_directory,
        options,
        quality,
        model_fingerprint,
        execution.encoder,
        export,
        region,
    )
    outputs = OutputDirectories(output_prefix, digest, preferred_directory)
    paths = _list_source_files(source, outputs.paths)
    sidecars = match_sidecars(paths)  # its keys are the images
    if not sidecars:
        raise VDCError(
            f"{source} has {len(paths)} files and no JPEG, PNG, TIFF, WebP, HEIC, AVIF, "
            "BMP or GIF image: add images, or name another directory."
        )
    names = {path: path.relative_to(source_directory).as_posix() for path in sidecars}
    done = {path: found for path in names if (found := outputs.find_result(names[path], path))}
    pending = [path for path in names if path not in done]
    journal = outputs.open_journal(names[path] for path in pending)
    handled = {*sidecars, *(sidecar for group in sidecars.values() for sidecar in group)}
    skipped = [path for path in paths if path not in handled]
    result = BatchResult(journal.directory, skipped=skipped)
    result.already_done = {path: result.add_result(path, *found) for path, found in done.items()}
    job_record = format_job_record(edit, options, quality, export, region is not None)
    for directory in {journal.directory, *result.result_directories}:
        if not (directory / JOB_RECORD_NAME).exists():
            replace_file(directory / JOB_RECORD_NAME, job_record.encode())
        if preferred_directory is None:  # otherwise the parent is not ours, or is delivered too
            record_source_directory(directory, source_directory)
    result.match_fallback = detect_match_fallback(edit, options, execution.encoder)
    result.encoder = execution.encoder
    job = _Job(renderer, journal, names, sidecars, quality, export, result)
    for path, result_path in result.already_done.items():
        job.copy_sidecars(path, result_path)
    with torch.no_grad():
        job.edit_files(pending, execution.progress)
    result.failed = {p: result.failed[p] for p in sorted(result.failed, key=get_natural_sort_key)}
    return result


def _list_source_files(source: Path, output_directories: Sequence[Path]) -> list[Path]:
    """Exclude earlier results, which a link or the output prefix may have put under `source`."""
    if source.is_file():
        return [source, *match_sidecars(list_files(source.parent)).get(source, [])]
    resolved = source.resolve()
    excluded = {path.resolve() for path in output_directories} - {resolved, *resolved.parents}
    paths = list_files(source, recursive=True)
    return [path for path in paths if excluded.isdisjoint(Path(os.path.realpath(path)).parents)]


class _Job:
    def __init__(
        self,
        renderer: ImageRenderer,
        journal: Journal,
        names: dict[Path, str],
        sidecars: dict[Path, list[Path]],
        quality: int,
        export: ExportSettings,
        result: BatchResult,
    ) -> None:
        self._renderer, self._journal, self._quality = renderer, journal, quality
        self._names, self._sidecars, self._result = names, sidecars, result
        self._export, self._result_names = export, ResultNames(names.values(), export, journal)

    def edit_files(self, paths: Sequence[Path], progress: ProgressCallback) -> None:
        result, total = self._result, len(self._names)
        with ThreadPoolExecutor(2) as executor:
            reads = {path: executor.submit(_read_source, path) for path in paths[:1]}
            write: Future[None] = executor.submit(lambda: None)
            for index, path in enumerate(paths):
                report = partial(progress, EDITING, len(result.already_done) + index, total)
                report(result.preview)
                reads |= {p: executor.submit(_read_source, p) for p in paths[index + 1 : index + 2]}
                with self._record_failure(path):
                    image, version = reads.pop(path).result()
                    shifts = self._renderer.detect_shifts(image)
                    image = self._renderer.render_image(image, report)
                    result.preview = image.to_preview(PREVIEW_SIDE_PX)
                    write.result()
                    write = executor.submit(self._write_result, path, image, version, shifts)
                    del image
            write.result()
        progress(EDITING, total, total, result.preview)

    def copy_sidecars(self, path: Path, result_path: Path) -> None:
        for sidecar in self._sidecars[path]:
            with self._record_failure(sidecar):
                for omission in copy_sidecar(sidecar, path, result_path, self._export):
                    self._result.omissions[omission].append(sidecar)

    def _write_result(
        self,
        path: Path,
        image: DecodedImage,
        version: SourceVersion,
        shifts: list[DistributionShift],
    ) -> None:
        result, journal, source_name = self._result, self._journal, self._names[path]
        with self._record_failure(path):
            encoded = encode_image(image, path, self._quality, self._export)
            suffix = encoded.converted_suffix
            name = self._result_names.reserve_name(source_name, suffix)
            record = JournalRecord(source_name, name, version, shifts, list(encoded.omissions))
            journal.append_record(record)
            write_file(journal.directory / name, encoded.content)
            result.edited[path] = result.add_result(path, journal.directory, record)
            if suffix:
                result.converted.append(path)
            if name != self._result_names.get_preferred_name(source_name, suffix):
                result.renamed.append(path)
            self.copy_sidecars(path, result.edited[path])

    @contextmanager
    def _record_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ImageFileError as error:
            self._result.failed[path] = str(error)
        except (MemoryError, RuntimeError) as error:
            # torch's CPU allocator raises a plain RuntimeError.
            is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not (is_out_of_memory or "DefaultCPUAllocator" in str(error)):
                raise
            self._result.failed[path] = (
                f"{path} does not fit in memory: close other programs, or downscale it."
            )


def _read_source(path: Path) -> tuple[DecodedImage, SourceVersion]:
    try:
        status = read_file_status(path)  # first, so that a concurrent change invalidates it
    except OSError as error:
        raise ImageFileError(path, f"cannot be opened ({error.strerror}): restore it") from error
    image = read_image(path)
    return image, SourceVersion(status, hashlib.sha256(image.content).hexdigest())
