"""The paths of the pack, ComfyUI and the caches. Runs on any Python from 3.8."""

from __future__ import annotations

import os
import sys
from pathlib import Path

PACK = Path(__file__).resolve().parents[1]
CACHE = PACK / ".cache"
VENV = PACK / ".venv"
VENV_PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PYTHON = VENV / VENV_PYTHON
PINNED_HOST = CACHE / "ComfyUI"
NEWEST_FRONTEND = "1.62.6"
FRONTEND = CACHE / f"frontend-{NEWEST_FRONTEND}"
STARTER = PACK / "starter" / "vdc-starter.safetensors"
STARTER_PROMPT = PACK / "prompt_models" / "vdc-starter-prompt.safetensors"
VIT = CACHE / "clip_vision" / "dinov2-small.safetensors"
VAE = CACHE / "vae" / "sd-vae-ft-mse.safetensors"


def get_host_directory() -> Path:
    """Return COMFYUI_PATH, else the ComfyUI that holds the pack, else the pinned copy."""
    if configured := os.environ.get("COMFYUI_PATH"):
        if not (Path(configured) / "comfy").is_dir():
            raise SystemExit(f"COMFYUI_PATH is {configured}, which is not a ComfyUI directory.")
        return Path(configured).resolve()
    if PACK.parent.name == "custom_nodes" and (PACK.parents[1] / "comfy").is_dir():
        return PACK.parents[1]
    return PINNED_HOST


def import_host(*, cpu: bool = True) -> None:
    """Make `comfy` importable in this process, for work that needs no server."""
    sys.path.insert(0, str(get_host_directory()))
    from comfy.cli_args import args

    args.cpu = cpu
    args.use_pytorch_cross_attention = True


def build_environment() -> dict[str, str]:
    """Return the environment of child processes, which import `devkit` and the tests' helpers."""
    imports = os.pathsep.join(map(str, (PACK, PACK / "tests")))
    return {
        **os.environ,
        "PYTHONPATH": imports,
        "PYTHONUTF8": "1",
        "COMFYUI_PATH": str(get_host_directory()),
    }
