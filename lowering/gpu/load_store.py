"""Lowers loads and stores, each with the widest access that its layout allows."""

from collections.abc import Callable, Iterator
from math import gcd
from typing import TypeAlias

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import DType, i8, i16, i32
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.alignment import aligned_run
from tilegate.dialect.tile.layout import (
    COLUMNS,
    ROWS,
    Layout,
    Position,
)
from tilegate.dialect.tile.types import layout_of, shape_of, space_of
from tilegate.dialect.tile.values import Value
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.addresses import SmemAddresses, WindowAddresses, locate
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.thread import Thread, both, provided

SmemLoad: TypeAlias = Callable[[SmemView, Layout, DType, Thread], Registers]
GlobalLoad: TypeAlias = Callable[[ir.Value, int, DType], ir.Value]
SmemStore: TypeAlias = Callable[[Registers, SmemView, Layout, DType, Thread], None]


def load_smem(view: SmemView, layout: Layout, dtype: DType, thread: Thread) -> Registers:
    loaded: Registers = {}
    for run, pointer in _smem_runs(view, layout, thread):
        loaded.update(zip(run, thread.backend.unpack(llvm.load(pointer, len(run), dtype)), strict=True))
    return loaded


def store_smem(values: Registers, view: SmemView, layout: Layout, dtype: DType, thread: Thread) -> None:
    for run, pointer in _smem_runs(view, layout, thread):
        llvm.store(pointer, thread.backend.pack([values[at] for at in run]), len(run) * dtype.bytes)


def read(op: tile.Read, thread: Thread) -> ir.Value:
    dtype = dtype_of(op.buffer)
    pointer, is_inside = locate(thread.buffer(op.buffer), dtype.bytes, list(map(thread.scalar, op.indices)))
    return llvm.zero_unless(is_inside, lambda: [llvm.load(pointer, 1, dtype)])[0]


def load(
    op: tile.Load, thread: Thread, from_smem: SmemLoad = load_smem, from_global: GlobalLoad = llvm.load
) -> Registers:
    layout, dtype = layout_of(op.result), dtype_of(op.result)
    if space_of(op.source) == "smem":
        return from_smem(SmemView.of(op.source), layout, dtype, thread)
    loaded: Registers = {}
    for run, pointer, is_inside in window_runs(tile.window_of(op.source), layout, thread):
        # LLVM would widen a vector of two bytes inside the branch, and so wait for each load in turn.
        is_pair = (len(run), dtype) == (2, i8)
        count, kind = (1, i16) if is_pair else (len(run), dtype)
        (packed,) = llvm.zero_unless(is_inside, lambda: [from_global(pointer, count, kind)])  # noqa: B023
        elements = _bytes_of(Value(packed)) if is_pair else thread.backend.unpack(packed)
        loaded.update(zip(run, elements, strict=True))
    return loaded


def _bytes_of(pair: Value) -> list[ir.Value]:
    return [(pair.to(i32, unsigned=True) >> shift).to(i8).ir for shift in (0, 8)]


def store(op: tile.Store, thread: Thread, to_smem: SmemStore = store_smem) -> None:
    layout, dtype, values = layout_of(op.source), dtype_of(op.source), thread.registers(op.source)
    with provided(thread.holds_first_copy(layout)):
        if space_of(op.destination) == "smem":
            to_smem(values, SmemView.of(op.destination), layout, dtype, thread)
            return
        for run, pointer, is_inside in window_runs(tile.window_of(op.destination), layout, thread):
            packed = thread.backend.pack([values[at] for at in run])
            with provided(is_inside):
                llvm.store(pointer, packed, len(run) * dtype.bytes)


def window_runs(
    window: tile.Window, layout: Layout, thread: Thread
) -> Iterator[tuple[list[Position], ir.Value, Value | None]]:
    """For each access: its registers, its pointer, and whether it lies inside the buffer."""
    (rows, columns), addresses = shape_of(window.result), WindowAddresses(window, layout, thread)
    widest = thread.target.vector_bytes // addresses.element_bytes
    length = gcd(layout.run(COLUMNS, columns), aligned_run(window), widest)
    starts = {
        column: addresses.column_is_inside(column) for column in layout.offsets(COLUMNS, columns)[::length]
    }
    for row in layout.offsets(ROWS, rows):
        pointer, row_is_inside = addresses.row(row)
        for column, column_is_inside in starts.items():
            run = [(row, column + index) for index in range(length)]
            yield (
                run,
                llvm.advance(pointer, column * addresses.element_bytes),
                both(row_is_inside, column_is_inside),
            )


def _smem_runs(view: SmemView, layout: Layout, thread: Thread) -> Iterator[tuple[list[Position], ir.Value]]:
    addresses = SmemAddresses(view, layout, thread)
    stored, length = addresses.layout.registers(view.extents), addresses.run()
    for first in range(0, len(stored), length):
        run = [view.stored(at) for at in stored[first : first + length]]
        yield run, addresses.pointer(run[0])
