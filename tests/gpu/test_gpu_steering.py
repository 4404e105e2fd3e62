"""The steering on a GPU: precisions, offloading, dynamic VRAM and an 8 GiB limit."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from helpers import FAMILIES, compute_relative_error

from devkit import paths, samples
from devkit.graph import Models, call_function
from devkit.server import WorkflowError, start_server

HAS_CUDA = torch.cuda.is_available()
HOST_ARGUMENTS = (paths.get_host_directory() / "comfy" / "cli_args.py").read_text("utf-8")
VRAM_LIMIT_GIB = 8

pytestmark = pytest.mark.skipif(
    not (HAS_CUDA or torch.backends.mps.is_available()), reason="needs a GPU"
)
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
needs_dynamic_vram = pytest.mark.skipif(
    not HAS_CUDA or "--disable-dynamic-vram" not in HOST_ARGUMENTS,
    reason="needs CUDA and a ComfyUI with dynamic VRAM",
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(None, id="all"),
        pytest.param(VRAM_LIMIT_GIB, id="8GiB", marks=needs_cuda),
    ],
)
def vram_gib(request):
    return request.param


@contextmanager
def start_gpu_server(vram_gib, flags=(), model_directories=()):
    if vram_gib and "--vram-headroom" in HOST_ARGUMENTS:  # dynamic VRAM bypasses torch's allocator
        total_gib = torch.cuda.get_device_properties(0).total_memory / 2**30
        flags = [*flags, f"--vram-headroom={max(0, total_gib - vram_gib):.1f}"]
    with start_server(flags, model_directories) as server:
        if vram_gib:
            server.run_nodes(call_function("inside.options:limit_vram", limit_gib=vram_gib))
        yield server


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def gpu_server(vram_gib, checkpoint_directory):
    with start_gpu_server(vram_gib, model_directories=[checkpoint_directory]) as server:
        yield server


def request_gradient(model):
    return call_function("inside.references:compute_pack_gradient", model)


@pytest.fixture(scope="module")
def cpu_gradient(server, starter):
    return server.fetch_values(request_gradient(starter.model))[0]


@needs_cuda
def test_vram_limit_rejects_a_larger_allocation():
    with start_gpu_server(VRAM_LIMIT_GIB) as server:
        server.run_nodes(call_function("inside.options:allocate_vram", size_gib=1))
        with pytest.raises(WorkflowError, match=r"(?i)memory|allocation"):
            server.run_nodes(call_function("inside.options:allocate_vram", size_gib=VRAM_LIMIT_GIB))


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_of_each_family_matches_the_cpu(server, gpu_server, name):
    gradient = request_gradient(Models.from_random_weights(name, dtype="float32").model)
    (actual,), (expected,) = gpu_server.fetch_values(gradient), server.fetch_values(gradient)
    assert compute_relative_error(actual, expected) < 0.01


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        pytest.param(["--fp32-unet", "--highvram"], 0.01, id="fp32"),
        pytest.param(["--fp16-unet", "--highvram"], 0.03, id="fp16"),
        pytest.param(["--bf16-unet", "--highvram"], 0.15, id="bf16"),
        pytest.param(["--fp16-unet", "--novram"], 0.03, id="offloaded"),
    ],
)
def test_starter_gradient_matches_the_cpu(vram_gib, starter, cpu_gradient, flags, tolerance):
    with start_gpu_server(vram_gib, flags) as server:
        (actual,) = server.fetch_values(request_gradient(starter.model))
    assert compute_relative_error(actual, cpu_gradient) < tolerance


@needs_dynamic_vram
def test_gradient_under_dynamic_vram_matches_the_cpu(gpu_server, starter, cpu_gradient):
    is_dynamic = call_function("vdc.host.autograd:is_dynamic", starter.model)
    is_dynamic, actual = gpu_server.fetch_values(is_dynamic, request_gradient(starter.model))
    assert is_dynamic
    assert compute_relative_error(actual, cpu_gradient) < 0.03


@pytest.mark.parametrize("name", ["sd1", "flux"])
def test_fp8_gradient_matches_that_of_the_rounded_weights(server, gpu_server, name):
    model = Models.from_random_weights(name, dtype="float8_e4m3fn", cast="float16").model
    reference = call_function(
        "inside.references:compute_reference_gradient", name=name, stored="float8_e4m3fn"
    )
    (actual,) = gpu_server.fetch_values(request_gradient(model))
    (expected,) = server.fetch_values(reference)
    assert compute_relative_error(actual, expected) < 0.03


@pytest.mark.parametrize("flags", [[], ["--novram"]], ids=["default", "offloaded"])
def test_learning_through_the_model_and_the_vae_reduces_the_error(vram_gib, starter, flags):
    before, after = samples.create_pair("rain", "astronaut")
    with start_gpu_server(vram_gib, flags) as server:
        pair = [server.upload_image(image) for image in (before, after)]
        condition = starter.learn_edit(*pair, "standard", iterations=20, pixel_loss="on")
        (result,) = server.fetch_values(starter.apply_edit(condition, pair[0]))
    assert (result.movedim(-1, 1) - after).norm() < 0.8 * (before - after).norm()


def assert_learns_and_applies(server, models):
    """Learn `standard` briefly from a 512 px pair, and apply the steering at 1024 px."""
    pair = map(server.upload_image, samples.create_pair("noise", "astronaut", 512, 512))
    condition = models.learn_edit(*pair, "standard", iterations=2)
    image = server.upload_image(samples.load_photo("coffee", 1024, 1024))
    half, full = server.fetch_values(
        *(
            models.apply_edit(condition, image, strength, stages="steering alone")
            for strength in (0.5, 1)
        )
    )
    assert full.shape == (1, 1024, 1024, 3)
    assert (full - half).abs().mean() > 1e-4


@needs_cuda
def test_full_size_sd15_checkpoint_learns_and_applies(gpu_server, checkpoint_directory):
    path = checkpoint_directory / "random-sd15.safetensors"
    if not path.exists():
        command = [sys.executable, "-m", "devkit.random_checkpoint", str(path)]
        subprocess.run(command, check=True, env=paths.build_environment())
    assert_learns_and_applies(gpu_server, Models.from_checkpoint(path))


@needs_cuda
def test_full_size_sdxl_learns_and_applies(gpu_server):
    assert_learns_and_applies(
        gpu_server,
        replace(
            Models.from_random_weights("full sdxl"), vae=Models.from_random_weights("full sd1").vae
        ),
    )
