"""Scores prompt models on generated edits of photos that are not in the training set."""

import argparse
import random
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from statistics import fmean

import skimage.data
import torch
from PIL import Image
from torch import Tensor

from devkit import incontext, paths
from devkit.graph import Models
from devkit.options import add_server_options, open_server, parse_existing_path
from devkit.server import Server
from devkit.sheet import write_sheet
from starter.edits import sample_edit
from starter.photos import sample_crop
from vdc.incontext.color_transfer import fit_color_transform
from vdc.ops.metrics import compute_psnr

from . import features
from .table import format_table

PHOTO_NAMES = ("coffee", "chelsea")
SHEET_CASE_COUNT = 8
SEED_COUNT, SEEDED_CASE_COUNT = 6, 4
type Results = dict[str, list[Tensor]]  # by table row: a (1, 3, height, width) image for each case


@dataclass(frozen=True)
class Case:
    befores: Tensor  # (3, 3, CELL_PX, CELL_PX), as is `afters`
    afters: Tensor
    query: Tensor
    target: Tensor
    mask: Tensor | None
    is_spatial: bool  # no color transform equals the edit


def add_options(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser)
    parser.add_argument("--model", type=parse_existing_path, default=paths.STARTER_PROMPT)
    parser.add_argument(
        "--ablations", type=parse_existing_path, nargs="*", default=[], help="more models"
    )
    parser.add_argument("--cases", type=int, default=32)
    parser.add_argument("--seed", default="test", help="any text; it seeds the edits and crops")
    parser.add_argument("--out", type=Path, default=paths.PACK / "out" / "context")


def sample_case(seed: str) -> Case:
    """The examples and the query are crops of different photos."""
    rng = random.Random(seed)
    edit = sample_edit(rng)
    example_photo, query_photo = (
        Image.fromarray(getattr(skimage.data, name)()) for name in rng.sample(PHOTO_NAMES, 2)
    )
    photos = [*[example_photo] * 3, query_photo]
    pairs = [edit.create_pair(sample_crop(rng, photo, 0.5, incontext.CELL_PX)) for photo in photos]
    befores, afters = map(torch.cat, zip(*pairs, strict=True))
    return Case(befores[:3], afters[:3], befores[3:], afters[3:], edit.mask, edit.is_spatial)


@dataclass(frozen=True)
class _Editor:
    server: Server
    models: Models
    model_path: Path
    cfg: float | None = None
    seed: int = 0

    def edit_query(
        self, befores: Tensor, afters: Tensor, query: Tensor, mask: Tensor | None
    ) -> Tensor:
        before_node, after_node, query_node = map(
            self.server.upload_image, (befores, afters, query)
        )
        grid = incontext.create_grid(before_node, after_node, query_node)
        model = incontext.load_prompt_model(self.model_path)
        regions = {} if mask is None else {"regions": self.server.upload_value(mask[0])}
        result = incontext.complete_grid(self.models, model, grid, self.cfg, self.seed, **regions)
        return torch.movedim(self.server.fetch_values(result)[0], -1, 1)

    def edit_cases(
        self, cases: list[Case], examples: list[Case], example_count: int = 1
    ) -> list[Tensor]:
        """Edit the query of each of `cases` with the pairs of its counterpart in `examples`."""
        return [
            self.edit_query(
                example.befores[:example_count],
                example.afters[:example_count],
                case.query,
                example.mask,
            )
            for case, example in zip(cases, examples, strict=True)
        ]

    def measure_seed_deviation(self, cases: list[Case]) -> float:
        """Return the standard deviation of a result's mean color over seeds, in 8-bit levels."""
        runs = (replace(self, seed=seed).edit_cases(cases, cases) for seed in range(SEED_COUNT))
        return 255 * float(torch.stack([torch.cat(run).mean((2, 3)) for run in runs]).std(0).mean())

    def measure_fidelities(self, cases: list[Case], results: list[Tensor]) -> dict[str, str]:
        """Return ImageBrush's equations 8 and 9, as table cells."""
        reapplied, inverted = [], []
        for case, result in zip(cases, results, strict=True):
            before, after = case.befores[:1], case.afters[:1]
            reapplied.append(self.edit_query(case.query, result, before, case.mask))
            inverted.append(self.edit_query(after, before, result, case.mask))
        prompt_error = features.compute_feature_distance(reapplied, [c.afters[:1] for c in cases])
        image_error = features.compute_feature_distance(inverted, [c.query for c in cases])
        return {"prompt fidelity": f"{prompt_error:.2f}", "image fidelity": f"{image_error:.2f}"}


