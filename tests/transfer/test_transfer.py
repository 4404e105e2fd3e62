"""Portable names, directory uploads and streamed archives."""

import io
import ntpath
import os
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vdc.errors import VDCError
from vdc.transfer import archive
from vdc.transfer.portable_names import make_portable_component, make_portable_names
from vdc.transfer.upload import STAGING_PREFIX, DirectoryUpload


def upload_files(parent, files, name="shoot"):
    contents = list(files.values())
    upload = DirectoryUpload(parent, name, [(path, len(files[path])) for path in files])
    for index in upload.accepted_indices:
        upload.write_chunk(index, 0, contents[index])
    return upload


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("снимок 50% #1.JPG", "снимок 50% #1.JPG"),
        ("con.jpg", "con_.jpg"),
        ("LPT1 .a.jpg", "LPT1_ .a.jpg"),
        ("console.jpg", "console.jpg"),
        ("..\\C:a?.jpg", ".._C_a_.jpg"),
        ("day 2.", "day 2_"),
        ("..", "._"),
        ("é" * 200 + ".jpeg", "é" * 112 + ".jpeg"),
    ],
)
def test_component_is_made_portable(name, expected):
    assert make_portable_component(name) == expected


@given(st.lists(st.lists(st.sampled_from([*"aA./\\: \n\udce9", "nul", ".jpg"])).map("".join)))
def test_portable_names_are_distinct_and_stay_inside(names):
    portable_names = make_portable_names(names)
    assert len({name.casefold() for name in portable_names}) == len(names)
    for name in portable_names:
        assert ntpath.normpath(name) == name.replace("/", "\\")
        assert not ntpath.isabs(name)
        assert not any(part.endswith((".", " ")) for part in name.split("/"))


def test_upload_keeps_every_image_and_sidecar_and_nothing_else(tmp_path):
    names = ["a.jpg", "A.JPG", "a?.jpg", "a*.jpg", "day/nul.tif", "a.xmp", "x.html", ".git/b.jpg"]
    upload = upload_files(tmp_path, {name: name.encode() for name in names} | {"empty.png": b""})
    assert (upload.skipped_names, upload.renamed_count) == (["x.html"], 4)
    assert upload.commit_directory() == ("shoot", False)
    assert read_files(tmp_path) == {
        "shoot/a.jpg": b"a.jpg",
        "shoot/A (2).JPG": b"A.JPG",
        "shoot/a_.jpg": b"a?.jpg",
        "shoot/a_ (2).jpg": b"a*.jpg",
        "shoot/day/nul_.tif": b"day/nul.tif",
        "shoot/a.xmp": b"a.xmp",
        "shoot/empty.png": b"",
    }


def test_upload_replaces_nothing_and_reuses_an_identical_directory(tmp_path):
    (tmp_path / "shoot").mkdir()
    (tmp_path / "shoot (2)").write_bytes(b"a file")
    uploads = [upload_files(tmp_path, {"a.jpg": content}) for content in (b"1", b"2", b"1", b"2")]
    assert [upload.commit_directory() for upload in uploads] == [
        ("shoot (3)", False),
        ("shoot (4)", False),
        ("shoot (3)", True),
        ("shoot (4)", True),
    ]
    expected = {"shoot (2)": b"a file", "shoot (3)/a.jpg": b"1", "shoot (4)/a.jpg": b"2"}
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("path", "size", "message"),
    [
        *((path, 1, "inside the folder") for path in ("../a.jpg", "/a.jpg", "b/../../a.jpg")),
        ("a.jpg", -1, "0 bytes or more"),
        ("a.jpg", 1 << 60, "free some space"),
        ("a.cr3", 1, "export your RAW files"),
    ],
)
def test_invalid_upload_is_refused_before_anything_is_written(tmp_path, path, size, message):
    with pytest.raises(VDCError, match=message):
        DirectoryUpload(tmp_path, "shoot", [(path, size)])
    assert not list(tmp_path.iterdir())


def test_chunks_can_repeat_but_not_skip_or_overflow(tmp_path):
    upload = DirectoryUpload(tmp_path, "shoot", [("a.jpg", 4), ("b.txt", 1)])
    upload.write_chunk(0, 0, b"ab")
    upload.write_chunk(0, 0, b"ab")
    for index, offset, content in [(0, 3, b"d"), (0, 2, b"cde"), (0, -1, b"a"), (1, 0, b"a")]:
        with pytest.raises(VDCError, match=r"offset|index"):
            upload.write_chunk(index, offset, content)
    with pytest.raises(VDCError, match=r"a\.jpg is incomplete"):
        upload.commit_directory()
    upload.write_chunk(0, 2, b"cd")
    upload.commit_directory()
    assert read_files(tmp_path) == {"shoot/a.jpg": b"abcd"}


def test_next_upload_removes_abandoned_uploads_but_not_active_ones(tmp_path):
    abandoned, active = (upload_files(tmp_path, {"a.jpg": b"1"}) for _ in range(2))
    os.utime(tmp_path / f"{STAGING_PREFIX}{abandoned.id}", (0, 0))
    upload_files(tmp_path, {"a.jpg": b"2"}).discard_files()
    active.commit_directory()
    assert read_files(tmp_path) == {"shoot/a.jpg": b"1"}


def test_archive_holds_a_file_beyond_the_zip64_limit_and_from_before_1980(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    (path := tmp_path / "a.tif").write_bytes(os.urandom(3000))
    os.utime(path, (0, 0))
    content = b"".join(archive.generate_archive({"a.tif": path, "é/b.tif": path}))
    opened = zipfile.ZipFile(io.BytesIO(content))
    assert [opened.read(name) for name in ("a.tif", "é/b.tif")] == [path.read_bytes()] * 2


def test_archive_memory_is_independent_of_file_size(tmp_path):
    with (path := tmp_path / "a.tif").open("wb") as file:
        file.truncate(32 * archive.CHUNK_BYTES)
    tracemalloc.start()
    byte_count = sum(map(len, archive.generate_archive({"a.tif": path})))
    _, peak_byte_count = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert byte_count > 32 * archive.CHUNK_BYTES > 6 * peak_byte_count
