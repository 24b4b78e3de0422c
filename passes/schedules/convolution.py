"""The short causal convolution, in one launch.

Only a sequence's first W - 1 tokens see its tail. One block takes those and also writes the new tail, so
that no block reads what another writes. All other tokens are cut into tiles without regard to sequences.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import add

from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.convolution import CausalConvKernel
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.activations import activate
from tilegate.passes.schedules.schedule import Buffers, Schedule, register_schedules
from tilegate.passes.schedules.sequences import Sequences, entry
from tilegate.passes.schedules.tiling import Rules, halving, one_of, power_of_two_above

BLOCKS_AHEAD = 768
SEQUENCES = 4
"""A block takes the first tokens of so many."""


class Channels:
    """Some columns of the convolution, with their weights in registers."""

    def __init__(self, op: CausalConvKernel, buffers: Buffers, columns: tl.Span) -> None:
        self.op, self.buffers, self.columns, taps = op, buffers, columns, buffers["pool"].extent(1) + 1
        weights = buffers["weight"][tl.Span(columns.start * taps, columns.size * taps)].load()
        self.weights = tl.deinterleave(weights, taps, tl.COLUMNS)
        self.biases = [buffers["bias"][columns].load().to(f32)] if "bias" in buffers else []

    def x(self, rows: tl.Span | tl.Value) -> tl.Value:
        columns = tl.Span(self.columns.start + self.op.first_column, self.columns.size)
        return self.buffers["x"][rows, columns].load().to(f32)

    def convolved(self, rows_at: Callable[[int], tl.Value]) -> tl.Value:
        terms = [rows_at(tap) * weights.to(f32) for tap, weights in enumerate(self.weights)]
        return activate(self.op.activation, reduce(add, terms + self.biases))


class PortableConv(Schedule[CausalConvKernel]):
    rows: int
    columns: int

    @property
    def tail(self) -> int:
        return self.types["pool"].extent(1)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.types["y"].extent(1), self.columns)

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        weight = self.types["weight"]
        return {"weight": (weight.extent(0) * weight.extent(1),)}

    def rules(self) -> Rules:
        widest = min(256, power_of_two_above(self.types["y"].extent(1)))
        return {
            "rows": one_of([16, 32, 8], "a block holds their sums in registers"),
            "columns": one_of(halving(widest, widest // 2), "a warp reads a row with one instruction"),
        }

    def blocks(self) -> Size:
        tiles = ceil_div(self.types["x"].shape[0], self.rows)
        return (ceil_div(self.types["slots"].shape[0], SEQUENCES) + tiles) * self.column_tiles

    def program(self, **buffers: tl.Buffer) -> None:
        """It reads tables and weights first, as those need not wait for the launch before."""
        number, count = tl.block_id() // self.column_tiles, ceil_div(buffers["slots"].size(0), SEQUENCES)
        columns = tl.Span(tl.block_id() % self.column_tiles * self.columns, self.columns)
        sequences, first = (
            Sequences(buffers["cu_seqlens"], buffers["x"].size(0)),
            (number - count) * self.rows,
        )
        if self.target.is_gpu:  # a block has few loads under way, so it asks for those of a later one too
            later = tl.Span(first + ceil_div(BLOCKS_AHEAD, self.column_tiles) * self.rows, self.rows)
            tl.prefetch(buffers["x"][later, tl.Span(columns.start + self.op.first_column, self.columns)])
        channels = Channels(self.op, buffers, columns)
        own = tl.iota(SEQUENCES, tl.ROWS) + number * SEQUENCES
        (starts, lengths), slots = sequences.bounds(own), entry(buffers["slots"], own)
        decoding = tl.where(lengths == 1, slots, -1)
        for row in range(self.tail) if self.target.is_gpu else ():
            tl.prefetch(buffers["pool"][decoding, row, columns])
        has_longer = tl.scalar(tl.reduce("max", (lengths > 1).to(i32), tl.ROWS))
        sees_tail = tl.Variable(tl.full((self.rows, 1), 0))
        tokens = tl.iota(self.rows, tl.ROWS) + first
        is_live = (tokens >= sequences.offset(0)) & (tokens < sequences.offset(sequences.count))
        with tl.when(number >= count):
            for each in tl.loop(sequences.holding(first), sequences.holding(first + (self.rows - 1)) + 1):
                start = sequences.offset(each)
                sees_tail.set(sees_tail | ((tokens >= start) & (tokens < start + self.tail)).to(i32))
        with tl.when(number < count):
            self.single_tokens(channels, tl.where(lengths == 1, starts, -1), decoding)
            for each in tl.loop(number * SEQUENCES, (number + has_longer) * SEQUENCES):
                start, length = sequences.bounds(each)
                with tl.when(length > 1):
                    self.first_tokens(channels, start, length, entry(buffers["slots"], each))
        with tl.when(number >= count):
            y = channels.convolved(lambda tap: channels.x(tl.Span(first + (tap - self.tail), self.rows)))
            rows = tl.where(is_live & (sees_tail != 0), -1, tokens)
            buffers["y"][rows, columns].store(tl.where(is_live, y, 0.0))

    def single_tokens(self, channels: Channels, tokens: tl.Value, slots: tl.Value) -> None:
        """Sequences that decode, side by side."""
        columns, pool = channels.columns, channels.buffers["pool"]
        rows = [pool[slots, row, columns].load().to(f32) for row in range(self.tail)]
        rows.append(channels.x(tokens))
        channels.buffers["y"][tokens, columns].store(channels.convolved(rows.__getitem__))
        for row in range(self.tail):
            pool[slots, row, columns].store(rows[row + 1])

    def first_tokens(self, channels: Channels, start: tl.Value, length: tl.Value, slot: tl.Value) -> None:
        rows, columns, pool = power_of_two_above(self.tail), channels.columns, channels.buffers["pool"]

        def after_tail(first: tl.Operand) -> tl.Value:
            """Rows of the old tail with the tokens after it."""
            old = pool[slot, tl.Span(first, rows), columns].load().to(f32)
            new = channels.x(tl.Span(start + first - self.tail, rows, start + length))
            return tl.where(tl.iota(rows, tl.ROWS) + first < self.tail, old, new)

        y, tail = channels.convolved(after_tail), after_tail(length)
        channels.buffers["y"][tl.Span(start, rows, start + tl.minimum(length, self.tail)), columns].store(y)
        pool[slot, tl.Span(0, rows), columns].store(tail)


register_schedules(CausalConvKernel, PortableConv)
