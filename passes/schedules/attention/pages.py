"""Sequences whose keys and values lie in the pages of a cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Self

from tilegate.dialect.graph.attention import caches_among
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import Queries
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.sequences import Sequences, entry


@dataclass(frozen=True)
class PagedSequences(Sequences):
    block_table: tl.Buffer
    seq_lens: tl.Buffer
    page_size: int

    @classmethod
    def of(cls, buffers: Buffers, tokens: tl.Value, page_size: int) -> Self:
        return cls(buffers["cu_seqlens"], tokens, buffers["block_table"], buffers["seq_lens"], page_size)

    def history(self, sequence: tl.Value, new_tokens: tl.Value) -> tl.Value:
        """How many tokens came before the new ones. No sequence is longer than its row of the table."""
        length = tl.minimum(entry(self.seq_lens, sequence), self.block_table.size(1) * self.page_size)
        return tl.unsigned(tl.maximum(length, new_tokens) - new_tokens)

    def page(self, sequence: tl.Value, position: tl.Value, pages: tl.Value) -> tl.Value:
        """The one of the cache's `pages` that holds a position, or each of a column; -1 if none does."""
        number = tl.unsigned(position) // self.page_size
        page = entry(self.block_table, sequence, number)
        return tl.where((number < self.block_table.size(1)) & (page >= 0) & (page < pages), page, -1)

    def slot(self, sequence: tl.Value, position: tl.Value, cache: tl.Buffer) -> tl.Value:
        """As `page`, for a cache that is seen `by_slots`. It is negative if there is none."""
        page = self.page(sequence, position, cache.size(0) // self.page_size)
        return page * self.page_size + tl.unsigned(position) % self.page_size


def by_slots(types: Mapping[str, ArrayType]) -> dict[str, tuple[Size, ...]]:
    """The caches as [P * page, Hkv, width], from which any tokens can be gathered."""
    return {name: (x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in caches_among(types).items()}


@dataclass(frozen=True, eq=False)
class PagedQueries(Queries):
    """q and out are seen as [T * heads, width]."""

    sequences: PagedSequences
    token: tl.Value
    """The first of `tokens` in a row, to which `first` and the rows refer."""
    tokens: tl.Value
    first_position: tl.Value
    cached: tl.Value
    """How many of the sequence's keys are read from the cache."""

    @property
    def key_count(self) -> tl.Value:
        return self.cached

    def position(self, number: tl.Value) -> tl.Value:
        return number // self.group + self.first_position

    def window(self, name: str, columns: tl.Span) -> tl.Matrix:
        rows = tl.where(self._numbers < self.tokens * self.group, self._rows + self.token * self.heads, -1)
        return self.buffers[name][rows, columns]

    def key_range(self, tile_keys: int) -> tuple[tl.Value, tl.Value]:
        """It starts where as few of its tiles as can be lie across pages."""
        (start, stop), step = super().key_range(tile_keys), gcd(tile_keys, self.sequences.page_size)
        return start // step * step, stop

    def key_rows(self, name: str, keys: tl.Span, columns: tl.Span) -> tl.Matrix:
        cache, steps = self.cache(name), tl.iota(keys.size, tl.ROWS)
        first, positions = tl.as_value(keys.start), steps + keys.start
        if self.sequences.page_size % keys.size == 0:
            slots = steps + self.sequences.slot(self.sequence, first, cache)
        else:
            slots = self.sequences.slot(self.sequence, positions, cache)
        start, stop = Queries.key_range(self, keys.size)
        return cache[tl.where((positions >= start) & (positions < stop), slots, -1), self.kv_head, columns]

    def cache(self, name: str) -> tl.Buffer:
        """Without a cache of their own, the values are the keys' first columns."""
        return self.buffers.get(f"{name}_cache", self.buffers["k_cache"])

    @property
    def _tokens(self) -> tl.Value:
        return super()._tokens + self.token
