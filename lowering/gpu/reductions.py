"""Lowers reductions and scans: first over the registers of a thread, then by shuffles between lanes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import add

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import DType, f32, i32
from tilegate.dialect.ir.ops import create
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import (
    COLUMNS,
    Position,
)
from tilegate.dialect.tile.types import layout_of
from tilegate.dialect.tile.values import (
    Value,
    as_value,
    constant,
    maximum,
    minimum,
    where,
)
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.llvm import extreme_or_nan
from tilegate.lowering.gpu.thread import Thread, positions

LaneSums = Callable[[Thread, DType, Sequence[Sequence[ir.Value]], Sequence[ir.Value]], list[Value]]
"""From a lane's part of some rows and of a vector, numbers that add up to each row's product over lanes."""

_REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {"sum": add, "max": maximum, "min": minimum}


def reduce(
    op: tile.Reduce, thread: Thread, across_warp: Callable[[str, Value], Value] | None = None
) -> Registers:
    """`across_warp` reduces an i32 of every lane in one instruction."""
    combine = partial(extreme_or_nan, op.kind) if op.propagate_nan else _REDUCTIONS[op.kind]
    axis, lane, distances = op.axis, thread.lane, _lane_distances(op)
    is_whole_warp = 1 << len(distances) == thread.target.lanes and dtype_of(op.source) == i32
    reduced: Registers = {}
    for line in _lines(op.source, axis, thread):
        total = _fold(list(line.values()), combine)
        if across_warp and is_whole_warp:
            total = across_warp(op.kind, total)
        else:
            for distance in distances:
                total = combine(total, thread.backend.exchange(total, lane, "xor", distance))
        reduced[next(iter(line))] = total.ir
    return reduced


def dot(op: tile.Dot, thread: Thread, lane_sums: LaneSums | None = None) -> Registers:
    """`lane_sums` is faster, where the four lanes of a quad each have eights of the same 16-bit rows."""
    lines, distances = _lines(op.source, COLUMNS, thread), _lane_distances(op)
    *rows, vector = ([x.ir for x in line.values()] for line in (*lines, *_lines(op.vector, COLUMNS, thread)))
    suits_quads = dtype_of(op.source).bits == 16 and distances[:2] == [1, 2] and len(vector) % 8 == 0
    add_up = lane_sums if lane_sums and suits_quads else _widened_sums
    totals = add_up(thread, dtype_of(op.source), rows, vector)
    for distance in distances:
        totals = [total + thread.backend.exchange(total, thread.lane, "xor", distance) for total in totals]
    return {next(iter(line)): total.ir for line, total in zip(lines, totals, strict=True)}


def _widened_sums(
    thread: Thread, dtype: DType, rows: Sequence[Sequence[ir.Value]], vector: Sequence[ir.Value]
) -> list[Value]:
    def widened(x: ir.Value) -> Value:
        return Value(x) if dtype == f32 else Value(*thread.backend.convert([x], dtype, f32))

    def multiply_add(total: Value, factors: tuple[Value, Value]) -> Value:
        return Value(create("llvm.intr.fma", [value.ir for value in (*factors, total)], [f32.mlir]).result)

    *left, right = (list(map(widened, run)) for run in (*rows, vector))
    return [functools.reduce(multiply_add, zip(row, right, strict=True), constant(0.0, f32)) for row in left]


def _lane_distances(op: tile.Reduce | tile.Dot) -> list[int]:
    """Between the lanes that hold parts of one line."""
    along = [(digit.size, place) for digit, place in layout_of(op.source).places() if digit.axis == op.axis]
    return [place << bit for size, place in along for bit in range(size.bit_length() - 1)]


def scan(op: tile.Scan, thread: Thread) -> Registers:
    """Each lane holds one run of a line, and the lowest digit of its number says which."""
    dtype: DType = dtype_of(op.source)
    lanes = next((digit.size for digit in layout_of(op.source).digits if digit.axis == op.axis), 1)

    def shuffled_up(value: Value, distance: int) -> Value:
        other = thread.backend.exchange(value, thread.lane, "up", distance)
        return where(thread.lane % lanes >= distance, other, as_value(0, dtype))

    scanned: Registers = {}
    for line in _lines(op.source, op.axis, thread):
        running = list(accumulate(line.values()))
        before = shuffled_up(running[-1], 1)
        for bit in range(lanes.bit_length() - 1):
            before = before + shuffled_up(before, 1 << bit)
        scanned.update({at: (before + value).ir for at, value in zip(line, running, strict=True)})
    return scanned


def _lines(source: ir.Value, axis: int, thread: Thread) -> list[dict[Position, Value]]:
    """A thread's elements, grouped by the row or column that `axis` runs along."""
    lines: dict[int, dict[Position, Value]] = defaultdict(dict)
    for at in positions(source):
        lines[at[1 - axis]][at] = Value(thread.registers(source)[at])
    return list(lines.values())


def _fold(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """As a tree, whose branches do not wait for each other."""
    half = len(values) // 2
    return combine(_fold(values[:half], combine), _fold(values[half:], combine)) if half else values[0]
