"""Cuts very long rows into chunks, so that many blocks reduce or scan one."""

from math import gcd

from iree.compiler import ir

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import cast, elementwise, reshape, shape_of
from tilegate.dialect.graph.ordinary import OrdinaryOp, Reduce, Scan, identity_of
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.ops import MAIN, body_of, producer, replace, symbol
from tilegate.dialect.ir.sizes import Size, round_up
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.passes.manager import compiler_pass
from tilegate.passes.schedules.fused.indices import Extent

LONGEST_ROW = 16384
"""A block holds that many elements in its registers."""
MANY_ROWS = 128
"""So many keep a GPU busy as they are."""
CHUNK, LEAST_CHUNK = 1024, 64


@compiler_pass("split-long-rows")
def split_long_rows(module: ir.OpView, target: Target) -> None:
    """Reduce a vocabulary's logits and the like in two steps: each chunk, and then the chunks' results."""
    for op in list(body_of(symbol(module, MAIN)).operations) if target.is_gpu else ():
        if isinstance(op, Reduce | Scan) and _is_too_long(op):
            with ir.InsertionPoint(op), op.location:
                chunks = _chunks(op)
                result = (
                    _reduced(op.kind, chunks) if isinstance(op, Reduce) else _scanned(chunks, _length(op))
                )
                replace(op, [reshape(cast(result, op.type.dtype), op.type.shape)])


def _axis(op: Reduce | Scan) -> int:
    return op.axis if isinstance(op, Reduce) else len(op.type.shape) - 1


def _length(op: Reduce | Scan) -> Size:
    return shape_of(op.source)[_axis(op)]


def _rows(op: Reduce | Scan) -> Size:
    return element_count(op.type.shape[: _axis(op)])


def _is_too_long(op: Reduce | Scan) -> bool:
    """A dynamic length is, if it has a large factor and there are few rows."""
    length, rows = Extent.of(_length(op)), _rows(op)
    if set(op.type.shape[_axis(op) + 1 :]) - {1} or not 0 < Extent.of(rows).count < MANY_ROWS:
        return False
    return (
        length.count > LONGEST_ROW if length.is_fixed else isinstance(rows, int) and length.count % CHUNK == 0
    )


def _chunks(op: Reduce | Scan) -> ir.Value:
    """[rows, chunks, width], padded if no width of a useful size divides the length."""
    rows, length, kind = _rows(op), Extent.of(_length(op)), op.kind if isinstance(op, Reduce) else "sum"
    x = reshape(op.source, [rows, _length(op)])
    if (width := gcd(length.count, CHUNK)) < LEAST_CHUNK:
        width, padded = CHUNK, Extent(round_up(length.count, CHUNK))
        filler = builders.constant(identity_of(kind.removeprefix("arg"), dtype_of(x)), dtype_of(x))
        x = builders.concatenate([x, builders.expand(filler, [rows, padded.count - length.count])], 1)
        length = padded
    x = reshape(x, [rows, Extent(length.count // width, length.formulas).size, width])
    return cast(x, f32) if dtype_of(x).is_float and kind in ("sum", "prod") else x


def _along(kind: str, x: ir.Value, axis: int) -> ir.Value:
    return Reduce.apply({"source": x}, kind=kind, axis=axis).result


def _reduced(kind: str, chunks: ir.Value) -> ir.Value:
    partial = _along(kind.removeprefix("arg"), chunks, 2)
    if not kind.startswith("arg"):
        return _along(kind, partial, 1)
    best, (rows, _, width) = _along(kind, partial, 1), shape_of(chunks)
    if isinstance(producer(storage_of(chunks)), OrdinaryOp):
        place = builders.gather(_along(kind, chunks, 2), 1, best)
    else:  # tracking a place costs more than loading an element, so only the best chunk is searched
        place = _along(kind, builders.gather(chunks, 1, builders.expand(best, [rows, 1, width])), 2)
    return elementwise("add", place, elementwise("multiply", best, width))


def _scanned(chunks: ir.Value, length: Size) -> ir.Value:
    rows, count, width = shape_of(chunks)
    totals = reshape(_along("sum", chunks, 2), [rows, count])
    first = builders.expand(builders.constant(0, dtype_of(chunks)), [rows, 1])
    earlier = builders.narrow(builders.concatenate([first, totals], 1), 1, 0, count)
    before = reshape(Scan.apply({"source": earlier}).result, [rows, count, 1])
    sums = elementwise("add", Scan.apply({"source": chunks}).result, before)
    return builders.narrow(reshape(sums, [rows, count * width]), 1, 0, length)
