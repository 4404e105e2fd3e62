"""The virtual environment that dev.py creates."""

import subprocess
import sys

import pytest

from devkit import paths
from devkit.interpreter import PRINT_VERSION, ensure_virtual_environment

CURRENT_VERSION = "{}.{}".format(*sys.version_info)


def test_environment_of_another_python_is_rebuilt_once(tmp_path):
    python = tmp_path / paths.VENV_PYTHON
    python.parent.mkdir()
    python.write_text("#!/bin/sh\necho 3.9\n")
    python.chmod(0o755)
    (marker := tmp_path / "installed.txt").touch()
    ensure_virtual_environment(tmp_path, CURRENT_VERSION)
    output = subprocess.check_output([python, "-c", PRINT_VERSION], text=True)
    assert output.strip() == CURRENT_VERSION
    assert not marker.exists()
    marker.touch()
    ensure_virtual_environment(tmp_path, CURRENT_VERSION)
    assert marker.exists()


def test_missing_python_is_named_and_the_old_environment_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (marker := tmp_path / "installed.txt").touch()
    with pytest.raises(SystemExit, match=r"^Install Python 3\.99 from \S+ and run this again\.$"):
        ensure_virtual_environment(tmp_path, "3.99")
    assert marker.exists()
