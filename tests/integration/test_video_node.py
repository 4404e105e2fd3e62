"""Edit Video, in ComfyUI."""

import uuid

import numpy as np
import pytest
import torch

from devkit import samples
from devkit.graph import call_function, create_node
from devkit.server import WorkflowError
from devkit.videos import read_frames, read_properties, write_video
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr

PHOTO = samples.load_photo("coffee", 64, 96)


@pytest.fixture
def source_path(server):
    path = server.base_directory / "input" / f"{uuid.uuid4().hex}.mp4"
    frames = [np.array(to_pil(PHOTO))] * 12
    return write_video(path, frames, pixel_format="yuv420p10le", tags=(1, 1, 1, 1))


def edit_video(server, condition, video, **inputs):
    inputs = {"strength": 1, "filename_prefix": "clips/a"} | inputs
    node = create_node("VDCEditVideo", condition=condition, video=video, **inputs)
    (shown,) = server.run_nodes(node)
    (preview,) = shown["images"]
    assert (preview["type"], shown["animated"]) == ("output", [True])
    return server.base_directory / "output" / preview["subfolder"] / preview["filename"]


def test_loaded_video_is_edited_and_keeps_its_properties(server, grade, source_path):
    video = create_node("LoadVideo", file=source_path.name)
    path = edit_video(server, grade, video)
    assert read_properties(path) == read_properties(source_path)
    source, actual = (
        torch.from_numpy(read_frames(p)[:1]).movedim(-1, 1).float() for p in (source_path, path)
    )
    expected = samples.apply_grade(source)
    assert compute_psnr(actual, expected) > 8 + compute_psnr(source, expected)
    with pytest.raises(WorkflowError, match="leads out of the folder"):
        edit_video(server, grade, video, filename_prefix="../a")


def test_video_in_memory_keeps_an_odd_size_its_rate_and_its_sound(server, grade):
    images = server.upload_value(PHOTO[..., :63, :95].movedim(1, -1).repeat(4, 1, 1, 1))
    audio = server.upload_value({"waveform": torch.zeros(1, 2, 44100), "sample_rate": 44100})
    video = create_node("CreateVideo", images=images, fps=8.0, audio=audio)
    path = edit_video(server, grade, video, filename_prefix="memory/a", strength=0)
    actual = read_properties(path)
    assert (actual["size"], actual["times"]) == ((63, 95), [0, 0.125, 0.25, 0.375])
    assert actual["sound"][-1][0] == pytest.approx(0.5, abs=0.03)
    assert np.abs(read_frames(path)[0] - PHOTO[0, :, :63, :95].movedim(0, -1).numpy()).mean() < 0.02
    assert list(path.parent.iterdir()) == [path]


def test_trimmed_video_is_edited_in_its_window(server, grade, source_path):
    if "Video Slice" not in server.send_request("/object_info"):
        pytest.skip("this ComfyUI cannot trim a video")
    window = {"start_time": 0.25, "duration": 0.125, "strict_duration": False}
    video = create_node(
        "Video Slice", video=create_node("LoadVideo", file=source_path.name), **window
    )
    assert read_properties(edit_video(server, grade, video))["times"] == [0, 0.042, 0.083]


def test_steered_edit_runs_on_each_frame(server, tiny_vae_models, steering):
    path = server.base_directory / "input" / "steered.mp4"
    write_video(path, [np.array(to_pil(PHOTO))] * 2)
    steering = call_function("dataclasses:replace", steering, is_learned=True)
    models = {"model": tiny_vae_models.model, "vae": tiny_vae_models.vae, "strength": 0.3}
    result_path = edit_video(server, steering, create_node("LoadVideo", file=path.name), **models)
    assert read_properties(result_path) == read_properties(path)
    source, actual = (torch.from_numpy(read_frames(p)[:1]).float() for p in (path, result_path))
    apply_node = tiny_vae_models.apply_edit(steering, server.upload_value(source), strength=0.3)
    (expected,) = server.fetch_values(apply_node)
    assert compute_psnr(actual, expected) > 6 + compute_psnr(source, expected)
