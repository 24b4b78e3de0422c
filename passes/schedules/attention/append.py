"""Writes the new tokens of chunks into the caches."""

from collections.abc import Iterator, Mapping

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.paged_attention import AppendKv
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.pages import PagedSequences, by_slots
from tilegate.passes.schedules.schedule import Schedule
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above

MOST_ELEMENTS = 2048
"""Of a tile that is copied at once."""


class PortableAppend(Schedule[AppendKv]):
    """A block takes some `tokens`, with all their heads."""

    tokens: int

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        return by_slots(self.types)

    def rules(self) -> Rules:
        return {"tokens": one_of([1, 2, 4] if self.target.is_gpu else [16], "a block waits for each in turn")}

    def blocks(self) -> Size:
        return ceil_div(self.types["k"].shape[0], self.tokens)

    def program(self, out: tl.Buffer, **buffers: tl.Buffer) -> None:
        sequences = PagedSequences.of(buffers, out.size(0), self.op.input_types["k_cache"].extent(1))
        first = tl.block_id() * self.tokens
        for token in tl.loop(first, tl.minimum(first + self.tokens, out.size(0))):
            sequence = sequences.holding(token)
            start, count = sequences.bounds(sequence)
            with tl.when(count > 0):
                position = sequences.history(sequence, count) + (token - start)
                slot = sequences.slot(sequence, position, buffers["k_cache"])
                for name in [name for name in "kv" if name in buffers]:
                    for part in _parts(buffers[name]):
                        buffers[f"{name}_cache"][slot, *part].store(buffers[name][token, *part].load())
            with tl.when(count == 0):
                for part in _parts(out):
                    out[token, *part].store(0.0)


def _parts(array: tl.Buffer) -> Iterator[tuple[tl.Span, tl.Span]]:
    """A loop over tiles that cover one token's heads."""
    heads, width = array.extent(1), power_of_two_above(array.extent(2))
    rows = min(power_of_two_above(heads), MOST_ELEMENTS // width)
    for first in tl.loop(0, heads, rows):
        yield tl.Span(first, rows), tl.Span(0, width)
