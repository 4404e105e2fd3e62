"""Writes a full-size SD 1.5 checkpoint with random weights: UNet, text encoder and VAE."""

import argparse
from pathlib import Path

import torch

from . import paths


def write_checkpoint(path: Path) -> None:
    paths.import_host()
    import comfy.sd

    from .random_models import create_clip, create_diffusion_model, create_vae

    with torch.no_grad():
        model = create_diffusion_model("full sd1", "float16")
        comfy.sd.save_checkpoint(str(path), model, create_clip(), create_vae("full sd1"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .safetensors file to write; about 2.5 GB")
    write_checkpoint(parser.parse_args().file)
