"""Learn an image edit from before/after pairs, and apply it to any image at full size."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from enum import IntEnum
from pathlib import Path
from typing import get_args

from torch import Tensor
from tqdm import tqdm

from .api import apply_edit, learn_from_sources, load_edit, save_edit
from .batch import BatchResult
from .batch.job import DEFAULT_QUALITY
from .config import PRESETS
from .errors import VDCError
from .execution import create_execution_context
from .image_io.export import (
    EXPORT_PRESETS,
    ColorSpace,
    ExportFormat,
    ExportSettings,
    MetadataMode,
    resolve_export_settings,
)
from .ops.conversion import to_pil
from .planning import MAX_STRENGTH, MatchMode, StageMode
from .reporting.batch_report import format_batch_report
from .reporting.video_report import format_video_report
from .selection.evaluation import Outcome
from .serialization.atomic import replace_file, require_writable
from .video import VideoResult

EPILOG = """exit codes: 0 success; 1 error; 2 invalid arguments; 3 nothing was learned, or some
files failed; 130 interrupted"""
ENCODER_HELP = "dinov2-small.safetensors (default: that file in ~/.cache/vdc)"


class ExitCode(IntEnum):
    SUCCESS = 0
    ERROR = 1
    INCOMPLETE = 3
    INTERRUPTED = 130


class ProgressBar:
    """A ProgressCallback that draws on stderr, if that is a terminal."""

    def __init__(self, is_quiet: bool) -> None:
        self._bar = tqdm(leave=False, disable=True if is_quiet else None, unit="")
        self._stage = ""

    def __call__(self, stage: str, done: int, total: int, preview: Tensor | None = None) -> None:
        if stage != self._stage or total != self._bar.total or done < self._bar.n:
            self._stage = stage
            self._bar.set_description(stage, refresh=False)
            self._bar.reset(total)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()


def run_learn(arguments: argparse.Namespace, progress: ProgressBar) -> tuple[str, ExitCode]:
    for path in filter(None, (arguments.output, arguments.report)):
        require_writable(path, arguments.overwrite)
    execution = create_execution_context(arguments.device, arguments.encoder, progress)
    sources = arguments.before, arguments.after, arguments.mask
    result = learn_from_sources(
        *sources, arguments.preset, arguments.seed, execution, arguments.region
    )
    if arguments.report:
        to_pil(result.report).save(buffer := io.BytesIO(), "PNG")
        replace_file(arguments.report, buffer.getvalue())
    if result.evaluation.outcome is Outcome.NOT_LEARNED:
        return f"{result.edit.summary}\nNo edit was saved.", ExitCode.INCOMPLETE
    save_edit(
        result.edit,
        arguments.output,
        overwrite=arguments.overwrite,
        include_example=arguments.include_example,
    )
    return f"{result.edit.summary}\nSaved {arguments.output}", ExitCode.SUCCESS


def run_apply(arguments: argparse.Namespace, progress: ProgressBar) -> tuple[str, ExitCode]:
    names = ("strength", "stages", "match", "reference", "region", "quality", "device", "encoder")
    options = {name: getattr(arguments, name) for name in names}
    overrides = {field.name: getattr(arguments, field.name) for field in fields(ExportSettings)}
    options["export"] = resolve_export_settings(arguments.export, **overrides)
    edit = load_edit(arguments.edit)
    result = apply_edit(edit, arguments.input, arguments.output, progress=progress, **options)
    if isinstance(result, VideoResult):
        return "\n".join(format_video_report(result)), ExitCode.SUCCESS
    assert isinstance(result, BatchResult)
    exit_code = ExitCode.INCOMPLETE if result.failed else ExitCode.SUCCESS
    return "\n".join(format_batch_report(result)), exit_code


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vdc", description=__doc__, epilog=EPILOG)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, run, add_arguments in (
        ("learn", "learn an edit and save it", run_learn, _add_learn_arguments),
        ("apply", "apply a saved edit to image files or a video", run_apply, _add_apply_arguments),
    ):
        command = commands.add_parser(name, help=summary, description=summary, epilog=EPILOG)
        command.set_defaults(run=run)
        add_arguments(command)
        add = command.add_argument
        add("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
        add("--encoder", type=Path, metavar="FILE", help=ENCODER_HELP)
        add("-q", "--quiet", action="store_true", help="show no progress bar")
    return parser


def _add_learn_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", type=Path, metavar="BEFORE", help="an original image, or a directory of them")
    add("after", type=Path, metavar="AFTER", help="its edited copy, or a directory of them")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .safetensors to write")
    add("--mask", type=Path, metavar="FILE", help="white where the before was edited")
    add("--region", type=Path, metavar="FILE", help="white on the part that is edited differently")
    add("--preset", choices=list(PRESETS), default="standard", help="(default: %(default)s)")
    add("--seed", type=int, default=0, help="the same seed learns the same edit (default: 0)")
    add("--report", type=Path, metavar="FILE", help="a PNG that shows what was learned")
    add("--include-example", action="store_true", help="store a thumbnail of the example")
    add("--overwrite", action="store_true", help="replace existing files")


def _add_apply_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("edit", type=Path, metavar="FILE", help="a saved edit")
    add("input", type=Path, metavar="INPUT", help="an image, a video, or a directory of images")
    output_help = "for the results; if it holds other files, a numbered directory is made in it"
    add("-o", "--output", type=Path, required=True, metavar="DIRECTORY", help=output_help)
    add("--strength", type=float, default=1.0, help=f"from 0 to {MAX_STRENGTH:g} (default: 1)")
    stages_help = '"finish alone" applies a steered edit without its diffusion model'
    add("--stages", choices=get_args(StageMode), default="as learned", help=stages_help)
    match_help = "first match each image to the example (default: off)"
    add("--match", choices=get_args(MatchMode), default="off", help=match_help)
    add("--reference", type=Path, metavar="FILE", help="an unedited frame to match each image to")
    add(
        "--quality", type=int, default=DEFAULT_QUALITY, help="of lossy files (default: %(default)s)"
    )
    region_help = "white on the region, in place of the one that the edit would find"
    add("--region", type=Path, metavar="FILE", help=region_help)
    add = parser.add_argument_group(
        "export of images", "Each option overrides --export."
    ).add_argument
    export_help = "web: sRGB JPEG, 2048 px, no location; print: TIFF, no location"
    add("--export", choices=list(EXPORT_PRESETS), default="original", help=export_help)
    add("--format", choices=get_args(ExportFormat))
    edge_help = "reduce the longer side to this; 0 keeps the size"
    add("--long-edge", dest="long_edge_px", type=int, metavar="PIXELS", help=edge_help)
    add("--color-space", choices=get_args(ColorSpace))
    add("--metadata", choices=get_args(MetadataMode))
    add("--name-suffix", metavar="TEXT", help="added to each name, such as _web")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected stream may not be Unicode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with closing(ProgressBar(arguments.quiet)) as progress:
            text, exit_code = arguments.run(arguments, progress)
    except VDCError as error:
        sys.stderr.write(f"vdc: error: {error}\n")
        return ExitCode.ERROR
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    sys.stdout.write(f"{text}\n")
    return int(exit_code)
