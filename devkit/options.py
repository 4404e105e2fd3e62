"""Command-line options that the demo and the benchmarks share."""

import argparse
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import paths
from .graph import Models
from .server import Server, WorkflowError, start_server


def parse_existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=parse_existing_path, default=paths.STARTER)
    parser.add_argument("--vae", type=parse_existing_path, help="by default, the checkpoint's own")
    parser.add_argument("--flags", default="", help="for ComfyUI, as in --flags=--lowvram")


@contextmanager
def open_server(options: argparse.Namespace, *files: Path) -> Iterator[tuple[Server, Models]]:
    directories = [file.parent for file in (options.checkpoint, options.vae, *files) if file]
    try:
        with start_server(shlex.split(options.flags), directories) as server:
            yield server, Models.from_checkpoint(options.checkpoint, options.vae)
    except WorkflowError as error:
        raise SystemExit(str(error)) from None
