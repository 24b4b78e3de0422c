"""The vocabulary of schedules, imported as `tl`. Each call emits ops of the `tile` dialect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeGuard

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.formats import NIBBLES
from tilegate.dialect.ir.dtypes import DType, f32, i32
from tilegate.dialect.ir.locations import following_python
from tilegate.dialect.ir.ops import MAIN, Op, body_of, create, find, symbol, symbol_name
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.dialect.tile.authors import blaming_the_author
from tilegate.dialect.tile.control import Variable, kernel_body, loop, role_body, when
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Shape
from tilegate.dialect.tile.types import CHANNEL, MemoryType, TileType, is_tile, shape_of
from tilegate.dialect.tile.values import (
    Operand,
    Value,
    as_index,
    as_value,
    broadcast,
    checked_dtype,
    clamp,
    exp2,
    expanded,
    log2,
    maximum,
    minimum,
    rsqrt,
    sliced,
    unsigned,
    where,
)

__all__ = [
    "COLUMNS",
    "ROWS",
    "Buffer",
    "Channel",
    "Matrix",
    "Operand",
    "Ring",
    "Span",
    "TmemAccumulator",
    "Value",
    "Variable",
    "as_index",
    "as_value",
    "block_count",
    "block_id",
    "broadcast",
    "clamp",
    "concatenate",
    "copy",
    "deinterleave",
    "dequantize",
    "dot",
    "exp2",
    "full",
    "interleave",
    "iota",
    "launch",
    "launch_dependents",
    "log2",
    "loop",
    "maximum",
    "minimum",
    "mma",
    "mma_wait",
    "prefetch",
    "reduce",
    "repack",
    "role",
    "rsqrt",
    "scalar",
    "scan",
    "smem",
    "staged",
    "unsigned",
    "when",
    "where",
    "zeros",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Span:
    """`size` positions from `start`. Rows at or past `stop` read as zero and are not written."""

    start: Operand
    size: int
    stop: Operand | None = None


class Matrix:
    """A matrix in memory: a window into a buffer, or a view of shared memory."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.shape, self.dtype = shape_of(value), dtype_of(value)

    @property
    def T(self) -> Matrix:
        return Matrix(tile.Transpose.build([self.ir], [_smem_type(self.shape[::-1], self.dtype)]).result)

    def __getitem__(self, key: tuple[slice, slice]) -> Matrix:
        origin, shape = sliced(self.shape, key)
        return Matrix(tile.Slice.build([self.ir], [_smem_type(shape, self.dtype)], origin=origin).result)

    def load(self, *, run: int | None = None, is_last_use: bool = False) -> Value:
        """See `tile.Load`."""
        result = TileType(self.shape, self.dtype).mlir
        return Value(tile.Load.build([self.ir], [result], run=run, is_last_use=is_last_use or None).result)

    def store(self, value: Operand) -> None:
        """Writes `value`, rounded to this matrix's type and broadcast to its shape."""
        tile.Store.build([expanded(as_value(value).to(self.dtype), self.shape).ir, self.ir])


