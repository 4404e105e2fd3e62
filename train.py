"""Trains an in-context (ImageBrush) prompt model on a directory of edits.

Run it with ComfyUI's own Python, or under torchrun. The same command resumes an interrupted run.
"""

import argparse
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PACK_DIRECTORY = Path(__file__).absolute().parent
# The Python of ComfyUI's portable build does not add the script's directory to sys.path.
sys.path.insert(0, str(PACK_DIRECTORY))

from vdc.errors import VDCError
from vdc.incontext.cache import find_edits
from vdc.incontext.encoder import HEAD_WIDTH, EncoderConfig
from vdc.incontext.grid import CELL_MULTIPLE_PX, MAX_EXAMPLE_COUNT
from vdc.incontext.run import train_prompt_model

POSITIVE_OPTIONS = ("steps", "max_seconds", "batch", "rank", "save_every", "cell")


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("directory", type=Path, help="holds EDIT/{before,after,mask}/NAME.png; mask is optional")
    add("--checkpoint", type=Path, required=True, help="an SD 1.x, SD 2.x or SDXL checkpoint")
    add("--out", type=Path, required=True, help="the .safetensors file to write")
    add("--vae", type=Path, help="a VAE file, in place of the checkpoint's own")
    add("--vit", default="facebook/dinov2-small", help="a Hugging Face model name or directory")
    add("--cell", type=int, default=256, help="cell side in pixels; images are cropped square")
    add("--examples", type=int, default=3, help="maximum number of example pairs in a grid")
    add("--steps", type=int, default=14_000, help="number of optimizer steps")
    add("--max-seconds", type=float, help="training time limit; the schedule is compressed to fit")
    add("--batch", type=int, default=8, help="grids per step, over all processes")
    add("--learning-rate", type=float, default=1e-4, help="peak learning rate of AdamW")
    add("--layers", type=int, default=EncoderConfig.layer_count, help="prompt encoder depth, or 0")
    add("--width", type=int, default=EncoderConfig.hidden_width, help="prompt encoder width")
    add("--boxes", action=argparse.BooleanOptionalAction, default=False, help="learn from masks")
    add("--rank", type=int, default=64, help="LoRA rank")
    add("--guidance", type=float, help="the cfg to store; if unset, selected on validation edits")
    add("--start-from", type=Path, help="a prompt model to initialize from")
    add("--seed", type=int, default=0, help="seed of initialization and sampling")
    add("--save-every", type=int, default=200, help="steps between saves of the training state")
    add("--workers", type=int, default=0, help="number of data loading processes")
    add("--comfyui", type=Path, default=PACK_DIRECTORY.parent.parent, help="ComfyUI's directory")
    options = parser.parse_args(arguments)
    if message := next(find_option_errors(options), None):
        parser.error(message)
    options.work_directory = options.out.with_name(f".{options.out.stem}-training")
    return options


def find_option_errors(options: argparse.Namespace) -> Iterator[str]:
    if options.out.exists():
        yield f"--out {options.out} exists: choose another path"
    if not (options.comfyui / "comfy").is_dir():
        yield f"--comfyui {options.comfyui} has no comfy/ directory: give the path of ComfyUI"
    if options.cell % CELL_MULTIPLE_PX:
        yield f"--cell is {options.cell}: give a multiple of {CELL_MULTIPLE_PX}"
    if options.width % HEAD_WIDTH:
        yield f"--width is {options.width}: give a multiple of {HEAD_WIDTH}"
    if not 1 <= options.examples <= MAX_EXAMPLE_COUNT:
        yield f"--examples is {options.examples}: give 1 to {MAX_EXAMPLE_COUNT}"
    for name, value in vars(options).items():
        flag = f"--{name.replace('_', '-')}"
        if name in POSITIVE_OPTIONS and value is not None and value <= 0:
            yield f"{flag} is {value}: give a value above 0"
        if name in ("checkpoint", "vae", "start_from") and value and not value.is_file():
            yield f"{flag} {value} does not exist: give the path of a file"


def initialize_process_group(batch_size: int) -> None:
    has_cuda = torch.cuda.is_available()
    if has_cuda:
        torch.cuda.set_device(dist.get_node_local_rank())
    backend = "nccl" if has_cuda and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(days=1))  # encoding can take hours
    if batch_size % (process_count := dist.get_world_size()):
        raise VDCError(
            f"--batch {batch_size} is not divisible among {process_count} processes: "
            f"make --batch a multiple of {process_count}."
        )


def main() -> None:
    options = parse_options()
    edits = find_edits(options.directory)
    if dist.is_torchelastic_launched():
        initialize_process_group(options.batch)
    sys.path.insert(0, str(options.comfyui))
    from comfy.cli_args import args

    args.cpu, args.use_pytorch_cross_attention = not torch.cuda.is_available(), True
    from vdc.host.training_checkpoint import TrainingCheckpoint

    checkpoint = TrainingCheckpoint.load_files(options.checkpoint, options.vae)
    train_prompt_model(checkpoint, edits, options)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except VDCError as error:
        sys.exit(str(error))
