"""Lowers `arith` and `math` ops, on each register or on two that share a word."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import i8
from tilegate.dialect.ir.ops import create, name_of
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import COLUMNS
from tilegate.dialect.tile.types import is_tile, layout_of, shape_of
from tilegate.dialect.tile.values import EXACT, Value, constant, where
from tilegate.lowering import fp8
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Backend, Registers
from tilegate.lowering.gpu.thread import Thread, positions

PairRule = Callable[..., list[ir.Value]]

_PACKED = {
    "arith.addf": "llvm.fadd",
    "arith.subf": "llvm.fsub",
    "arith.mulf": "llvm.fmul",
    "arith.bitcast": "llvm.bitcast",
}
_FUSABLE = ("arith.addf", "arith.subf", "arith.mulf")


def elementwise(op: ir.OpView, thread: Thread) -> ir.Value | Registers:
    compute = cache(_scalar_rule(op, thread))  # a broadcast operand repeats the same work
    operands = [thread.lowered[operand] for operand in op.operands]
    if not is_tile(op.result):
        return compute(*operands)
    if rule := _pair_rule(op, thread):
        return _in_pairs(rule, operands, op.result)
    return {at: compute(*(operand[at] for operand in operands)) for at in positions(op.result)}


def _scalar_rule(op: ir.OpView, thread: Thread) -> Callable[..., ir.Value]:
    name, dtype, backend = name_of(op), dtype_of(op.result), thread.backend
    kind, attributes = llvm.vector_type(1, dtype), {key: op.attributes[key] for key in op.attributes}
    if name in _FUSABLE:
        attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")
    match name.split("."):
        case ["math", "exp2" | "log2" | "rsqrt" as function]:
            return lambda x: backend.special_function(function, x)
        case [_, "divf"] if attributes.pop(EXACT, None) is None:
            return lambda a, b: (Value(a) * Value(backend.special_function("reciprocal", b))).ir
        case [_, "maximumf" | "minimumf" as extreme]:
            return lambda a, b: llvm.extreme_or_nan(extreme[:3], Value(a), Value(b)).ir
        case [_, "extf" | "truncf"]:
            return lambda x: backend.convert([x], dtype_of(op.operands[0]), dtype)[0]
        case [_, "constant"] if fp8.is_fp8(dtype):
            return lambda: constant(fp8.bits_of(attributes["value"].value, dtype), i8).ir
        case [_, "bitcast"]:
            return lambda x: llvm.bitcast(x, kind)
    return lambda *operands: ir.Operation.create(name, [kind], list(operands), attributes).result


def _pair_rule(op: ir.OpView, thread: Thread) -> PairRule | None:
    """For an op whose operands or results lie two to a word."""
    name, backend, new = name_of(op), thread.backend, dtype_of(op.result)
    if name in ("arith.extf", "arith.truncf"):
        old = dtype_of(op.operands[0])
        return lambda pair: backend.convert(pair, old, new)
    if new.bits == 16 and name == "arith.select":
        return partial(_select_pair, backend)
    if new.bits != 16 or name not in _PACKED:
        return None

    def compute(*pairs: Sequence[ir.Value]) -> list[ir.Value]:
        kind = llvm.vector_type(len(pairs[0]), new)
        return backend.unpack(create(_PACKED[name], list(map(backend.pack, pairs)), [kind]).result)

    return compute


def _select_pair(backend: Backend, tests: Sequence[ir.Value], *sides: Sequence[ir.Value]) -> list[ir.Value]:
    """As one word, if both have the same condition."""
    if len(tests) == 2 and tests[0] == tests[1]:
        word = where(Value(tests[0]), *(Value(backend.word(side)) for side in sides))
        return backend.unpack(llvm.bitcast(word.ir, ir.VectorType.get([2], sides[0][0].type)))
    return [where(*map(Value, operands)).ir for operands in zip(tests, *sides, strict=True)]


def _in_pairs(rule: PairRule, operands: Sequence[Registers], result: ir.Value) -> Registers:
    order, compute = positions(result), cache(rule)
    if layout_of(result).run(COLUMNS, shape_of(result)[COLUMNS]) == 1:
        order.sort(key=lambda at: at[::-1])
    results: Registers = {}
    for first in range(0, len(order), 2):
        pair = order[first : first + 2]
        results.update(
            zip(pair, compute(*(tuple(operand[at] for at in pair) for operand in operands)), strict=True)
        )
    return results
