"""Starts ComfyUI on loopback with the pack, the starter model and the VAE."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from . import paths

MODEL_FILES = {
    "checkpoints": paths.STARTER,
    "vae": paths.VAE,
    "visual_prompts": paths.STARTER_PROMPT,
    "clip_vision": paths.VIT,
}


def link_directory(source: Path, target: Path) -> None:
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # a junction, since symbolic links need an administrator
        subprocess.run(["cmd", "/c", "mklink", "/J", target, source], check=True)
    else:
        target.symlink_to(source)


def prepare_command(
    base_directory: Path, flags: Sequence[str], model_directories: Sequence[Path] = ()
) -> list[str]:
    """Populate ComfyUI's `base_directory`, and return the command that serves it."""
    link_directory(paths.PACK, base_directory / "custom_nodes" / "visual-diffusion-conditioning")
    for name in ("user", "input"):
        (base_directory / name).mkdir(exist_ok=True)
    directories = {
        f"directory{index}": dict.fromkeys(MODEL_FILES, str(directory))
        for index, directory in enumerate(model_directories)
    }
    directories["vdc"] = {
        kind: str(file.parent) for kind, file in MODEL_FILES.items() if kind != "visual_prompts"
    }
    (base_directory / "model_paths.yaml").write_text(json.dumps(directories))
    has_gpu = torch.cuda.is_available() or torch.backends.mps.is_available()
    return [
        *(sys.executable, str(paths.get_host_directory() / "main.py"), "--listen", "127.0.0.1"),
        *("--disable-api-nodes", "--base-directory", str(base_directory)),
        *("--database-url", f"sqlite:///{base_directory / 'user' / 'comfyui.db'}"),
        *("--extra-model-paths-config", str(base_directory / "model_paths.yaml")),
        *([] if has_gpu else ["--cpu"]),
        *flags,
    ]


if __name__ == "__main__":
    sys.exit(subprocess.call(prepare_command(paths.PACK / "out" / "comfyui", sys.argv[1:])))
