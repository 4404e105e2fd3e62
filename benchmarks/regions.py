"""Times learning and applying a region edit, against a look in the same run."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from devkit import paths, samples
from vdc import apply_edit, learn_edit
from vdc.image_io import read_pixels
from vdc.models.encoder import EncoderProvider
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.geometry import resize_image
from vdc.stages.region.classifier import compute_features

LARGE_SIZE = (4000, 6000)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=1)


def _measure_cpu_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def run_benchmark(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    before, sunset, query = (
        read_pixels(paths.PACK / "web" / "samples" / f"{name}.png")
        for name in ("mountain-before", "mountain-sunset", "autumn-before")
    )
    _, encoder_s = _measure_cpu_seconds(lambda: compute_features(EncoderProvider(paths.VIT), query))
    large, seconds = resize_image(query, *LARGE_SIZE), []
    for after in (from_pil(to_pil(samples.apply_preset(before))), sunset):
        edit, learn_s = _measure_cpu_seconds(partial(learn_edit, before, after, encoder=paths.VIT))
        _, apply_s = _measure_cpu_seconds(partial(apply_edit, edit, large, encoder=paths.VIT))
        seconds.append((learn_s, apply_s))
        print(f"{edit.stages[0].kind}: learn {learn_s:.1f} s, apply to 24 MP {apply_s:.1f} s")
    (look_learn_s, look_apply_s), (learn_s, apply_s) = seconds
    print(f"Learning: {learn_s / look_learn_s:.2f} times the look")
    ratio = (apply_s - encoder_s) / look_apply_s
    print(f"Applying: the encoder ({encoder_s:.1f} s), plus {ratio:.2f} times the look")
