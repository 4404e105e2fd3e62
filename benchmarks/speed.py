"""Times learning and applying in a ComfyUI server, each against a reference in the same run."""

import argparse
from collections.abc import Callable

import psutil
import torch
import torch.nn.functional as F

from devkit import paths, samples
from devkit.graph import Models, Node, call_function, create_node
from devkit.options import add_server_options, open_server
from devkit.server import Server
from vdc.steering.inversion import DEFAULT_ITERATIONS

from . import accelerator, looks
from .meter import read_clock, time_workflow
from .table import Rows, format_table

HAS_GPU = torch.cuda.is_available()


def add_options(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--files", type=int, default=200, help="the file count of folder")
    parser.add_argument("--megapixels", type=float, default=24, help="the image size of device")
    parser.add_argument(
        "--side", type=int, default=512 if HAS_GPU else 256, help="of full-size, in px"
    )
    parser.add_argument(
        "--share",
        type=float,
        default=1.0 if HAS_GPU else 0.125,
        help="the fraction of standard's iterations that full-size runs; the rest is projected",
    )


def run_benchmark(options: argparse.Namespace) -> None:
    start_time = read_clock()
    with open_server(options) as (server, models):
        options.startup_seconds = read_clock() - start_time
        for name in options.parts:
            print(format_table(name, PARTS[name](server, models, options)), end="\n\n", flush=True)


def _upload_pair(
    server: Server, edit: str, name: str, height: int, width: int
) -> tuple[Node, Node]:
    before, after = samples.create_pair(edit, name, height, width)
    return server.upload_value(before.movedim(1, -1)), server.upload_value(after.movedim(1, -1))


def _save_and_load(server: Server, condition: Node) -> Node:
    (saved,) = server.run_nodes(
        create_node("VDCSaveCondition", condition=condition, filename_prefix="speed")
    )
    return create_node("VDCLoadCondition", condition_name=saved["text"][0])


def _time_startup(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """ComfyUI logs import times to 0.1 s only, so the import is repeated and timed."""
    (seconds,) = server.fetch_values(call_function("benchmarks.speed:time_import"))
    fraction = f"{seconds / options.startup_seconds:.1%}"
    return {"import the pack": {"seconds": f"{seconds:.3f}", "of ComfyUI's start-up": fraction}}


def time_import() -> float:
    """Import the pack under a new name, and return the seconds. Its libraries stay loaded."""
    import importlib.util
    import sys

    spec = importlib.util.spec_from_file_location("pack_again", paths.PACK / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    start_time = read_clock()
    spec.loader.exec_module(module)
    return read_clock() - start_time


def _time_full_size(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """Uses random weights, unless --checkpoint names a model of SD 1.5's architecture."""
    model = (
        Models.from_random_weights("full sd1").model
        if options.checkpoint == paths.STARTER
        else models.model
    )
    sizes = {"side_px": options.side, "work_fraction": options.share}
    rows: Rows = server.fetch_values(
        call_function("benchmarks.full_size:compare_with_baseline", model, models.vae, **sizes)
    )[0]
    return rows


def _count_operators(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """Uses SD 1.5's layers at a tenth of their width, which does not affect the count."""
    narrow = Models.from_random_weights("narrow sd1")
    (calls,) = server.fetch_values(
        call_function("benchmarks.operators:count_operator_calls", narrow.model, models.vae)
    )
    return {"learn, standard": {"operator calls": f"{calls:,}"}}


def _time_draft(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    before, after = _upload_pair(server, "rain", "chelsea", 256, 256)
    round_trip = looks.time_vae_round_trip(server, models)
    seconds = time_workflow(server, models.learn_edit(before, after)).seconds
    return {
        "learn": {"seconds": f"{seconds:.0f}", "VAE round trips": f"{seconds / round_trip:.1f}"}
    }


def _time_correction(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    pair = _upload_pair(server, "rain", "coffee", 128, 128)
    condition = _save_and_load(
        server, models.learn_edit(*pair, "standard", iterations=1, finish=False)
    )
    (source,) = server.fetch_values(models.encode_image(pair[0]))
    latent = server.upload_value({"samples": source})
    methods = {
        "plain inversion": models.invert_latent(condition, latent, 0),
        "Algorithm 2": models.invert_latent(condition, latent, 20, method="gradient (paper)"),
        "fixed point": models.invert_latent(condition, latent, DEFAULT_ITERATIONS["fixed point"]),
    }
    rows = {}
    for name, inverted in methods.items():
        seconds = time_workflow(server, inverted).seconds
        (reconstruction,) = server.fetch_values(models.sample_latent(condition, inverted, 0.0))
        error = F.mse_loss(reconstruction, source).item()
        rows[name] = {"seconds": f"{seconds:.2f}", "MSE": f"{error:.1e}"}
    return rows


def _time_scaling(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    pair = _upload_pair(server, "noise", "astronaut", 128, 128)
    condition, rows = (
        _save_and_load(server, models.learn_edit(*pair, iterations=1, finish=False)),
        {},
    )
    cases = {
        "steering, pixels": ("steering alone", (1, 128, 752), (1, 128, 7520)),
        "steering, images": ("steering alone", (1, 192, 192), (10, 192, 192)),
    }
    for name, (stages, *sizes) in cases.items():
        measurements = []
        for count, height, width in ((1, 64, 64), *sizes):  # the first only warms up
            images = (
                samples.load_photo("coffee", height, width).movedim(1, -1).repeat(count, 1, 1, 1)
            )
            measurement = time_workflow(
                server, models.apply_edit(condition, server.upload_value(images), stages=stages)
            )
            measurement.peak_bytes -= (
                measurement.start_bytes + 2 * images.nbytes
            )  # the input and the result
            measurements.append(measurement)
        _, small, large = measurements
        rows[name] = {
            "seconds": f"{small.seconds:.1f}, {large.seconds:.1f}",
            "ratio": f"{large.seconds / small.seconds:.1f}",
            "working MiB": ", ".join(f"{max(r.peak_bytes, 0) / 2**20:.0f}" for r in (small, large)),
        }
    return rows


def _measure_repeated_runs(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """Sample the server's RAM over 50 runs that learn, save and apply on a small random model."""
    small, pair = Models.from_random_weights("sd1"), _upload_pair(server, "noise", "coffee", 64, 64)
    resident_sizes = {}
    for seed in range(1, 51):
        learned = small.learn_edit(
            *pair, seed=seed, iterations=1, augmentation="none", finish_steps=1
        )
        save = create_node("VDCSaveCondition", condition=learned, filename_prefix="repeat")
        server.run_nodes(save, small.apply_edit(learned, pair[0], stages="steering alone"))
        if seed % 10 == 0:
            resident_sizes[f"run {seed}"] = (
                f"{psutil.Process(server.process.pid).memory_info().rss >> 20}"
            )
    return {"resident MiB": resident_sizes}


PARTS: dict[str, Callable[[Server, Models, argparse.Namespace], Rows]] = {
    "start-up": _time_startup,
    "correction": _time_correction,
    "scaling": _time_scaling,
    "looks": looks.benchmark_looks,
    "enlarged": looks.benchmark_scale_invariance,
    "detail": looks.benchmark_detail,
    "folder": looks.benchmark_directory,
    "device": accelerator.time_pixel_stages,
    "repeat": _measure_repeated_runs,
    "draft": _time_draft,
    "operators": _count_operators,
    "full-size": _time_full_size,
}
