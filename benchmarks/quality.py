"""Learns each edit of a directory through the real nodes, and scores it on the test pairs."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from devkit import paths
from devkit.graph import Models, create_node
from devkit.options import add_server_options, open_server
from devkit.server import Server
from devkit.sheet import write_sheet
from vdc.config import PRESETS
from vdc.ops.filters import gaussian_blur
from vdc.ops.metrics import compute_psnr

from . import perceptual
from .meter import read_clock
from .pairs import EditDataset, add_dataset_options, list_edit_datasets, load_image_lists
from .table import format_table

Columns = dict[str, list[Tensor]]  # for each column of the table, an image per test pair
Scores = dict[str, tuple[float, float]]
INPUT, RESULT, REFERENCE = "input unchanged", "result", "reference"
GRAIN_BLUR_SIGMA_PX = 2.0
GRAIN_BAND_SIGMA_PX = 1.5  # the sigma below which detail counts as grain


def add_options(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add_server_options(parser)
    add = parser.add_argument
    add("--preset", choices=list(PRESETS), default="standard")
    add("--shots", type=int, default=1, help="how many example pairs to learn from")
    add("--first", type=int, default=0, help="the index of the first of them")
    add("--steering", action="store_true", help="connect the model; slow")
    add("--grainy", nargs="+", default=[], help="edits to score under a blur, with grain apart")
    add("--no-lpips", action="store_true", help="quicker")
    add("--out", type=Path, default=paths.PACK / "out" / "quality")


def run_benchmark(options: argparse.Namespace) -> None:
    rows, scores, sheet = {}, [], []
    with open_server(options) as (server, models):
        for edit in list_edit_datasets(options):
            columns, extra_cells = _learn_and_apply(
                server, models if options.steering else Models(), edit, options
            )
            sheet.append({f"{edit.name}: {n}": x[0].movedim(1, -1) for n, x in columns.items()})
            write_sheet(sheet, options.out / "sheet.png", 384)
            if edit.name in options.grainy:
                extra_cells["grain / true grain"] = f"{_compute_grain_ratio(columns):.2f}"
                columns = {
                    n: [gaussian_blur(x, GRAIN_BLUR_SIGMA_PX) for x in each]
                    for n, each in columns.items()
                }
            references = columns.pop(REFERENCE)
            scores.append(
                {n: score_results(x, references, not options.no_lpips) for n, x in columns.items()}
            )
            triples = zip(columns[INPUT], columns[RESULT], references, strict=True)
            extra_cells["least gain"] = (
                f"{min(compute_psnr(y, z) - compute_psnr(x, z) for x, y, z in triples):+.1f}"
            )
            rows[edit.name] = format_score_cells(scores[-1]) | extra_cells
            print(edit.name, rows[edit.name], flush=True)
    rows["mean"] = format_score_cells(
        {name: _average_scores([each[name] for each in scores]) for name in scores[0]}
    )
    model = options.checkpoint.name if options.steering else "No model"
    title = f"{model}, {options.preset}, {options.shots}-shot: PSNR in dB / LPIPS"
    text = f"{title}\n\n{format_table('edit', rows)}\n"
    (options.out / "table.md").write_text(text, "utf-8")
    print(f"\n{text}\nWrote table.md and sheet.png to {options.out}")


def _learn_and_apply(
    server: Server, models: Models, edit: EditDataset, options: argparse.Namespace
) -> tuple[Columns, dict[str, str]]:
    example = load_image_lists(server, edit.examples[options.first :][: options.shots])
    learn_node, start_time = models.learn_edit(*example, options.preset), read_clock()
    save = create_node("VDCSaveCondition", condition=learn_node, filename_prefix=edit.name)
    saved, summary = server.run_nodes(save, learn_node)
    evaluation = summary["text"][0].splitlines()[0].partition(":")[0].rstrip(".")
    extra_cells = {"verdict": evaluation.lower(), "seconds": f"{read_clock() - start_time:.1f}"}
    condition = create_node("VDCLoadCondition", condition_name=saved["text"][0])
    before, after = load_image_lists(server, edit.tests)
    outputs = {INPUT: before, RESULT: models.apply_edit(condition, before), REFERENCE: after}
    if options.steering:
        outputs |= {
            "VAE's copy of the input": models.decode_latent(models.encode_image(before)),
            "steering alone": models.apply_edit(condition, before, stages="steering alone"),
            "finish alone": models.apply_edit(condition, before, stages="finish alone"),
        }
    fetched = zip(outputs, server.fetch_lists(*outputs.values()), strict=True)
    return {
        name: [quantize_image(image) for image in images] for name, images in fetched
    }, extra_cells


def quantize_image(image: Tensor) -> Tensor:
    return image.clamp(0, 1).mul(255).round().div(255).movedim(-1, 1)


def _crop_to_match(image: Tensor, other: Tensor) -> Tensor:
    """The stock VAE Encode center-crops an image to a multiple of 8."""
    height, width = other.shape[2:]
    top, left = (image.shape[2] - height) // 2, (image.shape[3] - width) // 2
    return image[..., top : top + height, left : left + width]


def score_results(
    columns: list[Tensor], references: list[Tensor], lpips: bool = True
) -> tuple[float, float]:
    pairs = [
        (x, _crop_to_match(reference, x)) for x, reference in zip(columns, references, strict=True)
    ]
    return _average_scores(
        [(compute_psnr(*pair), perceptual.compute_lpips(*pair) if lpips else 0) for pair in pairs]
    )


def _compute_grain_ratio(columns: Columns) -> float:
    """Return the results' high-frequency RMS over the references', where the input is flat."""
    ratios = []
    for images in zip(*(columns[name] for name in (INPUT, RESULT, REFERENCE)), strict=True):
        input_energy, result_energy, reference_energy = (
            (x - gaussian_blur(x, GRAIN_BAND_SIGMA_PX)).square().mean(1, True) for x in images
        )
        is_flat = (
            local_energy := gaussian_blur(input_energy, 2 * GRAIN_BAND_SIGMA_PX)
        ) < torch.quantile(local_energy, 0.2)
        ratios.append(
            float((result_energy[is_flat].mean() / reference_energy[is_flat].mean()).sqrt())
        )
    return fmean(ratios)


def _average_scores(scores: list[tuple[float, float]]) -> tuple[float, float]:
    return fmean(psnr for psnr, _ in scores), fmean(lpips for _, lpips in scores)


def format_score_cells(scores: Scores) -> dict[str, str]:
    return {
        name: f"{x:.2f}" + f" / {lpips:.3f}" * bool(lpips) for name, (x, lpips) in scores.items()
    }
