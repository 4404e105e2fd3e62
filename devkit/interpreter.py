"""Creates .venv/ with the Python that .python-version names. Runs on any Python from 3.8."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import paths

PRINT_VERSION = "import sys; print(*sys.version_info[:2], sep='.')"


def ensure_virtual_environment(directory: Path, version: str) -> None:
    """Create `directory` with Python `version`, replacing one that another Python created."""
    if _has_version([str(directory / paths.VENV_PYTHON)], version):
        return
    commands = (
        [sys.executable],
        [f"python{version}"],
        ["py", f"-{version}"],  # Windows' launcher
        ["uv", "run", "--no-project", "--python", version, "python"],  # downloads it if necessary
    )
    command = next((each for each in commands if _has_version(each, version)), None)
    if command is None:
        raise SystemExit(
            f"Install Python {version} from https://www.python.org/downloads/ and run this again."
        )
    print(f"Creating {directory} with Python {version}", flush=True)
    arguments = [*command, "-m", "venv", "--clear", str(directory)]
    subprocess.run(arguments, check=True, env=_select_pyenv_version(version))


def _has_version(command: Sequence[str], version: str) -> bool:
    try:
        process = subprocess.run(
            [*command, "-c", PRINT_VERSION], capture_output=True, env=_select_pyenv_version(version)
        )
    except OSError:
        return False
    return process.stdout.split()[-1:] == [version.encode()]


def _select_pyenv_version(version: str) -> dict[str, str]:
    """Return an environment in which pyenv's shims resolve to `version`, in any directory."""
    return {**os.environ, "PYENV_VERSION": version}
