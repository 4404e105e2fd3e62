"""Counts the FLOPs of learning and applying at 512 px, on the SD 1.5 architecture.

The pack's own code runs on a trivial model, and each call adds the FLOPs of the full-size network
at that shape. Early stopping is off, so the results are upper bounds.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import FlopCounterMode

from devkit import samples
from vdc.apply import apply_to_batch
from vdc.config import PRESETS, TrainingConfig
from vdc.data.loading import build_dataset
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.learn import learn_from_dataset
from vdc.planning import ApplyOptions
from vdc.progress import ignore_progress
from vdc.steering.fit import TrainingModel
from vdc.steering.gradient_check import check_gradient
from vdc.steering.stage import ModelOrigin, NullPrompt

from . import shapes
from .scaled import FULL_SCHEDULE
from .table import format_table

SIDE_PX = 512
CPU = torch.device("cpu")
PUBLISHED_LEARN_FLOPS, PUBLISHED_APPLY_FLOPS = 59.4e15, 26.9e12


def add_options(parser: argparse.ArgumentParser) -> None:
    """This benchmark has no options."""


def count_flops(function: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return int(counter.get_total_flops())


@cache
@_disable_current_modes()  # hides these calls from an enclosing counter
def _count_part_flops(
    part: str, shape: tuple[int, ...], needs_input_grad: bool, needs_context_grad: bool
) -> tuple[int, int]:
    """Return the (forward, backward) FLOPs of `part` for an input of `shape`."""
    x = shapes.create_meta_tensor(*shape, requires_grad=needs_input_grad)

    def run_forward() -> Tensor:
        if part == "model":
            return shapes.run_network("full sd1", x, needs_context_grad)
        result: Tensor = getattr(shapes.get_vae(), part)(x)
        return result

    with torch.enable_grad():
        output = run_forward()
        backward = count_flops(output.sum().backward) if output.requires_grad else 0
    x.requires_grad_(False)
    with torch.no_grad():
        return count_flops(run_forward), backward


class FlopCountingModel:
    """A DiffusionModel, and its own Codec, that accumulates FLOPs by component."""

    device = CPU

    def __init__(self) -> None:
        self.flop_counts: Counter[str] = Counter()
        self.codec = self

    def denoise(self, x: Tensor, level: float, contexts: Sequence[Tensor | None]) -> list[Tensor]:
        offsets = torch.stack([x.new_zeros(()) if c is None else c.mean() for c in contexts])
        estimates = 0.99 * x + 0.01 * offsets.view(-1, 1, 1, 1, 1)
        shape = (len(contexts) * len(x), *x.shape[1:])
        return list(self._add_flops("model", estimates, shape, x, offsets.requires_grad))

    def encode(self, pixels: Tensor) -> Tensor:
        latent = F.avg_pool2d(pixels, 8)[:, [0, 1, 2, 0]]
        return self._add_flops("encode", latent, pixels.shape, pixels)

    def decode(self, latent: Tensor) -> Tensor:
        pixels = F.interpolate(latent[:, :3], scale_factor=8)
        return self._add_flops("decode", pixels, latent.shape, latent)

    def render_preview(self, latent: Tensor) -> Tensor:
        return latent[:, :3]

    def _add_flops(
        self,
        part: str,
        output: Tensor,
        shape: Sequence[int],
        x: Tensor,
        needs_context_grad: bool = False,
    ) -> Tensor:
        forward, backward = _count_part_flops(
            part, tuple(shape), x.requires_grad, needs_context_grad
        )
        self.flop_counts[part] += forward
        if output.requires_grad:
            output.register_hook(lambda _: self.flop_counts.update({part: backward}))
        return output


def _create_execution(diffusion: FlopCountingModel) -> ExecutionContext:
    return ExecutionContext(
        run_with_model=lambda stage, side_px, function: function(diffusion, SIDE_PX)
    )


def _count_learning(config: TrainingConfig) -> tuple[Edit, Counter[str]]:
    """Learn deblurring, which fits both a kernel and the detail network."""
    before, after = samples.create_pair("blur", "astronaut", SIDE_PX, SIDE_PX)
    dataset = build_dataset([before], [after], ignore_progress)
    diffusion, null = FlopCountingModel(), NullPrompt(torch.randn(77, 768))
    check_gradient(diffusion.denoise, torch.zeros(1, 4, 16, 16), 0.3, null.context)
    training_model = TrainingModel(
        ModelOrigin("", null), lambda function, tile_px: function(diffusion)
    )
    with FlopCounterMode(display=False) as counter:
        result = learn_from_dataset(
            dataset, config, _create_execution(diffusion), training_model, ""
        )
    diffusion.flop_counts["finish"] = counter.get_total_flops()
    return result.edit, diffusion.flop_counts


def _count_applying(edit: Edit) -> int:
    diffusion, image = FlopCountingModel(), samples.load_photo("coffee", SIDE_PX, SIDE_PX)
    options = ApplyOptions(stages="finish and steering")
    apply_edit = partial(apply_to_batch, edit, image, None, options, _create_execution(diffusion))
    return count_flops(apply_edit) + diffusion.flop_counts.total()


def run_benchmark(options: argparse.Namespace) -> None:
    rows, learning, applying = {}, {}, {}
    for name, config in PRESETS.items():
        with torch.no_grad():
            edit, flop_counts = _count_learning(config.with_overrides(FULL_SCHEDULE))
            learning[name], applying[name] = flop_counts.total(), _count_applying(edit)
        rows[name] = {
            f"{part}, TFLOP": f"{count / 1e12:.0f}" for part, count in flop_counts.items()
        } | {
            "learn, PFLOP": f"{learning[name] / 1e15:.2f}",
            "authors' learn / this": f"{PUBLISHED_LEARN_FLOPS / learning[name]:.1f}",
            "apply, TFLOP": f"{applying[name] / 1e12:.1f}",
            "authors' apply / this": f"{PUBLISHED_APPLY_FLOPS / applying[name]:.2f}",
        }
    print(format_table("preset", rows))
    totals = {
        "learn_pflop": {name: round(count / 1e15, 3) for name, count in learning.items()},
        "apply_tflop": {name: round(count / 1e12, 2) for name, count in applying.items()},
    }
    print(json.dumps(totals))
