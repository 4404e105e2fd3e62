"""Learning from directories: PSNR and time by the number of pairs, and simulated faults."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean

from torch import Tensor

from vdc import apply_edit, learn_edit
from vdc.data.pairing import PairPaths
from vdc.image_io import read_pixels
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.geometry import downsample_image
from vdc.ops.metrics import compute_psnr
from vdc.seeding import fork_rng

from .faults import simulate_faded_print, simulate_negative
from .matching import compute_delta_e
from .pairs import EditDataset, add_dataset_options, list_edit_datasets
from .table import Rows, format_table

FAULTS = {"negatives": simulate_negative, "faded prints": simulate_faded_print}
FAULT_PAIR_COUNT, FAULT_SIDE_PX = 5, 192
AUTO_LEVELS_CLIP = 0.005  # of the pixels, at each end


def add_options(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add = parser.add_argument
    add("--counts", type=int, nargs="+", default=[1, 4, 16, 64, 256], help="of example pairs")
    add("--faults", action="store_true", help="instead, spoil the afters and learn to restore them")


def run_benchmark(options: argparse.Namespace) -> None:
    datasets = list_edit_datasets(options)
    if options.faults:
        print(format_table("Mean ΔE", _score_faults(datasets)))
        return
    rows: Rows = {dataset.name: {} for dataset in datasets}
    for dataset in datasets:
        for count in sorted({min(count, len(dataset.examples)) for count in options.counts}):
            rows[dataset.name][str(count)] = _score_pairs(dataset.examples[:count], dataset.tests)
    print(format_table("dB, CPU time", rows))


def _score_pairs(examples: list[PairPaths], tests: list[PairPaths]) -> str:
    with tempfile.TemporaryDirectory() as name:
        for side in ("before", "after"):
            Path(name, side).mkdir()
            for pair in examples:
                shutil.copy(getattr(pair, side), Path(name, side))
        start = time.process_time()
        edit = learn_edit(Path(name, "before"), Path(name, "after"), device="cpu")
        duration = time.process_time() - start
    psnrs = []
    for pair in tests:
        result = apply_edit(edit, read_pixels(pair.before))
        assert isinstance(result, Tensor)
        psnrs.append(compute_psnr(result, read_pixels(pair.after)))
    return f"{fmean(psnrs):.1f}, {duration:.1f} s"


def _score_faults(datasets: list[EditDataset]) -> Rows:
    paths = [pair.after for each in datasets for pair in (*each.examples, *each.tests)]
    afters = [downsample_image(read_pixels(path)[:, :3], FAULT_SIDE_PX) for path in paths]
    rows: Rows = {}
    for name, simulate_fault in FAULTS.items():
        with fork_rng(0):
            befores = [from_pil(to_pil(simulate_fault(after))) for after in afters]
        edit = learn_edit(befores[:FAULT_PAIR_COUNT], afters[:FAULT_PAIR_COUNT], device="cpu")
        errors: dict[str, list[float]] = {"Auto levels": [], "Learned": []}
        for before, after in list(zip(befores, afters, strict=True))[FAULT_PAIR_COUNT:]:
            result = apply_edit(edit, before)
            assert isinstance(result, Tensor)
            positive = 1 - before if simulate_fault is simulate_negative else before
            errors["Auto levels"].append(compute_delta_e(_stretch_levels(positive), after))
            errors["Learned"].append(compute_delta_e(result, after))
        rows[name] = {method: f"{fmean(values):.1f}" for method, values in errors.items()}
        rows[name]["Stages"] = ", ".join(stage.kind for stage in edit.stages)
    return rows


def _stretch_levels(image: Tensor) -> Tensor:
    black, white = (
        image.flatten(2).quantile(fraction, 2)[..., None, None]
        for fraction in (AUTO_LEVELS_CLIP, 1 - AUTO_LEVELS_CLIP)
    )
    return ((image - black) / (white - black)).clamp(0, 1)
