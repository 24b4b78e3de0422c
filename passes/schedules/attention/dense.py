"""The tiles of attention whose sequences are equally long, and whose keys lie in whole arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import NEVER, AttentionSchedule, Queries
from tilegate.passes.schedules.attention.hopper import HopperAttention
from tilegate.passes.schedules.attention.portable import PortableAttention
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.tiling import power_of_two_above
from tilegate.passes.work import typical


@dataclass(frozen=True, eq=False)
class DenseQueries(Queries):
    split: tl.Value | None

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

    def key_range(self, tile_keys: int) -> tuple[tl.Value, tl.Value]:
        """A split is whole tiles of the keys that they see, and may lie past the end of those."""
        start, stop = super().key_range(tile_keys)
        if self.split is None:
            return start, stop
        tiles = ceil_div(tl.unsigned(tl.maximum(stop - start, 1)), tile_keys)
        length = ceil_div(tiles, self.buffers["row_max"].size(2)) * tile_keys
        start += self.split * length
        return start, tl.minimum(start + length, stop)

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

    @property
    def _state(self) -> tuple[tl.Value, ...]:
        assert self.split is not None
        return self.sequence, self._rows, self.split


class DenseTiles(AttentionSchedule):
    def views(self) -> Mapping[str, tuple[Size, ...]]:
        """q and out as [B, Tq * heads, width], so that a tile can hold rows of several heads."""
        sequences, queries, heads, _ = self.types["q"].shape
        names = ["q"] if self.is_split else ["q", "out"]
        return {name: (sequences, queries * heads, self.types[name].shape[3]) for name in names}

    @property
    def most_tiles(self) -> Size:
        sequences, queries, _ = self.types["q"].shape
        tiles = sequences * self.kv_heads * ceil_div(queries // self.kv_heads, self.rows) * self.column_tiles
        return tiles * self.types["row_max"].shape[2] if self.is_split else tiles

    def typical_sizes(self) -> list[int]:
        q, k = self.op.input_types["q"], self.op.input_types["k"]
        return list(map(typical, (*q.shape[:2], k.shape[1]), super().typical_sizes()))

    def tile_count(self, buffers: Buffers) -> tl.Value:
        tiles = buffers["q"].size(0) * (self.kv_heads * self.column_tiles) * self._tiles_of_a_head(buffers)
        return tiles * buffers["row_max"].size(2) if self.is_split else tiles

    def queries(self, buffers: Buffers, number: tl.Value) -> Queries:
        """The last tiles of all sequences come first, as they see the most keys."""
        (rest, kv_head, column), sequences, split = self.head_and_column(number), buffers["q"].size(0), None
        if self.is_split:
            rest, split = rest // buffers["row_max"].size(2), rest % buffers["row_max"].size(2)
        first = tl.unsigned(self._tiles_of_a_head(buffers) - 1 - rest // sequences) * self.rows
        place = rest % sequences, kv_head, first, self.rows, column
        return DenseQueries(self.op, buffers, self.heads, self.group, *place, split)

    def _tiles_of_a_head(self, buffers: Buffers) -> tl.Value:
        return ceil_div(buffers["q"].size(1) // self.kv_heads, self.rows)


class PortableDense(DenseTiles, PortableAttention):
    pass


class HopperDense(DenseTiles, HopperAttention):
    pass
