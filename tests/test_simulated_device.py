"""The simulated accelerator equals the CPU on valid code and detects each device fault."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F


@pytest.fixture(params=[torch.enable_grad, torch.no_grad, torch.inference_mode])
def image(request, simulated_device):
    """A (1, 3, 8, 8) device tensor, created before the gradient mode is entered."""
    image = torch.rand(1, 3, 8, 8).to(simulated_device.device)
    simulated_device.reset_counts()
    with request.param():
        yield image


def write_views(x):
    x = x.clone()
    x[0, 1, 2:4] = 2
    x[:, 0].mul_(3)
    x[x < 0.2] = 0
    x[x > 1] = x[x > 1] / 2
    x[:, [0, 2]] += 1
    return x.squeeze_(0).transpose_(1, 2)


OPERATIONS = {
    "zeros": lambda x: torch.zeros(2, device=x.device),
    "tensor": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "new": lambda x: x.new_ones(2) + x.new_tensor([1, 2]) + x.new_full((2,), 3),
    "like": lambda x: torch.ones_like(x) + torch.ones_like(x.cpu(), device=x.device),
    "arange": lambda x: torch.arange(1, 5, device=x.device),
    "eye": lambda x: torch.eye(3, device=x.device),
    "linspace": lambda x: torch.linspace(0, 1, 5, device=x.device),
    "to": lambda x: torch.ones(2, dtype=torch.float64).to(x),
    "views": write_views,
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last) * 2,
    "fft": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(x + 1).conj()),
    "conjugate": lambda x: torch.fft.fft2(x).conj().imag + 1,
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False),
    "interpolate": lambda x: F.interpolate(x, (5, 5), mode="bicubic", antialias=True),
    "pooling": lambda x: F.adaptive_avg_pool2d(x, 4) + F.adaptive_max_pool2d(x, 4),
    "solve": lambda x: torch.linalg.solve(x + 9 * torch.eye(8).to(x), x),
    "quantile": lambda x: x.quantile(0.3) + x.nanquantile(x.new_tensor([0.1, 0.9])),
    "svdvals": lambda x: torch.linalg.svdvals(x),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_equals_cpu(image, name):
    result, expected = OPERATIONS[name](image), OPERATIONS[name](image.cpu())
    assert result.device == image.device
    assert result.stride() == expected.stride()
    torch.testing.assert_close(result.cpu(), expected)


FAULTS = {
    "add": (lambda x: x + torch.ones(8), "same device"),
    "cat": (lambda x: torch.cat([torch.ones(x.shape), x]), "same device"),
    "convolution": (lambda x: nn.Conv2d(3, 3, 1)(x), "same device"),
    "device_index": (lambda x: torch.ones(x.shape)[x > 0], "same device"),
    "cpu_accumulator": (lambda x: torch.zeros(()).add_(x.sum()), "same device"),
    "double": (lambda x: x.double(), "float64"),
    "double_factory": (lambda x: torch.ones(1, dtype=torch.float64, device=x.device), "float64"),
    "double_upload": (lambda x: torch.ones(1).double().to(x.device), "float64"),
    "numpy": (lambda x: x.numpy(), "numpy"),
    "average_pooling": (lambda x: F.adaptive_avg_pool2d(x, 3), "divisible"),
    "max_pooling": (lambda x: F.adaptive_max_pool2d(x, 3), "divisible"),
    "area": (lambda x: F.interpolate(x, (3, 3), mode="area"), "divisible"),
    "generator": (lambda x: torch.rand(1, generator=torch.Generator(), device=x.device), "CPU"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_raises(image, name):
    operation, message = FAULTS[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(image)


# Operation, upload count, synchronization count.
TRANSFERS = {
    "none": (lambda x: (x * 2 + torch.zeros(8, device=x.device)).to(x.device), 0, 0),
    "to": (lambda x: torch.ones(2).to(x.device), 1, 0),
    "tensor": (lambda x: torch.tensor([1.0], device=x.device), 1, 0),
    "cpu_scalar": (lambda x: x * torch.tensor(2.0), 1, 0),
    "cpu_index": (lambda x: x[torch.tensor([0])], 1, 0),
    "copy_to_device": (lambda x: x.copy_(torch.ones(8)), 1, 0),
    "copy_to_cpu": (lambda x: torch.ones(x.shape).copy_(x), 0, 1),
    "cpu": (lambda x: x.cpu(), 0, 1),
    "item": (lambda x: x.sum().item(), 0, 1),
    "conversions": (lambda x: (bool(x.sum()), float(x.sum()), int(x.sum())), 0, 3),
    "format": (lambda x: f"{x.sum():.2f}", 0, 1),
    "scalar_list": (lambda x: torch.tensor([x.sum(), x.max()]), 0, 2),
    "tolist": (lambda x: x.tolist(), 0, 1),
    "nonzero": (lambda x: x.nonzero(), 0, 1),
    "mask": (lambda x: x[x > 0.5], 0, 1),
    "unique": (lambda x: x.unique(), 0, 1),
    "bincount": (lambda x: x.long().flatten().bincount(), 0, 1),
    "masked_select": (lambda x: x.masked_select(x > 0.5), 0, 1),
    "equal": (lambda x: torch.equal(x, x), 0, 1),
}


@pytest.mark.parametrize("name", TRANSFERS)
def test_transfers_are_counted(simulated_device, image, name):
    operation, *expected = TRANSFERS[name]
    operation(image)
    assert [simulated_device.upload_count, simulated_device.synchronization_count] == expected


def test_module_copies_are_independent(image):
    source = nn.Conv2d(3, 3, 1)
    original = nn.Conv2d(3, 3, 1).to(image.device)
    duplicate = copy.deepcopy(original)
    duplicate.load_state_dict(source.state_dict())
    torch.testing.assert_close(duplicate(image).cpu(), source(image.cpu()))
    assert not torch.equal(original.weight, duplicate.weight)
    assert duplicate.half()(image.half()).dtype == torch.float16


def test_training_equals_cpu(accelerator):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Conv2d(4, 3, 3))
    inputs, results = torch.rand(2, 3, 8, 8), []
    for device in ("cpu", accelerator):
        model = copy.deepcopy(network).to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs.to(device))[:, 1:].square().mean().backward()
            optimizer.step()
        results.append(model.cpu()(inputs))
    torch.testing.assert_close(*results, atol=5e-3, rtol=0)
