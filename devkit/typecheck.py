"""Runs mypy on a copy of the source, whose directory is then a valid module name."""

import shutil
import subprocess
import sys

from . import paths

PACKAGE = ("__init__.py", "nodes", "vdc")
TOOLS = ("dev.py", "train.py", "devkit", "benchmarks", "starter", "pretraining", "vdc")


def main() -> int:
    root = paths.CACHE / "typecheck"
    shutil.rmtree(root, ignore_errors=True)
    for directory, names in ((root / "pack", PACKAGE), (root, TOOLS)):
        for name in names:
            for source in paths.PACK.glob(name if name.endswith(".py") else f"{name}/**/*.py"):
                target = directory / source.relative_to(paths.PACK)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, target)
    options = [f"--config-file={paths.PACK}/pyproject.toml", f"--cache-dir={paths.CACHE}/mypy"]
    return subprocess.call([sys.executable, "-I", "-m", "mypy", *options, "."], cwd=root)


if __name__ == "__main__":
    sys.exit(main())
