"""Selects the gradient checkpointing under which a sampling path's graph fits in free memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import comfy.model_management
from torch import Tensor, nn

from .autograd import GraphRecorder

BACKWARD_MEMORY_FACTOR = 1.25  # of the saved tensors, for the backward pass's temporaries


class CheckpointPolicy(Enum):
    """What the backward pass recomputes, from fastest to smallest."""

    NONE = auto()
    BLOCKS = auto()
    STEPS_AND_BLOCKS = auto()


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute. On exit, restore it, or delete it if it did not exist."""
    existed, previous_value = name in vars(target), vars(target).get(name)
    setattr(target, name, value)
    try:
        yield
    finally:
        if existed:
            setattr(target, name, previous_value)
        else:
            delattr(target, name)


def iterate_blocks(module: nn.Module, is_in_list: bool = False) -> Iterator[nn.Module]:
    """Yield the outermost modules, other than containers, that are inside an nn.ModuleList."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.Sequential):
            yield from iterate_blocks(child, is_in_list or isinstance(child, nn.ModuleList))
        elif is_in_list:
            yield child
        else:
            yield from iterate_blocks(child)


class CheckpointPlanner:
    """Records calls of `network`, such that `step_count` graphs fit beside `reserved_bytes`.

    It wraps the network's blocks until `exit_stack` closes.
    """

    def __init__(
        self,
        network: nn.Module,
        requires_guard: bool,
        step_count: int,
        reserved_bytes: int,
        exit_stack: ExitStack,
    ) -> None:
        self._recorder = GraphRecorder(network, requires_guard)
        self._step_count, self._reserved_bytes = step_count, reserved_bytes
        self._policy_cache: dict[object, CheckpointPolicy] = {}
        self._active_policy = CheckpointPolicy.NONE
        for block in iterate_blocks(network):
            forward = self._wrap_block(block.forward)
            exit_stack.enter_context(override_attribute(block, "forward", forward))

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)` with a graph. `inputs[0]` is the latent."""
        self._recorder.select_mode(function, inputs)
        key = (inputs[0].shape, inputs[0].requires_grad)
        if key not in self._policy_cache:
            self._policy_cache[key] = policy = self._select_policy(function, inputs)
            logging.debug("VDC uses %s for latents of shape %s", policy, tuple(inputs[0].shape))
        return self._run_with_policy(self._policy_cache[key], function, inputs)

    def _run_with_policy(
        self, policy: CheckpointPolicy, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        def run_step(*inputs: Tensor) -> Tensor:
            self._active_policy = policy
            return function(*inputs)

        with self._recorder.record_graph():
            if policy is CheckpointPolicy.STEPS_AND_BLOCKS:
                return self._recorder.wrap_checkpoint(run_step)(*inputs)
            return run_step(*inputs)

    def _select_policy(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> CheckpointPolicy:
        free_bytes = comfy.model_management.get_free_memory(inputs[0].device) - self._reserved_bytes
        for policy in (CheckpointPolicy.NONE, CheckpointPolicy.BLOCKS):
            run_step = partial(self._run_with_policy, policy, function, inputs)
            graph_bytes = self._step_count * self._recorder.count_saved_bytes(run_step)
            if BACKWARD_MEMORY_FACTOR * graph_bytes < free_bytes:
                return policy
        return CheckpointPolicy.STEPS_AND_BLOCKS

    def _wrap_block(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        checkpointed = self._recorder.wrap_checkpoint(forward)

        def run_block(*args: Any, **kwargs: Any) -> Any:
            is_checkpointed = self._active_policy is not CheckpointPolicy.NONE
            return (checkpointed if is_checkpointed else forward)(*args, **kwargs)

        return run_block
