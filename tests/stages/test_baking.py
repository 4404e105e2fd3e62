"""Runs of color maps that are baked into one LUT for large images."""

import pytest
import torch
from helpers import apply_pixel_edit

from devkit import samples
from vdc.edit import Edit
from vdc.stages import baking
from vdc.stages.base import Capabilities, Stage

IMAGE = samples.load_photo("coffee", 96, 128)


class FunctionStage(Stage):
    """Applies `function`, and records the width of each tile that it receives."""

    def __init__(self, function, **capabilities):
        super().__init__()
        self.function, self.tile_widths = function, []
        self._capabilities = Capabilities(**capabilities or {"is_pointwise": True})

    @property
    def capabilities(self):
        return self._capabilities

    def build_tile_transform(self, context):
        def transform_tile(tile, box):
            self.tile_widths.append(tile.shape[3])
            return self.function(tile)

        return transform_tile


@pytest.fixture(autouse=True)
def bake_small_images(monkeypatch):
    monkeypatch.setattr(baking, "MIN_PIXEL_COUNT", 10_000)


def apply_curve(image):
    return image + 0.1 * torch.sin(torch.pi * image.roll(1, 1))


def test_run_of_color_maps_is_applied_as_one_lut():
    stages = (FunctionStage(apply_curve), FunctionStage(torch.square))
    result = apply_pixel_edit(Edit(stages), IMAGE)
    assert all(IMAGE.shape[3] not in stage.tile_widths for stage in stages)
    assert (result - apply_curve(IMAGE).square()).abs().max() < baking.MAX_ERROR


def test_single_stage_is_baked_only_if_it_depends_on_the_image():
    fixed = FunctionStage(apply_curve)
    adaptive = FunctionStage(apply_curve, is_pointwise_per_image=True)
    for stage in (fixed, adaptive):
        apply_pixel_edit(Edit((stage,)), IMAGE)
    assert fixed.tile_widths == [IMAGE.shape[3]] and IMAGE.shape[3] not in adaptive.tile_widths


@pytest.mark.parametrize(
    ("function", "image"),
    [
        (lambda x: (4 * x).floor() / 4, IMAGE),
        (apply_curve, 2 * IMAGE - 0.5),
        (apply_curve, IMAGE[..., :64]),
    ],
    ids=["discontinuous", "out of range", "small"],
)
def test_result_is_exact_where_a_lut_would_be_inaccurate_or_slower(function, image):
    edit = Edit((FunctionStage(apply_curve), FunctionStage(function)))
    torch.testing.assert_close(apply_pixel_edit(edit, image), function(apply_curve(image)))


def test_overshoot_of_an_earlier_stage_bypasses_the_lut():
    gain = FunctionStage(lambda x: 3 * x - 1, is_pointwise=False)
    edit = Edit((gain, FunctionStage(apply_curve), FunctionStage(apply_curve)))
    expected = apply_curve(apply_curve(3 * IMAGE - 1))
    torch.testing.assert_close(apply_pixel_edit(edit, IMAGE), expected)
