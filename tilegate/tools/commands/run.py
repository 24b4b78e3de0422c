"""`tilegate run`."""

import argparse

import numpy as np

from tilegate.module import load_program
from tilegate.runtime.arrays import type_of
from tilegate.runtime.spec import NUMPY_DTYPES
from tilegate.tools.commands.array_files import file_of, read_arguments, write_results
from tilegate.tools.commands.outputs import Files, require_distinct

EXAMPLES = """examples:
  tilegate run layer.vmfb --input x.npy router.npy w_gate_up.npy w_down.npy --output y.npy
  tilegate run layer.vmfb --input batch.safetensors:tokens weights.safetensors --output y.safetensors"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", metavar="MODULE.vmfb", help="a file from tilegate compile or Module.save")
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="the arguments in order, each A.npy or A.safetensors:KEY; "
        "a whole .safetensors file gives those that it has by name",
    )
    parser.add_argument(
        "--output",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="a .npy or .safetensors file for each result, or one .safetensors for all (default: print them)",
    )
    parser.add_argument("--weights", metavar="FILE", help="a model's .safetensors file, from Module.save")


def run(args: argparse.Namespace) -> int:
    inputs: Files = {
        "the module": [args.module],
        "--weights": [args.weights],
        "--input": map(file_of, args.input),
    }
    require_distinct({"--output": args.output}, inputs)
    program = load_program(args.module, args.weights)
    plan = program.plan
    arguments = read_arguments(args.input, program.signature.names[: len(plan.inputs) - len(plan.state)])
    typed = list(map(_as_declared, arguments, (array.dtype for array in plan.inputs)))
    returned = program(*program.weights.with_state(typed))
    results = returned if isinstance(returned, tuple) else (returned,)[: len(plan.outputs)]
    if args.output:
        write_results(args.output, results)
    else:
        for number, result in enumerate(results):
            print(f"result{number}: {type_of(result)}\n{result}")
    return 0


def _as_declared(array: np.ndarray, dtype: str) -> np.ndarray:
    """NumPy saves bf16 and fp8 as bytes of no type."""
    declared = NUMPY_DTYPES[dtype]
    is_untyped = array.dtype == np.dtype(f"V{declared.itemsize}") and declared.kind == "V"
    return array.view(declared) if is_untyped else array
