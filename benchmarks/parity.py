"""Compares each preset's steering alone, as decoded images, with a VAE round trip of the input."""

import argparse
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from devkit import paths
from devkit.graph import Models, call_function
from devkit.options import add_server_options, open_server
from devkit.server import Server
from devkit.sheet import write_sheet
from vdc.config import PRESETS

from . import perceptual
from .pairs import EditDataset, add_dataset_options, list_edit_datasets, load_image_lists
from .quality import INPUT, REFERENCE, Scores, format_score_cells, quantize_image, score_results
from .scaled import scale_preset
from .table import format_table

VAE_ROUND_TRIP = "VAE round trip"


def add_options(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add_server_options(parser)
    add_size_options(parser)
    parser.add_argument("--out", type=Path, default=paths.PACK / "out" / "parity")


def add_size_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--presets", nargs="+", choices=list(PRESETS), default=["standard", "paper"])
    add("--side", type=int, help="the tile side in px; by default, the preset's")
    add("--share", type=float, default=1.0, help="the fraction of the iterations to run")


def _load_lpips() -> bool:
    """Return whether LPIPS is available. Its weights are downloaded on first use."""
    try:
        perceptual.compute_lpips(*torch.zeros(2, 1, 3, 32, 32))
    except OSError as error:
        print(f"Scoring PSNR only, since LPIPS's weights could not be loaded: {error}")
        return False
    return True


def remove_contexts(edit: Any) -> Any:
    """Return `edit` with only its mean shift, which is independent of the diffusion model."""
    stage = copy(edit.stages[0])
    stage.steering = replace(stage.steering, scale=1.0)
    return replace(edit, stages=(stage,))


def score_presets(
    server: Server, models: Models, edits: list[EditDataset], options: argparse.Namespace
) -> dict[str, Scores]:
    """Return the scores by edit and column, and write sheet.png."""
    scores, sheet, has_lpips = {}, [], _load_lpips()
    for edit in edits:
        before, after = load_image_lists(server, edit.examples[:1])
        source, reference = load_image_lists(server, edit.tests)
        columns = {INPUT: source, VAE_ROUND_TRIP: models.decode_latent(models.encode_image(source))}
        for preset in options.presets:
            overrides = scale_preset(preset, options.side, options.share)
            learned = models.learn_edit(
                before, after, preset, config=server.upload_value(overrides | {"finish": False})
            )
            if PRESETS[preset].uses_mean_shift:
                shift = call_function("benchmarks.parity:remove_contexts", learned)
                columns[f"{preset}'s shift alone"] = models.apply_edit(shift, source)
            columns[preset] = models.apply_edit(learned, source)
        *results, references = (
            [quantize_image(x) for x in each]
            for each in server.fetch_lists(*columns.values(), reference)
        )
        images = dict(zip(columns, results, strict=True))
        scores[edit.name] = {
            name: score_results(each, references, has_lpips) for name, each in images.items()
        }
        print(edit.name, format_score_cells(scores[edit.name]), flush=True)
        sheet_row = images | {REFERENCE: references}
        sheet.append({f"{edit.name}: {name}": x[0].movedim(1, -1) for name, x in sheet_row.items()})
        write_sheet(sheet, options.out / "sheet.png")
    return scores


def format_scores(scores: dict[str, Scores], options: argparse.Namespace) -> str:
    rows = {name: format_score_cells(each) for name, each in scores.items()}
    size = f"tiles of {options.side} px" if options.side else "full size"
    work = f"{100 * options.share:g}% of the iterations"
    title = f"{options.checkpoint.name}, steering alone, {size}, {work}"
    has_lpips = any(lpips for each in scores.values() for _, lpips in each.values())
    return f"{title}: PSNR in dB{' / LPIPS' * has_lpips}\n\n{format_table('edit', rows)}"


def run_benchmark(options: argparse.Namespace) -> None:
    with open_server(options) as (server, models):
        scores = score_presets(server, models, list_edit_datasets(options), options)
    print(f"\n{format_scores(scores, options)}\n\nWrote {options.out / 'sheet.png'}")
