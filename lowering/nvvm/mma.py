"""`mma.sync`, and f32 as three TF32 MMAs."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect.ir.dtypes import DType, f16, f32, i32
from tilegate.dialect.tile.values import Value, constant, where
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Backend
from tilegate.lowering.gpu.thread import Thread

_TF32_BITS = -(1 << 13)


def mma_sync(
    backend: Backend, dtype: DType, lhs: Sequence[ir.Value], rhs: Sequence[ir.Value], acc: Sequence[ir.Value]
) -> list[ir.Value]:
    if dtype == f32:
        return _3xtf32(lhs, rhs, acc)
    pack = backend.pack if dtype == f16 else backend.word
    return _mma(dtype.name, 16, list(map(pack, lhs_words(lhs))), [pack(rhs[:2]), pack(rhs[2:])], acc)


def lane_sums(
    thread: Thread, dtype: DType, rows: Sequence[Sequence[ir.Value]], vector: Sequence[ir.Value]
) -> list[Value]:
    """Quad g supplies rows g and g + 8 of A and column g of B, so its own products land on two diagonals."""
    quad = thread.lane // 4

    def diagonals(
        upper: Sequence[ir.Value], lower: Sequence[ir.Value], rhs: Sequence[ir.Value]
    ) -> list[Value]:
        acc = [constant(0.0, f32).ir] * 4
        for k in range(0, len(rhs), 4):
            acc = mma_sync(thread.backend, dtype, [*upper[k : k + 4], *lower[k : k + 4]], rhs[k : k + 4], acc)
        return [where(quad % 2 == 0, Value(even), Value(odd)) for even, odd in (acc[:2], acc[2:])]

    def words(run: Sequence[ir.Value], parity: int) -> list[ir.Value]:
        return [element for place, element in enumerate(run) if place // 2 % 2 == parity]

    sums = [total for two in zip(rows[::2], rows[1::2], strict=False) for total in diagonals(*two, vector)]
    if len(rows) % 2:  # the vector is then A, whose even and odd words are its two rows as they lie
        halves = (diagonals(words(vector, 0), words(vector, 1), words(rows[-1], i))[i] for i in (0, 1))
        sums.append(next(halves) + next(halves))
    return [where(thread.lane % 4 == quad // 2, total, 0.0) for total in sums]


def lhs_words(lhs: Sequence[ir.Value]) -> list[Sequence[ir.Value]]:
    """The elements of an A operand's four registers, which alternate between its upper and lower rows."""
    size = len(lhs) // 4
    return [lhs[index * size : (index + 1) * size] for index in (0, 2, 1, 3)]


def _3xtf32(lhs: Sequence[ir.Value], rhs: Sequence[ir.Value], acc: Sequence[ir.Value]) -> list[ir.Value]:
    """f32 accuracy from three TF32 MMAs on each operand's high and low parts.

    The instruction gives a lane k and k + 4 where our layout has 2k and 2k + 1; as both operands
    are permuted alike, the sum is the same.
    """
    lhs_high, lhs_low = zip(*(_split(lhs[index]) for index in (0, 2, 1, 3)), strict=True)
    rhs_high, rhs_low = zip(*map(_split, rhs), strict=True)
    partial_sum = [constant(0.0, f32).ir] * len(acc)
    for left, right in ((lhs_low, rhs_high), (lhs_high, rhs_low), (lhs_high, rhs_high)):
        partial_sum = _mma("tf32", 8, left, right, partial_sum)
    # Tensor cores round their sums towards zero, which would add up over a long reduction.
    return [(Value(old) + Value(new)).ir for old, new in zip(acc, partial_sum, strict=True)]


def _split(single: ir.Value) -> tuple[ir.Value, ir.Value]:
    high = (Value(llvm.bitcast(single, i32.mlir)) + (-_TF32_BITS >> 1)) & _TF32_BITS
    low = Value(single) - Value(llvm.bitcast(high.ir, f32.mlir))
    # A NaN's bits may overflow when rounded, but then its remainder is NaN still.
    return high.ir, llvm.bitcast(low.ir, i32.mlir)


def _mma(
    kind: str, depth: int, lhs: Sequence[ir.Value], rhs: Sequence[ir.Value], acc: Sequence[ir.Value]
) -> list[ir.Value]:
    kinds = [value.type for value in acc]
    shape = ir.Attribute.parse(f"#nvvm.shape<m = 16, n = 8, k = {depth}>")
    types = {"multiplicandAPtxType": kind, "multiplicandBPtxType": kind}
    return llvm.fields(
        nvvm.MmaOp(llvm.struct_type(kinds), shape, "row", "col", lhs, rhs, acc, **types).result, kinds
    )
