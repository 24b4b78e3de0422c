"""Writes the new tokens of chunks into the caches."""

from collections.abc import Iterator, Mapping

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import AttentionKernel
from tilegate.dialect.kernels.paged_attention import AppendKv
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.order import list_tile
from tilegate.passes.schedules.attention.pages import PagedSequences, by_slots
from tilegate.passes.schedules.attention.rope import Heads
from tilegate.passes.schedules.schedule import Buffers, Schedule
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above

MOST_ELEMENTS = 1024
"""Of a tile that is copied at once."""


class PortableAppend(Schedule[AppendKv]):
    """A block takes some `tokens`, with all their heads. The first few blocks each list a tile instead."""

    warps = 1
    tokens: int

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        return by_slots(self.types)

    def rules(self) -> Rules:
        return {"tokens": one_of([1, 2, 4] if self.target.is_gpu else [16], "a block waits for each in turn")}

    def blocks(self) -> Size:
        return self.types["tiles"].shape[0] + ceil_div(self.types["k"].shape[0], self.tokens)

    def program(self, out: tl.Buffer, tiles: tl.Buffer, **buffers: tl.Buffer) -> None:
        sequences = PagedSequences.of(buffers, out.size(0), self.op.input_types["k_cache"].extent(1))
        first = (tl.block_id() - tiles.size(0)) * self.tokens
        with tl.when(first < 0):
            list_tile(self.op, sequences, tiles, tl.block_id())
        for token in tl.loop(tl.unsigned(tl.maximum(first, 0)), tl.minimum(first + self.tokens, out.size(0))):
            sequence = sequences.holding(token)
            start, count = sequences.bounds(sequence)
            with tl.when(count > 0):
                position = sequences.history(sequence, count) + (token - start)
                slot = sequences.slot(sequence, position, buffers["k_cache"])
                for heads in _some_heads(buffers["k"]):
                    store_rows(buffers, new_rows(self.op, buffers, token, heads), slot, heads)
            with tl.when(count == 0):
                for heads in _some_heads(out):
                    out[token, heads, _all_columns(out)].store(0.0)


def new_rows(
    op: AttentionKernel | AppendKv, buffers: Buffers, token: tl.Value, heads: tl.Span | tl.Value
) -> dict[str, tl.Value]:
    """What some heads of a token add to each cache."""
    keys = Heads(op, buffers, "k", lambda columns: buffers["k"][token, heads, columns], token)
    rows = {"k_cache": keys.load(_all_columns(buffers["k"]))}
    if v := buffers.get("v"):
        rows["v_cache"] = v[token, heads, _all_columns(v)].load()
    return rows


def store_rows(
    buffers: Buffers, rows: Mapping[str, tl.Value], slot: tl.Value, heads: tl.Span | tl.Value
) -> None:
    for name, values in rows.items():
        buffers[name][slot, heads, _all_columns(buffers[name])].store(values)


def _all_columns(array: tl.Buffer) -> tl.Span:
    return tl.Span(0, power_of_two_above(array.extent(2)))


def _some_heads(array: tl.Buffer) -> Iterator[tl.Span]:
    """A loop over one token's heads."""
    count = min(power_of_two_above(array.extent(1)), MOST_ELEMENTS // _all_columns(array).size)
    for first in tl.loop(0, array.extent(1), count):
        yield tl.Span(first, count)
