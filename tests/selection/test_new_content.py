"""The verdict says when an after needs new content."""

import pytest
import torch
import torch.nn.functional as F
from helpers import learn_pixel_edit, quantize_image

from devkit.samples import apply_grade, load_photo
from vdc.ops.color import compute_luma
from vdc.selection.evaluation import Outcome, Reason

PHOTO = load_photo("astronaut", 128, 128)
GRAY = quantize_image(compute_luma(PHOTO).expand_as(PHOTO))


def narrow_face(image):
    rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, 128)] * 2, indexing="ij")
    falloff = (-((columns + 0.12) ** 2 + (rows + 0.5) ** 2) / 0.06).exp()
    grid = torch.stack([columns + 0.5 * (columns + 0.12) * falloff, rows], 2)
    return F.grid_sample(image, grid[None], align_corners=True)


def paste_object(image):
    result = image.clone()
    result[..., 70:110, 20:60] = load_photo("chelsea", 40, 40)
    return result


def evaluate_pair(before, after):
    return learn_pixel_edit(before, quantize_image(after), steps=2).evaluation


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (narrow_face(PHOTO), Outcome.NOT_LEARNED),
        (apply_grade(narrow_face(PHOTO)), Outcome.PARTLY_LEARNED),
        (paste_object(PHOTO), Outcome.NOT_LEARNED),
    ],
    ids=["reshaped", "reshaped and graded", "object added"],
)
def test_new_shapes_are_reported(after, expected):
    evaluation = evaluate_pair(PHOTO, after)
    assert (evaluation.outcome, evaluation.reason) == (expected, Reason.NEW_CONTENT)


def test_colorizing_is_reported_beside_a_learned_change_of_tone():
    assert evaluate_pair(quantize_image(GRAY**1.5), PHOTO).reason is Reason.COLORIZATION


def test_toning_a_gray_image_is_learned():
    sepia = GRAY * torch.tensor([1.0, 0.9, 0.7]).view(3, 1, 1)
    assert evaluate_pair(GRAY, sepia).outcome is Outcome.LEARNED
