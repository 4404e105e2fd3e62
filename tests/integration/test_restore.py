"""Restore Full Size. A simulated model returns the target, downsampled and shifted."""

import pytest
import torch
import torch.nn.functional as F
from helpers import compute_relative_error
from PIL import Image

from devkit import samples
from devkit.graph import create_node
from devkit.server import WorkflowError
from vdc.execution import ExecutionContext
from vdc.ops.color import compute_luma, decode_srgb, encode_srgb
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.filters import gaussian_blur
from vdc.ops.geometry import resize_image
from vdc.ops.metrics import compute_psnr
from vdc.restore.restore import restore_full_size

ORIGINAL = samples.load_photo("astronaut", 384, 384)
OBJECT = (..., slice(250, 330), slice(40, 130))
OBJECT_INTERIOR = (..., slice(262, 318), slice(52, 118))
COVERED = (..., slice(4, None), slice(4, None))  # the part that a drifted image shows
PORTRAIT = samples.load_photo("astronaut", 512, 512)[..., :256, 96:352]
FACE = (..., slice(56, 176), slice(72, 184))
FACE_INTERIOR = (..., slice(72, 168), slice(88, 168))


def simulate_drift(target):
    side = target.shape[-1]
    box = (4, 4, side, side)
    return from_pil(to_pil(target).resize((side // 2, side // 2), Image.Resampling.LANCZOS, box))


def add_object(image):
    image = image.clone()
    image[OBJECT] = samples.load_photo("chelsea", 80, 90)
    return image


def pixelate_image(image, block_px):
    means = F.avg_pool2d(image, block_px, ceil_mode=True)
    return F.interpolate(means, scale_factor=block_px)[..., : image.shape[2], : image.shape[3]]


def replace_face(obscured):
    target = PORTRAIT.clone()
    target[FACE] = obscured[FACE]
    return target


def compute_face_leakage(result, target, edited):
    """Return the fraction of the removed detail that `result` has beyond an upscaled `edited`."""
    upscaled = F.pad(resize_image(edited, 252, 252), (4, 0, 4, 0))
    added, removed = (result - upscaled)[FACE_INTERIOR], (PORTRAIT - target)[FACE_INTERIOR]
    return (added * removed).sum() / removed.square().sum()


def run_node(server, original, edited, **mask):
    inputs = {"original": server.upload_image(original), "edited": server.upload_image(edited)}
    return server.fetch_values(create_node("VDCRestoreFullSize", **inputs, **mask))[0].movedim(
        -1, 1
    )


@torch.no_grad()
def restore_image(original, edited, **execution):
    return restore_full_size(original, edited, None, ExecutionContext(**execution))[0]


def extract_detail(image, sigma_px=1.0):
    return image - gaussian_blur(image, sigma_px)


def test_node_keeps_the_original_detail_and_leaves_no_ghost_in_new_content(server, starter):
    target = add_object(samples.apply_grade(ORIGINAL))
    latent = starter.encode_image(server.upload_image(simulate_drift(target)))
    edited = server.fetch_values(starter.decode_latent(latent))[0].movedim(-1, 1)
    result, upscaled = run_node(server, ORIGINAL, edited), resize_image(edited, 380, 380)
    top = (..., slice(226), slice(None))
    baseline_db = compute_psnr(upscaled[top], target[COVERED][top])
    assert compute_psnr(result[top], target[top]) > baseline_db + 6
    error, hidden = (extract_detail(x, 4.0)[OBJECT_INTERIOR] for x in (result - target, ORIGINAL))
    assert abs((error * hidden).sum() / hidden.square().sum()) < 0.06
    assert compute_psnr(result[COVERED][OBJECT_INTERIOR], upscaled[OBJECT_INTERIOR]) > 32


def test_node_keeps_exact_values_where_unchanged_outside_the_mask_and_in_alpha(server):
    original = torch.cat([ORIGINAL, torch.rand(1, 1, 384, 384)], 1)
    mask = torch.ones(2, 384, 384)
    mask[1, :, 200:] = 0
    with_object, graded = add_object(ORIGINAL), samples.apply_grade(ORIGINAL)
    edited = torch.cat([simulate_drift(with_object), simulate_drift(graded)])
    first, second = run_node(server, original, edited, mask=server.upload_value(mask))
    assert (first[:, 10:200, 10:] == original[0, :, 10:200, 10:]).float().mean() > 0.99
    assert compute_psnr(first[:3][OBJECT_INTERIOR], with_object[0][OBJECT_INTERIOR]) > 25
    assert torch.equal(second[..., 200:], original[0, ..., 200:])
    assert torch.equal(second[3], original[0, 3])
    assert compute_psnr(second[:3, :, :200], graded[0, ..., :200]) > 36


def test_node_rejects_mismatched_batch_sizes(server):
    with pytest.raises(WorkflowError, match="2 originals for 3 edited"):
        run_node(server, torch.rand(2, 3, 8, 8), torch.rand(3, 3, 8, 8))


def test_drawn_outlines_are_more_accurate_than_a_perfectly_registered_upscale():
    target = ORIGINAL * (samples.draw_outlines(gaussian_blur(ORIGINAL, 1.0)) > 0.6)
    edited = simulate_drift(target)
    upscaled = from_pil(to_pil(edited).resize((380, 380), Image.Resampling.LANCZOS))
    baseline_db = compute_psnr(upscaled, target[COVERED])
    assert compute_psnr(restore_image(ORIGINAL, edited)[COVERED], target[COVERED]) > baseline_db


def test_a_blurred_image_gets_no_detail_from_its_original():
    target = gaussian_blur(ORIGINAL, 2.5)
    edited = simulate_drift(target)
    error = extract_detail(restore_image(ORIGINAL, edited) - target)[COVERED]
    assert error.norm() < 0.13 * extract_detail(ORIGINAL)[COVERED].norm()


def test_a_blurred_region_stays_blurred_and_a_darkened_region_keeps_its_detail():
    original = samples.load_photo("chelsea", 384, 384)
    target = original * (1 - 0.6 * torch.linspace(12, -36, 384).sigmoid())
    target[..., 256:] = gaussian_blur(original, 6.0)[..., 256:]
    detail = extract_detail(restore_image(original, simulate_drift(target)))
    darkened, blurred = (..., slice(8, 72)), (..., slice(288, None))
    assert compute_relative_error(detail[darkened], extract_detail(target)[darkened]) < 0.5
    assert detail[blurred].norm() < 0.15 * extract_detail(original)[blurred].norm()


def test_node_keeps_a_face_pixelated_after_a_vae_round_trip(server, starter):
    target = replace_face(pixelate_image(PORTRAIT, 8))
    latent = starter.encode_image(server.upload_image(simulate_drift(target)))
    edited = server.fetch_values(starter.decode_latent(latent))[0].movedim(-1, 1)
    assert compute_face_leakage(run_node(server, PORTRAIT, edited), target, edited) < 0.06


@pytest.mark.parametrize(
    "obscured",
    [pixelate_image(PORTRAIT, 4), pixelate_image(PORTRAIT, 11), gaussian_blur(PORTRAIT, 2.0)],
    ids=["4 px blocks", "11 px blocks", "blur"],
)
def test_an_obscured_face_stays_obscured_and_distant_pixels_are_restored(obscured):
    target = replace_face(obscured)
    edited = simulate_drift(target)
    result = restore_image(PORTRAIT, edited)
    assert compute_face_leakage(result, target, edited) < 0.06
    assert compute_psnr(result[..., 224:, :], PORTRAIT[..., 224:, :]) > 50


def test_a_fully_pixelated_image_gets_no_detail_from_its_original():
    target = pixelate_image(PORTRAIT, 6)
    edited = simulate_drift(target)
    assert compute_face_leakage(restore_image(PORTRAIT, edited), target, edited) < 0.06


def test_a_uniformly_soft_edited_image_gets_the_original_detail():
    edited = gaussian_blur(simulate_drift(PORTRAIT), 0.45)
    assert compute_psnr(restore_image(PORTRAIT, edited), PORTRAIT) > 45


def test_equal_inputs_give_equal_results():
    edited = simulate_drift(add_object(samples.apply_grade(ORIGINAL)))
    assert torch.equal(restore_image(ORIGINAL, edited), restore_image(ORIGINAL, edited))


@pytest.mark.parametrize(
    ("size", "edited_size"), [((1, 1), (8, 8)), ((40, 300), (9, 60)), ((64, 64), (200, 150))]
)
def test_result_has_the_original_size_for_any_sizes(size, edited_size):
    original, edited = (
        samples.load_photo("coffee", *size),
        samples.load_photo("chelsea", *edited_size),
    )
    result = restore_image(original, edited)
    assert result.shape == original.shape
    assert compute_psnr(result.mean((2, 3)), edited.mean((2, 3))) > 25


@pytest.mark.parametrize(
    ("edit", "expected_linear"),
    [
        (lambda image: image, (-0.21, 0.586, 0.018)),
        (lambda image: 0.8 * image, (-0.129, 0.356, 0.013)),
        (lambda image: compute_luma(image).expand_as(image), (0.195, 0.195, 0.195)),
    ],
    ids=["unchanged", "darkened", "grayscale"],
)
def test_a_wide_gamut_color_follows_the_edit_of_its_clipped_copy(edit, expected_linear):
    original = samples.load_photo("astronaut", 192, 192).clone()
    adobe_green = encode_srgb(torch.tensor([-0.21, 0.586, 0.018]))  # (40, 200, 60) in Adobe RGB
    original[..., 110:170, 20:80] = adobe_green[:, None, None]
    result = restore_image(original, simulate_drift(edit(original.clamp(0, 1))))
    assert decode_srgb(result[0, :, 140, 50]).tolist() == pytest.approx(expected_linear, abs=0.015)


def create_small_case():
    target = add_object(samples.apply_grade(ORIGINAL))
    return resize_image(ORIGINAL, 192, 192), simulate_drift(resize_image(target, 192, 192))


def test_accelerator_result_equals_the_cpu_result(accelerator):
    original, edited = create_small_case()
    actual = restore_image(original.to(accelerator), edited.to(accelerator), tile_px=96)
    assert actual.device == accelerator
    assert compute_psnr(actual.cpu(), restore_image(original, edited)) > 50


def test_synchronization_count_is_independent_of_the_tile_count(simulated_device):
    counts = []
    for tile_px in (192, 64):
        simulated_device.reset_counts()
        restore_image(*create_small_case(), device=simulated_device.device, tile_px=tile_px)
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1] > 0
