"""Exported .cube files, checked against the edit and with ffmpeg."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from helpers import apply_pixel_edit, learn_pixel_edit, quantize_image

from devkit import samples
from vdc.edit import Edit
from vdc.image_io import read_pixels
from vdc.ops.conversion import to_pil
from vdc.serialization.cube import CUBE_SIZES, export_cube
from vdc.stages.kernel import KernelStage
from vdc.stages.look.stage import LookStage
from vdc.stages.look.terms import Term


@pytest.mark.parametrize("size", CUBE_SIZES)
def test_identity_is_written_with_red_changing_fastest(size):
    cube = export_cube(Edit((LookStage(),)), size, "warm")
    title, comment, header, *lines = cube.content.decode().splitlines()
    expected = np.indices((size,) * 3).reshape(3, -1)[::-1].T / (size - 1)
    assert (header, cube.notes) == (f"LUT_3D_SIZE {size}", [])
    assert title == 'TITLE "warm"'
    assert re.match("# .*colour space: sRGB", comment)
    np.testing.assert_allclose(np.loadtxt(lines), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("title", "expected"),
    [('a"\r\nLUT_1D_SIZE 2\u2028', "a'  LUT_1D_SIZE 2 "), ("夕" * 100, "夕" * 66)],
)
def test_title_stays_one_quoted_line_within_the_format_limit(title, expected):
    lines = export_cube(Edit((LookStage(),)), 2, title).content.decode().splitlines()
    assert (lines[0], len(lines)) == (f'TITLE "{expected}"', 3 + 2**3)


def test_omitted_spatial_effects_are_named():
    stage = LookStage([Term("glow", True, (("radius", 0.02),))])
    assert export_cube(Edit((stage,)), 33).notes == [
        "A LUT cannot hold, and so leaves out: a glow."
    ]


def test_edit_without_a_color_transform_has_no_lut():
    assert export_cube(Edit((KernelStage(),)), 33) is None


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_steep_curve_has_the_reported_error_in_ffmpeg(tmp_path):
    dark = quantize_image(samples.load_photo("astronaut", 240, 360) ** 2 / 6)
    edit = learn_pixel_edit(dark, quantize_image((6 * dark).clamp(max=1) ** 0.5)).edit
    cube, ramp = export_cube(edit, 65), (torch.arange(40) / 255).expand(1, 3, 8, -1)
    (tmp_path / "edit.cube").write_bytes(cube.content)
    to_pil(ramp).save(tmp_path / "in.png")
    command = ["ffmpeg", "-v", "error", "-i", "in.png", "-vf", "lut3d=edit.cube", "out.png"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = apply_pixel_edit(edit, ramp)
    errors = 255 * (read_pixels(tmp_path / "out.png") - expected).abs()
    reported_error = int(re.search(r"up to (\d+)", cube.notes[-1])[1])
    assert errors.max() == pytest.approx(reported_error, abs=1.5)
    # Over the first cell, the fitted entries are closer than exact samples of the curve.
    second_entry = apply_pixel_edit(edit, torch.full((1, 3, 1, 1), 1 / 64))
    sampling_errors = 255 * (second_entry * torch.arange(5) * 64 / 255 - expected[..., :1, :5])
    assert errors[..., :5].square().mean() < sampling_errors.square().mean()
