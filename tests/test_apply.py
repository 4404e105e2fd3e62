"""The tile executor: composition, masks, strips and devices."""

import pytest
import torch

from vdc import apply
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.ops.filters import compute_blur_radius, gaussian_blur
from vdc.planning import ApplyOptions
from vdc.stages.base import Capabilities, Stage
from vdc.stages.sequence import StageSequence


class BlurStage(Stage):
    capabilities = Capabilities(halo_px=compute_blur_radius(2.0))

    def build_tile_transform(self, context):
        return lambda tile, box: gaussian_blur(tile, 2.0)


class MeanGainStage(Stage):
    """Multiplies by the mean of the context's image, so it shows which context it received."""

    capabilities = Capabilities(updates_image_context=True)

    def build_tile_transform(self, context):
        mean = context.downsampled_image.mean()
        return lambda tile, box: tile * mean


EDIT = Edit((MeanGainStage(), BlurStage(), MeanGainStage(), BlurStage()))


def apply_edit(images, edit=EDIT, masks=None, strength=1.0, **execution):
    options = ApplyOptions(strength)
    return apply.apply_to_batch(edit, images, masks, options, ExecutionContext(**execution))


def test_tiles_agree_with_the_whole_image():
    image = torch.rand(1, 3, 100, 150)
    expected = gaussian_blur(gaussian_blur(image, 2.0), 2.0) * image.mean() ** 3
    torch.testing.assert_close(apply_edit(image, tile_px=32), expected)


def test_nested_sequences_equal_their_flat_list():
    first, second, third, fourth = EDIT.stages
    nested = Edit((StageSequence([StageSequence([first, second]), StageSequence(), third]), fourth))
    image = torch.rand(1, 3, 70, 90)
    assert nested.list_stages() == list(EDIT.stages)
    assert StageSequence(nested.stages).capabilities.halo_px == 2 * second.capabilities.halo_px
    assert torch.equal(apply_edit(image, nested, tile_px=32), apply_edit(image, tile_px=32))


@pytest.mark.parametrize("resident_pixels", [10_000, 1_000_000], ids=["strips", "whole image"])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("input_is_on_device", [False, True])
def test_accelerator_result_equals_the_cpu_result(
    accelerator, monkeypatch, resident_pixels, is_masked, input_is_on_device
):
    monkeypatch.setattr(apply, "MAX_RESIDENT_PIXELS", resident_pixels)
    images = torch.rand(2, 130, 150, 4).movedim(-1, 1)
    options = {"masks": list(torch.rand(2, 130, 150)) if is_masked else None, "strength": 1.5}
    inputs = images.to(accelerator) if input_is_on_device else images
    device = None if input_is_on_device else accelerator
    actual = apply_edit(inputs, **options, device=device, tile_px=32)
    assert actual.device == inputs.device
    torch.testing.assert_close(actual.cpu(), apply_edit(images, **options))


@pytest.mark.parametrize("masks", [None, [torch.ones(128, 128)]], ids=["unmasked", "masked"])
def test_synchronization_count_is_independent_of_the_tile_count(simulated_device, masks):
    counts = []
    for tile_px in (128, 16):
        simulated_device.reset_counts()
        image = torch.rand(1, 3, 128, 128)
        apply_edit(
            image, masks=masks, strength=0.5, device=simulated_device.device, tile_px=tile_px
        )
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1] > 0
