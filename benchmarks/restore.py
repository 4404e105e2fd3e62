"""A simulation of Restore Full Size, with a look's ground truth in place of a model's result.

The ground truth gets a new object, is halved, zoomed and shifted by 1%, and passes through the VAE.
"""

import argparse
import hashlib
from pathlib import Path
from statistics import fmean

import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from devkit import paths, samples
from devkit.graph import Models, create_node
from devkit.options import add_server_options, open_server
from devkit.server import Server
from devkit.sheet import write_sheet
from vdc.image_io import read_pixels
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.metrics import compute_psnr

from .pairs import PairPaths, add_dataset_options, list_edit_datasets
from .table import format_table

DRIFT_FRACTION = 0.01
OBJECT_FRACTION = 0.22  # its diameter, over the image's shorter side
PADDING_PX = 8
LANCZOS = Image.Resampling.LANCZOS


def add_options(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add_server_options(parser)
    parser.add_argument(
        "--pictures", dest="images", type=int, default=2, help="test pairs for each edit"
    )
    parser.add_argument("--out", type=Path, default=paths.PACK / "out" / "restore")


def add_object(image: Tensor) -> Image.Image:
    result = to_pil(image)
    side = round(OBJECT_FRACTION * min(result.size))
    ImageDraw.Draw(mask := Image.new("L", (side, side))).ellipse((0, 0, side, side), 255)
    corner = (round(0.55 * result.width), round(0.5 * result.height))
    result.paste(to_pil(samples.load_photo("chelsea", side, side)), corner, mask)
    return result


def simulate_model(server: Server, models: Models, target: Image.Image) -> Tensor:
    """Return `target` halved and drifted, after a VAE round trip that is cached on disk."""
    width, height = target.size
    box = (DRIFT_FRACTION * width, DRIFT_FRACTION * height, width, height)
    small = target.resize((width // 16 * 8, height // 16 * 8), LANCZOS, box)
    cache_path = paths.CACHE / "round-trips" / f"{hashlib.sha1(small.tobytes()).hexdigest()}.png"
    if not cache_path.exists():
        latent = models.encode_image(server.upload_image(from_pil(small)))
        (decoded,) = server.fetch_values(models.decode_latent(latent))
        cache_path.parent.mkdir(exist_ok=True)
        to_pil(decoded.movedim(-1, 1)).save(cache_path)
    return read_pixels(cache_path)


def upscale_lanczos(edited: Tensor, size: tuple[int, int]) -> Tensor:
    """The baseline: it inverts the drift exactly, and replicates edges where that cropped them."""
    height, width = edited.shape[2:]
    padded = to_pil(F.pad(edited, (PADDING_PX,) * 4, mode="replicate"))
    left, top = (
        PADDING_PX - side * DRIFT_FRACTION / (1 - DRIFT_FRACTION) for side in (width, height)
    )
    box = (left, top, PADDING_PX + width, PADDING_PX + height)
    return from_pil(padded.resize(size, LANCZOS, box))


def simulate_pair(server: Server, models: Models, pair: PairPaths) -> dict[str, Tensor]:
    """Return the original, both results and the target, by their names on the sheet."""
    original, target = read_pixels(pair.before), add_object(read_pixels(pair.after))
    edited = simulate_model(server, models, target)
    inputs = {"original": server.upload_image(original), "edited": server.upload_image(edited)}
    (restored,) = server.fetch_values(create_node("VDCRestoreFullSize", **inputs))
    return {
        "original": original,
        "Lanczos": upscale_lanczos(edited, target.size),
        "restored": restored.movedim(-1, 1),
        "target": from_pil(target),
    }


def run_benchmark(options: argparse.Namespace) -> None:
    rows, sheet = {}, []
    with open_server(options) as (server, models):
        for edit in list_edit_datasets(options):
            cases = [simulate_pair(server, models, pair) for pair in edit.tests[: options.images]]
            baseline_db, restored_db = (
                [compute_psnr(case[name], case["target"]) for case in cases]
                for name in ("Lanczos", "restored")
            )
            gains_db = [ours - base for ours, base in zip(restored_db, baseline_db, strict=True)]
            cells = {
                "Lanczos": fmean(baseline_db),
                "restored": fmean(restored_db),
                "gain": fmean(gains_db),
                "least gain": min(gains_db),
            }
            rows[edit.name] = {name: f"{value:.1f}" for name, value in cells.items()}
            sheet.append(
                {f"{edit.name}: {name}": x.movedim(1, -1) for name, x in cases[-1].items()}
            )
    write_sheet(sheet, options.out / "sheet.png", 512)
    print(f"A simulation; PSNR in dB\n\n{format_table('edit', rows)}\n")
    print(f"Wrote {options.out / 'sheet.png'}")
