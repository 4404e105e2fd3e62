"""The benchmarks. docs/benchmarks.md gives their methods and figures."""

import argparse

from . import (
    context,
    cost,
    matching,
    memory,
    parity,
    quality,
    regions,
    restore,
    speed,
    styles,
    video,
)

COMMANDS = {
    "quality": quality,
    "speed": speed,
    "cost": cost,
    "memory": memory,
    "parity": parity,
    "context": context,
    "regions": regions,
    "restore": restore,
    "matching": matching,
    "styles": styles,
    "video": video,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    commands = parser.add_subparsers(dest="name", required=True)
    for name, module in COMMANDS.items():
        module.add_options(commands.add_parser(name, description=module.__doc__))
    options = parser.parse_args()
    COMMANDS[options.name].run_benchmark(options)


main()
