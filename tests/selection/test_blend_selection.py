"""Selection of the steering's blend, scored on images that it was not fitted to."""

import pytest
import torch

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.ops.color import compute_luma
from vdc.ops.filters import gaussian_blur
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.steering.blend_fit import fit_blend

pytestmark = pytest.mark.usefixtures("disable_gradients")


def select_blend(base, after, steered):
    """Return the blend, and whether it beats `base` alone."""
    tiles = build_dataset([base], [after], ignore_progress).read_tiles()
    return fit_blend(tiles, [steered], Split.VALIDATION, lambda: None).value


def simulate_colorization(name):
    """Return the before, the after, and a strong model's result: correct colors, but blurred."""
    image = samples.load_photo(name)
    return compute_luma(image).expand_as(image), image, gaussian_blur(image, 1.0)


def test_blend_beats_both_inputs():
    blend, is_useful = select_blend(*simulate_colorization("astronaut"))
    before, after, steered = simulate_colorization("coffee")
    best_input_psnr = max(compute_psnr(steered, after), compute_psnr(before, after))
    assert is_useful
    assert compute_psnr(blend(before, steered), after) > best_input_psnr + 4


def test_steering_that_only_adds_the_mean_color_is_unused():
    before, after, _ = simulate_colorization("astronaut")
    mean_change = (after - before).mean((2, 3), keepdim=True)
    assert not select_blend(before, after, gaussian_blur(before, 1.0) + mean_change)[1]


def test_replaced_content_does_not_leak_into_the_blend():
    def simulate_replacement(name):
        before = samples.load_photo(name)
        after, patch = before.clone(), (..., slice(40, 200), slice(60, 190))
        after[patch] = samples.load_photo("rocket")[patch]
        return before, after, gaussian_blur(after, 0.7)

    blend, _ = select_blend(*simulate_replacement("astronaut"))
    before, after, steered = simulate_replacement("coffee")
    result, interior = blend(before, steered), (..., slice(52, 188), slice(72, 178))
    leaked, replaced = (result - steered)[interior], (before - steered)[interior]
    leaked, replaced = leaked - leaked.mean(), replaced - replaced.mean()
    assert abs((leaked * replaced).sum() / replaced.square().sum()) < 0.03
    assert compute_psnr(result, after) > compute_psnr(steered, after)


def test_uninformative_steering_is_unused():
    before, after = samples.create_pair("noise", "astronaut")
    steered = gaussian_blur(before, 4.0) + 0.1 * torch.randn_like(before)
    assert not select_blend(before.lerp(after, 0.7), after, steered)[1]
