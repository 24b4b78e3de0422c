"""`tilegate bench`: checks each operator at model sizes, then times it beside its peers."""

import argparse
import importlib.util
from pathlib import Path

__all__ = ["add_arguments", "run"]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", help="names, or their beginnings, as in M1 G (default: all)")
    parser.add_argument(
        "--device", type=str.lower, choices=["cuda", "cpu"], help="default: cuda, where there is one"
    )
    parser.add_argument("--rounds", type=_positive, help="timed calls of each (default: 20; 3 on the CPU)")
    parser.add_argument("--kernels", action="store_true", help="also list each GPU kernel's time")
    parser.add_argument("--no-peers", action="store_true", help="time tilegate alone")
    parser.add_argument("--executor", choices=["stream", "iree"], help="of the cases that generate")
    parser.add_argument("--sweep", action="store_true", help="take the cases from a grid of serving shapes")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the sweep, as a .png, .svg or .pdf")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")


def run(args: argparse.Namespace) -> int:
    """0 if tilegate ran every case and was right, otherwise 1. Peers never change the status."""
    if importlib.util.find_spec("torch") is None:
        raise SystemExit("tilegate bench needs torch: pip install 'tilegate[torch]'")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise SystemExit("--plot needs Matplotlib: pip install matplotlib")
    from tilegate.tools.bench.report import measure_and_report  # torch is slow to import, and optional

    return measure_and_report(args)
