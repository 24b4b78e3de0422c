"""Matmul as a microkernel of fused multiply-adds, whose tile of the accumulator stays in registers."""

from dataclasses import dataclass, replace
from math import gcd

from tilegate.dialect.ir.sizes import ceil_div, round_up
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.dequantized import Dequantized
from tilegate.lowering.cpu.dot_products import Plain, Quantized
from tilegate.lowering.cpu.loops import assign
from tilegate.lowering.cpu.pairs import PAIR, Paired, multiply_add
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
_BLOCK_K = 1024
_UNROLLED = 2
_PREFETCH_DEPTH = 16
"""Words in a cache line."""


@dataclass(frozen=True)
class Matmul:
    """`acc += lhs @ rhs`, or with `starts_at_zero`, `acc = lhs @ rhs`; for the live rows of `lhs`.

    If `lhs` holds pairs, each of its columns meets two rows of `rhs`.
    """

    acc: Stored
    lhs: Stored
    rhs: Tile
    starts_at_zero: bool
    lanes: int
    can_pair: bool
    """Whether dot products may use pairs, even if `lhs` does not hold them."""

    @property
    def depth(self) -> int:
        return self.lhs.shape[COLUMNS]

    def emit(self, blocks: int) -> None:
        rows, columns = self.acc.shape[ROWS] // blocks, self.acc.shape[COLUMNS]
        if blocks > 1:
            depth = self.rhs.shape[ROWS] // blocks
            for block in loop(0, blocks):
                acc = self.acc.part(block * rows, 0, (rows, columns))
                lhs = self.lhs.part(block * rows, 0, (rows, self.depth))
                replace(self, acc=acc, lhs=lhs, rhs=self.rhs.part(block * depth, 0, (depth, columns))).emit(1)
            return
        live, b = self.lhs.live_rows(), self.rhs.transposed()
        alike = replace(self, rhs=Paired(b).transposed()) if self.lhs.kind == PAIR else self
        operands = self.acc, self.lhs, self.starts_at_zero, self.lanes, self.can_pair
        dots = Quantized(*operands, b) if isinstance(b, Dequantized) else Plain(*operands, b)
        runs_along_depth = self.lhs.contiguous_axis == b.contiguous_axis == COLUMNS
        suits_dots = runs_along_depth and gcd(b.shape[COLUMNS], columns) % self.lanes == 0
        if suits_dots and rows == 1:
            dots.emit()
        elif suits_dots and isinstance(live, Register):
            choose(live.compare("sle", dots.most_rows), dots.emit, alike._by_k_blocks)
        else:
            alike._by_k_blocks()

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
            rhs = self.rhs.part(start, 0, (depth, columns))
            replace(self, lhs=lhs, rhs=rhs, starts_at_zero=False)._by_panels()

    def _by_panels(self) -> None:
        """A few columns of the right operand stay in the L1 cache while all rows pass by."""
        (rows, columns), live = self.acc.shape, self.lhs.live_rows()
        whole = rows - rows % MICROKERNEL_ROWS
        for column, width in chunks(columns, self.lanes * (4 if self.lanes >= 16 else 2)):
            panel = self.rhs.part(0, column, (self.depth, width))
            if not (isinstance(panel, Stored) and panel.contiguous_axis == COLUMNS):
                source, panel = panel, self.acc.storage.scratch.matrix(panel.shape, panel.kind)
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
                    acc += [multiply_add(left.spread(each.lanes), each, next(totals)) for each in right]
            return acc

        acc = [self._initial(microtile, *place) for place in places]
        acc = self._along_depth(unrolled, acc, multiply, row, column, width)
        for (i, start, _), total in zip(places, acc, strict=True):
            microtile.writer(COLUMNS, i)(start, total)

    def _along_depth(
        self, step: int, acc: list[Register], multiply: Iteration, row: Index, column: Index, width: int
    ) -> list[Register]:
        """A microkernel's main loop. Those of one panel share the work of prefetching the next panel."""
        if not (self.rhs.is_in_buffer and self.depth % _PREFETCH_DEPTH == 0):
            return fold(0, self.depth, step, acc, multiply)
        # The cache lines in `_PREFETCH_DEPTH` rows of a panel: `across` in each of `down` rows.
        down, apart = (1, 1) if self.rhs.contiguous_axis == ROWS else (_PREFETCH_DEPTH, self.rhs.line_length)
        across = ceil_div(width, apart)
        share = index(down * across - 1) // ceil_div(index(self.lhs.live_rows()), MICROKERNEL_ROWS) + 1
        first = share * (row // MICROKERNEL_ROWS)
        stop = (first + share).minimum(down * across)
        # After the last columns, a loop most likely goes on to the first ones at the next depth.
        is_last = index(column + width).compare("sge", self.acc.shape[COLUMNS])
        next_depth, next_column = (
            is_last.select(self.depth, index(0)),
            is_last.select(0, index(column + width)),
        )

        def prefetch_and_multiply(depth: Index, acc: list[Register]) -> list[Register]:
            for line in loop(first, stop):
                below = line // across if down > 1 else 0
                self.rhs.prefetch(next_depth + depth + below, next_column + (line - below * across) * apart)
            return fold(0, _PREFETCH_DEPTH, step, acc, lambda offset, acc: multiply(depth + offset, acc))

        return fold(0, self.depth, _PREFETCH_DEPTH, acc, prefetch_and_multiply)

    def _initial(self, acc: Stored, row: Index, column: Index, lanes: int) -> Register:
        return (
            constant(0, "f32", lanes) if self.starts_at_zero else acc.reader(COLUMNS, row, {})(column, lanes)
        )
