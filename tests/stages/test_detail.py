"""The detail stage's forward model and fine-tuning."""

import pytest
import torch
from helpers import apply_pixel_edit

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.data.tiles import compute_mse
from vdc.edit import Edit
from vdc.errors import VDCError
from vdc.models.detail_network import STRIDE, DetailNetwork
from vdc.progress import ignore_progress
from vdc.stages.detail import stage as detail_stage
from vdc.stages.detail.fit import (
    TuningSchedule,
    condition_network,
    fine_tune_network,
    load_pretrained,
)
from vdc.stages.detail.stage import DetailStage, run_network

pytestmark = pytest.mark.usefixtures("disable_gradients")


def create_averaging_network():
    """Return a network with positive weights, so that every path carries a signal."""
    network = DetailNetwork()
    for parameter in network.parameters():
        parameter.fill_(1 / parameter[0].numel() if parameter.ndim > 1 else 0)
    return network


@pytest.fixture(scope="module")
def denoising_edit():
    before, after = samples.create_pair("noise", "chelsea", 96, 96)
    with torch.no_grad():
        network = condition_network(
            load_pretrained(), [(before, after, torch.ones_like(before[:, :1]))]
        )
    return Edit((DetailStage.from_network(network, "cleaned"),))


def test_halo_equals_the_receptive_field():
    start_px, network = 12 * STRIDE, create_averaging_network()
    with torch.enable_grad():
        image = torch.ones(1, 3, STRIDE, 2 * start_px + STRIDE, requires_grad=True)
        network(image)[..., start_px : start_px + STRIDE].sum().backward()
    first, last = image.grad.sum((0, 1, 2)).nonzero()[[0, -1], 0].tolist()
    extents = (start_px - first, last - (start_px + STRIDE - 1))
    assert max(extents) == DetailStage().capabilities.halo_px


def test_tiles_equal_one_pass_and_need_the_whole_halo(monkeypatch):
    # Random weights, since a pretrained network hardly uses the edge of its receptive field.
    network = DetailNetwork()
    for parameter in network.parameters():
        parameter.normal_(std=1.4 * parameter[0].numel() ** -0.5)
    list(network.parameters())[-2].mul_(0.01)
    edit = Edit((DetailStage.from_network(network, "changed"),))
    image = samples.load_photo("coffee", 75, 267)
    expected = apply_pixel_edit(edit, image, tile=512)

    def compute_tiling_error():
        return (apply_pixel_edit(edit, image, tile=96) - expected).abs().max()

    assert compute_tiling_error() < 2e-6
    monkeypatch.setattr(detail_stage, "HALO_PX", 48)
    assert compute_tiling_error() > 2e-5


def test_values_outside_srgb_pass_through(denoising_edit):
    image = 1.6 * samples.create_pair("noise", "coffee", 64, 64)[0] - 0.3
    clamped = image.clamp(0, 1)
    assert image.min() < 0 and image.max() > 1
    expected = apply_pixel_edit(denoising_edit, clamped) + image - clamped
    torch.testing.assert_close(apply_pixel_edit(denoising_edit, image), expected)


def test_accelerator_result_equals_the_cpu(denoising_edit, accelerator):
    image = samples.create_pair("noise", "coffee", 70, 90)[0]
    result = apply_pixel_edit(denoising_edit, image.to(accelerator))
    torch.testing.assert_close(
        result.cpu(), apply_pixel_edit(denoising_edit, image), rtol=0, atol=1e-4
    )


def test_synchronization_count_is_independent_of_the_tile_count(denoising_edit, simulated_device):
    image, counts = torch.rand(1, 3, 32, 96).to(simulated_device.device), []
    for tile_px in (128, 32):
        simulated_device.reset_counts()
        apply_pixel_edit(denoising_edit, image, tile=tile_px)
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1]


def test_convolutions_run_without_tf32_and_the_setting_is_restored():
    network, precisions = DetailNetwork(), []
    convolutions = torch.backends.cudnn.conv
    initial = convolutions.fp32_precision
    network.register_forward_hook(lambda *_: precisions.append(convolutions.fp32_precision))
    run_network(network, torch.rand(1, 3, 8, 8))
    assert (precisions, convolutions.fp32_precision) == (["ieee"], initial)


def test_fine_tuning_lowers_the_validation_error():
    before = samples.load_photo("chelsea", 96, 96)
    tiles = build_dataset([before], [0.8 * before], ignore_progress).read_tiles()
    steps = []
    network = fine_tune_network(DetailNetwork(), tiles, TuningSchedule(10, 3e-3), steps.append)
    results = [run_network(network, tile.before) for tile in tiles]
    assert steps == list(range(1, 11))
    assert compute_mse(tiles, Split.VALIDATION, results) < compute_mse(tiles, Split.VALIDATION) / 2


def test_diverged_fine_tuning_raises():
    before = samples.load_photo("chelsea", 64, 64)
    tiles = build_dataset([before], [0.8 * before], ignore_progress).read_tiles()
    with pytest.raises(VDCError, match="NaN or infinity appeared in the detail stage"):
        fine_tune_network(DetailNetwork(), tiles, TuningSchedule(3, 1e30), lambda _: None)
