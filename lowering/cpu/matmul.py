"""Matmul as a microkernel of fused multiply-adds, whose tile of the accumulator stays in registers."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import gcd

from tilegate.dialect.ir.sizes import ceil_div, round_up
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.loops import across_lanes, assign
from tilegate.lowering.cpu.registers import (
    Index,
    Iteration,
    Register,
    choose,
    chunks,
    constant,
    fold,
    index,
    loop,
    when,
)
from tilegate.lowering.cpu.scratch import Stored
from tilegate.lowering.cpu.tiles import Splat, Tile

MICROKERNEL_ROWS = 6
"""By two vectors it fills 16 registers, and by four, 32, with the operands."""
_FEW_ROWS = 4
"""Up to here, transposing the right operand would cost more than it saves."""
_BLOCK_K = 1024
_UNROLLED = 2
_STREAMS = 2
"""More runs at once read memory more slowly, as their strides tend to be powers of two."""
_STREAM_STEP, _STREAM_LEAD = 32, 1024
"""The 16-bit elements that a run advances by, and how many lie between its loads and its prefetches."""
_PREFETCH_DEPTH = 16
"""Elements of f32 in a cache line."""


@dataclass(frozen=True)
class Matmul:
    """`acc += lhs @ rhs`, or with `starts_at_zero`, `acc = lhs @ rhs`; for the live rows of `lhs`."""

    acc: Stored
    lhs: Stored
    rhs: Tile
    starts_at_zero: bool
    lanes: int

    @property
    def depth(self) -> int:
        return self.lhs.shape[COLUMNS]

    def emit(self, blocks: int) -> None:
        rows, columns = self.acc.shape[ROWS] // blocks, self.acc.shape[COLUMNS]
        if blocks > 1:
            for block in loop(0, blocks):
                acc = self.acc.part(block * rows, 0, (rows, columns))
                lhs = self.lhs.part(block * rows, 0, (rows, self.depth))
                rhs = self.rhs.part(block * self.depth, 0, (self.depth, columns))
                replace(self, acc=acc, lhs=lhs, rhs=rhs).emit(1)
            return
        live = self.lhs.live_rows()
        runs_along_depth = (self.lhs.contiguous_axis, self.rhs.contiguous_axis) == (COLUMNS, ROWS)
        if isinstance(live, Register) and runs_along_depth and gcd(self.depth, columns) % self.lanes == 0:
            choose(live.compare("sle", _FEW_ROWS), self._by_dot_products, self._by_k_blocks)
        else:
            self._by_k_blocks()

    def _by_k_blocks(self) -> None:
        """A part of the depth at a time, so that the left operand stays in the L2 cache."""
        if self.depth <= _BLOCK_K:
            return self._by_panels()
        (rows, columns), live = self.acc.shape, self.lhs.filled_rows
        if self.starts_at_zero:
            assign(self.acc, Splat(self.acc.shape, constant(0, "f32")), self.lanes)
        most = round_up(ceil_div(self.depth, ceil_div(self.depth, _BLOCK_K)), _PREFETCH_DEPTH)
        for start, depth in chunks(self.depth, most):
            lhs = replace(self.lhs.part(0, start, (rows, depth)), filled_rows=live)
            Matmul(self.acc, lhs, self.rhs.part(start, 0, (depth, columns)), False, self.lanes)._by_panels()

    def _by_panels(self) -> None:
        """A few columns of the right operand stay in the L1 cache while all rows pass by."""
        (rows, columns), live = self.acc.shape, self.lhs.live_rows()
        whole = rows - rows % MICROKERNEL_ROWS
        for column, width in chunks(columns, self.lanes * (4 if self.lanes >= 16 else 2)):
            panel = self.rhs.part(0, column, (self.depth, width))
            if not (isinstance(panel, Stored) and panel.contiguous_axis == COLUMNS):
                source, panel = panel, self.acc.storage.scratch.matrix(panel.shape, "f32")
                assign(panel, source, self.lanes)
            for row in loop(0, whole if isinstance(live, int) else live.minimum(whole), MICROKERNEL_ROWS):
                self._microkernel(panel, row, MICROKERNEL_ROWS, column)
            if whole < rows:
                with when(index(live).compare("sgt", whole)):
                    self._microkernel(panel, whole, rows - whole, column)

    def _microkernel(self, panel: Stored, row: Index, height: int, column: Index) -> None:
        width, lanes = panel.shape[COLUMNS], self.lanes
        vectors = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
        microtile, lhs = (
            self.acc.part(row, column, (height, width)),
            self.lhs.part(row, 0, (height, self.depth)),
        )
        places = [(i, start, count) for i in range(height) for start, count in vectors]
        unrolled = gcd(self.depth, _UNROLLED)

        def multiply(first: Index, acc: list[Register]) -> list[Register]:
            for step in (first + i for i in range(unrolled)):
                read_left, read_right = lhs.reader(ROWS, step, {}), panel.reader(COLUMNS, step, {})
                right = [read_right(start, count) for start, count in vectors]
                totals, acc = iter(acc), []
                for i in range(height):
                    left = read_left(i, 1).lane(0)
                    acc += [left.spread(vector.lanes).fma(vector, next(totals)) for vector in right]
            return acc

        acc = [self._initial(microtile, *place) for place in places]
        acc = self._along_depth(unrolled, acc, multiply, row, column, width)
        for (i, start, _), total in zip(places, acc, strict=True):
            microtile.writer(COLUMNS, i)(start, total)

    def _by_dot_products(self) -> None:
        """Streams through the right operand where it lies. If it has to be decoded, rows share that work."""
        if self._density > 1 and self.acc.shape[ROWS] >= _FEW_ROWS:
            is_one = index(self.lhs.live_rows()).compare("sle", 1)
            choose(is_one, partial(self._stream, 1, _STREAMS), partial(self._stream, _FEW_ROWS, 1))
        else:
            self._stream(1, _STREAMS)

    @property
    def _density(self) -> int:
        return max(16 // (self.rhs.buffer_bits or 16), 1)

    def _stream(self, height: int, streams: int) -> None:
        """For `height` rows at a time, and in a few long runs of columns."""
        run, live = self.acc.shape[COLUMNS] // streams, index(self.lhs.live_rows())
        for column in loop(0, run):
            columns = [column + run * i for i in range(streams)]
            for first in loop(0, live, height):
                rows = [first + i for i in range(height)]
                for (at, row), terms in zip(
                    product(columns, rows), self._dot_products(rows, columns), strict=True
                ):
                    with when(index(row).compare("slt", live)):
                        total = across_lanes("sum", terms) + self._initial(self.acc, row, at, 1)
                        self.acc.writer(COLUMNS, row)(at, total)

    def _dot_products(self, rows: list[Index], columns: list[Index]) -> list[Register]:
        """A vector spans several registers, so that none waits for another and narrow types fill theirs."""
        step = gcd(self.depth, _STREAM_STEP * self._density)
        lanes = min(step, _STREAM_STEP, self.lanes * (2 if len(rows) > 1 else _STREAM_STEP))
        left = [self.lhs.reader(COLUMNS, row, {}) for row in rows]
        right = [self.rhs.reader(ROWS, column, {}) for column in columns]

        def multiply(first: Index, acc: list[Register]) -> list[Register]:
            for column in columns:
                self.rhs.prefetch(first + _STREAM_LEAD * self._density, column)
            for at in (first + offset for offset in range(0, step, lanes)):
                pairs = product(*([read(at, lanes) for read in reads] for reads in (right, left)))
                acc = [a.fma(b, total) for (a, b), total in zip(pairs, acc, strict=True)]
            return acc

        return fold(0, self.depth, step, [constant(0, "f32", lanes)] * len(columns) * len(rows), multiply)

    def _along_depth(
        self, step: int, acc: list[Register], multiply: Iteration, row: Index, column: Index, width: int
    ) -> list[Register]:
        """A microkernel's main loop. Those of one panel share the work of prefetching the next panel."""
        if not (
            self.rhs.is_in_buffer and self.rhs.contiguous_axis == ROWS and self.depth % _PREFETCH_DEPTH == 0
        ):
            return fold(0, self.depth, step, acc, multiply)
        share = index(width - 1) // ceil_div(index(self.lhs.live_rows()), MICROKERNEL_ROWS) + 1
        first = share * (row // MICROKERNEL_ROWS)
        stop = (first + share).minimum(width)
        # After the last columns, a loop most likely goes on to the first ones at the next depth.
        is_last = index(column + width).compare("sge", self.acc.shape[COLUMNS])
        next_depth, next_column = (
            is_last.select(self.depth, index(0)),
            is_last.select(0, index(column + width)),
        )

        def prefetch_and_multiply(depth: Index, acc: list[Register]) -> list[Register]:
            for ahead in loop(first, stop):
                self.rhs.prefetch(next_depth + depth, next_column + ahead)
            return fold(0, _PREFETCH_DEPTH, step, acc, lambda offset, acc: multiply(depth + offset, acc))

        return fold(0, self.depth, _PREFETCH_DEPTH, acc, prefetch_and_multiply)

    def _initial(self, acc: Stored, row: Index, column: Index, lanes: int) -> Register:
        return (
            constant(0, "f32", lanes) if self.starts_at_zero else acc.reader(COLUMNS, row, {})(column, lanes)
        )
