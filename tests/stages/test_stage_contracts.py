"""What the small stages guarantee: exact halos, any device, and colors outside the sRGB gamut."""

import pytest
import torch
import torch.nn.functional as F

from vdc.apply import apply_to_batch
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.ops.color import decode_srgb, encode_srgb
from vdc.ops.geometry import NormalizedBox
from vdc.planning import ApplyOptions
from vdc.stages.base import ImageContext
from vdc.stages.format1_network import Format1NetworkStage
from vdc.stages.grain import GrainStage
from vdc.stages.grayscale import GrayscaleStage
from vdc.stages.kernel import KernelStage
from vdc.stages.normalization import NormalizationStage, ToneMeasurement
from vdc.stages.overlay.stage import OverlayStage

# In linear sRGB: (40, 200, 60) of Adobe RGB, Display P3's red and green, and a ProPhoto cyan.
LINEAR_COLORS = [(-0.210, 0.586, 0.018), (1.225, -0.042, -0.020), (-0.225, 1.042, -0.079)]
LINEAR_COLORS += [(-0.40, 0.55, 0.60)]
WIDE_GAMUT_COLORS = encode_srgb(torch.tensor(LINEAR_COLORS))[:, :, None, None]
WIDE_GAMUT_IMAGES = WIDE_GAMUT_COLORS.repeat(1, 1, 48, 48)


def create_kernel():
    (stage := KernelStage()).taps.normal_(std=0.003)
    stage.rms_limit.fill_(0.02)
    return stage


def create_network(is_high_pass=False, averages_flips=False):
    stage = Format1NetworkStage()
    stage.is_high_pass, stage.averages_flips = is_high_pass, averages_flips
    return stage


def create_grain(frame_side_px=96, chroma=0.0):
    (stage := GrainStage(frame_side_px, 0.7, chroma)).strengths.copy_(torch.linspace(0, 0.06, 7))
    return stage


def create_overlay(is_removal=False):
    """White at an opacity of 0.5, in the bottom right quarter."""
    (stage := OverlayStage([0.5, 0.5, 0.5, 0.5], 1.0, [8, 8], is_removal)).layer.fill_(0.5)
    return stage


def create_normalization():
    stage = NormalizationStage(0.5, (0.5, 0.5, 0.0), (0.0, 0.5, 0.0))
    return stage.set_targets([ToneMeasurement.from_image(0.6 * torch.rand(1, 3, 32, 32))])


FILTER_FACTORIES = {
    "kernel": create_kernel,
    "network": create_network,
    "high-pass network with flips": lambda: create_network(True, True),
}
STAGE_FACTORIES = FILTER_FACTORIES | {
    "grain": create_grain,
    "magnified color grain": lambda: create_grain(40, 0.5),
    "overlay": create_overlay,
    "overlay removal": lambda: create_overlay(is_removal=True),
    "normalization": create_normalization,
    "grayscale": GrayscaleStage,
}


@torch.no_grad()
def apply_stage(stage, images, **execution):
    return apply_to_batch(
        Edit((stage,)), images, None, ApplyOptions(), ExecutionContext(**execution)
    )


def create_watermarked_image():
    return apply_stage(create_overlay(), 0.3 + 0.2 * torch.rand(1, 3, 96, 96))


@pytest.mark.parametrize("name", FILTER_FACTORIES)
def test_halo_equals_the_receptive_field(name):
    stage = FILTER_FACTORIES[name]().double()
    transform = stage.build_tile_transform(ImageContext(4, 128, lambda: None, is_out_of_range=True))
    radii_px = []
    for column in range(64, 68):  # every phase of the network's stride
        image = (0.2 + 0.6 * torch.rand(1, 3, 4, 128, dtype=torch.float64)).requires_grad_()
        with torch.enable_grad():
            transform(image, NormalizedBox())[..., column].sum().backward()
        columns = (image.grad.abs().amax((0, 1, 2)) > 1e-14).nonzero()
        radii_px.append(int((columns - column).abs().max()))
    assert max(radii_px) == stage.capabilities.halo_px


@pytest.mark.parametrize("name", STAGE_FACTORIES)
def test_accelerator_tiles_equal_the_whole_image_on_the_cpu(name, accelerator):
    stage, image = STAGE_FACTORIES[name](), create_watermarked_image()
    expected = apply_stage(stage, image)
    actual = apply_stage(stage, image.to(accelerator), tile_px=48)
    assert not torch.equal(expected, image)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", STAGE_FACTORIES)
def test_synchronization_count_is_independent_of_the_tile_count(name, simulated_device):
    stage, image, counts = STAGE_FACTORIES[name](), create_watermarked_image(), []
    for tile_px in (96, 48):
        simulated_device.reset_counts()
        apply_stage(stage, image, device=simulated_device.device, tile_px=tile_px)
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1]


def test_sharpening_keeps_wide_gamut_colors_and_adds_no_bright_fringe():
    (stage := KernelStage()).taps[10, 9:12] = torch.tensor([-0.25, 0.5, -0.25])
    image = torch.cat([WIDE_GAMUT_IMAGES, torch.full_like(WIDE_GAMUT_IMAGES, 0.5)], 3)
    result = apply_stage(stage, image)
    torch.testing.assert_close(result[..., :40], image[..., :40], rtol=0, atol=1e-4)
    assert (result - image)[..., 48:].abs().max() < 0.3  # a quarter of a step of about 1


def test_network_keeps_what_lies_outside_the_gamut():
    stage, clipped = create_network(), WIDE_GAMUT_IMAGES.clamp(0, 1)
    expected = WIDE_GAMUT_IMAGES + stage(clipped) - clipped
    torch.testing.assert_close(apply_stage(stage, WIDE_GAMUT_IMAGES), expected)


def test_grain_on_a_wide_gamut_color_has_the_strength_of_its_brightness():
    noise = apply_stage(create_grain(48), WIDE_GAMUT_IMAGES) - WIDE_GAMUT_IMAGES
    assert noise.mean((1, 2, 3)).abs().max() < 0.01
    assert noise.std((1, 2, 3)).tolist() == pytest.approx([0.029, 0.020, 0.036, 0.032], rel=0.15)


def test_grayscale_of_a_wide_gamut_color_is_that_of_the_nearest_nonnegative_color():
    levels = 255 * apply_stage(GrayscaleStage(), WIDE_GAMUT_COLORS)
    assert levels[:, 0].flatten().tolist() == pytest.approx([79, 93, 87, 133], abs=1)


def test_overlay_keeps_wide_gamut_colors_beside_it_and_its_removal_recovers_them():
    marked = apply_stage(create_overlay(), WIDE_GAMUT_IMAGES)
    torch.testing.assert_close(marked[..., :24, :], WIDE_GAMUT_IMAGES[..., :24, :])
    assert marked[..., 24:, 24:].min() > 0.1  # half white is inside the gamut
    recovered = apply_stage(create_overlay(is_removal=True), marked)
    torch.testing.assert_close(recovered, WIDE_GAMUT_IMAGES, rtol=0, atol=1e-4)


def test_normalization_scales_the_linear_light_of_wide_gamut_colors():
    image = F.pad(torch.cat(list(WIDE_GAMUT_COLORS), -1)[None], (30, 30, 30, 30), value=0.4)
    brighter = encode_srgb(2 * decode_srgb(image))
    stage = NormalizationStage(exposure=(0, 1, 0))
    stage.set_targets([ToneMeasurement.from_image(brighter)])
    torch.testing.assert_close(apply_stage(stage, image), brighter, rtol=0, atol=1e-3)
