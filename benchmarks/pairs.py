"""Reads a directory laid out as EDIT/{example,test}/{before,after}/NAME.png."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from devkit.graph import Node, call_function, spread_list
from devkit.options import parse_existing_path
from devkit.server import Server
from vdc.data.pairing import PairPaths, find_dataset_pairs
from vdc.errors import VDCError


@dataclass(frozen=True)
class EditDataset:
    name: str
    examples: list[PairPaths]
    tests: list[PairPaths]


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=parse_existing_path, help=__doc__)
    parser.add_argument("--edits", nargs="+", help="by default, all of them")


def list_edit_datasets(options: argparse.Namespace) -> list[EditDataset]:
    names = options.edits or sorted(
        path.parent.name for path in options.directory.glob("*/example")
    )
    if not names:
        raise SystemExit(f"{options.directory} holds no EDIT/example directory.")
    try:
        return [
            EditDataset(
                name,
                *(
                    find_dataset_pairs(options.directory / name / split)
                    for split in ("example", "test")
                ),
            )
            for name in names
        ]
    except VDCError as error:
        raise SystemExit(str(error)) from None


def load_image_lists(server: Server, pairs: list[PairPaths]) -> tuple[Node, Node]:
    """Return the befores and the afters as ComfyUI lists."""

    def load_list(files: list[Path]) -> Node:
        items = call_function("devkit.exchange:build_list")
        for file in files:
            items = call_function("devkit.exchange:append_item", items, server.load_image(file))
        return spread_list(items)

    return load_list([pair.before for pair in pairs]), load_list([pair.after for pair in pairs])
