"""Times `apply_edit` on video files, and measures its memory at two lengths."""

import argparse
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from devkit import samples
from devkit.videos import write_video
from vdc import apply_edit, learn_edit, load_edit, save_edit
from vdc.ops.conversion import to_pil

from .meter import measure_usage
from .table import format_table

FRAME_RATE = 24
PAN_RANGE_PX = 64
LOOKS = {"colour": samples.apply_grade, "colour, clarity, vignette": samples.apply_preset}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=("speed", "memory"), default=("speed", "memory"))
    add("--frames", type=int, default=48, help="the length of speed's 1080p videos")
    add("--seconds", type=int, nargs="+", default=(10, 600), help="the lengths of memory's videos")
    add("--height", type=int, default=360, help="of memory's videos, in px")


def run_benchmark(options: argparse.Namespace) -> None:
    cases = {}  # by row name: (look, height, frame count, pixel format)
    if "speed" in options.parts:
        for look in LOOKS:
            for depth, pixel_format in ((8, "yuv420p"), (10, "yuv420p10le")):
                cases[f"{look}; {depth} bits"] = look, 1080, options.frames, pixel_format
    if "memory" in options.parts:
        for seconds in options.seconds:
            cases[f"colour; {seconds} s"] = (
                "colour",
                options.height,
                seconds * FRAME_RATE,
                "yuv420p",
            )
    before, rows = samples.load_photo("astronaut", 256, 384), {}
    with TemporaryDirectory() as name:
        for case, (look, height, frame_count, pixel_format) in cases.items():
            if not (edit_path := Path(name, f"{look}.safetensors")).exists():
                save_edit(learn_edit(before, LOOKS[look](before)), edit_path)
            frames = _iterate_frames(height, frame_count)
            path = write_video(Path(name, "source.mp4"), frames, pixel_format=pixel_format)
            # A new process, so that no earlier case's freed memory hides this one's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                row = executor.submit(measure_video, edit_path, path, frame_count).result()
            rows[case] = {"height": str(height), "frames": str(frame_count)} | row
    print(format_table("video", rows))


def measure_video(edit_path: Path, path: Path, frame_count: int) -> dict[str, str]:
    edit, start_time = load_edit(edit_path), time.process_time()
    with measure_usage(multiprocessing.current_process().pid) as usage:
        apply_edit(edit, path, path.parent / "results")
    return {
        "frames/s": f"{frame_count / usage.seconds:.1f}",
        "CPU s/frame": f"{(time.process_time() - start_time) / frame_count:.3f}",
        "MiB added": f"{(usage.peak_bytes - usage.start_bytes) / 2**20:.0f}",
    }


def _iterate_frames(height: int, frame_count: int) -> Iterator[np.ndarray]:
    width = height * 16 // 9
    photo = np.array(to_pil(samples.load_photo("coffee", height, width + PAN_RANGE_PX)))
    for index in range(frame_count):
        left = abs(index % (2 * PAN_RANGE_PX) - PAN_RANGE_PX)
        yield np.ascontiguousarray(photo[:, left : left + width])