class Buffer:
    """A kernel's argument. Indexing it gives a window; see `tile.Window`.

    A `Span` on the last axis gives the columns. A `Span` on another axis, or a column of row
    numbers on any axis, gives the rows. The other axes take scalars.
    """

    def __init__(self, value: ir.Value, read: type[tile.Read] = tile.Read) -> None:
        self.ir, self._read = value, read
        self.dtype = dtype_of(value)

    @property
    def peeked(self) -> Buffer:
        """The same, but that `read` gives a `tile.Peek`."""
        return Buffer(self.ir, tile.Peek)

    def extent(self, axis: int) -> int:
        """A size that is known when compiling."""
        extent = MemoryType.of(self.ir).extents[axis]
        if extent is None:
            raise TypeError(f"axis {axis} of {self.ir.type} is dynamic; use .size()")
        return extent

    def size(self, axis: int) -> Value:
        """A size as a run-time scalar."""
        extent = MemoryType.of(self.ir).extents[axis]
        if extent is not None:
            return as_value(extent)
        return _counter(tile.Extent.build([self.ir], [i32.mlir], axis=axis))

    def read(self, *indices: Operand) -> Value:
        operands = [self.ir, *(as_value(index).ir for index in indices)]
        return Value(self._read.build(operands, [self.dtype.mlir]).result)

    def __getitem__(self, key: Span | Operand | tuple[Span | Operand, ...]) -> Matrix:
        indices = key if isinstance(key, tuple) else (key,)
        rows, columns, row_axis, stop = 1, 1, None, []
        if sum(map(_spans_rows, indices[:-1])) + _is_gather(indices[-1]) > 1:
            raise TypeError("only one axis can give a window's rows")
        for axis, index in enumerate(indices):
            if isinstance(index, Span) and axis == len(indices) - 1:
                if index.stop is not None:
                    raise TypeError("only rows can have a stop")
                columns = index.size
            elif isinstance(index, Span):
                rows, row_axis, stop = index.size, axis, [] if index.stop is None else [index.stop]
            elif _is_gather(index):
                rows, row_axis = index.shape[ROWS], axis
        starts = [index.start if isinstance(index, Span) else index for index in indices]
        window = tile.Window.build(
            [self.ir, *(as_value(operand).ir for operand in starts + stop)],
            [MemoryType((rows, columns), self.dtype, "window").mlir],
            row_axis=row_axis,
            has_columns=isinstance(indices[-1], Span),
        )
        return Matrix(window.result)


def _is_gather(index: object) -> TypeGuard[Value]:
    return isinstance(index, Value) and is_tile(index.ir)


def _spans_rows(index: object) -> bool:
    return isinstance(index, Span) or _is_gather(index)


class Ring:
    """`slots` matrices in shared memory; `ring[item]` is the one that an item uses."""

    def __init__(self, label: str, slots: int, shape: Shape, dtype: DType) -> None:
        self.ir = tile.SmemAlloc.build([], [_smem_type((slots, *shape), dtype)], label=label).result
        self.shape, self.dtype = shape, dtype

    def pack(self, channel: Channel, rows: Value, choices: range) -> None:
        """See `tile.PackedRing`."""
        operands = [self.ir, channel.ir, rows.ir]
        self.ir = tile.PackedRing.build(
            operands, [self.ir.type], least=choices.start, step=choices.step
        ).result

    def __getitem__(self, item: Operand) -> Matrix:
        return Matrix(
            tile.Slot.build([self.ir, as_value(item).ir], [_smem_type(self.shape, self.dtype)]).result
        )


class TmemAccumulator:
    """`slots` matrices in tensor memory; see `tile.TmemMma`."""

    def __init__(self, label: str, slots: int, shape: Shape) -> None:
        self.ir = tile.TmemAlloc.build(
            [], [MemoryType((slots, *shape), f32, "tmem").mlir], label=label
        ).result

    def accumulate(self, item: Operand, lhs: Matrix, rhs: Matrix, *scales: Matrix, is_first: Value) -> None:
        matrices = [matrix.ir for matrix in (lhs, rhs, *scales)]
        tile.TmemMma.build([self.ir, as_value(item).ir, is_first.ir, *matrices])

    def load(self, item: Operand, first_column: int, columns: int) -> Value:
        result = TileType((tile.TmemAlloc.ROWS, columns), f32).mlir
        return Value(
            tile.TmemLoad.build([self.ir, as_value(item).ir], [result], first_column=first_column).result
        )


class Channel:
    """See `tile.Channel`."""

    def __init__(self, label: str, slots: int = 1, *, round_robin: bool = False) -> None:
        kind = ir.Type.parse(CHANNEL)
        self.ir = tile.Channel.build(
            [], [kind], label=label, slots=slots, round_robin=round_robin or None
        ).result

    def acquire(self, item: Operand) -> None:
        tile.Acquire.build([self.ir, as_value(item).ir])

    def copy(
        self,
        item: Operand,
        source: Matrix,
        destination: Matrix,
        *,
        multicast: bool = False,
        without_tma: bool = False,
        evict_first: Operand = False,
        l2_promotion: bool = False,
    ) -> None:
        """See `tile.Copy`."""
        operands = [source.ir, destination.ir, self.ir, as_value(item).ir]
        tile.Copy.build(
            operands if evict_first is False else [*operands, as_value(evict_first).ir],
            multicast=multicast or None,
            without_tma=without_tma or None,
            l2_promotion=l2_promotion or None,
        )

    def commit(self, item: Operand) -> None:
        tile.Commit.build([self.ir, as_value(item).ir])

    def wait(self, item: Operand) -> None:
        tile.Wait.build([self.ir, as_value(item).ir])

    def release(self, item: Operand) -> None:
        tile.Release.build([self.ir, as_value(item).ir])

    @contextmanager
    def filling(self, item: Operand) -> Iterator[None]:
        self.acquire(item)
        yield
        self.commit(item)


