"""The shared tensor operations, against torch's own."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vdc.ops.geometry import NormalizedBox, PixelBox
from vdc.ops.least_squares import solve_least_squares
from vdc.ops.pooling import pool_max, pool_mean

sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(sizes, sizes)
def test_pooling_equals_adaptive_pooling(input_size, output_size):
    image = torch.randn(2, 3, *input_size)
    expected_mean = F.adaptive_avg_pool2d(image, output_size)
    torch.testing.assert_close(pool_mean(image, output_size), expected_mean)
    assert torch.equal(pool_max(image, output_size), F.adaptive_max_pool2d(image, output_size))


@given(sizes, sizes, st.data())
def test_sampling_a_box_equals_cropping_the_interpolated_map(map_size, frame_size, data):
    top, left = (data.draw(st.integers(0, side - 1)) for side in frame_size)
    height = data.draw(st.integers(1, frame_size[0] - top))
    box, maps = PixelBox(top, left, height, frame_size[1] - left), torch.rand(1, 2, *map_size)
    expected = box.crop(F.interpolate(maps, frame_size, mode="bilinear"))
    actual = NormalizedBox.from_pixels(box, *frame_size).sample_maps(maps, expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_weighted_ridge_solution_equals_the_augmented_lstsq(accelerator):
    design, target, weight, ridge = torch.randn(50, 4), torch.randn(50, 2), torch.rand(50), 3.0
    root = weight.sqrt()[:, None]
    expected = torch.linalg.lstsq(
        torch.cat([root * design, ridge**0.5 * torch.eye(4)]),
        torch.cat([root * target, torch.zeros(4, 2)]),
    ).solution
    actual = solve_least_squares(*(x.to(accelerator) for x in (design, target, weight)), ridge)
    assert actual.device.type == accelerator.type
    torch.testing.assert_close(actual.cpu(), expected)
