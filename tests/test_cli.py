"""The vdc command."""

import subprocess
import sys

import pytest

from devkit import paths, samples
from vdc.cli import main
from vdc.image_io import read_pixels
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr

QUERY, EXPECTED = samples.create_pair("grade", "coffee", 64, 80)
STEERED_EDIT_PATH = paths.PACK / "tests" / "frozen" / "0.1.0" / "condition.safetensors"


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    to_pil(image).save(path)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """Holds before/, after/, and the edit that a process without ComfyUI learned from them."""
    directory = tmp_path_factory.mktemp("example é")
    before, after = samples.create_pair("grade", "astronaut", 96, 96)
    for name, image in (("before/b.png", before), ("after/b-edit.png", after)):
        write_image(directory / name, image)
    for name in ("before/a.png", "after/a.png"):
        (directory / name).write_text("damaged")
    arguments = ["learn", "before", "after", "--output", "edit.safetensors", "--report", "r.png"]
    output = subprocess.check_output(
        [sys.executable, "-m", "vdc", *arguments], cwd=directory, env=paths.build_environment()
    )
    (directory / "stdout.txt").write_bytes(output)
    return directory


@pytest.fixture
def edit_path(example_directory):
    return example_directory / "edit.safetensors"


def test_learn_names_an_unreadable_pair_and_uses_the_rest(example_directory):
    output = (example_directory / "stdout.txt").read_text("utf-8")
    assert output.startswith("Learned")
    assert "a.png cannot be read" in output
    assert read_pixels(example_directory / "r.png").std() > 0.05


def test_learn_refuses_an_existing_output(example_directory, edit_path, capsys):
    directories = example_directory / "before", example_directory / "after"
    assert run_command("learn", *directories, "-o", edit_path) == 1
    assert "already exists" in capsys.readouterr().err


def test_learning_nothing_saves_nothing(tmp_path, capsys):
    color = samples.load_photo("astronaut", 96, 96)
    write_image(tmp_path / "gray.png", color.mean(1, keepdim=True).expand_as(color))
    write_image(tmp_path / "color.png", color)
    arguments = tmp_path / "gray.png", tmp_path / "color.png", "--preset", "draft"
    assert run_command("learn", *arguments, "-o", tmp_path / "edit.safetensors") == 3
    assert capsys.readouterr().out.startswith("Not learned")
    assert not (tmp_path / "edit.safetensors").exists()


def test_apply_resumes_and_never_overwrites(edit_path, tmp_path, capsys):
    source, output = tmp_path / "shoot", tmp_path / "shoot" / "edited"
    for name in ("a.png", "day 2/b.png"):
        write_image(source / name, QUERY)
    assert run_command("apply", edit_path, source / "a.png", "-o", output) == 0
    assert run_command("apply", edit_path, source, "-o", output) == 0
    assert f"1 edited, 1 done before. The results are in {output}\n" in capsys.readouterr().out
    assert run_command("apply", edit_path, source, "-o", output, "--strength", 0.5) == 0
    for directory, strength in ((output, 1.0), (output / "shoot_00001", 0.5)):
        for name in ("a.png", "day 2/b.png"):
            assert compute_psnr(read_pixels(directory / name), QUERY.lerp(EXPECTED, strength)) > 38
    assert len(list(output.rglob("*.png"))) == 4


def test_apply_into_the_source_keeps_the_originals_and_reports_a_bad_file(
    edit_path, tmp_path, capsys
):
    write_image(tmp_path / "a.png", QUERY)
    (tmp_path / "bad.jpg").write_text("damaged")
    assert run_command("apply", edit_path, tmp_path, "-o", tmp_path) == 3
    assert "bad.jpg cannot be read" in capsys.readouterr().out
    assert compute_psnr(read_pixels(tmp_path / "a.png"), QUERY) == 100
    assert compute_psnr(read_pixels(*tmp_path.glob("*_00001/a.png")), EXPECTED) > 38


def test_steered_edit_names_comfyui_and_its_finish_applies(tmp_path, capsys):
    write_image(tmp_path / "a.png", QUERY)
    arguments = "apply", STEERED_EDIT_PATH, tmp_path / "a.png", "-o", tmp_path / "out"
    assert run_command(*arguments) == 1
    assert "runs only in ComfyUI" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert run_command(*arguments, "--stages", "finish alone") == 0
    assert (tmp_path / "out" / "a.png").exists()


@pytest.mark.parametrize("missing", ["edit", "input"])
def test_missing_path_is_named(edit_path, tmp_path, capsys, missing):
    arguments = {"edit": edit_path, "input": tmp_path} | {missing: tmp_path / "absent"}
    assert run_command("apply", *arguments.values(), "-o", tmp_path / "out") == 1
    assert "absent" in capsys.readouterr().err
