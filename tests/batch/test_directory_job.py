"""The directory job, without ComfyUI."""

import errno
import os
import shutil
from dataclasses import fields
from pathlib import Path

import camera_files
import numpy as np
import pytest
import torch
from helpers import apply_pixel_edit, learn_pixel_edit, quantize_image
from image_variants import ADOBE_RGB_EXIF, JPEG_OPTIONS, REFERENCE
from PIL import Image

from devkit import samples
from vdc.batch import edit_directory, renderer
from vdc.edit import Edit
from vdc.errors import VDCError
from vdc.execution import ExecutionContext
from vdc.image_io import read_image, read_pixels
from vdc.ops.color import compute_luma
from vdc.ops.metrics import compute_psnr
from vdc.planning import ApplyOptions
from vdc.progress import ignore_progress
from vdc.reporting.batch_report import format_batch_report
from vdc.stages.affine import AffineStage

LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
IDENTITY = Edit((AffineStage(),))


@pytest.fixture(scope="module")
def gradient_edit():
    """An image that was edited in the wrong orientation would show."""
    torch.manual_seed(0)
    before = samples.load_photo("astronaut", 160, 240)
    after = samples.apply_grade(before) * torch.linspace(0.6, 1, 160)[:, None]
    return learn_pixel_edit(before, quantize_image(after)).edit


@pytest.fixture
def source(tmp_path):
    camera_files.write_camera_files(tmp_path / "shoot")
    return tmp_path / "shoot"


def run_job(edit, source, progress=ignore_progress, **options):
    execution = ExecutionContext(progress=progress)
    return edit_directory(edit, source, source.parent / "out", ApplyOptions(**options), execution)


def read_contents(directory):
    paths = (p for p in directory.rglob("[!.]*") if p.is_file() and p.name != "vdc-settings.txt")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def write_patches(directory, color, *names):
    directory.mkdir(exist_ok=True)
    for name in names:
        Image.new("RGB", (20, 20), color).save(directory / name)
    return directory


def test_names_formats_depths_and_metadata_are_kept(gradient_edit, source):
    originals = read_contents(source)
    result = run_job(gradient_edit, source)
    assert (result.failed, read_contents(source)) == ({}, originals)
    assert read_contents(result.output_directory).keys() == originals.keys()
    for old, new in result.edited.items():
        assert camera_files.read_properties(new) == camera_files.read_properties(old), old
        assert read_image(new).bit_depth == read_image(old).bit_depth, old
        expected = apply_pixel_edit(gradient_edit, read_image(old).to_pixels()).clamp(0, 1)
        actual = read_pixels(new)
        assert torch.equal(actual[:, 3:], expected[:, 3:]), old
        assert compute_psnr(actual, expected) > (42 if old.suffix in LOSSLESS_SUFFIXES else 31), old
    assert len(np.unique(read_image(result.output_directory / "deep.tif").samples)) > 5000


def test_strength_0_returns_the_samples_of_lossless_files(gradient_edit, source):
    for old, new in run_job(gradient_edit, source, strength=0.0).edited.items():
        if old.suffix in LOSSLESS_SUFFIXES or old.stem == "lossless":
            difference = read_image(new).samples.astype(int) - read_image(old).samples
            assert np.abs(difference).max() <= (2 if old.name == "deep.tif" else 0), old


def test_color_lut_gives_the_same_samples_as_the_stages(tmp_path, monkeypatch):
    edit = learn_pixel_edit(*samples.create_pair("grade", "astronaut", 128, 128)).edit
    REFERENCE.save(path := write_patches(tmp_path / "shoot", "red") / "a.bmp")
    monkeypatch.setattr(renderer, "MIN_LUT_PIXEL_COUNT", 0)
    actual = read_pixels(run_job(edit, path.parent).edited[path])
    assert torch.equal(actual, quantize_image(apply_pixel_edit(edit, read_pixels(path))))


def test_unreadable_and_unsupported_files_are_named_and_the_rest_continue(source):
    image_count = len(read_contents(source))
    (source / "cut.jpg").write_bytes((source / "camera.JPG").read_bytes()[:-900])
    for name in ("empty.png", "phone.heic", "raw.crw", "clip.MOV", "orphan.xmp", "Thumbs.db"):
        (source / name).touch()
    result = run_job(IDENTITY, source)
    assert len(result.edited) == len(read_contents(result.output_directory)) == image_count
    assert [path.name for path in result.failed] == ["cut.jpg", "empty.png", "phone.heic"]
    assert [path.name for path in result.skipped] == ["clip.MOV", "orphan.xmp", "raw.crw"]
    report = "\n".join(format_batch_report(result))
    assert report.startswith(f"{image_count} edited, 3 skipped, 3 failed. The results are in")
    assert all(path.name in report for path in (*result.failed, *result.skipped))
    assert "Left out of day 2/two frames.jpg: secondary images." in report


def test_gif_is_written_as_png_once_and_overwrites_nothing(tmp_path):
    source = write_patches(tmp_path / "shoot", "red", "a.gif")
    write_patches(source, "blue", "a.png", "a.gif.png")
    first, second = (run_job(IDENTITY, source) for _ in range(2))
    assert "Written as .png" in "\n".join(format_batch_report(first))
    assert first.edited[source / "a.gif"].name == "a.gif-2.png"
    assert len(second.already_done) == 3
    for old, new in second.already_done.items():
        assert torch.equal(read_pixels(new), read_pixels(old))


