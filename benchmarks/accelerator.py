"""Times the pixel-space stages through the nodes, on ComfyUI's device."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from devkit import samples
from devkit.graph import Models, Node, call_function
from devkit.server import Server
from vdc.edit import Edit
from vdc.ops.conversion import from_pil, to_pil

from .meter import time_node
from .table import Rows

PAIR_SIZE = (496, 752)
REPEAT_COUNT = 3
NO_MODEL = Models()


def time_pixel_stages(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """Each time is the median of REPEAT_COUNT runs, which follow a first run."""
    rows: Rows = {}

    def add_row(name: str, build_node: Callable[..., Node], *inputs: Node) -> float:
        first, *repeats = (time_node(server, build_node, *inputs) for _ in range(1 + REPEAT_COUNT))
        rows[name] = {"seconds": f"{median(repeats):.3f}", "first run": f"{first:.2f}"}
        return median(repeats)

    photo = samples.load_photo("astronaut", *PAIR_SIZE)
    pairs = {
        "a look with clarity and a vignette": (photo, samples.apply_preset(photo)),
        "a restoration of rain": samples.create_pair("rain", "astronaut", *PAIR_SIZE),
        "a restoration of noise": samples.create_pair("noise", "astronaut", *PAIR_SIZE),
    }
    learn, conditions = partial(NO_MODEL.learn_edit, preset="standard"), []
    for name, pair in pairs.items():
        inputs = [server.upload_image(from_pil(to_pil(image))) for image in pair]
        add_row(f"learn {name}", learn, *inputs)
        conditions.append(learn(*inputs))

    size = f"{options.megapixels:g} MP"
    image = call_function("benchmarks.accelerator:create_image", megapixels=options.megapixels)
    transfer = partial(call_function, "benchmarks.accelerator:upload_and_download")
    transfer_seconds = add_row(f"upload and download {size}", transfer, image)
    for effect, condition in (("the look", conditions[0]), ("the detail network", conditions[2])):
        name = f"apply {effect} to {size}"
        seconds = add_row(name, NO_MODEL.apply_edit, condition, image)
        rows[name]["times the transfers"] = f"{seconds / transfer_seconds:.1f}"
        kinds = call_function("benchmarks.accelerator:list_kinds", condition)
        (rows[name]["stages"],) = server.fetch_values(kinds)
    return rows


def create_image(megapixels: float) -> Tensor:
    """Return a noisy 3:2 IMAGE. Runs inside the server."""
    height = round((megapixels * 1e6 / 1.5) ** 0.5)
    image = samples.load_photo("coffee", height, height * 3 // 2).movedim(1, -1).contiguous()
    return image.add_(torch.randn_like(image), alpha=0.08).clamp_(0, 1)


def upload_and_download(image: Tensor) -> Tensor:
    """Runs inside the server."""
    import comfy.model_management

    return image.to(comfy.model_management.get_torch_device()).to("cpu", copy=True)


def list_kinds(edit: Edit) -> str:
    """Runs inside the server."""
    return ", ".join(stage.kind for stage in edit.list_stages())
