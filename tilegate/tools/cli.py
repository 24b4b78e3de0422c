"""The `tilegate` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from tilegate.dialect.ir.errors import CompileError
from tilegate.runtime.errors import InputError
from tilegate.tools import bench
from tilegate.tools.commands import compile, demo, generate, opt, run

_COMMANDS = {
    "generate": (generate, "generate text from a language model"),
    "compile": (compile, "compile MLIR of any stage, or a Python function, to a module"),
    "run": (run, "run a saved module on arrays from files"),
    "opt": (opt, "run named passes on MLIR, or list the passes"),
    "demo": (demo, "compile a small hybrid block, run it and check it"),
    "bench": (bench, "check the operators at model sizes, and time them beside their peers"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tilegate: {message}; see {self.prog} --help\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"tilegate {version('tilegate')}, IREE {version('iree-base-runtime')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        return int(_COMMANDS[args.command][0].run(args))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tilegate opt ... | head`
        sys.stdout = None
        return 1
    except OSError as problem:
        return _fail(f"{problem.filename}: {problem.strerror}" if problem.filename else str(problem))
    except (InputError, CompileError, MemoryError) as problem:
        return _fail(str(problem))


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="tilegate", description="A compiler for MoE, linear attention and sparse MLA.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (command, summary) in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=getattr(command, "EXAMPLES", None),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
    if arguments[:1] == ["generate"]:  # argparse would give up on PROMPT at the first flag before it
        own = commands.choices["generate"]
        return own.parse_intermixed_args(arguments[1:], argparse.Namespace(command="generate"))
    return parser.parse_args(arguments)


def _fail(message: str) -> int:
    print("tilegate: " + "; ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    return 1
