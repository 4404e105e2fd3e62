"""Scores `match` on reframed frames with exposure and tint faults, on other scenes and on a pan.

One learned grade is applied with each scene as its example. A result is compared with that of the
correct frame. By default the scenes are scikit-image's photos and its stereo pair.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import skimage.color
import skimage.data
import torch
from PIL import Image
from torch import Tensor

from devkit import paths, samples
from devkit.options import parse_existing_path
from devkit.sheet import write_sheet
from vdc import learn_edit
from vdc.apply import apply_to_batch
from vdc.data.pair import SubsampledPair
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.image_io import read_pixels
from vdc.models.encoder import EncoderProvider
from vdc.ops.conversion import from_pil
from vdc.ops.geometry import downsample_image
from vdc.ops.metrics import compute_psnr
from vdc.planning import ApplyOptions
from vdc.stages.normalization import MIDTONE_AMOUNTS, build_identity_normalization
from vdc.statistics import TrainingStatistics

from .table import Rows, format_table

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
SIDE_PX = 384
EXPOSURE_STOPS = (-1.5, -0.75, 0.75, 1.5)
MAX_TINT_STOPS = 0.4  # of red and of blue, independently
CROP_FRACTIONS = (0.55, 0.9)  # of each side
OTHER_SCENE_COUNT = 3
PAN_FRAME_COUNT, PAN_STEP_PX, PAN_NOISE = 5, 3, 0.01
MATCH = ApplyOptions(match="exposure and white balance")
ENCODER = EncoderProvider(paths.VIT)

type Method = Callable[[Tensor], Tensor]


class Scene(NamedTuple):
    example: Tensor
    view: Tensor  # the example itself, or a second photograph at the same exposure


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--photos", type=parse_existing_path, nargs="+", default=[], help="more correct photos")
    views_help = "two views of one scene at the same exposure"
    add("--views", type=parse_existing_path, nargs=2, action="append", default=[], help=views_help)
    add("--out", type=Path, default=paths.PACK / "out" / "matching")


def load_scenes(options: argparse.Namespace) -> list[Scene]:
    photos = [from_pil(Image.fromarray(getattr(skimage.data, name)())) for name in PHOTOS]
    photos += map(read_pixels, options.photos)
    views = [[from_pil(Image.fromarray(x)) for x in skimage.data.stereo_motorcycle()[:2]]]
    views += [list(map(read_pixels, files)) for files in options.views]
    smalls = [downsample_image(photo[:, :3], SIDE_PX) for photo in photos]
    return [Scene(small, small) for small in smalls] + [
        Scene(*(downsample_image(x[:, :3], SIDE_PX) for x in pair)) for pair in views
    ]


def build_methods(grade: Edit, example: Tensor) -> dict[str, Method]:
    def bind(edit: Edit, options: ApplyOptions, execution: ExecutionContext) -> Method:
        return lambda image: apply_to_batch(edit, image, None, options, execution)

    pairs = [SubsampledPair(example, example, torch.ones_like(example[:, :1]), example)]
    identity = build_identity_normalization(pairs)
    statistics = TrainingStatistics.from_pairs(pairs, identity, SIDE_PX)
    edit = replace(grade, statistics=statistics.with_match_target(pairs, [], ENCODER))
    normalization = identity.with_amounts(exposure=MIDTONE_AMOUNTS, balance=MIDTONE_AMOUNTS)
    normalized_edit = replace(edit, stages=(normalization, *edit.stages))
    return {
        "match off": bind(edit, ApplyOptions(), ExecutionContext()),
        "whole-image statistics": bind(normalized_edit, ApplyOptions(), ExecutionContext()),
        "match, no encoder": bind(edit, MATCH, ExecutionContext()),
        "match": bind(edit, MATCH, ExecutionContext(encoder=ENCODER)),
    }


def crop_randomly(image: Tensor, generator: random.Random) -> Tensor:
    height, width = (round(side * generator.uniform(*CROP_FRACTIONS)) for side in image.shape[2:])
    top = generator.randint(0, image.shape[2] - height)
    left = generator.randint(0, image.shape[3] - width)
    return image[..., top : top + height, left : left + width]


def compute_delta_e(image: Tensor, reference: Tensor) -> float:
    """Return the mean CIEDE2000 difference."""
    labs = (skimage.color.rgb2lab(x[0].movedim(0, -1).numpy()) for x in (image, reference))
    return float(skimage.color.deltaE_ciede2000(*labs).mean())


def measure_flicker(method: Method, image: Tensor) -> float:
    """Return the largest change, in levels of 255, of a fixed area's mean between pan frames."""
    margin, means = PAN_FRAME_COUNT * PAN_STEP_PX, []
    for left in range(0, margin, PAN_STEP_PX):
        frame = image[..., left : left - margin]
        result = method((frame + PAN_NOISE * torch.randn_like(frame)).clamp(0, 1))
        means.append(result[..., margin - left : -left - 1].mean((0, 2, 3)))
    return 255 * float(torch.stack(means).diff(dim=0).abs().max())


