"""The second launch of split-KV, which goes on with the online softmax over the splits' states.

It is too brief to hide the start of the launch after it, and so lets that start even before its own work.
"""

from collections.abc import Mapping
from functools import reduce
from operator import mul

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import FEW_SPLITS, CombineAttention
from tilegate.dialect.kernels.paged_attention import CombinePaged
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.pages import PagedSequences
from tilegate.passes.schedules.attention.splits import EqualRuns, PagedRuns
from tilegate.passes.schedules.schedule import Buffers, Schedule, table_row
from tilegate.passes.schedules.sequences import Sequences
from tilegate.passes.schedules.softmax import NO_MAX, OnlineSoftmax, exponentials
from tilegate.passes.schedules.tiling import Rules, one_of


class CombineByHead(Schedule[CombineAttention]):
    """For a few tokens with many splits each, which are the rows of a tile.

    A block takes some `columns` of the output, and loads `splits` states of each query at once. In dense
    attention, a sequence stands for a token, and the heads of all its queries for that token's.
    """

    name = "by_head"
    splits: int
    columns: int

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        tokens, *heads, width = self.types["out"].shape
        return {"out": (tokens, reduce(mul, heads), width)}

    def why_it_should_not_run(self) -> str | None:
        return "its blocks would be many, and find few splits each" if self.op.has_few_splits else None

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
        return self.types["out"].shape[0] * self.types["out"].shape[1] * self.column_tiles

    def place(self) -> tuple[tl.Value, tl.Span]:
        """The number of the block's queries, and its columns of them."""
        number, column_tile = tl.block_id() // self.column_tiles, tl.block_id() % self.column_tiles
        return number, tl.Span(column_tile * self.columns, self.columns)

    def splits_of(self, buffers: Buffers, token: tl.Value) -> tuple[tl.Value, tl.Value]:
        tokens = buffers["out"].size(0)
        if isinstance(self.op, CombinePaged):
            sequences = PagedSequences.of(buffers, tokens, self.op.page_size)
            return PagedRuns(sequences, self.op, buffers).splits_of(token)
        return EqualRuns(tokens, buffers["row_max"].size(1)).splits_of(token)

    def program(self, **buffers: tl.Buffer) -> None:
        tl.launch_dependents()
        (number, columns), out = self.place(), buffers["out"]
        token, head = number // out.size(1), number % out.size(1)
        start, stop = self.splits_of(buffers, token)
        softmax, acc = OnlineSoftmax(1), tl.Variable(tl.zeros((1, self.columns)))
        for first in tl.loop(start, stop, self.splits):
            some = tl.iota(self.splits, tl.ROWS) + first
            some = tl.where(some < stop, some, -1)
            values = buffers["partial_out"][head, some, columns].load()
            sums, maxima = (buffers[name][head, some].load() for name in ("row_sum", "row_max"))
            maxima = tl.where(some >= 0, maxima, NO_MAX)
            new_max = tl.maximum(softmax.row_max, tl.reduce("max", maxima, tl.ROWS))
            rescale, weights = exponentials(softmax.row_max, new_max, maxima)
            acc.set(acc * rescale + tl.reduce("sum", values * weights, tl.ROWS))
            softmax.row_sum.set(softmax.row_sum * rescale + tl.reduce("sum", sums * weights, tl.ROWS))
            softmax.row_max.set(new_max)
        sinks = buffers.get("sinks")
        normalizer = softmax.normalizer(sinks.read(head % sinks.extent(0)).to(f32) if sinks else None)
        out[token, head, columns].store(acc * normalizer)


class CombineByToken(CombineByHead):
    """The rows of a tile are some `heads` of a token, and each thread goes through the splits by itself."""

    name = "portable"
    heads: int

    def why_it_should_not_run(self) -> None:
        return None

    def splits_of(self, buffers: Buffers, token: tl.Value) -> tuple[tl.Value, tl.Value]:
        """Too many of these blocks start late for each to work out the plan again."""
        if not isinstance(self.op, CombinePaged):
            return super().splits_of(buffers, token)
        sequences = Sequences(buffers["cu_seqlens"], buffers["out"].size(0))
        is_padding = (token < sequences.offset(0)) | (token >= sequences.offset(sequences.count))
        start, stop = table_row(buffers["ranges"], tl.where(is_padding, -1, token))
        return tl.maximum(start, 0), tl.minimum(stop, buffers["row_max"].size(1))

    def rules(self) -> Rules:
        return {
            "splits": one_of(
                [FEW_SPLITS, 4] if self.target.is_gpu else [2], "a thread holds so many states in registers"
            ),
            "columns": one_of([128, 64], "a warp reads a row with one instruction"),
            "heads": one_of([4, 8], "each warp takes one or two"),
        }

    def blocks(self) -> Size:
        tokens, heads, _ = self.types["out"].shape
        return tokens * (ceil_div(heads, self.heads) * self.column_tiles)

    def program(self, **buffers: tl.Buffer) -> None:
        tl.launch_dependents()
        (number, columns), head_tiles = self.place(), ceil_div(buffers["out"].size(1), self.heads)
        token, heads = number // head_tiles, tl.iota(self.heads, tl.ROWS) + number % head_tiles * self.heads
        start, stop = self.splits_of(buffers, token)
        # With a copy of the statistics in every column, threads exchange nothing.
        softmax, acc = (
            OnlineSoftmax(self.heads, self.columns),
            tl.Variable(tl.zeros((self.heads, self.columns))),
        )
        for first in tl.loop(start, stop, self.splits):
            some = [tl.where(first + i < stop, first + i, -1) for i in range(self.splits)]
            values = [buffers["partial_out"][heads, split, columns].load() for split in some]
            sums, maxima = ([buffers[name][heads, s].load() for s in some] for name in ("row_sum", "row_max"))
            maxima = [tl.where(split >= 0, each, NO_MAX) for split, each in zip(some, maxima, strict=True)]
            new_max = reduce(tl.maximum, maxima, softmax.row_max.get())
            rescale, *weights = (tl.exp2(each - new_max) for each in (softmax.row_max, *maxima))
            acc.set(sum(map(mul, values, weights), acc * rescale))
            softmax.row_sum.set(sum(map(mul, sums, weights), softmax.row_sum * rescale))
            softmax.row_max.set(new_max)
        sinks = buffers.get("sinks")
        normalizer = softmax.normalizer(sinks[heads % sinks.extent(0)].load().to(f32) if sinks else None)
        buffers["out"][token, heads, columns].store(acc * normalizer)
