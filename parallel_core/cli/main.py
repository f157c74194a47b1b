"""Splits one denoiser call over several GPUs."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType

from . import bench, doctor, generate, worker
from .launcher import RankError

# Each module has `add_arguments(parser)`, `run(arguments)` and a docstring of one line.
COMMANDS: tuple[ModuleType, ...] = (generate, doctor, bench, worker)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="distri", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError, RankError) as error:
        print(f"distri: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("distri: interrupted", file=sys.stderr)
        return 130
