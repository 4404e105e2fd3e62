"""A simulated accelerator: CPU data, the restrictions of CUDA and MPS, and transfer counters."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

# Unlike "meta", "lazy" is not assumed to hold no data. Unlike PrivateUse1, it does not
# replace CUDA as the accelerator of the process.
DEVICE = torch.device("lazy", 0)
CPU = torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
# Operators that can produce a device tensor without receiving one.
FACTORIES = (
    "_to_copy arange empty empty_strided eye fft_fftfreq fft_rfftfreq full hann_window linspace "
    "logspace normal ones rand randint randn randperm scalar_tensor tril_indices triu_indices zeros"
)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
SYNCHRONIZING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}


@dataclass
class Simulation:
    device: torch.device = DEVICE
    upload_count: int = 0
    synchronization_count: int = 0

    def reset_counts(self):
        self.upload_count = self.synchronization_count = 0


_simulation = Simulation()


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    unsupported_dtypes = (torch.float64, torch.complex128)

    def __new__(cls, host):
        if host.dtype in cls.unsupported_dtypes:
            raise TypeError(f"dtype={host.dtype} is unsupported: MPS has no float64")
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        if host.is_conj() or host.is_neg():
            torch._C._set_conj(tensor, host.is_conj())
            torch._C._set_neg(tensor, host.is_neg())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, *args, **(kwargs or {}))

    def _set_data(self, tensor):
        torch.Tensor.data.__set__(self, tensor)
        self.host = tensor.host

    data = property(torch.Tensor.data.__get__, _set_data)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"cannot convert a tensor on {DEVICE} to numpy: call .cpu() first")
        return self.cpu().numpy(force=True)

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, format_spec):
        return format(self.detach().cpu(), format_spec)

    def __repr__(self):
        return f"SimulatedTensor({self.host})"


def _map_leaves(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map_leaves(function, element) for element in value])
    return function(value)


@cache
def _describe_operator(operator):
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE)
    return operator.overloadpacket.__name__, is_composite, operator._schema.is_mutable


def _check_operator(name, args, cpu_tensors):
    """Reject what CUDA or MPS rejects, and count implicit transfers."""
    allowed = []
    if name in ("copy_", "_to_copy"):
        allowed = cpu_tensors
    elif name in INDEXING:
        allowed = args[1]
        masks = [i for i in allowed if isinstance(i, SimulatedTensor) and i.dtype == torch.bool]
        # CUDA assigns a scalar through a single mask with masked_fill_, which is asynchronous.
        is_fill = name != "index" and len(allowed) == 1 and args[2].numel() == 1
        _simulation.synchronization_count += 0 if is_fill else len(masks)
    elif name in SYNCHRONIZING or "unique" in name:
        _simulation.synchronization_count += 1
    elif "adaptive_" in name and "backward" not in name:
        input_size, output_size = args[0].shape[-len(args[1]) :], args[1]
        if any(max(sizes) % min(sizes) for sizes in zip(input_size, output_size, strict=True)):
            raise RuntimeError(f"{name}: MPS needs divisible sizes: {input_size}, {output_size}")
    for tensor in cpu_tensors:
        is_destination = name.endswith("_") and tensor is args[0]
        if (tensor.ndim or is_destination) and not any(tensor is other for other in allowed):
            raise RuntimeError(f"{name}: expected the same device, got {DEVICE} and {tensor.shape}")
        if is_destination:
            _simulation.synchronization_count += 1
        else:
            _simulation.upload_count += 1


def _run_operator(operator, /, *args, **kwargs):
    name, is_composite, is_mutable = _describe_operator(operator)
    if name.endswith("quantile"):  # Computes ranks in float64 internally, except on MPS.
        with patch.object(SimulatedTensor, "unsupported_dtypes", ()):
            return operator._op_dk(COMPOSITE, *args, **kwargs)
    if is_composite:  # Inference mode skips the dispatch key that decomposes these.
        return operator._op_dk(COMPOSITE, *args, **kwargs)
    originals, cpu_tensors = {}, []

    def unwrap_tensor(value):
        if isinstance(value, SimulatedTensor):
            originals[id(value.host)] = value
            return value.host
        if isinstance(value, torch.Tensor):
            originals[id(value)] = value
            cpu_tensors.append(value)
        return CPU if isinstance(value, torch.device) else value

    def wrap_tensor(value):
        if not isinstance(value, torch.Tensor):
            return value
        original = originals.get(id(value)) if is_mutable else None
        if original is None:
            return SimulatedTensor(value)
        if original.shape != value.shape or original.stride() != value.stride():
            original.data = SimulatedTensor(value)  # After out=, squeeze_ or transpose_.
        return original

    host_args = _map_leaves(unwrap_tensor, args)
    host_kwargs = {key: _map_leaves(unwrap_tensor, value) for key, value in kwargs.items()}
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name}: expected a generator on {DEVICE}, got one on the CPU")
    if kwargs.get("device") == CPU:
        _simulation.synchronization_count += name == "_to_copy"
        return operator(*host_args, **host_kwargs)
    _check_operator(name, args, cpu_tensors)
    if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        result = operator(*host_args, **host_kwargs)
        with torch.inference_mode(False):  # A view shares the version counter of its base.
            return _map_leaves(wrap_tensor, result)
    return _map_leaves(wrap_tensor, operator(*host_args, **host_kwargs))


@cache
def _register_kernels():
    library = torch.library.Library("aten", "IMPL")
    for name in FACTORIES.split():
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if any(argument.name == "device" for argument in operator._schema.arguments):
                library.impl(operator, partial(_run_operator, operator), "Lazy")
    for packet in (torch.ops.aten.quantile, torch.ops.aten.nanquantile):
        for operator in (packet.default, packet.scalar):
            library.impl(operator, partial(_run_operator, operator), "AutogradLazy")
    # torch.tensor([device_scalar]) reads its elements with __torch_dispatch__ disabled.
    library.impl("_local_scalar_dense", lambda tensor: _run_operator(READ_SCALAR, tensor), "Lazy")
    return library  # The cache keeps the registrations alive.


@contextmanager
def simulate_device():
    """Yield the Simulation, with both counters at zero."""
    _register_kernels()
    _simulation.reset_counts()
    with torch.autograd.set_multithreading_enabled(False):  # The device has no autograd thread.
        yield _simulation


@pytest.fixture
def simulated_device():
    with simulate_device() as simulation:
        yield simulation


@pytest.fixture(params=["simulated", "cuda", "mps"])
def accelerator(request):
    if request.param == "simulated":
        return request.getfixturevalue("simulated_device").device
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"{request.param} is not available")
    return torch.device(request.param, 0)
