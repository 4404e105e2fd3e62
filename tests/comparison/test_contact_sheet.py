"""The contact sheet's cells against full-size results, and its labels."""

from pathlib import Path

import pytest
import torch
from helpers import apply_pixel_edit

import vdc
from devkit import samples
from vdc.comparison.cells import CellRenderer
from vdc.comparison.sheet import draw_contact_sheet
from vdc.edit import Edit
from vdc.errors import VDCError
from vdc.execution import ExecutionContext
from vdc.ops.conversion import from_pil
from vdc.ops.geometry import resize_image
from vdc.reporting.labels import render_label
from vdc.reporting.report_image import BACKGROUND_COLOR, GAP_PX
from vdc.stages.gain import GainStage
from vdc.stages.kernel import KernelStage

pytestmark = pytest.mark.usefixtures("disable_gradients")
CASES_DIRECTORY = Path(__file__).parents[1] / "frozen" / "stages-0.3.0" / "cases"
IMAGE, OVERVIEW_SIZE = samples.load_photo("coffee", 256, 384), (64, 96)


def load_case(name):
    return vdc.load_edit(CASES_DIRECTORY / f"{name}.safetensors")


def create_sharpening():
    (stage := KernelStage()).taps[9:12, 9:12] = -1 / 9
    stage.taps[10, 10] += 1
    return Edit((stage,))


def render_cell(edit, **execution):
    renderer = CellRenderer.from_image(IMAGE, OVERVIEW_SIZE, 96, ExecutionContext(**execution))
    return renderer.render_cell(edit.stages), renderer.crop_box


@pytest.mark.parametrize("name", ["look-mixed", "overlay-border", "metering"])
def test_cell_matches_the_full_size_result(name, accelerator):
    cell, box = render_cell(load_case(name), device=accelerator)
    expected = apply_pixel_edit(load_case(name), IMAGE)
    torch.testing.assert_close(cell.crop.cpu(), box.crop(expected), rtol=0, atol=1e-3)
    assert (cell.overview.cpu() - resize_image(expected, *OVERVIEW_SIZE)).abs().mean() < 0.01


def test_filter_is_exact_in_the_crop_and_not_exaggerated_in_the_overview(accelerator):
    edit, small = create_sharpening(), resize_image(IMAGE, *OVERVIEW_SIZE)
    (cell, box), result = render_cell(edit, device=accelerator), apply_pixel_edit(edit, IMAGE)
    torch.testing.assert_close(cell.crop.cpu(), box.crop(result), rtol=0, atol=1e-3)
    expected = resize_image(result, *OVERVIEW_SIZE)
    naive_error = (apply_pixel_edit(edit, small) - expected).abs().mean()
    assert (cell.overview.cpu() - expected).abs().mean() < naive_error / 5


def test_crop_has_the_grain_of_the_full_size_result():
    cell, box = render_cell(load_case("grain-grey"))
    expected = box.crop(apply_pixel_edit(load_case("grain-grey"), IMAGE) - IMAGE).std()
    assert float((cell.crop - box.crop(IMAGE)).std()) == pytest.approx(float(expected), rel=0.2)


def test_seventh_edit_starts_a_block_with_its_own_original_and_transparency_shows():
    image = torch.full((1, 4, 64, 64), 0.6)
    image[:, 3] = (torch.arange(64) < 32).float()
    edits = [Edit((GainStage(-1, 0),), name=str(index)) for index in range(7)]
    row = 255 * draw_contact_sheet(edits, [image], 128, ExecutionContext()).image[0, 0, -GAP_PX - 1]
    cells = row[GAP_PX:].view(7, 64 + GAP_PX).round()
    assert cells[:3, 0].tolist() == [153, 111, BACKGROUND_COLOR[0]]
    assert cells[0, 40] == BACKGROUND_COLOR[0]


def test_oversized_sheet_is_refused_before_rendering():
    images = [torch.zeros(1, 3, 1, 1).expand(-1, -1, 4000, 4000)] * 20
    with pytest.raises(VDCError, match="limit is 100: lower cell_size"):
        draw_contact_sheet([Edit(())], images, 2048, ExecutionContext())


@pytest.mark.parametrize(
    "text", ["x" * 5000, "Тёплый закат " * 40, "<b>a & b", "1. \x00\x1b\ud800\uffff\n", "夕焼け"]
)
def test_label_fits_its_box(text):
    label = render_label(text, 16, 128, 64)
    assert label.width <= 128 and label.height <= 64 and label.getbbox()


def test_label_draws_markup_literally_and_keeps_the_end_of_a_long_name():
    assert render_label("<b>a</b>", 16, 400, 64).width > 4 * render_label("a", 16, 400, 64).width
    for stem in ("", "закат" * 60):
        first, second = (render_label(stem + end, 16, 128, 64).convert("RGB") for end in "жш")
        assert not torch.equal(from_pil(first), from_pil(second))
