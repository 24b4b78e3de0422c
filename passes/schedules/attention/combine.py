"""The second launch of split-KV, which goes on with the online softmax over the splits' states."""

from collections.abc import Mapping

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import CombineAttention
from tilegate.dialect.kernels.paged_attention import CombinePaged
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.pages import PagedSequences
from tilegate.passes.schedules.attention.splits import SplitPlan
from tilegate.passes.schedules.schedule import Buffers, Schedule
from tilegate.passes.schedules.softmax import NO_MAX, OnlineSoftmax, exponentials
from tilegate.passes.schedules.tiling import Rules, one_of

Splits = tuple[tuple[tl.Value, ...], tl.Operand, tl.Operand]
"""Where a query's states lie in `row_max`: the leading indices, and a start and a stop on the last axis."""


class PortableCombine(Schedule[CombineAttention]):
    """A block takes some `columns` of one query's output, and loads `splits` states at once."""

    splits: int
    columns: int

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        sequences, queries, heads, width = self.types["out"].shape
        return {"out": (sequences, queries * heads, width)}

    def rules(self) -> Rules:
        rules = {
            "splits": one_of([32, 16, 64, 8], "a block holds so many states in registers"),
            "columns": one_of([64, 128, 32], "a block reads whole cache lines"),
        }
        return rules | ({"warps": one_of([4, 1, 2], "a block is small")} if self.target.is_gpu else {})

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.types["out"].extent(2), self.columns)

    def blocks(self) -> Size:
        sequences, rows, _ = self.types["out"].shape
        return sequences * rows * self.column_tiles

    def program(self, out: tl.Buffer, **buffers: tl.Buffer) -> None:
        # Attention over a short context leaves memory idle, and the next launch may as well use it.
        tl.launch_dependents()
        number = tl.block_id() // self.column_tiles
        query = number // out.size(1), number % out.size(1)
        columns = tl.Span(tl.block_id() % self.column_tiles * self.columns, self.columns)
        state, start, stop = self.splits_of(buffers, *query, out.size(0))
        softmax, acc = OnlineSoftmax(1), tl.Variable(tl.zeros((1, self.columns)))
        for first in tl.loop(start, stop, self.splits):
            some = tl.iota(self.splits, tl.ROWS) + first
            some = tl.where(some < stop, some, -1)
            values = buffers["partial_out"][*state, some, columns].load()
            sums, maxima = (buffers[name][*state, some].load() for name in ("row_sum", "row_max"))
            maxima = tl.where(some >= 0, maxima, NO_MAX)
            new_max = tl.maximum(softmax.row_max, tl.reduce("max", maxima, tl.ROWS))
            rescale, weights = exponentials(softmax.row_max, new_max, maxima)
            acc.set(acc * rescale + tl.reduce("sum", values * weights, tl.ROWS))
            softmax.row_sum.set(softmax.row_sum * rescale + tl.reduce("sum", sums * weights, tl.ROWS))
            softmax.row_max.set(new_max)
        sinks = buffers.get("sinks")
        sink = sinks.read(number % sinks.extent(0)).to(f32) if sinks else None
        out[*query, columns].store(acc * softmax.normalizer(sink))

    def splits_of(self, buffers: Buffers, outer: tl.Value, row: tl.Value, outers: tl.Value) -> Splits:
        """For row `row` of matrix `outer` of the `outers` that `out` has."""
        return (outer, row), 0, buffers["row_max"].size(2)


class PortableCombinePaged(PortableCombine):
    op: CombinePaged  # type: ignore[assignment]

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        return {}

    def splits_of(self, buffers: Buffers, outer: tl.Value, row: tl.Value, outers: tl.Value) -> Splits:
        plan = SplitPlan(PagedSequences.of(buffers, outers, self.op.page_size), self.op.window, buffers)
        return (row,), *plan.splits_of(outer)
