"""The Python API, without ComfyUI."""

import numpy as np
import pytest
import torch

import vdc
from devkit import samples
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr

BEFORE, AFTER = samples.create_pair("grade", "astronaut", 96, 96)
QUERY, EXPECTED = samples.create_pair("grade", "coffee", 64, 80)


@pytest.fixture(scope="module")
def edit():
    return vdc.learn_edit(BEFORE[0], to_pil(AFTER), device="cpu")


def test_saved_edit_applies_to_every_kind_of_image(edit, tmp_path):
    vdc.save_edit(edit, path := str(tmp_path / "new" / "edit.safetensors"))
    loaded = vdc.load_edit(path)
    to_pil(QUERY).save(tmp_path / "query.png")
    expected = vdc.apply_edit(edit, QUERY)
    assert expected.shape == QUERY.shape
    assert compute_psnr(expected, EXPECTED) > 38
    for image in (QUERY[0], (QUERY[0] * 255).round().byte(), to_pil(QUERY), tmp_path / "query.png"):
        torch.testing.assert_close(vdc.apply_edit(loaded, image, device="cpu"), expected[0])


def test_same_seed_learns_the_same_edit_from_files(edit, tmp_path):
    for name, image in (("a.png", BEFORE), ("b.png", AFTER)):
        to_pil(image).save(tmp_path / name)
    with torch.inference_mode():
        other = vdc.learn_edit(tmp_path / "a.png", [tmp_path / "b.png"], device="cpu")
    torch.testing.assert_close(vdc.apply_edit(other, QUERY), vdc.apply_edit(edit, QUERY))


def test_mask_of_another_size_limits_the_edit(edit):
    mask = torch.zeros(32, 40)
    mask[:, :20] = 1
    result = vdc.apply_edit(edit, QUERY, mask=mask)
    assert torch.equal(result[..., 48:], QUERY[..., 48:])
    assert compute_psnr(result[..., :32], EXPECTED[..., :32]) > 38


def test_strength_zero_returns_a_copy(edit):
    result = vdc.apply_edit(edit, QUERY, strength=0)
    assert torch.equal(result, QUERY)
    assert result.data_ptr() != QUERY.data_ptr()


def test_saving_overwrites_only_on_request(edit, tmp_path):
    (path := tmp_path / "edit.safetensors").write_text("old")
    with pytest.raises(vdc.VDCError, match="already exists"):
        vdc.save_edit(edit, path)
    assert path.read_text() == "old"
    vdc.save_edit(edit, path, overwrite=True)
    assert vdc.load_edit(path).summary == edit.summary


def test_learning_nothing_warns():
    with pytest.warns(UserWarning, match="Not learned"):
        vdc.learn_edit(BEFORE.mean(1, keepdim=True), BEFORE, preset="draft")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": QUERY.movedim(1, -1)}, r"image is .* shape \(1, 64, 80, 3\)"),
        ({"image": np.zeros((8, 8, 3))}, "image is a ndarray"),
        ({"strength": float("nan")}, "strength is nan: give a value from 0.0 to 2.0"),
        ({"match": "on"}, "match is 'on': give one of 'off'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"mask": torch.ones(2, 8, 8)}, "2 masks for 1 images"),
        ({"image": __file__, "output": "results", "region": torch.ones(2, 8, 8)}, "region has 2"),
        ({"output": "results"}, "output takes a path as image"),
    ],
)
def test_invalid_argument_is_named(edit, options, message):
    with pytest.raises(vdc.VDCError, match=message):
        vdc.apply_edit(edit, **{"image": QUERY} | options)
