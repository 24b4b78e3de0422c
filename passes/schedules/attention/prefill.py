"""The tiles of attention over a paged cache, for chunks of any lengths."""

from collections.abc import Mapping
from math import gcd
from typing import ClassVar

from tilegate.dialect.graph.attention import caches_among
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.paged_attention import PagedPrefill
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import AttentionSchedule
from tilegate.passes.schedules.attention.hopper import HopperAttention
from tilegate.passes.schedules.attention.pages import PagedQueries, PagedSequences, by_slots
from tilegate.passes.schedules.attention.portable import PortableAttention
from tilegate.passes.schedules.pipeline import Stage
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers, table_row
from tilegate.passes.schedules.tiling import Rule


class PagedTiles(AttentionSchedule):
    def views(self) -> Mapping[str, tuple[Size, ...]]:
        arrays = {name: self.types[name].shape for name in ("q", "out") if name in self.types}
        flat = {name: (tokens * heads, width) for name, (tokens, heads, width) in arrays.items()}
        return flat | by_slots(self.types)

    @property
    def page_size(self) -> int:
        return self.op.input_types["k_cache"].extent(1)

    def sequences(self, buffers: Buffers) -> PagedSequences:
        return PagedSequences.of(buffers, buffers["q"].size(0) // self.heads, self.page_size)


class PrefillTiles(PagedTiles):
    """They go in the order of the table `tiles`, each of whose entries may stand for several."""

    op: PagedPrefill
    kind_of_queries: ClassVar[type[PagedQueries]] = PagedQueries

    @property
    def parts(self) -> int:
        return ceil_div(self.op.tile_rows, self.rows)

    @property
    def most_tiles(self) -> Size:
        return (self.types["tiles"].shape[0] - 1) * (self.parts * self.kv_heads * self.column_tiles)

    def tile_count(self, buffers: Buffers) -> tl.Value:
        entries = tl.clamp(buffers["tiles"].read(0, 0), 0, buffers["tiles"].size(0) - 1)
        return entries * (self.parts * self.kv_heads * self.column_tiles)

    def queries(self, buffers: Buffers, number: tl.Value) -> PagedQueries:
        sequences, (rest, kv_head, column) = self.sequences(buffers), self.head_and_column(number)
        sequence, tile = table_row(buffers["tiles"], rest // self.parts + 1)
        (token, count), first = (
            sequences.bounds(sequence),
            (tile * self.parts + rest % self.parts) * self.rows,
        )
        history = sequences.history(sequence, count)
        cached = tl.where(first < count * self.group, history + count, 0)
        place = sequence, kv_head, first, self.rows, column
        return self.kind_of_queries(
            self.op, buffers, self.heads, self.group, *place, sequences, token, count, history, cached
        )


class PortablePrefill(PrefillTiles, PortableAttention):
    pass


class BoxQueries(PagedQueries):
    """For TMA, which copies a box of rows from one page. The caches are seen as [P, page, Hkv * width]."""

    def key_rows(self, name: str, keys: tl.Span, columns: tl.Span) -> tl.Matrix:
        cache, first = self.cache(name), tl.unsigned(keys.start)
        page = self.sequences.page(self.sequence, first, cache.size(0))
        row, head = first % self.sequences.page_size, cache.extent(2) // (self.heads // self.group)
        rows = tl.Span(row, keys.size, row + (self.cached - first))
        return cache[page, rows, tl.Span(self.kv_head * head + columns.start, columns.size)]

    def load(self, stage: Stage, name: str, keys: tl.Span) -> None:
        rows, width = gcd(keys.size, self.sequences.page_size), stage[name].shape[tl.COLUMNS]
        for first in range(0, keys.size, rows):
            box = self.key_window(name, tl.Span(keys.start + first, rows), width)
            stage.copy(box, stage[name][first : first + rows, :])


class HopperPrefill(PrefillTiles, HopperAttention):
    kind_of_queries = BoxQueries

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        caches = caches_among(self.types).items()
        return {**super().views(), **{name: (*x.shape[:2], x.extent(2) * x.extent(3)) for name, x in caches}}

    def why_it_cannot_run(self) -> str | None:
        sizes = self.page_size, self.head_widths[0]
        uneven = f"it needs pages and heads that {MMA_STEP} divides, not {sizes[0]} and {sizes[1]}"
        return super().why_it_cannot_run() or (uneven if gcd(*sizes) % MMA_STEP else None)

    def _keys(self, rows: int) -> Rule:
        """Those that take the largest boxes come first."""
        keys, because = super()._keys(rows)
        return Rule(sorted(keys, key=lambda count: -gcd(count, self.page_size)), because)
