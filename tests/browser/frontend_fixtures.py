"""The server, files and graphs of the frontend tests."""

import itertools
import os
import subprocess
import uuid
import zipfile
from contextlib import contextmanager
from functools import cache

import av
import camera_files
import numpy as np
from graph_editor import GraphEditor
from helpers import learn_pixel_edit
from PIL import Image
from playwright.sync_api import expect

from devkit import browser, paths, samples
from devkit.server import start_server
from vdc import save_edit
from vdc.ops.conversion import to_pil

BEFORE, AFTER = samples.create_pair("grade", "coffee", 64, 96)
MARKUP_NAME = "<img src=x onerror=alert(1)>.png" if os.name != "nt" else "&lt;b&gt;.png"
UPLOAD_LIMIT_FLAGS = ["--max-upload-size", "1"]
RED, GREEN, BLUE = range(3)
expect.set_options(timeout=30_000)


def write_tint_lut(path, channel):
    """Write a LUT that halves the two channels other than `channel`."""
    gains = np.where(np.arange(3) == channel, 1, 0.5)
    rows = [gains * corner[::-1] for corner in itertools.product((0, 1), repeat=3)]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.1f", header="LUT_3D_SIZE 2", comments="")


@cache
def learn_grade():
    return learn_pixel_edit(BEFORE, AFTER).edit


def write_inputs(server):
    """Write three edits, and a shoot of eight images of which only the last is flagged."""
    (shoot := server.base_directory / "input" / "shoot" / "day 2").mkdir(parents=True)
    for name in ("1.png", "2.tif", "3.avif", "4.webp", "5.png", MARKUP_NAME):
        to_pil(BEFORE).save(shoot.parent / name)
    to_pil(BEFORE).save(shoot / "6.jpg", exif=camera_files.build_exif())
    Image.new("RGB", (96, 64), "blue").save(shoot.parent / "unseen color.png")
    Image.new("RGB", (64, 48), "gray").save(server.base_directory / "input" / "gray.png")
    write_tint_lut(server.conditions_directory / "red.cube", RED)
    write_tint_lut(server.conditions_directory / "blue.cube", BLUE)
    save_edit(learn_grade(), server.conditions_directory / "a.safetensors")
    with av.open(server.base_directory / "input" / "gray.mp4", "w") as video:
        stream = video.add_stream("libx264", 24, width=64, height=48)
        frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48), "gray"))
        for each in [frame] * 3 + [None]:
            video.mux(stream.encode(each))


def create_load(name="a.safetensors"):
    return "VDCLoadCondition", {"condition_name": name}


def create_job(directory="shoot", **inputs):
    """Each job has its own output directory, so that none finds its results done before."""
    inputs |= {"condition": ["load", 0], "folder": directory, "save_in": uuid.uuid4().hex}
    return "VDCEditFolder", inputs


def create_apply_nodes(condition="load"):
    return {
        "image": ("VDCLoadImage", {"image": "gray.png"}),
        "apply": ("VDCApplyEdit", {"condition": [condition, 0], "image": ["image", 0]}),
        "preview": ("PreviewImage", {"images": ["apply", 0]}),
    }


def read_previewed_color(editor):
    """Return the mean RGB of the image that Preview Image received."""
    server, node_id = editor.server, str(editor.evaluate_on_node("preview", "node.id"))
    (output,) = server.wait_for_outputs(editor.last_prompt_id, [node_id])
    image = Image.open(server.base_directory / "temp" / output["images"][0]["filename"])
    return np.array(image).mean((0, 1))


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def download_archive(editor, title, directory):
    link = editor.find_panel(title).get_by_role("link", name="Download all")
    archive = zipfile.ZipFile(editor.download_file(link, directory))
    return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@contextmanager
def open_editor(flags):
    with start_server(["--cpu", *UPLOAD_LIMIT_FLAGS, *flags]) as server:
        write_inputs(server)
        with browser.open_frontend(server, (1800, 950)) as page:
            page.set_default_timeout(60_000)
            try:
                yield (editor := GraphEditor(page, server))
                assert not [stack for stack in editor.script_errors if "/extensions/" in stack]
            finally:
                server.process.kill()  # after a restart, it is not start_server's
                server.process.wait()


def restart_server(editor):
    server = editor.server
    server.process.kill()
    server.process.wait()
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server.process = subprocess.Popen(server.process.args, env=paths.build_environment(), **options)
    editor.wait_for_message("reconnected")
