"""Finding one's way among sequences that are packed on one axis of tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.types import is_tile

LANES = 32


@dataclass(frozen=True)
class Sequences:
    cu_seqlens: tl.Buffer
    tokens: tl.Value
    """The length of the axis. Offsets are held within it, whatever they say."""

    @property
    def count(self) -> tl.Value:
        return self.cu_seqlens.size(0) - 1

    def offset(self, sequence: tl.Operand) -> tl.Value:
        """Of one sequence, or of a column of them."""
        return tl.unsigned(tl.clamp(entry(self.cu_seqlens, sequence), 0, self.tokens))

    def bounds(self, sequence: tl.Value) -> tuple[tl.Value, tl.Value]:
        """Its first token and their number, which is 0 if there is no such sequence."""
        start = self.offset(sequence)
        length = tl.maximum(self.offset(sequence + 1) - start, 0)
        return start, tl.unsigned(tl.where(sequence >= 0, length, 0))

    def by_lanes(self) -> Iterator[tl.Value]:
        """A loop over columns of all sequences and a few empty ones, in which each row counts up by one.

        So the first column already brings the whole of a table into the cache.
        """
        each = ceil_div(tl.unsigned(self.count), LANES)
        for index in tl.loop(0, each):
            yield tl.iota(LANES, tl.ROWS) * each + index

    def holding(self, token: tl.Value) -> tl.Value:
        """The token's sequence; -1 before the first, and `count` after the last."""
        return self.last_where(lambda sequence: self.offset(sequence) <= token)

    def last_where(self, holds: Callable[[tl.Value], tl.Value]) -> tl.Value:
        """A binary search from 0 to `count`, for a condition that holds up to some point; -1 if never."""
        bits = (self.cu_seqlens.size(0).to(f32).bitcast(i32) >> 23) - 126
        found = tl.Variable(-1)
        for done in tl.loop(0, bits):
            probe = found + (1 << bits - 1 - done)
            found.set(tl.where((probe <= self.count) & holds(tl.unsigned(probe)), probe, found))
        return found.get()


def column_sum(counts: tl.Value) -> tl.Value:
    return tl.unsigned(tl.scalar(tl.reduce("sum", counts, tl.ROWS)))


def entry(table: tl.Buffer, *indices: tl.Operand) -> tl.Value:
    """An i32 from a table of i32 or i64, or a column of them if the last index is a column."""
    is_column = isinstance(indices[-1], tl.Value) and is_tile(indices[-1].ir)
    return tl.as_index(table[indices].load() if is_column else table.read(*indices))
