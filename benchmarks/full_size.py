"""Times the pack and the baseline on the full-size SD 1.5 architecture. Runs inside the server."""

from collections import defaultdict
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from devkit import samples
from vdc.config import PRESETS
from vdc.edit import Edit
from vdc.host.editing import ModelInputs, apply_to_images, learn_from_images
from vdc.planning import ApplyOptions
from vdc.progress import ignore_progress
from vdc.steering.training import ENCODING, TRAINING

from .baseline import SAMPLE_COUNT, Baseline
from .meter import Measurement, measure_usage, read_clock
from .scaled import FULL_SCHEDULE, scale_preset

HAS_GPU = torch.cuda.is_available()
WARMUP_FRACTION = 0.02
BASELINE_RUN_COUNT = 3 if HAS_GPU else 1


class _ProgressTimer:
    """A ProgressCallback that records the time of each report, by stage."""

    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)
        self.start_time = read_clock()

    def __call__(self, stage: str, done: int, total: int, preview: Tensor | None = None) -> None:
        self.times[stage].append(read_clock())


def _time_learning(
    inputs: ModelInputs, preset: str, side_px: int, overrides: dict[str, Any]
) -> tuple[Edit, Measurement, _ProgressTimer]:
    pair = samples.create_pair("blur", "astronaut", side_px, side_px)
    before, after = (image.movedim(1, -1) for image in pair)
    config, timer = PRESETS[preset].with_overrides(FULL_SCHEDULE | overrides), _ProgressTimer()
    with measure_usage() as measurement:
        result = learn_from_images(inputs, [before], [after], None, config, 0, timer)
    return result.edit, measurement, timer


def _time_standard(
    inputs: ModelInputs, side_px: int, work_fraction: float
) -> tuple[Measurement, Measurement, float]:
    """Return learning, projected from `work_fraction`; applying; and the seconds per iteration."""
    overrides = scale_preset("standard", side_px, work_fraction)
    edit, learning, timer = _time_learning(inputs, "standard", side_px, overrides)
    encoding_times, training_times = timer.times[ENCODING], timer.times[TRAINING]
    scalable_seconds = training_times[-1] - encoding_times[0]
    learning.seconds += scalable_seconds / work_fraction - scalable_seconds
    image = samples.load_photo("coffee", side_px, side_px).movedim(1, -1)
    options = ApplyOptions(stages="finish and steering")
    for _ in range(1 + HAS_GPU):  # the first run on a GPU loads the weights
        with measure_usage() as applying:
            apply_to_images(inputs, edit, options, image, None, ignore_progress)
    return learning, applying, (training_times[-1] - encoding_times[-1]) / len(training_times)


def _time_paper(inputs: ModelInputs, side_px: int) -> Measurement:
    """Project from two iterations of one micro-batch each, and from the encoding of their crops."""
    preset = PRESETS["paper"]
    batch = min(preset.batch, (preset.micro_batch_side_px // side_px) ** 2) if HAS_GPU else 1
    overrides = scale_preset("paper", side_px, 1)
    overrides |= {"iterations": 2, "batch": batch, "crop_count": 2 * batch, "finish": False}
    _, measurement, timer = _time_learning(inputs, "paper", side_px, overrides)
    first_time, second_time = timer.times[TRAINING]
    seconds_per_crop = (timer.times[ENCODING][-1] - timer.start_time) / (2 * batch)
    training_seconds = SAMPLE_COUNT * (second_time - first_time) / batch
    measurement.seconds = training_seconds + preset.crop_count * seconds_per_crop
    return measurement


def _time_baseline(model: ModelPatcher, vae: VAE, side_px: int) -> tuple[Measurement, Measurement]:
    """Return learning, projected from the fastest sample, and applying."""
    comfy.model_management.unload_all_models()
    before, after = samples.create_pair("blur", "astronaut", side_px, side_px)
    baseline = Baseline(model.load_device, model.model_dtype(), vae.vae_dtype)
    sample_seconds = []
    for _ in range(BASELINE_RUN_COUNT):
        with measure_usage() as learning:
            baseline.train_on_sample(before, after)
        sample_seconds.append(learning.seconds)
    learning.seconds = SAMPLE_COUNT * min(sample_seconds)
    with measure_usage() as applying:
        baseline.apply_edit(before)
    return learning, applying


def compare_with_baseline(
    model: ModelPatcher, vae: VAE, side_px: int, work_fraction: float
) -> dict[str, dict[str, str]]:
    """Return the rows of a table. `standard` runs `work_fraction` of its iterations."""
    inputs = ModelInputs(model, vae)
    if HAS_GPU:
        _time_learning(
            inputs, "standard", side_px, scale_preset("standard", side_px, WARMUP_FRACTION)
        )
    learning, applying, iteration_seconds = _time_standard(inputs, side_px, work_fraction)
    paper_learning = _time_paper(inputs, side_px)
    with torch.inference_mode(False):
        baseline_learning, baseline_applying = _time_baseline(model, vae, side_px)
    comparisons = {
        "learn, baseline": (baseline_learning, baseline_learning),
        "learn, paper": (paper_learning, baseline_learning),
        "learn, standard": (learning, baseline_learning),
        "apply, baseline": (baseline_applying, baseline_applying),
        "apply, standard": (applying, baseline_applying),
    }
    rows = {
        name: {
            "seconds": f"{measurement.seconds:.2f}",
            "speedup": f"{baseline.seconds / measurement.seconds:.1f}",
            "peak GiB": f"{measurement.peak_bytes / 2**30:.1f}",
        }
        for name, (measurement, baseline) in comparisons.items()
    }
    return rows | {"one iteration of standard": {"seconds": f"{iteration_seconds:.2f}"}}
