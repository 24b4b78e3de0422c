"""Runs a module's main function: binds its symbols, then launches each kernel block by block."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from tilegate.dialect import graph, tile
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import MAIN, body_of, error_at, name_of, symbol
from tilegate.dialect.ir.types import ArrayType
from tilegate.lowering.host import signature
from tilegate.simulator.tile.arithmetic import numpy_dtype
from tilegate.simulator.tile.memory import garbage
from tilegate.simulator.tile.roles import Kernel


def interpret(module: ir.OpView, *arrays: np.ndarray, cores: int = 3) -> list[np.ndarray]:
    """The results of @main. A fault in a schedule raises `CompileError` with its source line."""
    main = body_of(symbol(module, MAIN))
    symbols = {str(sizes.CORES): cores} | _bind([ArrayType.of(value) for value in main.arguments], arrays)
    # Indices mean the same whatever the strides, and NumPy can reshape only a row-major array in place.
    values = {
        value: np.asarray(array, order="C") for value, array in zip(main.arguments, arrays, strict=True)
    }
    *steps, finish = main.operations
    with module.context, np.errstate(all="ignore"):
        for op in steps:
            if isinstance(op, tile.Launch):
                values |= {result: values[operand] for result, operand in op.updated.items()}
                for result in op.fresh:
                    array = ArrayType.of(result)
                    values[result] = garbage(_shape(array, symbols), numpy_dtype(array.dtype))
                kernel, blocks = Kernel(op.function), sizes.evaluate(op.grid, symbols)
                for block in range(blocks):
                    kernel.run_block(block, blocks, [values[array] for array in op.arrays])
            elif isinstance(op, graph.Columns):
                values[op.result] = values[op.source][:, op.first : op.first + op.count]
            elif isinstance(op, graph.Reshape):
                array, flat = ArrayType.of(op.result), values[op.source].reshape(-1)
                values[op.result] = flat.view(numpy_dtype(array.dtype)).reshape(_shape(array, symbols))
            else:
                raise error_at(
                    op, f"cannot interpret {name_of(op)}", help='compile to the stage "tile" first'
                )
    for value, given in zip(main.arguments, arrays, strict=True):
        if values[value] is not given and values[value].tobytes() != given.tobytes():
            given[...] = values[value]
    checks = signature.listed(symbol(module, MAIN), signature.INDEX_CHECKS)
    return [values[result] for result in list(finish.operands)[: len(finish.operands) - len(checks)]]


def _shape(array: ArrayType, symbols: dict[str, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, symbols) for size in array.shape)


def _bind(types: Sequence[ArrayType], arrays: Sequence[np.ndarray]) -> dict[str, int]:
    if len(types) != len(arrays):
        raise ValueError(f"@{MAIN} takes {len(types)} arrays, but is given {len(arrays)}")
    symbols = {
        str(size): extent
        for expected, array in zip(types, arrays, strict=True)
        for size, extent in zip(expected.shape, array.shape, strict=False)
        if str(size).isidentifier()
    }
    for position, (expected, array) in enumerate(zip(types, arrays, strict=True)):
        fits = array.ndim == len(expected.shape) and array.dtype == numpy_dtype(expected.dtype)
        if not fits or array.shape != _shape(expected, symbols):
            raise ValueError(
                f"argument {position} is {array.dtype}{list(array.shape)}; it must be {expected}"
            )
    return symbols
