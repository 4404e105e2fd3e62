"""Tests the pack on a checkpoint, and writes one report to paste into a bug report."""

import argparse
import json
import platform
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from devkit import paths, samples
from devkit.graph import Models, call_function, create_node
from devkit.options import add_server_options, open_server
from devkit.server import Server, WorkflowError
from vdc.config import PRESETS

from . import parity
from .meter import read_clock
from .pairs import list_edit_datasets
from .scaled import scale_preset
from .table import Rows, format_table

TEMPLATE_PREFIXES = "12367"  # the others need a user's file, or another kind of model
EDITS = ["rain", "noise"]
OUTPUT_DIRECTORY = paths.PACK / "out" / "checkpoint"
LOG_LINE_COUNT = 40
LOG_MARKUP = re.compile(r"\x1b\[[\d;]*m|^ *[~^]+\n", re.MULTILINE)  # colors and traceback carets


@dataclass
class _CheckLog:
    server: Server
    rows: Rows = field(default_factory=dict)
    failure_logs: list[str] = field(default_factory=list)

    @contextmanager
    def record_check(self, name: str) -> Iterator[None]:
        """Record the outcome and duration. A failure does not prevent later checks."""
        start_time, outcome = read_clock(), "passed"
        try:
            yield
        except (WorkflowError, OSError) as error:  # OSError: the server has exited
            outcome = f"FAILED: {' '.join(str(error).split())[:300]}"
            lines = LOG_MARKUP.sub("", self.server.log).splitlines()
            log_tail = "\n".join(lines[-LOG_LINE_COUNT:])
            self.failure_logs.append(f"Server log after `{name}`:\n\n```\n{log_tail}\n```")
        self.rows[name] = {"outcome": outcome, "seconds": f"{read_clock() - start_time:.0f}"}
        print(f"{name}: {outcome}", flush=True)


def _run_template(
    server: Server, models: Models, prompt: dict[str, Any], options: argparse.Namespace
) -> None:
    """Run an API-format workflow with the checkpoint, VAE and size of `options`."""
    for key, entry in list(prompt.items()):
        inputs = entry["inputs"]
        if entry["class_type"] == "CheckpointLoaderSimple":
            inputs["ckpt_name"] = options.checkpoint.name
        if entry["class_type"] == "VDCSamplePicture" and options.side:
            size = {"width": options.side, "height": options.side, "crop": "center"}
            image = create_node("VDCSamplePicture", **inputs)
            resized = create_node("ImageScale", image=image, upscale_method="area", **size)
            prompt[key] = prompt.pop(resized.add_to(prompt))
        if "vae" in inputs:
            inputs["vae"] = [models.vae.add_to(prompt), models.vae.output]
        if "preset" in inputs and "model" in inputs and (options.side or options.share != 1):
            overrides = scale_preset(inputs["preset"], options.side, options.share)
            settings = server.upload_value(overrides | {"finish": "settings" not in inputs})
            inputs["settings"] = [settings.add_to(prompt), 0]
    server.wait_for_outputs(server.post_prompt(prompt), [])


def _describe_environment(server: Server, options: argparse.Namespace) -> str:
    statistics = server.send_request("/system_stats")
    system, device = statistics["system"], statistics["devices"][0]
    project = tomllib.loads((paths.PACK / "pyproject.toml").read_text("utf-8"))["project"]
    return (
        f"- Pack {project['version']}, ComfyUI {system['comfyui_version']}, "
        f"torch {system['pytorch_version']}, Python {platform.python_version()}, "
        f"{platform.platform()}\n"
        f"- Device: {device['name']}, {device['vram_total'] / 2**30:.0f} GiB; "
        f"flags: {options.flags or 'none'}\n"
        f"- Checkpoint: {options.checkpoint.name}, {options.checkpoint.stat().st_size / 1e9:.1f} GB"
    )


def describe_model(model: Any) -> str:
    """Runs inside the server."""
    from vdc.host import autograd, families

    memory_mode = "dynamic" if autograd.is_dynamic(model) else "static"
    return f"{families.get_family(model)}, {model.model_dtype()}, {memory_mode} VRAM"


def _run_checks(server: Server, models: Models, options: argparse.Namespace) -> tuple[str, bool]:
    """Return the report as Markdown, and whether every check passed."""
    log, environment = _CheckLog(server), _describe_environment(server, options)
    with log.record_check("load the checkpoint"):
        description = call_function("benchmarks.checkpoint:describe_model", models.model)
        environment += f"; {server.fetch_values(description)[0]}"
    for path in sorted(paths.PACK.glob(f"workflows/api/[{TEMPLATE_PREFIXES}] *.json")):
        with log.record_check(f"template {path.stem}"):
            _run_template(server, models, json.loads(path.read_text("utf-8")), options)
    scores, preset = {}, options.presets[0]
    with log.record_check(f"learn and apply the steering alone on {' and '.join(EDITS)}"):
        scores = parity.score_presets(server, models, list_edit_datasets(options), options)
    for edit, columns in scores.items():
        (psnr, lpips), (vae_psnr, vae_lpips) = columns[preset], columns[parity.VAE_ROUND_TRIP]
        is_better = psnr > vae_psnr and lpips <= vae_lpips  # both are 0 without LPIPS
        name = f"{preset} beats the {parity.VAE_ROUND_TRIP} on {edit}"
        log.rows[name] = {"outcome": "passed" if is_better else "FAILED"}
    scoreboard = [parity.format_scores(scores, options)] if scores else []
    sections = [environment, format_table("check", log.rows), *scoreboard, *log.failure_logs]
    return "\n\n".join(sections) + "\n", all(x["outcome"] == "passed" for x in log.rows.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py test", description=__doc__)
    add_server_options(parser)
    parity.add_size_options(parser)
    parser.set_defaults(
        presets=["standard"],
        edits=EDITS,
        out=OUTPUT_DIRECTORY,
        directory=OUTPUT_DIRECTORY / "pairs",
    )
    options = parser.parse_args()
    samples.write_pairs(options.directory, options.side or PRESETS["standard"].tile_px)
    with open_server(options) as (server, models):
        report, has_passed = _run_checks(server, models, options)
    (OUTPUT_DIRECTORY / "report.md").write_text(report, "utf-8")
    print(f"\n{report}\nWrote report.md to {OUTPUT_DIRECTORY}. The images are in sheet.png.")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