def test_sidecars_are_copied_without_previews(tmp_path):
    source = write_patches(tmp_path / "shoot", "red", "a.jpg", "b.tif")
    (source / "A.XMP").write_bytes(camera_files.XMP)
    (source / "b.tif.xmp").write_bytes(
        camera_files.XMP.replace(b'"4"', b'"4" xmp:Thumbnails="/9j/4A"')
    )
    result = run_job(IDENTITY, source)
    assert not result.skipped
    for name in ("A.XMP", "b.tif.xmp"):
        assert (result.output_directory / name).read_bytes() == camera_files.XMP


def test_second_card_with_the_same_names_keeps_both_results(tmp_path):
    card = write_patches(tmp_path / "card", "red", "1.bmp", "2.bmp")
    first = run_job(IDENTITY, card).output_directory
    first_contents, status = read_contents(first), (card / "1.bmp").stat()
    card.rename(tmp_path / "old card")
    write_patches(card, "blue", "1.bmp", "2.bmp", "3.bmp")
    os.utime(card / "1.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))  # same size and mtime
    second = run_job(IDENTITY, card).output_directory
    assert read_contents(first) == first_contents
    assert read_contents(second) == read_contents(card)
    assert len(run_job(IDENTITY, card).already_done) == 3


def test_only_changed_sources_are_edited_again_and_no_result_is_replaced(tmp_path):
    source = write_patches(tmp_path / "shoot", "red", "a.png", "b.png", "c.png")
    first = run_job(IDENTITY, source).output_directory
    (first / "a.png").write_bytes(b"retouched by hand")
    first_contents = read_contents(first)
    write_patches(source, "blue", "a.png")
    shutil.copyfile(source / "c.png", source / "b.png")  # new timestamps, same content
    assert list(run_job(IDENTITY, source).edited) == [source / "a.png"]
    assert len(run_job(IDENTITY, source, strength=0.5).edited) == 3
    assert read_contents(first) == first_contents


def test_job_digest_covers_every_option():
    names = {field.name for field in fields(ApplyOptions)}
    expected = {"strength", "stages", "inversion_correction", "match", "reference"}
    assert names == expected, "update the digest"


def test_results_under_the_source_directory_are_not_edited_again(tmp_path):
    source = write_patches(tmp_path / "shoot", "red", "a.png")
    for strength in (1.0, 0.5):
        options = ApplyOptions(strength)
        result = edit_directory(IDENTITY, source, source / "out", options, ExecutionContext())
        assert list(result.edited) == [source / "a.png"]


class WorkflowCancelled(BaseException):
    pass


@pytest.mark.parametrize("fault", ["cancel", "full disk", "kill"])
def test_interrupted_job_leaves_whole_files_and_resumes(gradient_edit, source, monkeypatch, fault):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def inject_fault(stage, done, total, preview=None):
        if done == 5 and fault == "full disk":
            monkeypatch.setattr(os, "fsync", raise_disk_full)
        elif done == 5:
            raise WorkflowCancelled

    with pytest.raises(VDCError if fault == "full disk" else WorkflowCancelled):
        run_job(gradient_edit, source, inject_fault)
    monkeypatch.undo()
    directory = source.parent / "out_00001"
    if fault == "kill":  # in the middle of a file, and of a journal line
        (directory / ".unfinished.partial").write_bytes(b"half")
        with (directory / ".vdc-journal").open("a") as journal:
            journal.write('\n{"source": "a.jp')
    early_contents = read_contents(directory)
    result = run_job(gradient_edit, source)
    assert (result.output_directory, len(result.already_done)) == (directory, len(early_contents))
    assert 4 <= len(early_contents) < len(result.edited)
    assert early_contents.items() <= read_contents(directory).items()
    assert all(read_pixels(directory / name).std() > 0.05 for name in read_contents(source))
    assert not list(directory.rglob("*.partial"))


def test_locked_result_is_named_and_the_rest_continue(tmp_path, monkeypatch):
    source, rename = (
        write_patches(tmp_path / "shoot", "red", "a.png", "b.png", "c.png"),
        Path.replace,
    )

    def rename_unless_locked(path, target):
        if target.name == "b.png":
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename_unless_locked)
        result = run_job(IDENTITY, source)
    assert len(result.edited) == 2
    assert "b.png cannot be written (Access is denied)" in result.failed[source / "b.png"]
    assert run_job(IDENTITY, source).edited == {source / "b.png": tmp_path / "out_00001" / "b.png"}


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_allocation_failure_is_named_and_the_rest_continue(tmp_path, allocate):
    source, calls = write_patches(tmp_path / "shoot", "red", "a.png", "b.png"), []

    def allocate_too_much(stage, done, total, preview=None):
        calls.append(done)
        if calls == [0, 0]:  # the first tile of the first image
            allocate(1 << 58)

    result = run_job(IDENTITY, source, allocate_too_much)
    assert "does not fit in memory" in result.failed[source / "a.png"]
    assert list(result.edited) == [source / "b.png"]


def test_grayscale_edit_keeps_the_brightness_of_a_color_outside_srgb(tmp_path):
    before = samples.load_photo("astronaut", 128, 128)
    edit = learn_pixel_edit(before, quantize_image(compute_luma(before).expand_as(before))).edit
    (path := tmp_path / "shoot" / "a.jpg").parent.mkdir()
    Image.new("RGB", (16, 16), (40, 200, 60)).save(path, exif=ADOBE_RGB_EXIF, **JPEG_OPTIONS)
    actual = read_image(run_job(edit, path.parent).edited[path]).samples[0, 0]
    assert actual.tolist() == pytest.approx([137] * 3, abs=3)
