"""Looks on wide-gamut colors, which are extended sRGB, and on linear light above 1."""

import pytest
import torch
from helpers import apply_pixel_edit, learn_pixel_edit, quantize_image
from look_helpers import EXAMPLE, QUERY, create_pair, create_random_look, create_term, fit_look

from devkit import samples
from vdc.edit import Edit
from vdc.ops.color import compute_luma, decode_srgb, encode_srgb
from vdc.ops.metrics import compute_psnr
from vdc.stages.look.gamut import compress_gamut, compute_compression
from vdc.stages.look.lut import build_color_grid
from vdc.stages.look.stage import LookStage
from vdc.stages.look.terms import TERM_TYPES

# name: (matrix from linear RGB to linear sRGB, gamma)
SPACES = {
    "Adobe RGB": ([[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]], 2.2),
    "Display P3": ([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]], 2.2),
    "ProPhoto": (
        [[2.0342, -0.7274, -0.3068], [-0.2288, 1.2317, -0.0029], [-0.0086, -0.1533, 1.1619]],
        1.8,
    ),
}
CLIPPING_MODES = ("always", "unless the picture goes beyond")


def to_srgb(image, space):
    matrix, gamma = SPACES[space]
    return encode_srgb(torch.einsum("ij,njhw->nihw", torch.tensor(matrix), image**gamma))


def from_srgb(image, space):
    matrix, gamma = SPACES[space]
    linear = torch.einsum("ij,njhw->nihw", torch.tensor(matrix).inverse(), decode_srgb(image))
    return linear.clamp(0, 1) ** (1 / gamma)


def apply_look(stage, image):
    return apply_pixel_edit(Edit((stage,)), image)


def apply_to_patch(stage, levels, space):
    """Return the 8-bit levels, in `space`, of the result for a uniform patch in that space."""
    patch = (torch.tensor(levels) / 255).view(1, 3, 1, 1).repeat(1, 1, 8, 8)
    return (255 * from_srgb(apply_look(stage, to_srgb(patch, space)), space))[0, :, 4, 4].tolist()


def learn_look(transform):
    return fit_look(create_pair(EXAMPLE, quantize_image(transform(EXAMPLE))))


def increase_saturation(image, factor):
    return compute_luma(image).lerp(image, factor).clamp(0, 1)


@pytest.fixture(scope="module")
def grayscale():
    return learn_look(lambda image: compute_luma(image).expand_as(image))


@pytest.fixture(scope="module")
def grade_look():
    return learn_look(samples.apply_grade)


def test_grayscale_look_maps_adobe_green_to_its_luma(grayscale):
    assert apply_to_patch(grayscale, (40, 200, 60), "Adobe RGB") == pytest.approx([137] * 3, abs=3)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("levels", [(50, 120, 230), (20, 180, 200)], ids=["sky", "pool"])
def test_grayscale_look_keeps_the_brightness_of_wide_gamut_colors(grayscale, levels, space):
    patch = to_srgb((torch.tensor(levels) / 255).view(1, 3, 1, 1), space)
    clipped_luma = 255 * float(compute_luma(patch.clamp(0, 1)))
    result = (255 * apply_look(grayscale, patch)).flatten()
    assert result.max() - result.min() < 3
    assert clipped_luma - 3 < result.mean() < clipped_luma + 45


def test_gamma_look_applies_to_adobe_green_as_in_its_own_space():
    result = apply_to_patch(learn_look(lambda image: image**0.93), (40, 200, 60), "Adobe RGB")
    assert result[1] == pytest.approx(203.4, abs=1.5)
    assert result == pytest.approx([45.5, 203.4, 66.4], abs=8)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("clip_mode", [*CLIPPING_MODES, "never"])
def test_identity_look_preserves_the_whole_gamut(clip_mode, space):
    colors = to_srgb(build_color_grid(9), space)
    result = apply_look(LookStage(clip_mode=clip_mode), colors)
    torch.testing.assert_close(decode_srgb(result), decode_srgb(colors), rtol=0, atol=1e-3)


