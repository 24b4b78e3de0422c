"""The tiles of attention whose sequences are equally long, and whose keys lie in whole arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import NEVER, AttentionSchedule, Queries
from tilegate.passes.schedules.attention.hopper import HopperAttention
from tilegate.passes.schedules.attention.portable import PortableAttention
from tilegate.passes.schedules.attention.splits import EqualRuns
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.tiling import power_of_two_above
from tilegate.passes.work import typical

SECTION_WAVES = 2
"""The fewest that can be even. With more, a section's keys and values would drop out of L2."""


@dataclass(frozen=True, eq=False)
class DenseQueries(Queries):
    @property
    def key_count(self) -> tl.Value:
        return self.buffers["k"].size(1)

    def position(self, number: tl.Value) -> tl.Value:
        """The last query is at the last key."""
        return number // self.group + (self.key_count - self.buffers["q"].size(1) // self.heads)

    def window(self, name: str, columns: tl.Span) -> tl.Matrix:
        return self.buffers[name][self.sequence, self._rows, columns]

    def key_rows(self, name: str, keys: tl.Span, columns: tl.Span) -> tl.Matrix:
        return self.buffers[name][self.sequence, keys, self.kv_head, columns]

    def _key_positions(self, keys: tl.Span) -> tl.Value:
        positions, mask = super()._key_positions(keys), self.buffers.get("key_mask")
        return tl.where(mask[self.sequence, keys].load() != 0, positions, NEVER) if mask else positions

    def _may_hide_one_of(self, keys: tl.Span) -> tl.Value:
        may_hide = super()._may_hide_one_of(keys)
        if mask := self.buffers.get("key_mask"):
            spread = tl.Span(keys.start, power_of_two_above(keys.size))  # so that all lanes share the load
            is_padding = (mask[self.sequence, spread].load() == 0).to(i32)
            may_hide |= tl.scalar(tl.reduce("max", is_padding, tl.COLUMNS)) > 0
        return may_hide


@dataclass(frozen=True, eq=False)
class SplitQueries(DenseQueries):
    runs: EqualRuns
    run: tl.Value
    unit: int
    """Keys are dealt out by so many, also to a tile that is done again in shorter steps."""

    def key_range(self, tile_keys: int) -> tuple[tl.Value, tl.Value]:
        """A split that gets none lies past the last key."""
        start, stop = super().key_range(tile_keys)
        units = ceil_div(tl.unsigned(tl.maximum(stop - start, 0)), self.unit)
        first, end = (start + n * self.unit for n in self.runs.share(self.run, self.sequence, units))
        return tl.where(first < end, first, self.key_count), tl.minimum(end, stop)

    @property
    def _state(self) -> tuple[tl.Value, ...]:
        return self._rows, self.run + self.sequence


class DenseTiles(AttentionSchedule):
    def views(self) -> Mapping[str, tuple[Size, ...]]:
        """q and out as [B, Tq * heads, width], so that a tile can hold rows of several heads."""
        sequences, queries, heads, _ = self.types["q"].shape
        names = ["q"] if self.is_split else ["q", "out"]
        return {name: (sequences, queries * heads, self.types[name].shape[3]) for name in names}

    @property
    def most_tiles(self) -> Size:
        return self.types["q"].shape[0] * self._tiles_of_a_sequence

    def typical_sizes(self) -> list[int]:
        q, k = self.op.input_types["q"], self.op.input_types["k"]
        return list(map(typical, (*q.shape[:2], k.shape[1]), super().typical_sizes()))

    def tile_count(self, buffers: Buffers) -> tl.Value:
        return buffers["q"].size(0) * (self.kv_heads * self.column_tiles) * self._tiles_of_a_head(buffers)

    def queries(self, buffers: Buffers, number: tl.Value) -> Queries:
        rest, kv_head, column = self.head_and_column(number)
        sequence, tile = self._in_order(buffers, rest)
        place = sequence, kv_head, tile * self.rows, self.rows, column
        return DenseQueries(self.op, buffers, self.heads, self.group, *place)

    def _in_order(self, buffers: Buffers, number: tl.Value) -> tuple[tl.Value, tl.Value]:
        """A sequence and its tile. They go by sections, whose keys stay in L2 until all their tiles are done.

        Tiles grow longer through one section and shorter through the next, which keeps the blocks even.
        The shortest of the first section come last of all.
        """
        sequences, tiles = buffers["q"].size(0), self._tiles_of_a_head(buffers)
        each = tiles * (self.kv_heads * self.column_tiles)
        size = tl.unsigned(tl.maximum((SECTION_WAVES * tl.block_count() + each // 2) // each, 1))
        from_end = tl.unsigned(sequences * tiles - 1 - number)
        section, place = from_end // (size * tiles), from_end % (size * tiles)
        members = tl.unsigned(tl.minimum(size, sequences - section * size))
        tile = tl.where(section % 2 == 0, place // members, tiles - 1 - place // members)
        return section * size + place % members, tl.unsigned(tile)

    @property
    def _tiles_of_a_sequence(self) -> Size:
        rows = self.types["q"].shape[1] // self.kv_heads
        return ceil_div(rows, self.rows) * (self.kv_heads * self.column_tiles)

    def _tiles_of_a_head(self, buffers: Buffers) -> tl.Value:
        return ceil_div(buffers["q"].size(1) // self.kv_heads, self.rows)


class SplitTiles(DenseTiles):
    """A block takes one run of the keys, for the same tile of each sequence in it."""

    def blocks(self) -> Size:
        return (self.types["row_max"].shape[1] + 1 - self.types["q"].shape[0]) * self._tiles_of_a_sequence

    def own_queries(self, buffers: Buffers) -> Iterator[Queries]:
        (rest, kv_head, column), tiles = self.head_and_column(tl.block_id()), self._tiles_of_a_head(buffers)
        runs, run = EqualRuns(buffers["q"].size(0), buffers["row_max"].size(1)), rest // tiles
        for sequence in tl.loop(*runs.sequences_of(run)):
            own = tl.unsigned(sequence), kv_head, rest % tiles * self.rows, self.rows, column
            yield SplitQueries(self.op, buffers, self.heads, self.group, *own, runs, run, self.keys)


class PortableDense(DenseTiles, PortableAttention):
    pass


class HopperDense(DenseTiles, HopperAttention):
    pass


class PortableSplit(SplitTiles, PortableAttention):
    pass


class HopperSplit(SplitTiles, HopperAttention):
    pass
