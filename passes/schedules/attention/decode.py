"""Decoding: a block takes one run of the tokens' keys, for the heads of one group.

The token's last split takes the new keys from k and v, and writes its own into the caches. No block
reads those rows of a cache, so none has to wait for another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import WIDEST_PART
from tilegate.dialect.kernels.paged_attention import UNIT
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import SmemLayout
from tilegate.passes.schedules.attention.append import new_rows, store_rows
from tilegate.passes.schedules.attention.common import NEVER, first_seen
from tilegate.passes.schedules.attention.pages import PagedQueries
from tilegate.passes.schedules.attention.portable import PortableAttention, attend
from tilegate.passes.schedules.attention.prefill import PagedTiles
from tilegate.passes.schedules.attention.rope import Heads
from tilegate.passes.schedules.attention.splits import PagedRuns, Run, Split
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, why_not_hopper
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above

PREFETCHED_UNITS = 1


@dataclass(frozen=True, eq=False)
class TokenQueries(PagedQueries):
    """One token's heads, over a split of the cached keys."""

    number: tl.Value
    split: Split

    def position(self, number: tl.Value) -> tl.Value:
        return self.first_position

    def stage(self, q: tl.Matrix) -> None:
        """Only the rows that are not padding are worth rotating."""
        rows = max(power_of_two_above(self.group), SmemLayout.PERIOD_ROWS)
        if self.q.are_plain or rows >= self.rows:
            return super().stage(q)
        q.store(0.0)
        self.part(0, rows).stage(q[:rows, :])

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
        start = tl.maximum(first_seen(self.first_position, self.op), self.split.share.history)
        return start, tl.where(self.split.is_last, self.first_position + 1, 0)

    def key_rows(self, name: str, keys: tl.Span, columns: tl.Span) -> tl.Matrix:
        return self.buffers.get(name, self.buffers["k"])[self._tokens_of(keys), self.kv_head, columns]

    def staged(self, name: str, keys: tl.Span, width: int, dtype: DType, first: int = 0) -> tl.Matrix:
        if name == "v":
            return super().staged(name, keys, width, dtype)
        destination = tl.smem("keys", (keys.size, width), dtype)
        heads = Heads(self.op, self.buffers, name, partial(self.key_rows, name, keys), self._tokens_of(keys))
        heads.copy_to(destination, first)
        return destination

    def _tokens_of(self, keys: tl.Span) -> tl.Span:
        return tl.Span(self.token - self.first_position + keys.start, keys.size, self.token + 1)


class PortableDecode(PagedTiles, PortableAttention):
    def rules(self) -> Rules:
        if not self.target.is_gpu:
            return {**super().rules(), "rows": one_of([min(self.group, 64)], "a CPU needs no padding")}
        if why_not_hopper(self.target, self.types["q"].dtype.bits):
            rows = [rows for rows in (64, 32, 16) if rows <= max(power_of_two_above(self.group), MMA_STEP)]
            return {**super().rules(), "rows": one_of(rows, "a warp takes 16 of a group's heads")}
        keys = [keys for keys in (64, 32, 16) if self.qk_width <= WIDEST_PART or keys < 64]
        return {
            **super().rules(),
            "rows": one_of([WGMMA_ROWS], "wgmma gains even where most rows are padding"),
            "keys": one_of(keys, "two tiles of them lie in shared memory"),
        }

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.group, self.rows)

    @property
    def most_tiles(self) -> Size:
        runs = self.types["row_max"].shape[1] + 1 - self.op.input_types["q"].shape[0]
        return runs * (self.row_tiles * self.kv_heads * self.column_tiles)

    def program(self, **buffers: tl.Buffer) -> None:
        self.prefetch_table(buffers["block_table"])
        plan = PagedRuns(self.sequences(buffers), self.op, buffers)
        run = plan.run(self.head_and_column(tl.block_id())[0] // self.row_tiles)
        # To the end of this loop it reads only tables, and so can run beside the launch before.
        soon = run._replace(stop=tl.minimum(run.stop, run.start + PREFETCHED_UNITS))
        for queries in self.queries_in(plan, soon):
            self.prefetch(queries)
        for queries in self.queries_in(plan, run):
            self.attend(queries)

    def queries_in(self, plan: PagedRuns, run: Run) -> Iterator[TokenQueries]:
        rest, kv_head, column = self.head_and_column(tl.block_id())
        for split in plan.splits_in(run):
            token = split.share.token + split.earlier_tokens
            place = split.sequence, kv_head, rest % self.row_tiles * self.rows, self.rows, column
            yield TokenQueries(
                *(self.op, plan.buffers, self.heads, self.group, *place),
                sequences=plan.sequences,
                token=token,
                tokens=tl.as_value(1),
                first_position=split.share.history + split.earlier_tokens,
                cached=split.share.history,
                number=rest // self.row_tiles + token,
                split=split,
            )

    def attend(self, queries: TokenQueries) -> None:
        buffers = queries.buffers
        self.list_split(queries)
        slot = queries.sequences.slot(queries.sequence, queries.first_position, buffers["k_cache"])
        slot = tl.where(queries.split.is_last & (queries.first + queries.column == 0), slot, -1)
        q, softmax, acc = self.start(queries)
        # The new keys go first, while the cached ones are on their way to L2.
        new_keys = replace(NewKeys(**vars(queries)), cached=queries.first_position + 1)
        attend(new_keys, q, softmax, acc, MMA_STEP)
        with tl.when(slot >= 0):
            rows = new_rows(self.op, buffers, queries.token, queries.kv_head)
            store_rows(buffers, rows, slot, queries.kv_head)
        # A head's rows lie too far apart for a CPU's own prefetcher.
        attend(queries, q, softmax, acc, self.keys, prefetches=not self.target.is_gpu)
        queries.store(softmax, acc)

    def list_split(self, queries: TokenQueries) -> None:
        """A token's first split writes where their numbers start, and its last where they stop."""
        split, is_writer = queries.split, queries.kv_head + queries.first + queries.column == 0
        for end, is_there in enumerate((split.start == split.share.first_unit * UNIT, split.is_last)):
            token = tl.where(is_writer & is_there, queries.token, -1)
            queries.buffers["ranges"][token, end].store(queries.number + end)

    def prefetch_table(self, table: tl.Buffer) -> None:
        """Each block asks for one cache line of it, which then arrives together with the lengths."""
        rows, entries = tl.maximum(table.size(0), 1), self.target.cache_line_bytes // table.dtype.bytes
        tl.prefetch(table[tl.block_id() % rows, tl.block_id() // rows * entries])

    def prefetch(self, queries: TokenQueries) -> None:
        for first in tl.loop(*queries.key_range(self.keys), UNIT):
            for name, width in zip("kv", (self.qk_width, self.v_width), strict=True):
                tl.prefetch(queries.key_window(name, tl.Span(first, UNIT), width))
