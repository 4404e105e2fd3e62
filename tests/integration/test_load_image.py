import pytest
import torch
from PIL import Image

from devkit import samples
from devkit.graph import Models, create_node
from devkit.server import WorkflowError
from vdc.ops.conversion import from_pil, to_pil

PHOTO = to_pil(samples.load_photo("coffee", 32, 48))
ORIGINAL = from_pil(PHOTO).movedim(1, -1)
PAINTED_NAME = "clipspace/clipspace-painted-masked-{}.png [input]"


def apply_to_file(server, grade, name, left_alpha):
    """Save PHOTO with `left_alpha` in its left half, and return the edited IMAGE."""
    alpha = Image.new("L", PHOTO.size, 255)
    alpha.paste(left_alpha, (0, 0, 24, 32))
    (image := PHOTO.copy()).putalpha(alpha)
    path = server.base_directory / "input" / name.removesuffix(" [input]")
    path.parent.mkdir(exist_ok=True)
    image.save(path)
    loader = create_node("VDCLoadImage", image=name)
    return server.fetch_values(Models().apply_edit(grade, loader, mask=loader[1]))[0]


def compute_change_by_half(result):
    return [half.abs().mean().item() for half in (result[..., :3] - ORIGINAL).chunk(2, 2)]


def test_only_a_painted_area_changes_and_it_stays_opaque(server, grade):
    result = apply_to_file(server, grade, PAINTED_NAME.format(1), 0)
    painted_change, other_change = compute_change_by_half(result)
    assert result.shape[-1] == 3
    assert painted_change > 0.01
    assert other_change < 1e-6


def test_an_erased_mask_edits_the_whole_image(server, grade):
    assert (
        min(compute_change_by_half(apply_to_file(server, grade, PAINTED_NAME.format(2), 255)))
        > 0.01
    )


def test_a_transparent_file_is_edited_everywhere_and_keeps_its_alpha(server, grade):
    result = apply_to_file(server, grade, "cut-out.png", 51)
    assert min(compute_change_by_half(result)) > 0.01
    torch.testing.assert_close(result[0, 0, [0, -1], 3], torch.tensor([0.2, 1.0]))


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.png", "no image named"), ("../models/x.png [input]", "leads out of the folder")],
)
def test_a_missing_or_outside_file_is_refused(server, name, message):
    with pytest.raises(WorkflowError, match=message):
        server.fetch_values(create_node("VDCLoadImage", image=name))