def score_scene(
    grade: Edit, scene: Scene, others: list[Tensor], generator: random.Random
) -> tuple[dict[tuple[str, str], list[float]], dict[str, Tensor]]:
    """Return scores by (row, method), and images for the contact sheet."""
    methods = build_methods(grade, scene.example)
    scores, images = defaultdict(list), {"example": methods["match off"](scene.example)}
    kind = "crops" if scene.view is scene.example else "second views"
    for exposure in EXPOSURE_STOPS:
        frame = crop_randomly(scene.view, generator)
        red, blue = (generator.uniform(-MAX_TINT_STOPS, MAX_TINT_STOPS) for _ in range(2))
        stops = [exposure + tint for tint in (red, 0.0, blue)]
        faulty, expected = samples.change_exposure(frame, stops), methods["match off"](frame)
        results = {name: method(faulty) for name, method in methods.items()}
        restored = samples.change_exposure(faulty, [-value for value in stops])
        results["true gain"] = methods["match off"](restored)
        for name, result in results.items():
            for row in (f"{exposure:+} stops, dB", f"All {kind}, dB", "All faults, dB"):
                scores[row, name].append(compute_psnr(result, expected))
        if abs(exposure) == max(EXPOSURE_STOPS):
            images |= {f"{exposure:+} stops": faulty, f"{exposure:+} matched": results["match"]}
    corrects = [("the same scene", crop_randomly(scene.view, generator))]
    for name, method in methods.items():
        for label, frame in corrects + [("another scene", other) for other in others]:
            change = compute_delta_e(method(frame), methods["match off"](frame))
            scores[f"Correct frame of {label}, ΔE", name].append(change)
        dark_view = samples.change_exposure(scene.view, -1.0)
        scores["Flicker in a pan, levels", name].append(measure_flicker(method, dark_view))
    return scores, images


def format_scores(row: str, values: list[float]) -> str:
    worst = min(values) if row.endswith("dB") else max(values)
    return f"{fmean(values):.1f} ({median(values):.1f}, {worst:.1f})"


@torch.no_grad()
def run_benchmark(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    scenes, generator, sheet = load_scenes(options), random.Random(0), []
    totals: dict[tuple[str, str], list[float]] = defaultdict(list)
    grade = learn_edit(*samples.create_pair("grade", "astronaut", 128, 128), preset="draft")
    for scene in scenes:
        others = [other.example for other in scenes if other is not scene]
        others = generator.sample(others, OTHER_SCENE_COUNT)
        scores, images = score_scene(grade, scene, others, generator)
        sheet.append({caption: image.movedim(1, -1) for caption, image in images.items()})
        for key, values in scores.items():
            totals[key] += values
    rows: Rows = defaultdict(dict)
    for (row, method), values in totals.items():
        rows[row][method] = format_scores(row, values)
    write_sheet(sheet, options.out / "sheet.png", side=160)
    print(format_table("Mean (median, worst)", rows))