def _counter(op: Op) -> Value:
    return Value(op.result, is_unsigned=True)


def _smem_type(extents: tuple[int, ...], dtype: DType) -> ir.Type:
    return MemoryType(extents, checked_dtype(dtype), "smem").mlir


def smem(label: str, shape: Shape, dtype: DType) -> Matrix:
    return Matrix(tile.SmemAlloc.build([], [_smem_type(shape, dtype)], label=label).result)


def copy(source: Matrix, destination: Matrix) -> None:
    tile.Copy.build([source.ir, destination.ir])


def prefetch(window: Matrix) -> None:
    tile.Prefetch.build([window.ir])


def launch_dependents() -> None:
    tile.LaunchDependents.build()


def staged(label: str, window: Matrix, dtype: DType) -> Matrix:
    """A copy of `window` in new shared memory."""
    destination = smem(label, window.shape, dtype)
    copy(window, destination)
    return destination


@contextmanager
def role(label: str, warps: int, registers: int | None = None, warpgroups: int = 1) -> Iterator[Value]:
    """See `tile.Role`. It yields the warpgroup's number."""
    op = tile.Role.build(
        regions=1,
        label=label,
        warps=warps,
        registers=registers,
        warpgroups=warpgroups if warpgroups != 1 else None,
    )
    op.regions[0].blocks.append()
    with role_body(op):
        yield _counter(tile.WarpgroupId.build([], [i32.mlir])) if warpgroups > 1 else as_value(0)


def block_id() -> Value:
    return _counter(tile.BlockId.build([], [i32.mlir]))


def block_count() -> Value:
    return _counter(tile.BlockCount.build([], [i32.mlir]))


def full(shape: Shape, value: Operand) -> Value:
    return expanded(as_value(value), shape)


def zeros(shape: Shape) -> Value:
    return full(shape, 0.0)


def iota(size: int, axis: int) -> Value:
    """0, 1, 2, ... along `axis` of a tile that is 1 wide along the other."""
    shape = (size, 1) if axis == ROWS else (1, size)
    return _counter(tile.Iota.build([], [TileType(shape, i32).mlir], axis=axis))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return _join(tile.Concatenate, parts, axis)


def interleave(parts: Sequence[Value], axis: int) -> Value:
    return _join(tile.Interleave, parts, axis)


def _join(kind: type[Op], parts: Sequence[Value], axis: int) -> Value:
    rows, columns = parts[0].shape
    shape = (rows * len(parts), columns) if axis == ROWS else (rows, columns * len(parts))
    return Value(
        kind.build([part.ir for part in parts], [TileType(shape, parts[0].dtype).mlir], axis=axis).result
    )