@pytest.mark.parametrize("space", SPACES)
def test_learned_near_identity_look_nearly_preserves_wide_gamut_colors(space):
    colors = 0.15 + 0.7 * build_color_grid(6)
    result = apply_look(learn_look(lambda image: 0.99 * image), to_srgb(colors, space))
    assert compute_psnr(from_srgb(result, space), 0.99 * colors) > 42


def test_expansion_inverts_compression():
    colors = to_srgb(build_color_grid(9), "ProPhoto")
    compression = compute_compression(colors)
    compressed = compress_gamut(colors, compression)
    assert colors.min() < -10 and compressed.min() >= 0
    torch.testing.assert_close(compress_gamut(compressed, -compression), colors, rtol=0, atol=1e-3)


@pytest.mark.parametrize("boundary", [0.0, 1.0])
@pytest.mark.parametrize("channel", range(3))
def test_result_is_continuous_at_the_gamut_boundary(grade_look, channel, boundary):
    inside, outside = build_color_grid(7), build_color_grid(7)
    inside[:, channel], outside[:, channel] = boundary, boundary + (2 * boundary - 1) * 1e-4
    assert (apply_look(grade_look, inside) - apply_look(grade_look, outside)).abs().max() < 1 / 255


@pytest.mark.parametrize("clip_mode", CLIPPING_MODES)
def test_in_gamut_result_is_independent_of_wide_gamut_pixels(clip_mode):
    stage = create_random_look([create_term("vignette", True)], clip_mode, scale=0.1)
    stage.lut.uniform_(-0.2, 0.2)
    mixed = QUERY.clone()
    mixed[..., :1, :64] = to_srgb(build_color_grid(4), "ProPhoto")
    assert torch.equal(apply_look(stage, mixed)[..., 1:, :], apply_look(stage, QUERY)[..., 1:, :])


@pytest.mark.parametrize("is_post_lut", [False, True])
@pytest.mark.parametrize("name", TERM_TYPES)
def test_term_changes_wide_gamut_colors_about_as_much_as_srgb_colors(name, is_post_lut):
    stage = create_random_look([create_term(name, is_post_lut)])
    image = 0.1 + 0.8 * increase_saturation(QUERY, 2.0)
    wide = to_srgb(image, "Display P3")
    assert (wide.amin(1) < 0).float().mean() > 0.3
    change = (apply_look(stage, image) - image).abs().mean()
    assert (from_srgb(apply_look(stage, wide), "Display P3") - image).abs().mean() < 3 * change


@pytest.mark.parametrize("space", ["Adobe RGB", "Display P3"])
@pytest.mark.parametrize(
    ("transform", "min_psnr"),
    [
        (lambda image: image**0.8, 30),
        (lambda image: increase_saturation(image, 0.5), 34),
        (lambda image: increase_saturation(image, 1.2), 34),
    ],
    ids=["gamma", "desaturation", "saturation"],
)
def test_look_is_learned_from_a_wide_gamut_pair(transform, min_psnr, space):
    example, query = (0.05 + 0.9 * increase_saturation(x, 1.6) for x in (EXAMPLE, QUERY))
    stage = fit_look(create_pair(to_srgb(example, space), to_srgb(transform(example), space)))
    assert (to_srgb(query, space).amin(1) < 0).float().mean() > 0.15
    result = apply_look(stage, to_srgb(query, space))
    assert compute_psnr(from_srgb(result, space), transform(query)) > min_psnr


def test_linear_light_above_one_is_kept_unless_the_example_clips_it():
    gains = torch.tensor([1.2, 1.0, 0.8])[:, None, None]
    example, query = 4 * decode_srgb(EXAMPLE), 4 * decode_srgb(QUERY)

    def learn_and_apply(before, after):
        return apply_pixel_edit(learn_pixel_edit(before, after).edit, query)

    assert compute_psnr(learn_and_apply(example, gains * example), gains * query) > 40
    assert learn_and_apply(example, (gains * example).clamp(max=1)).max() == 1
    darkened = learn_and_apply(EXAMPLE, quantize_image(0.9 * EXAMPLE))
    assert darkened.max() > 3 and compute_psnr(darkened, 0.9 * query) > 35
