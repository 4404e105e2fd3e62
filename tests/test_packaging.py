"""What ComfyUI Manager installs, and the help that comes with it."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from devkit import paths
from devkit.graph import call_function
from vdc.image_io import read_pixels
from vdc.ops.metrics import compute_psnr
from vdc.stages.detail.fit import WEIGHTS_PATH


def list_tracked_files(*options):
    output = subprocess.check_output(["git", "ls-files", "-z", *options], cwd=paths.PACK, text=True)
    return set(output.split("\0")) - {""}


def test_registry_archive_has_no_tests_or_forbidden_calls():
    shipped = list_tracked_files() - list_tracked_files(
        "--cached", "--ignored", "--exclude-from=.comfyignore"
    )
    assert {"__init__.py", "train.py", "web/samples/cat-after.png", "requirements.txt"} <= shipped
    assert {"vdc/models/detail.safetensors", "pretraining/train.py"} <= shipped
    assert not shipped & {"install.py", "tests/conftest.py"}
    # An error message may name `-m pip`: nothing can run it without subprocess.
    forbidden = re.compile(
        r"\b(eval|exec)\(|subprocess|os\.environ|getenv|(?<!-m )\bpip\b"
        r"|(from|import) (devkit|starter)"
    )
    sources = [name for name in shipped if name.endswith(".py")]
    assert not [
        name for name in sources if forbidden.search((paths.PACK / name).read_text("utf-8"))
    ]
    assert WEIGHTS_PATH.stat().st_size < 10e6


def test_dependencies_are_declared_for_manager_and_leave_torch_alone():
    lines = (paths.PACK / "requirements.txt").read_text("utf-8").splitlines()
    declared = [line for line in lines if not line.startswith("#")]
    project = tomllib.loads((paths.PACK / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["dependencies"] == declared
    requirements = [Requirement(line) for line in declared]
    assert {each.name for each in requirements} == {
        "kornia",
        "pyvips",
        "pyvips-binary",
        "pillow-heif",
    }
    for requirement in requirements:
        assert metadata.version(requirement.name) in requirement.specifier
        for dependency in map(Requirement, metadata.requires(requirement.name)):
            if dependency.name.startswith("torch") and not dependency.marker:
                assert dependency.name == "torch"
                assert {part.operator for part in dependency.specifier} == {">="}


def test_wheel_runs_outside_the_checkout(tmp_path):
    pip_install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip_install, "-q", "--target", tmp_path / "site", paths.PACK], check=True)
    installed = {
        path.relative_to(tmp_path / "site").as_posix() for path in tmp_path.glob("site/**/*")
    }
    assert list_tracked_files("vdc") <= installed
    frozen = paths.PACK / "tests" / "frozen" / "0.2.0"
    arguments = ["apply", frozen / "condition.safetensors", frozen / "input.png", "-o", "out"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [tmp_path / "site" / "bin" / "vdc", *arguments]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    actual, expected = map(read_pixels, (tmp_path / "out" / "input.png", frozen / "as learned.png"))
    assert compute_psnr(actual, expected) > 50


def test_trainer_starts_in_isolated_mode():
    command = [sys.executable, "-I", paths.PACK / "train.py", "--help"]
    assert "--checkpoint" in subprocess.check_output(command, cwd="/", text=True)


def test_import_changes_nothing_in_the_host(server):
    assert server.fetch_values(
        call_function("inside.faults:list_attributes_changed_by_import")
    ) == [[]]


def test_every_node_has_a_help_page_and_every_socket_a_tooltip(server):
    node_infos = {
        kind: info for kind, info in server.send_request("/object_info").items() if "VDC" in kind
    }
    assert set(node_infos) == {page.stem for page in (paths.PACK / "web" / "docs").iterdir()}
    for kind, info in node_infos.items():
        inputs = info["input"]["required"] | info["input"].get("optional", {})
        assert info["description"], kind
        assert all(options["tooltip"] for _, options in inputs.values()), kind
        assert all(info["output_tooltips"]), kind


def test_search_aliases_are_registered(server):
    node_infos = [
        info for kind, info in server.send_request("/object_info").items() if "VDC" in kind
    ]
    if "search_aliases" not in node_infos[0]:
        pytest.skip("this ComfyUI has no search aliases")
    aliases = {word for info in node_infos for word in info["search_aliases"] or ()}
    assert {
        "style",
        "example",
        "before after",
        "color grade",
        "analogy",
        "psnr",
        "invert",
    } <= aliases


def test_development_server_lists_only_the_starter(server):
    assert server.send_request("/models/checkpoints") == [paths.STARTER.name]
