"""Export settings in a directory job: names, sidecars, resuming, grain and overlays."""

from dataclasses import replace

import pytest
import torch
from helpers import apply_pixel_edit
from PIL import Image

from devkit import samples
from vdc import apply_edit
from vdc.edit import Edit
from vdc.image_io import ExportSettings, read_pixels
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr
from vdc.reporting.batch_report import format_batch_report
from vdc.stages.affine import AffineStage
from vdc.stages.grain import GrainStage
from vdc.stages.kernel import KernelStage
from vdc.stages.overlay.stage import OverlayStage

IDENTITY = Edit((AffineStage(),))
SIDECAR = b"""<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
xmlns:p="http://ns.adobe.com/photoshop/1.0/" p:City="Paris" p:Credit="Ana"/></rdf:RDF>"""


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "shoot").mkdir()
    return directory


def run_job(source, export, edit=IDENTITY):
    return apply_edit(edit, source, source.parent / "out", export=export, device="cpu")


def list_result_names(result):
    return {old.name: new.name for old, new in (result.edited | result.already_done).items()}


def test_colliding_names_stay_apart_and_stable_when_files_are_added(source):
    for name in ("a.bmp", "A.jpg", "a_web.png", "b.png"):
        Image.new("RGB", (8, 8)).save(source / name)
    export = ExportSettings("jpeg", name_suffix="_web")
    first = run_job(source, export)
    expected = {
        "a.bmp": "a.bmp_web.jpg",
        "A.jpg": "A_web.jpg",
        "a_web.png": "a_web_web.jpg",
        "b.png": "b_web.jpg",
    }
    assert list_result_names(first) == expected
    assert "share a name: out/a.bmp_web.jpg." in format_batch_report(first)[1]
    for name in ("b.jpg", "b_web.jpg"):
        Image.new("RGB", (8, 8)).save(source / name)
    second = run_job(source, export)
    added = {"b.jpg": "b_web-2.jpg", "b_web.jpg": "b_web_web.jpg"}
    assert list_result_names(second) == expected | added
    assert (len(second.edited), second.output_directory) == (2, first.output_directory)


def test_sidecars_follow_the_names_and_the_metadata_mode(source):
    Image.new("RGB", (8, 8)).save(source / "a.png")
    for name in ("a.xmp", "a.png.xmp"):
        (source / name).write_bytes(SIDECAR)
    export = ExportSettings("jpeg", metadata="remove location", name_suffix="_1")
    directory = run_job(source, export).output_directory
    for name in ("a_1.xmp", "a_1.jpg.xmp"):
        content = (directory / name).read_bytes()
        assert (b"Ana" in content, b"Paris" in content) == (True, False)
    directory = run_job(source, replace(export, metadata="remove all")).output_directory
    assert sorted(path.name for path in directory.glob("[!.]*")) == ["a_1.jpg", "vdc-settings.txt"]
    assert "metadata: remove all" in (directory / "vdc-settings.txt").read_text("utf-8")


def test_each_setting_makes_another_job(source):
    Image.new("RGB", (8, 8)).save(source / "a.png")
    changes = {"format": "png", "long_edge_px": 4, "color_space": "srgb", "name_suffix": "x"}
    exports = ["original", "web", "print", *(ExportSettings(**{k: v}) for k, v in changes.items())]
    assert all(run_job(source, export).edited for export in exports)
    assert all(run_job(source, export).already_done for export in exports)


@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize("example_side_px", [128, 512])
def test_grain_and_overlay_match_an_edit_at_the_delivered_size(source, has_kernel, example_side_px):
    """A kernel, even the identity, makes the edit run before the reduction."""
    grain = GrainStage(example_side_px, 0.6, 0)
    grain.strengths.fill_(0.06)
    overlay = OverlayStage((0.75, 0.75, 0.25, 0.25), 1, (32, 32), False)
    overlay.layer[..., 8:24, 8:24] = 1
    edit = Edit((*[KernelStage()] * has_kernel, grain, overlay))
    Image.new("RGB", (512, 512), "gray").save(source / "a.png")
    (result_path,) = run_job(source, ExportSettings(long_edge_px=128), edit).edited.values()
    actual = read_pixels(result_path)
    expected = apply_pixel_edit(edit, torch.full_like(actual, 128 / 255))
    assert actual[..., :96, :].std().item() == pytest.approx(
        expected[..., :96, :].std().item(), rel=0.2
    )
    is_white, should_be_white = (x[0, 0, 96:, 96:] > 0.8 for x in (actual, expected))
    assert torch.equal(is_white, should_be_white)


def test_reducing_first_matches_reducing_the_result(source):
    to_pil(samples.load_photo("coffee", 200, 300)).save(source / "a.png")
    stage = AffineStage()
    stage.matrix[:, :3] = -0.3 * torch.eye(3)
    (path,) = run_job(source, ExportSettings(long_edge_px=90), Edit((stage,))).edited.values()
    with Image.open(source / "a.png") as image:
        image.resize((90, 60), Image.Resampling.LANCZOS).save(source / "expected.png")
    assert compute_psnr(read_pixels(path), 0.7 * read_pixels(source / "expected.png")) > 45
