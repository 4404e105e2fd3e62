"""Streaming a video file through an edit, without ComfyUI."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from devkit import samples
from devkit.videos import read_frames, read_properties, write_video
from vdc import apply_edit, save_edit
from vdc.cli import main
from vdc.edit import Edit
from vdc.errors import VDCError
from vdc.execution import ExecutionContext
from vdc.image_io import ExportSettings
from vdc.ops.conversion import to_pil
from vdc.planning import ApplyOptions
from vdc.stages.affine import AffineStage
from vdc.video import VideoSource, edit_video

PHOTO = np.array(to_pil(samples.load_photo("coffee", 65, 97)))
FRAME = np.ascontiguousarray(PHOTO[:64, :96])
IDENTITY, DARKEN = Edit((AffineStage(),)), Edit((AffineStage(),))
DARKEN.stages[0].matrix[:, :3] = -0.5 * torch.eye(3)
HLG, PQ = (9, 18, 9, 1), (9, 16, 9, 1)
VARIANTS = {
    "ntsc.mp4": {"rate": Fraction(30000, 1001), "tags": (1, 1, 1, 1)},
    "variable.mp4": {"timestamps": [0, 1, 2, 9, 10, 30]},
    "full range.mov": {"tags": (1, 13, 1, 2)},
    "hlg.mov": {"codec": "libx265", "pixel_format": "yuv420p10le", "tags": HLG},
    "pq.mkv": {"pixel_format": "yuv422p10le", "tags": PQ, "audio_codec": "flac"},
    "prores.mov": {"codec": "prores_ks", "pixel_format": "yuv422p10le", "audio_codec": "pcm_s24le"},
    "silent.webm": {"codec": "libvpx-vp9", "audio_codec": None},
}


def edit_file(edit, path, **options):
    return apply_edit(edit, path, path.parent / "out", device="cpu", **options).path


@pytest.mark.parametrize("name", VARIANTS)
def test_codec_timestamps_depth_tags_and_sound_are_kept(tmp_path, name):
    path = write_video(tmp_path / name, [FRAME] * 6, **VARIANTS[name])
    result_path = edit_file(IDENTITY, path, quality=100)
    assert result_path.name == name
    assert read_properties(result_path) == read_properties(path)
    assert np.abs(read_frames(result_path) - read_frames(path)).mean() < 0.008


@pytest.mark.parametrize("tags", [(1, 1, 1, 1), (6, 6, 6, 2)])
def test_the_edit_sees_the_colors_that_a_player_shows(tmp_path, tags):
    path = write_video(tmp_path / "a.mp4", [np.full_like(FRAME, (200, 60, 30))], tags=tags)
    (stage := AffineStage()).matrix[0, 0] = -0.5
    actual = 255 * read_frames(edit_file(Edit((stage,)), path)).mean((0, 1, 2))
    expected = 255 * read_frames(path).mean((0, 1, 2)) * [0.5, 1, 1]
    assert actual == pytest.approx(expected, abs=2)


def test_10_bit_gradient_keeps_its_levels(tmp_path):
    ramp = np.broadcast_to(np.linspace(20000, 26000, 96)[:, None], FRAME.shape).astype(
        np.uint16, "C"
    )
    path = write_video(tmp_path / "a.mkv", [ramp], "ffv1", "yuv420p10le")
    assert len(np.unique(read_frames(edit_file(IDENTITY, path))[..., 1])) > 70  # 8 bits hold 24


def test_pq_is_edited_by_its_light_and_keeps_its_highlights(tmp_path):
    frame = np.full(FRAME.shape, 0.38 * 65535, np.uint16)  # 26 nits: gray, which HLG codes as 0.38
    frame[:32] = 0.9 * 65535  # 3,900 nits
    path = write_video(tmp_path / "a.mkv", [frame], "ffv1", "yuv420p10le", tags=PQ)
    actual = read_frames(edit_file(DARKEN, path))[0, (8, 56), 48, 1]
    assert actual == pytest.approx([0.9 - (0.752 - 0.443), 0.25], abs=0.02)


def test_chroma_stays_in_place(tmp_path):
    frame = np.full_like(FRAME, (200, 90, 90))
    frame[:, 48:] = 90, 140, 120
    path = write_video(tmp_path / "a.mp4", [frame])
    difference = read_frames(edit_file(IDENTITY, path, quality=100)) - read_frames(path)
    assert abs(difference[0, 32, 40:56, 0].sum()) < 0.08  # half a pixel gives 0.2


@pytest.mark.parametrize("name, codec", [("a.avi", "mjpeg"), ("a.webm", "libvpx-vp9")])
def test_odd_size_is_kept(tmp_path, name, codec):
    path = write_video(tmp_path / name, [PHOTO] * 2, codec, tags=(2, 2, 2, 2), audio_codec=None)
    assert np.abs(read_frames(edit_file(DARKEN, path)) - read_frames(path) / 2).mean() < 0.02


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_rotated_video_is_written_upright(tmp_path, degrees, is_mirrored):
    path = write_video(tmp_path / "a.mp4", [FRAME], display_rotation=(degrees, is_mirrored))
    expected = np.rot90(read_frames(path)[0], degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.abs(read_frames(edit_file(IDENTITY, path))[0] - expected).mean() < 0.02


@pytest.mark.parametrize("start_s", [1, 23])
def test_window_selects_frames_and_sound(tmp_path, start_s):
    frames = (np.full((16, 16, 3), 4 * index, np.uint8) for index in range(52))
    path = write_video(tmp_path / "a.mp4", frames, rate=Fraction(2))
    source = VideoSource(io.BytesIO(path.read_bytes()), start_s, 2)
    arguments = tmp_path, lambda suffix: tmp_path / f"b{suffix}", ApplyOptions(), ExecutionContext()
    result_path = edit_video(IDENTITY, source, *arguments, 95).path
    expected = [8 * start_s + 4 * index for index in range(4)]
    assert 255 * read_frames(result_path).mean((1, 2, 3)) == pytest.approx(expected, abs=1.9)
    actual = read_properties(result_path)
    assert actual["times"] == [0, 0.5, 1, 1.5]
    assert (actual["sound"][0][0], actual["sound"][-1][0]) == pytest.approx((0, 2), abs=0.03)


class WorkflowCancelled(BaseException):
    pass


def test_cancellation_and_bad_input_leave_no_file(tmp_path):
    def cancel_at_third_frame(stage, done, total, preview=None):
        if (done, total) == (2, 6):
            raise WorkflowCancelled

    path = write_video(tmp_path / "a.mp4", [FRAME] * 6)
    with pytest.raises(WorkflowCancelled):
        edit_file(IDENTITY, path, progress=cancel_at_third_frame)
    with pytest.raises(VDCError, match="no file was written"):
        edit_file(Edit(()), path)
    with pytest.raises(VDCError, match="give only metadata and name_suffix"):
        edit_file(IDENTITY, path, export="web")
    content = edit_file(IDENTITY, path).replace(path).read_bytes()  # its index comes first
    for damaged in (b"text", content[: len(content) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(VDCError, match=r"a\.mp4 cannot be read as a video"):
            edit_file(IDENTITY, path)
    assert not list((tmp_path / "out").iterdir())


def test_location_is_kept_or_removed(tmp_path):
    metadata = {"location": "+48.8500+002.3500/", "title": "Trip"}
    path = write_video(tmp_path / "a.mp4", [FRAME], metadata=metadata)
    for mode, expected in (
        ("keep all", {*metadata}),
        ("remove location", {"title"}),
        ("remove all", set()),
    ):
        with av.open(edit_file(IDENTITY, path, export=ExportSettings(metadata=mode))) as result:
            assert {key.partition("-")[0] for key in result.metadata} & {*metadata} == expected


def test_command_line_overwrites_nothing(tmp_path, capsys):
    path = write_video(tmp_path / "a.mp4", [FRAME] * 2)
    original = path.read_bytes()
    save_edit(DARKEN, edit_path := tmp_path / "edit.safetensors")
    assert main(["apply", str(edit_path), str(path), "-o", str(tmp_path), "--device", "cpu"]) == 0
    assert capsys.readouterr().out == f"2 frames edited. The result is {tmp_path / 'a_00001.mp4'}\n"
    assert path.read_bytes() == original
