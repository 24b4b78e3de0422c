"""Steps back from an array to those that it is computed from."""

from iree.compiler import ir

from tilegate.dialect.graph.ordinary import Elementwise, Reduce
from tilegate.dialect.ir.dtypes import bf16, f16, f32
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.types import dtype_of


def operands_of(array: ir.Value | None, kind: str) -> list[ir.Value]:
    """Those of the op that made it, if that is of this kind; a reduction must run along a matrix's rows."""
    match op := None if array is None else producer(array):
        case Elementwise() | Reduce(axis=1) if op.kind == kind:
            return list(op.operands)
    return []


def before_widening(array: ir.Value) -> ir.Value:
    """The floats that it is an exact copy of."""
    sources = operands_of(array, "cast") if dtype_of(array) == f32 else []
    return sources[0] if sources and dtype_of(sources[0]) in (f16, bf16) else array
