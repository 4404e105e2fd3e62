"""Blending of overlapping tiles."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vdc.apply import apply_to_batch
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.ops.tiling import compute_tiles
from vdc.planning import ApplyOptions
from vdc.steering.stage import SteeringStage


def test_steered_tiles_with_brightness_offsets_leave_no_seam(monkeypatch):
    def add_random_offset(stage, model, tile, *_):
        return tile + 0.02 * (2 * torch.rand(()) - 1)

    monkeypatch.setattr(SteeringStage, "steer_tile", add_random_offset)
    ramp = torch.linspace(0.2, 0.8, 2048).expand(1, 3, 64, -1)
    execution = ExecutionContext(run_with_model=lambda stage, side_px, run: run(object(), 256))
    edit = Edit((SteeringStage(None, None),))
    result = apply_to_batch(edit, ramp, None, ApplyOptions(), execution)
    assert (result - ramp).abs().max() > 0.01
    assert (result - ramp).diff().abs().max() < 0.5 / 255


@given(
    st.integers(1, 3000), st.integers(1, 40), st.sampled_from([128, 512]), st.sampled_from([0, 32])
)
def test_tile_weights_sum_to_one(height, width, side_px, overlap_px):
    total = torch.zeros(height, width)
    for box, row_weights, column_weights in compute_tiles(height, width, side_px, overlap_px):
        assert box.height <= side_px + 16
        box.crop(total).add_(row_weights * column_weights)
    assert F.l1_loss(total, torch.ones_like(total)) < 1e-6
