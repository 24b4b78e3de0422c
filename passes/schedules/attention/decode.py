"""The tiles of decoding: a block takes one split of one token's keys, for the heads of one group.

The token's last split takes the new keys from k and v, and writes its own into the caches. No block
reads those rows of a cache, so none has to wait for another.
"""

from dataclasses import dataclass, replace

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import NEVER, first_seen
from tilegate.passes.schedules.attention.pages import PagedQueries
from tilegate.passes.schedules.attention.portable import PortableAttention, attend
from tilegate.passes.schedules.attention.prefill import PagedTiles
from tilegate.passes.schedules.attention.splits import Split, SplitPlan
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above


@dataclass(frozen=True, eq=False)
class TokenQueries(PagedQueries):
    """One token's heads, over a split of the cached keys."""

    number: tl.Value
    split: Split

    def position(self, number: tl.Value) -> tl.Value:
        return self.first_position

    def key_range(self, tile_keys: int) -> tuple[tl.Value, tl.Value]:
        return self.split.start, self.split.stop

    def _key_positions(self, keys: tl.Span) -> tl.Value:
        positions = super()._key_positions(keys)
        return tl.where(positions < self.cached, positions, NEVER)

    def _may_hide_one_of(self, keys: tl.Span) -> tl.Value:
        return super()._may_hide_one_of(keys) | (keys.start + keys.size > self.cached)

    @property
    def _state(self) -> tuple[tl.Value, ...]:
        return tl.where(self._numbers < self.group, self._head_numbers, -1), self.number


@dataclass(frozen=True, eq=False)
class NewKeys(TokenQueries):
    """The same queries, over the keys that are not in the cache yet. Only their last split has any."""

    def key_range(self, tile_keys: int) -> tuple[tl.Value, tl.Value]:
        start = tl.maximum(first_seen(self.first_position, self.op.window), self.split.share.history)
        return start, tl.where(self.split.is_last, self.first_position + 1, 0)

    def key_window(self, name: str, keys: tl.Span, width: int, first: int = 0) -> tl.Matrix:
        rows = tl.Span(self.token - self.first_position + keys.start, keys.size, self.token + 1)
        return self.buffers.get(name, self.buffers["k"])[
            rows, self.kv_head, self._columns(name, width, first)
        ]


class DecodeTiles(PagedTiles):
    @property
    def row_tiles(self) -> int:
        return ceil_div(self.group, self.rows)

    @property
    def most_tiles(self) -> Size:
        return self.types["row_max"].shape[1] * (self.row_tiles * self.kv_heads * self.column_tiles)

    def tile_count(self, buffers: Buffers) -> tl.Value:
        return tl.block_count()

    def queries(self, buffers: Buffers, number: tl.Value) -> TokenQueries:
        sequences, (rest, kv_head, column) = self.sequences(buffers), self.head_and_column(number)
        split = SplitPlan(sequences, self.op.window, buffers).split(rest // self.row_tiles)
        share, place = (
            split.share,
            (split.sequence, kv_head, rest % self.row_tiles * self.rows, self.rows, column),
        )
        token = (
            share.token + split.earlier_tokens,
            tl.minimum(share.tokens, 1),
            share.history + split.earlier_tokens,
        )
        return TokenQueries(
            *(self.op, buffers, self.heads, self.group, *place),
            *(sequences, *token, share.history, rest // self.row_tiles, split),
        )

    def finish(self, queries: TokenQueries, q: tl.Matrix, softmax: OnlineSoftmax, acc: tl.Variable) -> None:
        attend(
            replace(NewKeys(**vars(queries)), cached=queries.first_position + 1), q, softmax, acc, MMA_STEP
        )
        queries.store_split(softmax, acc)
        with tl.when(queries.split.is_last & (queries.first + queries.column == 0)):
            self.append(queries)

    def append(self, queries: TokenQueries) -> None:
        buffers = queries.buffers
        slot = queries.sequences.slot(queries.sequence, queries.first_position, buffers["k_cache"])
        for name in [name for name in "kv" if name in buffers]:
            head = queries.kv_head, tl.Span(0, power_of_two_above(buffers[name].extent(2)))
            queries.cache(name)[slot, *head].store(buffers[name][queries.token, *head].load())


class PortableDecode(DecodeTiles, PortableAttention):
    def rules(self) -> Rules:
        best = min(max(power_of_two_above(self.group), MMA_STEP), 64)
        rows = one_of([rows for rows in (64, 32, 16) if rows <= best], "a warp takes 16 of a group's heads")
        return {**super().rules(), "rows": rows}

    def program(self, **buffers: tl.Buffer) -> None:
        queries, dtype = self.queries(buffers, tl.block_id()), self.target.operand_dtype(buffers["q"].dtype)
        with tl.when(queries.tokens > 0):
            q = tl.staged("queries", queries.window("q", self.qk_width), dtype)
            softmax, acc = OnlineSoftmax(self.rows), tl.Variable(tl.zeros((self.rows, self.v_width)))
            attend(queries, q, softmax, acc, self.keys)
            self.finish(queries, q, softmax, acc)
