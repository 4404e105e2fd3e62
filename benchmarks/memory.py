"""Computes, from shapes, the memory that training with `standard` needs on full-size models.

Attention scores are included, although fused kernels do not save them, so this is an upper bound.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from vdc.config import PRESETS

from . import shapes
from .table import format_table

# name: (architecture, latent channels, bytes per weight)
MODELS = {
    "SD 1.5, fp16": ("full sd1", 4, 2),
    "SDXL, fp16": ("full sdxl", 4, 2),
    "Flux, fp8": ("full flux", 16, 1),
}
ELEMENT_BYTES = 2  # of an activation or a VAE weight
CONFIG = PRESETS["standard"]


def add_options(parser: argparse.ArgumentParser) -> None:
    """This benchmark has no options."""


class _SavedTensorCounter:
    """The bytes that `run_network` saves for backward: in total, as block inputs, and per block."""

    def __init__(
        self, network: nn.Module, run_network: Callable[[], object], copies_weights: bool = False
    ) -> None:
        from vdc.host.memory import iterate_blocks

        self.total_bytes = self.block_input_bytes = self.max_block_bytes = 0
        self._bytes_before_block = 0
        self._weight_ids = set() if copies_weights else set(map(id, network.parameters()))
        with ExitStack() as hooks:
            for block in iterate_blocks(network):
                hooks.enter_context(
                    block.register_forward_pre_hook(self._enter_block, with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(self._exit_block))
            with torch.autograd.graph.saved_tensors_hooks(
                self._count_tensor, lambda tensor: tensor
            ):
                run_network()

    def _count_tensor(self, tensor: Tensor) -> Tensor:
        if not {id(tensor), id(tensor._base)} & self._weight_ids:
            self.total_bytes += ELEMENT_BYTES * tensor.numel()
        return tensor

    def _enter_block(self, block: nn.Module, *inputs: object) -> None:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(inputs))
        self.block_input_bytes += ELEMENT_BYTES * sum(tensor.numel() for tensor in tensors)
        self._bytes_before_block = self.total_bytes

    def _exit_block(self, *_: object) -> None:
        self.max_block_bytes = max(
            self.max_block_bytes, self.total_bytes - self._bytes_before_block
        )


def _count_elements(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in chain(module.parameters(), module.buffers()))


def run_benchmark(options: argparse.Namespace) -> None:
    vae, rows = shapes.get_vae(), {}
    from vdc.host.memory import BACKWARD_MEMORY_FACTOR, CheckpointPolicy

    decoding_bytes = 2178 * CONFIG.tile_px**2 * ELEMENT_BYTES  # ComfyUI's own estimate for decoding
    for name, (architecture, channel_count, weight_bytes) in MODELS.items():
        network = shapes.get_network(architecture)
        # The largest graph is the crop check's: both branches on a whole tile.
        x = shapes.create_meta_tensor(
            2, channel_count, *[CONFIG.tile_px // 8] * 2, requires_grad=True
        )
        # fp8 weights are cast for each call, and the graph saves the cast copy.
        saved = _SavedTensorCounter(
            network, partial(shapes.run_network, architecture, x, True), weight_bytes == 1
        )
        graph_sizes = (
            CONFIG.steps * saved.total_bytes,
            CONFIG.steps * saved.block_input_bytes + saved.max_block_bytes,
            saved.block_input_bytes + saved.max_block_bytes,
        )
        parameter_bytes = weight_bytes * _count_elements(network) + ELEMENT_BYTES * _count_elements(
            vae
        )
        rows[name] = {"weights": f"{parameter_bytes / 2**30:.1f}"}
        for policy, graph_bytes in zip(CheckpointPolicy, graph_sizes, strict=True):
            total_bytes = parameter_bytes + max(
                BACKWARD_MEMORY_FACTOR * graph_bytes, decoding_bytes
            )
            policy_name = policy.name.lower().replace("_", " ")
            rows[name][f"checkpointing: {policy_name}"] = f"{total_bytes / 2**30:.1f}"
    print(format_table("GiB", rows))
