"""Learns an edit from one pair, applies it to an unseen image, and writes a sheet."""

import argparse
import shutil
import time
from pathlib import Path

from torch import Tensor

from vdc.config import PRESETS
from vdc.ops.conversion import to_pil

from . import incontext, paths, samples
from .graph import Models, Node, create_node
from .options import add_server_options, open_server, parse_existing_path
from .server import Server
from .sheet import write_sheet

LOOK_SAMPLES = ("mountain-before", "mountain-after", "dogs-before")
REGION_SAMPLES = ("mountain-before", "mountain-sunset", "autumn-before")
STEERING_SAMPLES = ("astronaut-before", "astronaut-after", "coffee-before")
CAPTIONS = ("Example: before", "Example: after", "Unseen image", "Result")


def _learn_and_apply(
    server: Server, models: Models, inputs: list[Node], options: argparse.Namespace, name: str
) -> dict[str, Tensor]:
    """Write the edit, its report and its result to `options.out`, and return a sheet row."""
    start_time = time.monotonic()
    condition = models.learn_edit(
        inputs[0], inputs[1], options.preset if models.model else "standard"
    )
    save = create_node("VDCSaveCondition", condition=condition, filename_prefix=name)
    saved, ui_output = server.run_nodes(save, condition)
    print(f"{ui_output['text'][0]}\nThat took {time.monotonic() - start_time:.0f} s.\n", flush=True)
    shutil.copy(server.conditions_directory / saved["text"][0], options.out)
    columns = dict(zip(CAPTIONS, [*inputs, models.apply_edit(condition, inputs[2])], strict=True))
    if models.model:
        columns["Steering alone"] = models.apply_edit(condition, inputs[2], stages="steering alone")
    report, *images = server.fetch_values(condition[1], *columns.values())
    for part, image in {"report": report, "result": images[len(CAPTIONS) - 1]}.items():
        to_pil(image.movedim(-1, 1)).save(options.out / f"{name}-{part}.png")
    return dict(zip(columns, images, strict=True))


def _run_in_context(server: Server, models: Models, user_images: list[Node]) -> dict[str, Tensor]:
    example, query_image = (
        samples.load_photo(name, *[incontext.CELL_PX] * 2) for name in ("chelsea", "coffee")
    )
    before, after, query = user_images or map(
        server.upload_image, (example, 1 - example, query_image)
    )
    result = incontext.complete_grid(
        models, incontext.load_prompt_model(), incontext.create_grid(before, after, query)
    )
    return dict(zip(CAPTIONS, server.fetch_values(before, after, query, result), strict=True))


def _load_samples(names: tuple[str, ...]) -> list[Node]:
    return [create_node("VDCSamplePicture", picture=f"{name}.png") for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py demo", description=__doc__)
    for name in ("before", "after", "image"):
        parser.add_argument(f"--{name}", type=parse_existing_path)
    parser.add_argument("--preset", choices=list(PRESETS), default="draft", help="with the model")
    parser.add_argument("--quick", action="store_true", help="stop before the steering")
    parser.add_argument("--out", type=Path, default=paths.PACK / "out" / "demo")
    parser.add_argument("--in-context", action="store_true", help="use the small ImageBrush model")
    add_server_options(parser)
    options = parser.parse_args()
    files = [options.before, options.after, options.image]
    if any(files) and not all(files):
        parser.error("give all of --before, --after and --image, or none")
    start_time = time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    with open_server(options) as (server, models):
        user_images, sheet = (
            [server.load_image(file) for file in files if file],
            options.out / "sheet.png",
        )
        if options.in_context:
            write_sheet([_run_in_context(server, models, user_images)], sheet, 384)
        else:
            print("Learning with no model.", flush=True)
            rows = [
                _learn_and_apply(
                    server, Models(), user_images or _load_samples(LOOK_SAMPLES), options, "quick"
                )
            ]
            if not user_images:
                print("Learning an edit that follows the sky.", flush=True)
                inputs = _load_samples(REGION_SAMPLES)
                rows.append(_learn_and_apply(server, Models(), inputs, options, "region"))
            write_sheet(rows, sheet, 384)
            if not options.quick:
                print("Learning with a diffusion model. This takes minutes on a CPU.", flush=True)
                inputs = user_images or _load_samples(STEERING_SAMPLES)
                rows.append(_learn_and_apply(server, models, inputs, options, "steered"))
                write_sheet(rows, sheet, 384)
    print(f"Wrote {options.out / 'sheet.png'} in {time.monotonic() - start_time:.0f} s")


if __name__ == "__main__":
    main()