def _transfer_colors(server: Server, models: Models, case: Case) -> Tensor:
    """Return the VAE round trip of the color-transformed query: the model-free baseline."""
    query = fit_color_transform(case.befores[:1], case.afters[:1], lambda: None)(case.query)
    (round_trip,) = server.fetch_values(
        models.decode_latent(models.encode_image(server.upload_image(query)))
    )
    return torch.movedim(round_trip, -1, 1)


def run_benchmark(options: argparse.Namespace) -> None:
    cases = [sample_case(f"{options.seed} {index}") for index in range(options.cases)]
    results: Results = {"query returned": [case.query for case in cases]}
    extra_cells = {}
    with open_server(options, options.model, *options.ablations) as (server, models):
        results["color transfer alone"] = [_transfer_colors(server, models, c) for c in cases]
        editor = _Editor(server, models, options.model)
        results["wrong example"] = editor.edit_cases(cases, cases[1:] + cases[:1])
        results["three examples"] = editor.edit_cases(cases, cases, 3)
        results["cfg 7.5"] = replace(editor, cfg=7.5).edit_cases(cases, cases)
        for path in (options.model, *options.ablations):
            name = "right example" if path == options.model else path.stem
            editor = _Editor(server, models, path)
            results[name] = editor.edit_cases(cases, cases)
            deviation = editor.measure_seed_deviation(cases[:SEEDED_CASE_COUNT])
            extra_cells[name] = editor.measure_fidelities(cases, results[name])
            extra_cells[name]["color deviation"] = f"{deviation:.1f}"
    rows = {
        name: score_results(cases, images) | extra_cells.get(name, {})
        for name, images in results.items()
    }
    write_case_sheet(cases, results, sheet_path := options.out / "sheet.png")
    print(f"{format_table(options.model.name, rows)}\n\nWrote {sheet_path}")


def score_results(cases: list[Case], results: list[Tensor]) -> dict[str, str]:
    """Return table cells. PSNR is the mean in dB, over all cases and over each class of edit."""
    scores = [
        (
            compute_psnr(result, case.target),
            features.compute_direction_similarity(
                case.befores[:1], case.afters[:1], case.query, result
            ),
            features.compute_image_similarity(case.query, result),
        )
        for case, result in zip(cases, results, strict=True)
    ]
    psnrs, direction_similarities, image_similarities = zip(*scores, strict=True)
    cells = {"PSNR": f"{fmean(psnrs):.2f}"}
    for name, is_spatial in (("spatial", True), ("color", False)):
        if subset := list(compress(psnrs, (case.is_spatial == is_spatial for case in cases))):
            cells[f"{len(subset)} {name} edits"] = f"{fmean(subset):.2f}"
    return cells | {
        "direction similarity": f"{fmean(direction_similarities):.3f}",
        "image similarity": f"{fmean(image_similarities):.3f}",
    }


def write_case_sheet(cases: list[Case], results: Results, path: Path) -> None:
    rows = []
    for index, case in enumerate(cases[:SHEET_CASE_COUNT]):
        images = {"before": case.befores, "after": case.afters, "query": case.query}
        images["target"] = case.target
        for name in ("color transfer alone", "right example", "wrong example"):
            images[name] = results[name][index]
        rows.append({name: image.movedim(1, -1) for name, image in images.items()})
    write_sheet(rows, path, incontext.CELL_PX)
