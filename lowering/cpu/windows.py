"""Buffers and the windows into them. A vector that is wholly inside is one load or store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import cast

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import DType, bf16, i16
from tilegate.dialect.ir.ops import create
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Shape
from tilegate.lowering.cpu.arithmetic import buffer_kind, from_buffer, register_kind, to_buffer
from tilegate.lowering.cpu.registers import (
    Index,
    Register,
    choose,
    constant,
    divisor_of,
    emit,
    fold,
    index,
    likely,
    loop,
)
from tilegate.lowering.cpu.tiles import Memory, Reader, Readers, Tile, Writer, by_lane


@dataclass(frozen=True)
class Buffer:
    memory: ir.Value
    """All of the elements, as a memref of rank 1."""
    extents: tuple[Index, ...]
    dtype: DType
    strides: Mapping[int, Register]
    """Of the strided axes, in elements."""
    page_rows: int
    start: int = 0

    def offset(self, indices: Sequence[Register]) -> Register:
        """Of the row at `indices`, or in a vector of the element."""
        near, far, extents = index(0), index(self.start), (*self.extents, 1)
        for axis, at in enumerate(indices):
            near += at
            if self.page_rows > 1 and axis == min(self.strides):
                page = near // self.page_rows
                near, far = near - page * self.page_rows, page * self.strides[axis]
            elif axis in self.strides:
                near, far = index(0), far + near * self.strides[axis]
            near *= extents[axis + 1]
        return far + near if self.strides else near

    def load(self, offset: Index, lanes: int) -> Register:
        operands = [self.memory, index(offset).ir]
        name = "vector.load" if lanes else "memref.load"
        return from_buffer(emit(name, operands, buffer_kind(self.dtype), lanes), self.dtype)

    def store(self, offset: Index, stored: Register) -> None:
        create("vector.store" if stored.lanes else "memref.store", [stored.ir, self.memory, index(offset).ir])


class Window(Memory):
    """See `tile.Window`. The last index is always the first column's."""

    def __init__(
        self,
        buffer: Buffer,
        shape: Shape,
        indices: Sequence[Register | Tile],
        row_axis: int | None = None,
        has_columns: bool = False,
        stop: Register | None = None,
        aligned_run: int = 1,
    ) -> None:
        self.buffer, self.shape, self.kind = buffer, shape, register_kind(buffer.dtype)
        self.row_axis, self.contiguous_axis, self.aligned_run = row_axis, COLUMNS, aligned_run
        self.buffer_bits = 8 * buffer.dtype.bytes
        self.indices = [start if isinstance(start, Tile) else index(start) for start in indices]
        self.extents = list(buffer.extents)
        if not has_columns:
            self.extents.append(1)
        self.first_column = cast(Register, self.indices.pop()) if has_columns else index(0)
        self.limits = self.extents[:-1]
        if stop is not None and row_axis is not None:
            self.limits[row_axis] = index(stop).maximum(0).minimum(self.limits[row_axis])

    def live_rows(self) -> Index:
        rows = self.shape[ROWS]
        if self.row_axis is None:
            return rows
        start, limit = self.indices[self.row_axis], index(self.limits[self.row_axis])
        if isinstance(start, Register):
            return (limit - start).maximum(0).minimum(rows)

        def count(row: Index, live: list[Register]) -> list[Register]:
            return [_gathered(start, row).compare("ult", limit).select(row + 1, live[0])]

        return fold(0, rows, 1, [index(0)], count)[0]

    def bits(self) -> Tile | None:
        if self.buffer.dtype != bf16:
            return None
        bits = copy(self)
        bits.buffer, bits.kind = replace(self.buffer, dtype=i16), i16.name
        return bits

    def prefetch(self, row: Index, column: Index, level: int = 2) -> None:
        if any(isinstance(start, Tile) for start in self.indices):
            row = index(row).minimum(self.shape[ROWS] - 1)
        offset = self._row(row)[0] + self.first_column + column
        locality = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4 - level)
        operands = [self.buffer.memory, offset.ir]
        create("memref.prefetch", operands, isWrite=False, isDataCache=True, localityHint=locality)

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        if axis == ROWS:
            return lambda row, lanes: self._read_column(row, line, lanes)
        offset, length = self._row(line)

        def read(position: Index, lanes: int) -> Register:
            column = self.first_column + position

            def insert(lane: Index, vector: list[Register]) -> list[Register]:
                return [vector[0].with_lane(lane, self.buffer.load(offset + column + lane, 0))]

            def edge() -> list[Register]:
                zeros = [constant(0, self.kind, lanes)]
                if not self._may_straddle(position, lanes):
                    return zeros
                return fold(*_lanes_inside(column, lanes, length), 1, zeros, insert)

            return choose(
                _is_inside(column, lanes, length), lambda: [self.buffer.load(offset + column, lanes)], edge
            )[0]

        return read

    def writer(self, axis: int, line: Index) -> Writer:
        if axis == ROWS:
            return lambda row, vector: self._write_column(row, line, vector)
        offset, length = self._row(line)

        def write(position: Index, vector: Register) -> None:
            column, lanes = self.first_column + position, vector.lanes
            stored = to_buffer(vector, self.buffer.dtype)

            def edge() -> None:
                if self._may_straddle(position, lanes):
                    for lane in loop(*_lanes_inside(column, lanes, length)):
                        self.buffer.store(offset + column + lane, stored.lane(lane))

            choose(
                _is_inside(column, lanes, length), lambda: self.buffer.store(offset + column, stored), edge
            )

        return write

    def _may_straddle(self, position: Index, lanes: int) -> bool:
        """Whether a vector could be partly inside and partly outside."""
        return divisor_of(self.aligned_run, position) % lanes != 0

    def _read_column(self, row: Index, column: Index, lanes: int) -> Register:
        return by_lane(self.kind, lanes, lambda lane: self.reader(COLUMNS, row + lane, {})(column, 1))

    def _write_column(self, row: Index, column: Index, vector: Register) -> None:
        for lane in loop(0, vector.lanes):
            self.writer(COLUMNS, row + lane)(column, vector.lane(lane).spread(1))

    def _row(self, row: Index) -> tuple[Register, Register]:
        """Where the buffer's row starts, and its length, which is 0 for a row outside."""
        indices, length = [], index(self.extents[-1])
        for axis, start in enumerate(self.indices):
            at = (
                _gathered(start, row)
                if isinstance(start, Tile)
                else start + (row if axis == self.row_axis else 0)
            )
            indices.append(at)
            length = at.compare("uge", self.limits[axis]).select(0, length)
        return self.buffer.offset(indices), length


def _gathered(rows: Tile, row: Index) -> Register:
    return index(rows.reader(ROWS, 0, {})(row, 1).lane(0))


def _is_inside(column: Register, lanes: int, length: Register) -> Register:
    # Unsigned, so that one comparison covers both ends, and all else is the same along a row.
    return likely(column.compare("ult", (length - (lanes - 1)).maximum(0)))


def _lanes_inside(column: Register, lanes: int, length: Register) -> tuple[Register, Register]:
    return (index(0) - column).maximum(0), (length - column).minimum(lanes)
