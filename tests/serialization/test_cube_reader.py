"""Imported .cube files, checked against FFmpeg's lut3d and lut1d filters."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from helpers import apply_pixel_edit

import vdc
from vdc.errors import VDCError
from vdc.ops.color import encode_srgb
from vdc.serialization.cube_reader import MAX_FILE_MIB
from vdc.stages.look.lut import build_color_grid

IDENTITY_ROWS = "0 0 0\n1 0 0\n0 1 0\n1 1 0\n0 0 1\n1 0 1\n0 1 1\n1 1 1\n"
NEGATIVE_ROWS = "".join(reversed(IDENTITY_ROWS.splitlines(keepends=True)))
NEGATIVE = f"LUT_3D_SIZE 2\n{NEGATIVE_ROWS}"


@pytest.fixture
def image():
    """Random colors, then every tie between channels."""
    return torch.cat([torch.rand(1, 3, 1, 512), build_color_grid(8)], 2)


@pytest.fixture
def load_content(tmp_path):
    def write_and_load(content, name="look.cube"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return vdc.load_edit(tmp_path / name)

    return write_and_load


def format_rows(rows):
    return "".join(f"{red:.6f} {green:.6f} {blue:.6f}\n" for red, green, blue in rows.tolist())


def apply_in_ffmpeg(filter_name, path, image):
    frame = av.VideoFrame.from_ndarray(image[0].movedim(0, -1).contiguous().numpy(), "gbrpf32le")
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add(filter_name, file=str(path)), graph.add("buffersink"))
    graph.configure()
    graph.vpush(frame)
    return torch.from_numpy(np.array(graph.vpull().to_ndarray())).movedim(-1, 0)[None].clamp(0, 1)


@pytest.mark.parametrize(("dimension_count", "size"), [(3, 2), (3, 17), (1, 2), (1, 1024)])
@pytest.mark.parametrize("domain", ["", "DOMAIN_MIN 0 0 0\nDOMAIN_MAX 1.5 2 1\n"])
def test_random_table_agrees_with_ffmpeg(
    load_content, tmp_path, image, dimension_count, size, domain
):
    rows = format_rows(1.4 * torch.rand(size**dimension_count, 3) - 0.2)
    edit = load_content(f"LUT_{dimension_count}D_SIZE {size}\n{domain}{rows}")
    expected = apply_in_ffmpeg(f"lut{dimension_count}d", tmp_path / "look.cube", image)
    torch.testing.assert_close(apply_pixel_edit(edit, image), expected, rtol=0, atol=2e-4)


def test_export_round_trips_and_agrees_with_ffmpeg(tmp_path, image):
    edit = vdc.adjust_edit(vdc.Edit(()), exposure=-0.5, warmth=0.5)
    vdc.save_edit(edit, path := tmp_path / "тёплый.CUBE")
    loaded = vdc.load_edit(path)
    actual = apply_pixel_edit(loaded, image)
    torch.testing.assert_close(actual, apply_pixel_edit(edit, image), rtol=0, atol=1 / 255)
    torch.testing.assert_close(actual, apply_in_ffmpeg("lut3d", path, image), rtol=0, atol=1e-5)
    assert loaded.name == "тёплый"
    assert loaded.summary.startswith('A 3D LUT of 65 points, titled "тёплый".\nThe edit: darker')


@pytest.mark.parametrize(
    "content",
    [
        NEGATIVE.replace("\n", "\r\n").encode("utf-8-sig"),
        NEGATIVE.replace("\n", "\r").rstrip(),
        NEGATIVE.encode("utf-16"),
        f'#Créé par X\n\nTITLE "Été #2"\n{NEGATIVE}\n\n'.encode("latin-1"),
        NEGATIVE.replace(" ", "\t").replace("\n", "  # note\n\n ").lower(),
        f"LUT_IN_VIDEO_RANGE\nLUT_3D_INPUT_RANGE 0.0 1.0\n{NEGATIVE}",
        "LUT_3D_SIZE 2\n" + NEGATIVE_ROWS.replace("0", "-.0").replace("1", "+1E+0"),
        "DOMAIN_MIN -1 -2 0\nDOMAIN_MAX 1 2 4\nLUT_1D_SIZE 2\n2 3 1\n0 -1 -3\n",
    ],
)
def test_dialects_give_the_same_edit(load_content, image, content):
    torch.testing.assert_close(apply_pixel_edit(load_content(content), image), 1 - image)


def test_resolve_shaper_is_unclipped_and_survives_resaving(load_content, tmp_path, image):
    header = "LUT_1D_SIZE 3\nLUT_1D_INPUT_RANGE -1 3\nLUT_3D_SIZE 2\nLUT_3D_INPUT_RANGE 2 6\n"
    edit = load_content(f"{header}2 2 2\n4 4 4\n4.4 4.4 4.4\n{NEGATIVE_ROWS}")
    vdc.save_edit(edit, tmp_path / "saved.safetensors")
    for each in (edit, vdc.load_edit(tmp_path / "saved.safetensors")):
        torch.testing.assert_close(apply_pixel_edit(each, image), 1 - (image + 1) / 4)
        assert apply_pixel_edit(each, torch.full((1, 3, 1, 1), 2.0)).mean() == pytest.approx(0.45)


def test_identity_keeps_colors_beyond_srgb(load_content):
    colors = encode_srgb(torch.tensor([[-0.21, 0.586, 0.018], [1.225, -0.042, -0.02], [3, 2, 1]]))
    edit, image = load_content(f"LUT_3D_SIZE 2\n{IDENTITY_ROWS}"), colors.T[None, :, None]
    torch.testing.assert_close(apply_pixel_edit(edit, image), image, rtol=0, atol=1e-4)


def test_pixel_is_clipped_alike_in_a_wide_gamut_image(load_content, image, accelerator):
    edit = load_content("LUT_3D_SIZE 3\n" + format_rows(2 * torch.rand(27, 3) - 0.5))
    extended = torch.cat([image, image - 0.1], 2).to(accelerator)
    actual = apply_pixel_edit(edit, extended)[:, :, :2].cpu()
    torch.testing.assert_close(actual, apply_pixel_edit(edit, image))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start with LUT_3D_SIZE"),
        (bytes(range(256)), "does not start with LUT_3D_SIZE"),
        ("<!DOCTYPE html>\n<html>", "does not start with LUT_3D_SIZE"),
        ("LUT_3D_SIZE 2\n", "has 0 entries, and its size calls for 8"),
        (NEGATIVE[:-6], "has 7 entries, and its size calls for 8"),
        (NEGATIVE + "0 0 0", "has 9 entries"),
        (NEGATIVE[:-3], "line 9, '0 0', is not three numbers"),
        (NEGATIVE.replace("1 1 1", "1,0 1,0 1,0"), "line 2, '1,0 1,0 1,0', is not three"),
        (NEGATIVE.replace("0 0 0", "0 nan 0"), "an entry is NaN"),
        (NEGATIVE.replace("0 0 0", "0 1e99 0"), "an entry is NaN or beyond"),
        ("LUT_3D_SIZE 1\n0 0 0", r"size is 1, outside 2\.\.144"),
        ("LUT_3D_SIZE 2.5\n0 0 0", "not an integer"),
        ("LUT_3D_SIZE nan\n0 0 0", "not an integer"),
        ("LUT_3D_SIZE big\n0 0 0", "LUT_3D_SIZE is 'big', which is not a number"),
        (f"DOMAIN_MIN 0 0\n{NEGATIVE}", "DOMAIN_MIN is '0 0', which is not 3 numbers"),
        (f"DOMAIN_MAX 1 0 1\n{NEGATIVE}", "input range .* is empty"),
        ("LUT_3D_SIZE 256\nunread", "has a LUT_3D_SIZE of 256, and the limit is 144"),
    ],
)
def test_invalid_file_error_names_the_file_and_the_cause(load_content, content, message):
    with pytest.raises(VDCError, match=rf"^look\.cube .*{message}"):
        load_content(content)


def test_oversized_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.cube").open("wb") as file:
        file.truncate((MAX_FILE_MIB << 20) + 1)
    with pytest.raises(VDCError, match=f"over the limit of {MAX_FILE_MIB} MiB"):
        vdc.load_edit(path)
