"""Sets up, runs, tests and benchmarks the pack, in a virtual environment that it creates."""

import argparse
import os
import subprocess
import sys

from devkit import paths, setup

MODULES = {"demo": "devkit.demo", "serve": "devkit.serve", "bench": "benchmarks"}
WORKER_COUNT = 2  # of pytest, each with its own server
HELP = """\
demo            learn an edit and apply it through a real ComfyUI server
test [ARGS]     lint, types and tests; ARGS go to pytest
test --checkpoint FILE
                try the templates and the steering on real weights
setup           create .venv/, and download ComfyUI, the VAE and the encoder
serve [FLAGS]   ComfyUI on loopback with the pack; FLAGS go to ComfyUI
train [ARGS]    train an in-context model; ARGS go to train.py
bench NAME      run a benchmark; `bench --help` lists them"""


def run_module(*arguments: str) -> None:
    """Run a module in the virtual environment, and exit with its code if it fails."""
    command = [str(paths.PYTHON), "-m", *arguments]
    if exit_code := subprocess.call(command, env=paths.build_environment()):
        sys.exit(exit_code)


def run_checks(*pytest_arguments: str) -> None:
    setup.install_test_tools()
    os.chdir(paths.PACK)
    run_module("ruff", "check", ".")
    run_module("ruff", "format", "--check", ".")
    run_module("devkit.typecheck")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 2) // WORKER_COUNT)))
    run_module("pytest", f"--numprocesses={WORKER_COUNT}", "--dist=loadfile", *pytest_arguments)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=HELP, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["setup", "test", "train", *MODULES])
    command, arguments = parser.parse_args(sys.argv[1:2]).command, sys.argv[2:]
    setup.install_environment()
    if command == "test" and any(each.startswith("--checkpoint") for each in arguments):
        run_module("benchmarks.checkpoint", *arguments)
    elif command == "test":
        run_checks(*arguments)
    elif command == "train":
        run_module("train", "--comfyui", str(paths.get_host_directory()), *arguments)
    elif command != "setup":
        run_module(MODULES[command], *arguments)


if __name__ == "__main__":
    main()
