"""The short causal convolution, in one launch.

Only a sequence's first W - 1 tokens see its tail. One block takes those and also writes the new tail, so
that no block reads what another writes. All other tokens are cut into tiles without regard to sequences.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import add

from tilegate.dialect.graph.convolution import CausalConv
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.activations import activate
from tilegate.passes.schedules.schedule import Buffers, Schedule, register_schedules
from tilegate.passes.schedules.sequences import Sequences, entry
from tilegate.passes.schedules.tiling import Rules, halving, one_of, power_of_two_above


class PortableConv(Schedule[CausalConv]):
    rows: int
    columns: int

    @property
    def tail(self) -> int:
        return self.types["pool"].extent(1)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.types["x"].extent(1), self.columns)

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        weight = self.types["weight"]
        return {"weight": (weight.extent(0) * weight.extent(1),)}

    def rules(self) -> Rules:
        widest = min(256, power_of_two_above(self.types["x"].extent(1)))
        return {
            "rows": one_of([16, 32, 8], "a block holds their sums in registers"),
            "columns": one_of(halving(widest, widest // 2), "a warp reads a row with one instruction"),
        }

    def blocks(self) -> Size:
        tiles = ceil_div(self.types["x"].shape[0], self.rows)
        return (self.types["slots"].shape[0] + tiles) * self.column_tiles

    def program(self, **buffers: tl.Buffer) -> None:
        number, count = tl.block_id() // self.column_tiles, buffers["slots"].size(0)
        columns = tl.Span(tl.block_id() % self.column_tiles * self.columns, self.columns)
        sequences = Sequences(buffers["cu_seqlens"], buffers["x"].size(0))
        with tl.when(number < count):
            self.first_tokens(buffers, sequences, number, columns)
        with tl.when(number >= count):
            self.other_tokens(buffers, sequences, (number - count) * self.rows, columns)

    def first_tokens(
        self, buffers: Buffers, sequences: Sequences, number: tl.Value, columns: tl.Span
    ) -> None:
        (start, length), slot = sequences.bounds(number), entry(buffers["slots"], number)
        rows = power_of_two_above(self.tail)

        def after_tail(first: tl.Operand) -> tl.Value:
            """Rows of the old tail with the tokens after it."""
            old = buffers["pool"][slot, tl.Span(first, rows), columns].load().to(f32)
            new = buffers["x"][tl.Span(start + first - self.tail, rows, start + length), columns].load()
            return tl.where(tl.iota(rows, tl.ROWS) + first < self.tail, old, new.to(f32))

        y, tail = self.convolved(buffers, after_tail, columns), after_tail(length)
        buffers["y"][tl.Span(start, rows, start + tl.minimum(length, self.tail)), columns].store(y)
        buffers["pool"][tl.where(length > 0, slot, -1), tl.Span(0, rows), columns].store(tail)

    def other_tokens(self, buffers: Buffers, sequences: Sequences, first: tl.Value, columns: tl.Span) -> None:
        def shifted(tap: int) -> tl.Value:
            return buffers["x"][tl.Span(first + (tap - self.tail), self.rows), columns].load().to(f32)

        y, tokens = self.convolved(buffers, shifted, columns), tl.iota(self.rows, tl.ROWS) + first
        sees_tail = tl.Variable(tl.full((self.rows, 1), 0))
        for number in tl.loop(sequences.holding(first), sequences.holding(first + (self.rows - 1)) + 1):
            start = sequences.offset(number)
            sees_tail.set(sees_tail | ((tokens >= start) & (tokens < start + self.tail)).to(i32))
        is_live = (tokens >= sequences.offset(0)) & (tokens < sequences.offset(sequences.count))
        buffers["y"][tl.where(is_live & (sees_tail != 0), -1, tokens), columns].store(
            tl.where(is_live, y, 0.0)
        )

    def convolved(self, buffers: Buffers, rows_at: Callable[[int], tl.Value], columns: tl.Span) -> tl.Value:
        taps = self.tail + 1
        weights = buffers["weight"][tl.Span(columns.start * taps, columns.size * taps)].load()
        terms = [rows_at(tap) * w.to(f32) for tap, w in enumerate(tl.deinterleave(weights, taps, tl.COLUMNS))]
        if bias := buffers.get("bias"):
            terms.append(bias[columns].load().to(f32))
        return activate(self.op.activation, reduce(add, terms))


register_schedules(CausalConv, PortableConv)
