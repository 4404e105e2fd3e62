"""The pack's HTTP routes, with the names and paths that a client can send."""

import io
import json
import os
import urllib.error
import urllib.request
import zipfile
from urllib.parse import urlencode

import camera_files
import pytest
import torch
from PIL import Image

from devkit.graph import create_node
from vdc.image_io import read_pixels
from vdc.ops.conversion import from_pil

ESCAPING_NAMES = ["..", "../input", "a/../../input", "..\\input", "/", "C:\\x", "", "a\0b"]
needs_posix_names = pytest.mark.skipif(os.name == "nt", reason="needs links and POSIX file names")


@pytest.fixture(scope="module")
def send(server):
    """Return a function that returns the response, whatever its status."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(path, method="GET", body=None, headers=None, **query):
        url = f"http://127.0.0.1:{server.port}/api/vdc/{path}?{urlencode(query, doseq=True)}"
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            return opener.open(urllib.request.Request(url, data, headers or {}, method=method))
        except urllib.error.HTTPError as error:
            return error

    return send_request


def read_error(response):
    assert response.status == 400
    return json.load(response)["error"]


def edit_directory(server, grade, name):
    node = create_node("VDCEditFolder", condition=grade, folder=name, strength=1.0)
    (output,) = server.run_nodes(node)
    (directory,) = output["review"]
    return directory


@pytest.fixture(scope="module")
def job(server, grade):
    """The name of an output directory, and the names of its results."""
    source = server.base_directory / "input" / "routes"
    names = camera_files.write_camera_files(source)
    Image.open(source / "old.bmp").save(source / "phone.avif")
    (source / "camera.xmp").write_bytes(camera_files.XMP)
    return edit_directory(server, grade, "routes"), [*names, "phone.avif"]


def test_directories_are_listed_with_counts_and_without_hidden_ones(server, send, job):
    (server.base_directory / "input" / "routes" / ".thumbnails").mkdir()
    counts = {each["name"]: each["imageCount"] for each in json.load(send("directories"))}
    assert (counts["routes"], counts["routes/day 2"]) == (len(job[1]), 2)
    assert counts["[samples]/before"] == 3
    assert not {"routes/.thumbnails", "3d"} & set(counts)


@needs_posix_names
def test_directory_list_follows_links_but_not_cycles(server, send, tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "cycle").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to("self")
    (link := server.base_directory / "input" / "card").symlink_to(tmp_path)
    listing = [each for each in json.load(send("directories")) if each["name"].startswith("card")]
    link.unlink()
    assert listing == [{"name": "card", "imageCount": 1}]


def test_upload_cannot_take_a_reserved_name_or_leave_the_input_directory(server, send):
    for name, expected in [("[samples]", "[samples] (2)"), ("../../up", "_.._up"), ("AUX", "AUX_")]:
        body = {"name": name, "files": [{"path": "a.jpg", "size": 1}]}
        route = f"uploads/{json.load(send('uploads', 'POST', body))['id']}"
        assert send(route, "PUT", b"x", index=0, offset=0).status == 200
        assert json.load(send(route, "POST"))["name"] == expected
        assert (server.base_directory / "input" / expected / "a.jpg").read_bytes() == b"x"
        assert "upload the folder again" in read_error(send(route, "PUT", b"y", index=0, offset=0))


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", {"name": "a"}, {"name": "a", "files": [{"path": "a.jpg", "size": "large"}]}],
)
def test_malformed_upload_is_refused(send, body):
    assert "missing or invalid" in read_error(send("uploads", "POST", body))


def test_thumbnails_are_upright_srgb_for_every_format(server, send, job):
    directory, names = job
    entries = json.load(send("review", directory=directory))
    assert sorted(entry["name"] for entry in entries) == sorted(names)
    roots = {"before": "input/routes", "after": f"output/{directory}"}
    for entry in entries:
        for side, root in roots.items():
            query = {"directory": directory, "id": entry["id"], "side": side, "size": "small"}
            thumbnail = Image.open(send("review/image", **query))
            expected = read_pixels(server.base_directory / root / entry["name"])
            assert torch.dist(from_pil(thumbnail), expected, 1) / expected.numel() < 0.03
            assert not thumbnail.getexif()


def test_thumbnail_is_cached_until_its_file_changes(server, send, job):
    entry = next(e for e in json.load(send("review", directory=job[0])) if e["name"] == "old.bmp")
    query = {"directory": job[0], "id": entry["id"], "side": "before", "size": "small"}
    headers = {"If-None-Match": send("review/image", **query).headers["ETag"]}
    assert send("review/image", headers=headers, **query).status == 304
    Image.new("RGB", (900, 600)).save(server.base_directory / "input" / "routes" / "old.bmp")
    assert Image.open(send("review/image", headers=headers, **query)).size == (384, 256)


def test_archive_streams_the_results_and_nothing_else(server, send, job):
    directory, names = job
    (server.base_directory / "output" / directory / "private.png").write_bytes(b"not a result")
    response = send("review/archive", directory=directory)
    assert response.headers["Transfer-Encoding"] == "chunked"
    archive = zipfile.ZipFile(io.BytesIO(response.read()))
    expected = {f"routes_00001/{name}" for name in [*names, "camera.xmp", "vdc-settings.txt"]}
    assert set(archive.namelist()) == expected
    for name in expected:
        assert archive.read(name) == (server.base_directory / "output/edited" / name).read_bytes()


@pytest.mark.parametrize("name", [*ESCAPING_NAMES, "edited", "missing"])
def test_review_refuses_a_directory_that_is_not_a_jobs(send, job, name):
    image_query = {"id": "0", "side": "after", "size": "small"}
    for route, query in [("review", {}), ("review/archive", {}), ("review/image", image_query)]:
        assert read_error(send(route, directory=name, **query))


@needs_posix_names
def test_odd_names_stay_text_and_links_out_of_a_job_are_not_served(server, send, grade, tmp_path):
    (source := server.base_directory / "input" / 'a"; é=\r\nb').mkdir()
    for name in ("a\\..\\up.png", "link.png", os.fsdecode(b"latin \xe9.png")):
        Image.new("RGB", (32, 32), "gray").save(source / name)
    directory = edit_directory(server, grade, source.name)
    output = server.base_directory / "output" / directory
    entries = {
        entry["name"]: entry["id"] for entry in json.load(send("review", directory=directory))
    }
    query = {"directory": directory, "size": "small"}
    assert all(
        send("review/image", id=i, side="before", **query).status == 200 for i in entries.values()
    )

    (output / "link.png").rename(tmp_path / "link.png")
    (output / "link.png").symlink_to(tmp_path / "link.png")
    response = send("review/archive", directory=directory)
    assert response.headers["Content-Disposition"] == (
        'attachment; filename="a__ ____b_00001.zip"; '
        "filename*=UTF-8''a_%3B%20%C3%A9%3D__b_00001.zip"
    )
    assert zipfile.ZipFile(io.BytesIO(response.read())).namelist() == [
        f"a_; é=__b_00001/{name}" for name in ("a_.._up.png", "latin _.png", "vdc-settings.txt")
    ]
    query["id"] = entries["link.png"]
    assert "inside ComfyUI's folders" in read_error(send("review/image", side="after", **query))
    (pointer,) = output.parent.glob(f".{output.name}.*")
    for outside in (tmp_path, source / os.path.relpath(tmp_path, source)):
        pointer.write_bytes(os.fsencode(outside))
        os.utime(output / ".vdc-journal")  # invalidates the cached review
        assert "inside ComfyUI's" in read_error(send("review/image", side="before", **query))


def test_download_serves_only_saved_edits_and_luts(server, send, grade):
    (saved,) = server.run_nodes(
        create_node("VDCExportLUT", condition=grade, filename_prefix="é/50% #1", points="33")
    )
    (file,) = saved["download"]
    path = server.base_directory / "output" / file["name"]
    assert send("download", **file).read() == path.read_bytes()
    for name in ("secret.txt", "weights.safetensors"):
        (server.base_directory / "output" / name).write_text("private")
        assert "neither a saved edit" in read_error(send("download", kind="output", name=name))
    assert "neither" in read_error(send("download", kind="input", name="a.cube"))
    for kind, suffix in [("output", ".cube"), ("condition", ".safetensors")]:
        (outside := server.base_directory / f"outside{suffix}").write_text("private")
        for prefix in ("../", "../../", "..\\", f"{server.base_directory}/"):
            assert "leads out" in read_error(
                send("download", kind=kind, name=prefix + outside.name)
            )
    path.unlink()
    assert "moved or deleted" in read_error(send("download", **file))


@pytest.mark.parametrize("name", [*ESCAPING_NAMES, "missing.safetensors"])
def test_condition_preview_refuses_a_name_outside_the_model_directory(send, name):
    assert read_error(send("condition", name=name))
