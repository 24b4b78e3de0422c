"""The `tilegate` command."""

import argparse
import sys
from collections.abc import Sequence

from tilegate import bench, demo
from tilegate.dialect.errors import CompileError
from tilegate.runtime.errors import InputError

_COMMANDS = {
    "demo": (demo, "compile a small hybrid block, run it and check it"),
    "bench": (bench, "check the operators at model sizes, and time them beside their peers"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilegate")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (command, summary) in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[args.command][0].run(args))
    except (InputError, CompileError) as problem:
        print(f"tilegate: {problem}", file=sys.stderr)
        return 1