def deinterleave(value: Value, ways: int, axis: int) -> list[Value]:
    rows, columns = value.shape
    part = TileType((rows // ways, columns) if axis == ROWS else (rows, columns // ways), value.dtype).mlir
    return [
        Value(tile.Deinterleave.build([value.ir], [part], axis=axis, ways=ways, first=i).result)
        for i in range(ways)
    ]


def repack(value: Value, dtype: DType) -> Value:
    rows, columns = value.shape
    result = TileType((rows, columns * value.dtype.bits // dtype.bits), dtype).mlir
    return Value(tile.Repack.build([value.ir], [result]).result)


def dot(rows: Value, vector: Value) -> Value:
    return Value(tile.Dot.build([rows.ir, vector.ir], [TileType((rows.shape[ROWS], 1), f32).mlir]).result)


def dequantize(element: str, stored: Value, scales: Value, zero_points: Value | None, dtype: DType) -> Value:
    rows, columns = stored.shape
    result = TileType((rows, columns * (2 if element in NIBBLES else 1)), dtype).mlir
    operands = [value.ir for value in (stored, scales, zero_points) if value is not None]
    return Value(tile.Dequantize.build(operands, [result], element=element).result)


def reduce(kind: str, value: Value, axis: int, *, propagate_nan: bool = False) -> Value:
    rows, columns = value.shape
    result = TileType((1, columns) if axis == ROWS else (rows, 1), value.dtype).mlir
    flags = {"propagate_nan": True} if propagate_nan and kind != "sum" and value.dtype.is_float else {}
    return Value(tile.Reduce.build([value.ir], [result], kind=kind, axis=axis, **flags).result)


def scalar(value: Value) -> Value:
    return Value(tile.Scalar.build([value.ir], [value.dtype.mlir]).result)


def scan(value: Value, axis: int) -> Value:
    return Value(tile.Scan.build([value.ir], [value.ir.type], axis=axis).result)


def mma(
    lhs: Value | Matrix,
    rhs: Value | Matrix,
    acc: Value | None = None,
    *,
    blocks: int = 1,
    is_async: bool = False,
    run: int | None = None,
) -> Value:
    """See `tile.Mma`. A tile on the left is rounded to the type of the right operand."""
    if isinstance(lhs, Value):
        lhs = lhs.to(rhs.dtype)
    operands = [lhs.ir, rhs.ir] + ([] if acc is None else [acc.ir])
    result = TileType((lhs.shape[ROWS], rhs.shape[COLUMNS]), f32).mlir
    options = {"blocks": blocks if blocks > 1 else None, "is_async": is_async or None, "run": run}
    return Value(tile.Mma.build(operands, [result], **options).result)


def mma_wait(*products: Value, pending: int = 0) -> list[Value]:
    """See `tile.MmaWait`."""
    operands = [product.ir for product in products]
    op = tile.MmaWait.build(operands, [operand.type for operand in operands], pending=pending)
    return [Value(result) for result in op.results]


def launch(
    module: ir.OpView,
    name: str,
    program: Callable[..., None],
    inputs: Mapping[str, ir.Value],
    outputs: Mapping[str, ArrayType],
    *,
    blocks: Size,
    warps: int = 4,
    **facts: Any,
) -> list[ir.Value]:
    """Adds `program` to the module as a kernel, and launches it at the insertion point.

    The program is called once, with a `Buffer` for each input and output as keyword arguments.
    An output that has an input's name is that input, updated in place. If the program has roles,
    they decide the number of warps.
    """
    updated = [key for key in outputs if key in inputs]
    operands = {key: inputs[key] for key in [*(key for key in inputs if key not in updated), *updated]}
    written = {key: outputs[key] for key in updated} | dict(outputs)
    arrays = {key: ArrayType.of(value) for key, value in operands.items()} | written
    types = [array.buffer for array in arrays.values()]
    taken = {symbol_name(kernel) for kernel in tile.kernels(module)}
    name = next(n for n in (name, *(f"{name}_{i + 1}" for i in range(len(taken)))) if n not in taken)
    with ir.InsertionPoint(symbol(module, MAIN)):
        signature = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        kernel = create("func.func", regions=1, sym_name=name, function_type=signature)
    tile.record_facts(kernel, buffers=list(arrays), outputs=len(outputs), **facts)
    kernel.regions[0].blocks.append(*types)
    with following_python(), blaming_the_author(), kernel_body(kernel):
        program(**dict(zip(arrays, map(Buffer, body_of(kernel).arguments), strict=True)))
        create("func.return")
    tile.record_facts(kernel, warps=sum(role.all_warps for role in find(kernel, tile.Role)) or warps)
    op = tile.Launch.build(
        list(operands.values()),
        [array.mlir for array in written.values()],
        kernel=ir.FlatSymbolRefAttr.get(name),
        blocks=str(blocks),
        updates=len(updated) or None,
    )
    results = dict(zip(written, op.results, strict=True))
    return [results[key] for key in outputs]
