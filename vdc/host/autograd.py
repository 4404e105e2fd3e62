"""Enables autograd on models that ComfyUI loaded for inference.

There are three obstacles. Weights are inference tensors, which autograd refuses to save. Saved
tensors can be overwritten, because blocks modify activations in place and offloaded weights are
streamed through reused buffers. And float16 gradients underflow.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_TENSOR_PLACEHOLDER = object()


def _alias_tensors(value: Any) -> Any:
    """Replace each inference tensor or parameter with a detached tensor on the same storage."""
    value_type = type(value)
    if value_type is Tensor or value_type is nn.Parameter:
        if value.is_inference():
            return _alias_storage(value)
        return value.detach() if value_type is nn.Parameter else value
    if value_type is list or value_type is tuple:
        return value_type(map(_alias_tensors, value))
    if hasattr(value_type, "__tensor_flatten__") and value.is_inference():  # a quantized weight
        names, metadata = value.__tensor_flatten__()
        inner = {name: _alias_tensors(getattr(value, name)) for name in names}
        return value_type.__tensor_unflatten__(inner, metadata, value.shape, value.stride())
    if isinstance(value, Tensor) and value.is_inference():  # a subclass, such as a GGUF weight
        with torch._C.DisableTorchFunctionSubclass():
            alias = _alias_storage(value).as_subclass(value_type)
        vars(alias).update(vars(value))
        return alias
    return value


def _alias_storage(tensor: Tensor) -> Tensor:
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    return alias.set_(storage, offset, tensor.size(), tensor.stride())


class _AliasInferenceTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ == "__get__":
            return func(*args)
        kwargs = {name: _alias_tensors(value) for name, value in (kwargs or {}).items()}
        return func(*map(_alias_tensors, args), **kwargs)


def is_dynamic(patcher: ModelPatcher) -> bool:
    """Return whether `patcher` uses dynamic VRAM, which older versions of ComfyUI lack."""
    return bool(getattr(patcher, "is_dynamic", lambda: False)())


def is_resident(patcher: ModelPatcher) -> bool:
    """Return whether every weight stays on the load device."""
    return not is_dynamic(patcher) and all(
        weight.device.type == patcher.load_device.type for weight in patcher.model.parameters()
    )


class GraphRecorder:
    """Records autograd graphs through one module, whose weights must not move meanwhile.

    In guarded mode it intercepts every operator and copies saved tensors. That is correct for any
    model, but its Python overhead exceeds a GPU's compute time. Otherwise it only swaps the weights
    for aliases.
    """

    def __init__(self, module: nn.Module, requires_guard: bool) -> None:
        self._is_guarded: bool | None = requires_guard or None  # None until `select_mode`
        registries: list[dict[str, Any]] = [
            each for layer in module.modules() for each in (layer._parameters, layer._buffers)
        ]
        self._aliases = [
            (registry, name, _alias_tensors(weight))
            for registry in ([] if requires_guard else registries)
            for name, weight in registry.items()
        ]
        self._weight_addresses = {
            weight.untyped_storage().data_ptr()
            for weight in chain(module.parameters(), module.buffers())
            if type(weight) in (Tensor, nn.Parameter)
        }
        self._saved_sizes: list[int] | None = None  # a list only within `count_saved_bytes`

    def select_mode(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        """Run one unguarded trial. With resident weights, autograd raises if a guard is needed."""
        if self._is_guarded is not None:
            return
        self._is_guarded = False
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        try:
            with self.record_graph():
                torch.autograd.grad(function(*leaves).sum(), leaves)
        except RuntimeError:
            self._is_guarded = True

    @contextmanager
    def record_graph(self) -> Iterator[None]:
        is_guarded = self._is_guarded is not False
        with torch.enable_grad(), ExitStack() as exit_stack:
            exit_stack.enter_context(
                _AliasInferenceTensors() if is_guarded else self._swap_in_aliases()
            )
            if is_guarded or self._saved_sizes is not None:
                exit_stack.enter_context(saved_tensors_hooks(self._pack_tensor, lambda x: x))
            yield

    def count_saved_bytes(self, function: Callable[[], object]) -> int:
        """Return the size of the tensors that `function` saves for backward, retaining none."""
        self._saved_sizes = sizes = list[int]()
        try:
            function()
        finally:
            self._saved_sizes = None
        return sum(sizes)

    def wrap_checkpoint(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a `function` that saves only its inputs, and runs again in the backward pass.

        torch.utils.checkpoint gives wrong gradients for blocks that modify tensors in place.
        """

        def run_checkpointed(*args: Any, **kwargs: Any) -> Any:
            arguments = (args, kwargs) if torch.is_grad_enabled() else ()
            leaves, input_spec = pytree.tree_flatten(arguments)
            tracked = {index: leaf for index, leaf in enumerate(leaves) if _requires_grad(leaf)}
            if not tracked:
                return function(*args, **kwargs)
            tracked_indices = list(tracked)
            # Both the caller and the block may modify the other inputs in place.
            constants = [None if i in tracked else _clone_tensor(x) for i, x in enumerate(leaves)]
            output_layout: list[Any] = []  # [tree specification, leaves with placeholders]

            def run_flattened(*tensors: Tensor) -> list[Tensor]:
                variables = dict(zip(tracked_indices, tensors, strict=True))
                copies = [_clone_tensor(variables.get(i, x)) for i, x in enumerate(constants)]
                args, kwargs = pytree.tree_unflatten(copies, input_spec)
                outputs, output_spec = pytree.tree_flatten(function(*args, **kwargs))
                template = [_TENSOR_PLACEHOLDER if torch.is_tensor(x) else x for x in outputs]
                output_layout[:] = [output_spec, template]
                return [output for output in outputs if torch.is_tensor(output)]

            tensors = iter(_Checkpoint.apply(self, run_flattened, *tracked.values()))
            output_spec, template = output_layout
            outputs = [next(tensors) if x is _TENSOR_PLACEHOLDER else x for x in template]
            return pytree.tree_unflatten(outputs, output_spec)

        return run_checkpointed

    @contextmanager
    def _swap_in_aliases(self) -> Iterator[None]:
        originals = [registry[name] for registry, name, _ in self._aliases]
        try:
            for registry, name, alias in self._aliases:
                registry[name] = alias
            yield
        finally:
            for (registry, name, _), original in zip(self._aliases, originals, strict=True):
                registry[name] = original

    def _pack_tensor(self, tensor: Tensor) -> Tensor | None:
        with torch.no_grad():
            is_plain = type(tensor) is Tensor
            if is_plain and tensor.untyped_storage().data_ptr() in self._weight_addresses:
                return tensor
            if self._saved_sizes is None:
                return tensor.clone()
            self._saved_sizes.append(tensor.numel() * tensor.element_size())
            return None


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _clone_tensor(value: Any) -> Any:
    return value.clone() if type(value) is Tensor else value


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: GraphRecorder, function: Callable[..., list[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recorder, ctx.function = recorder, function
        ctx.save_for_backward(*inputs)
        return tuple(output.clone() for output in function(*inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with ctx.recorder.record_graph():
            outputs = ctx.function(*inputs)
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        outputs, gradients = zip(*pairs, strict=True)
        return None, None, *torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)


def call_with_loss_scaling(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return `function(*inputs)`, with its backward pass scaled into float16's range.

    The scale is a power of two, so it does not affect results at a higher precision.
    """
    scale = torch.ones((), device=inputs[0].device)

    def scale_gradient(gradient: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        exponent = gradient.abs().max().clamp_min(1e-30).log2().ceil()
        scale.copy_((-exponent).exp2())
        return gradient * scale

    copies = [tensor.clone() for tensor in inputs]
    for copy in filter(_requires_grad, copies):
        copy.register_hook(lambda gradient: None if gradient is None else gradient / scale)
    output = function(*copies).clone()
    if output.requires_grad:
        output.register_hook(scale_gradient)
    return output
