"""What the sparse attention schedules share: which rows a query sees, and where its results go."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import gcd

from tilegate.dialect.graph.sparse_mla import SparseMla
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.sparse_mla import SparseMlaSplitKv
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.strides import strides_behind
from tilegate.passes.schedules.schedule import (
    LOG2_E,
    WGMMA_ROWS,
    Buffers,
    Schedule,
    table_row,
    why_not_hopper,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.sparse_mla.caches import Cache, Fp8Cache, PlainCache
from tilegate.passes.schedules.sparse_mla.formats import FORMATS, Fetched, Views
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rules, one_of
from tilegate.passes.work import BATCH, CONTEXT, PROMPT, TOP_K, Work, typical

SPLIT_UNIT = 128
"""Lists are split only at multiples of this many slots, and the extra list starts at one."""
SLOTS = 64
"""Of a block of rows on Hopper."""
VALUE_WIDTH = 512
HALF = VALUE_WIDTH // 2
KEY_WIDTHS = (512, 576)


def list_prefixes(buffers: Mapping[str, object]) -> list[str]:
    return [prefix for prefix in ("", "extra_") if f"{prefix}indices" in buffers]


def sinks(buffers: Buffers, heads: tl.Span) -> tl.Value | None:
    return buffers["attn_sink"][heads].load().T.to(f32) if "attn_sink" in buffers else None


@dataclass(frozen=True, eq=False)
class IndexList:
    """The slots from `start` to `stop` of a token's list. Those from `length` on are invalid."""

    cache: Cache
    indices: tl.Buffer
    query: "Query"
    length: tl.Value
    start: tl.Value
    stop: tl.Value

    def rows(self, first_slot: tl.Value, slots: int) -> tl.Value:
        """A column with the cache row of each slot, which is negative for an invalid one."""
        return self._fetch(first_slot, slots)()

    def blocks(self, slots: int, *, prefetches: int) -> Iterator[tl.Value]:
        """A loop over the `rows` of `slots` at a time. They are read an iteration ahead, and wait in smem."""
        rows = tl.smem("listed rows", (slots, 1), i32)
        first_rows, second_rows = (self._fetch(self.start + ahead * slots, slots) for ahead in (0, 1))
        rows.store(first_rows())
        if prefetches:
            self._prefetch(second_rows())
        for first in tl.loop(self.start, self.stop, slots):
            following, later = (self._fetch(first + ahead * slots, slots) for ahead in (1, 2))
            yield rows.load()
            if prefetches:
                self._prefetch(later())
            rows.store(following())

    def _prefetch(self, rows: tl.Value) -> None:
        """The token's groups of heads run side by side, so each asks for a share of the rows."""
        groups = ceil_div(self.query.buffers["q"].extent(1), self.query.heads.size)
        group = self.query.heads.start // self.query.heads.size
        self.cache.prefetch(tl.where(tl.iota(rows.shape[tl.ROWS], tl.ROWS) % groups == group, rows, -1))

    def _fetch(self, first_slot: tl.Value, slots: int) -> Fetched:
        indices = self.indices[self.query.token, 0, tl.Span(first_slot, slots)].load().T

        def valid_rows() -> tl.Value:
            rows, stop = tl.as_index(indices), tl.minimum(self.length, self.stop)
            is_listed = tl.iota(slots, tl.ROWS) + first_slot < stop
            return tl.where(is_listed & (rows < self.cache.size), rows, -1)

        return valid_rows


class Query:
    """One token with some of its heads, which all attend to the same rows."""

    def __init__(self, buffers: Buffers, token: tl.Value, heads: tl.Span) -> None:
        self.buffers, self.token, self.heads = buffers, token, heads

    def index_lists(self) -> list[IndexList]:
        """Even an empty list has one slot, so that no schedule needs a path without any."""
        length, indices = self._length("", self.token), self.buffers["indices"]
        start, stop = tl.as_value(0), tl.maximum(length, 1)
        return [IndexList(PlainCache(self.buffers["kv"]), indices, self, length, start, stop)]

    def block_count(self, slots: int) -> tl.Value:
        """How many `blocks` all of its lists have."""
        first, *others = (
            ceil_div(tl.maximum(each.stop - each.start, 0), slots) for each in self.index_lists()
        )
        return tl.as_value(sum(others, first))

    def queries(self, columns: tl.Span) -> tl.Matrix:
        return self.buffers["q"][self.token, self.heads, columns]

    def normalizer(self, softmax: OnlineSoftmax) -> tl.Value:
        return softmax.normalizer(sinks(self.buffers, self.heads))

    def store(self, out: tl.Value, first: tl.Operand, staging: tl.Matrix | None = None) -> None:
        """Writes the output's columns from `first` on."""
        window = self.buffers["out"][self.token, self.heads, tl.Span(first, out.shape[tl.COLUMNS])]
        (staging or window).store(out)
        if staging:
            tl.copy(staging, window)

    def store_statistics(self, softmax: OnlineSoftmax) -> None:
        self.buffers["max_logits"][self.token, self.heads].store(softmax.max_logits().T)
        self.buffers["lse"][self.token, self.heads].store(softmax.lse().T)

    def _length(self, prefix: str, request: tl.Value) -> tl.Value:
        topk, lengths = self.buffers[f"{prefix}indices"].size(2), self.buffers.get(f"{prefix}topk_length")
        return tl.clamp(tl.as_index(lengths.read(request)), 0, topk) if lengths else topk


class Split(Query):
    """A query over a part of its lists. Unless that is all of them, its results are partial."""

    def __init__(self, op: SparseMlaSplitKv, buffers: Buffers, number: tl.Value, heads: tl.Span) -> None:
        token, self.start, self.stop, self.partial = table_row(buffers["splits"], number)
        super().__init__(buffers, token, heads)
        self.op = op

    def index_lists(self) -> list[IndexList]:
        index_lists, before = [], tl.as_value(0)
        for prefix in list_prefixes(self.buffers):
            length = self._length(prefix, self.token // self.op.drafts)
            end = length if prefix else tl.maximum(length, 1)
            start = tl.maximum(self.start - before, 0) // SPLIT_UNIT * SPLIT_UNIT
            stop, indices = tl.minimum(self.stop - before, end), self.buffers[f"{prefix}indices"]
            index_lists.append(IndexList(self._cache(prefix), indices, self, length, start, stop))
            before = before + ceil_div(end, SPLIT_UNIT) * SPLIT_UNIT
        return index_lists

    def normalizer(self, softmax: OnlineSoftmax) -> tl.Value:
        """The sink must count once, so that of a split list waits for the combine kernel."""
        return tl.where(self.partial < 0, super().normalizer(softmax), softmax.normalizer())

    def store(self, out: tl.Value, first: tl.Operand, staging: tl.Matrix | None = None) -> None:
        with tl.when(self.partial < 0):
            super().store(out, first, staging)
        with tl.when(self.partial >= 0):
            columns = tl.Span(first, out.shape[tl.COLUMNS])
            self.buffers["partial_out"][self.partial, self.heads, columns].store(out)

    def store_statistics(self, softmax: OnlineSoftmax) -> None:
        request, draft = self.token // self.op.drafts, self.token % self.op.drafts
        with tl.when(self.partial < 0):
            self.buffers["lse"][request, self.heads, draft].store(softmax.lse())
        self.buffers["partial_lse"][self.partial, self.heads].store(softmax.lse2().T)

    def _cache(self, prefix: str) -> Cache:
        kv = self.buffers[f"{prefix}kv"]
        if kv.dtype.bits != 8:
            return PlainCache(kv)
        views = Views(kv, self.buffers[f"{prefix}kv_scales"], self.buffers[f"{prefix}kv_rope"])
        pages = (self.op.options[prefix + name] for name in ("page_size", "page_bytes"))
        return Fp8Cache(views, FORMATS[self.buffers["q"].extent(2)](*pages))


class MlaSchedule(Schedule[SparseMla | SparseMlaSplitKv]):
    """A tile is `heads` of one token by `slots` of its list."""

    heads: int
    slots: int

    @property
    def head_groups(self) -> int:
        return ceil_div(self.types["q"].extent(1), self.heads)

    @property
    def dequantizes(self) -> bool:
        return any(array.dtype.bits == 8 for array in self.types.values())

    @property
    def most_queries(self) -> Size:
        return self.types.get("splits", self.types["q"]).shape[0] * self.head_groups

    def work(self) -> Work:
        """Split lists share their slots out among the SMs."""
        q, is_split = self.types["q"], isinstance(self.op, SparseMlaSplitKv)
        tokens, width = typical(q.shape[0], BATCH if is_split else PROMPT), q.extent(2)
        lists = (self.types[f"{prefix}indices"] for prefix in list_prefixes(self.types))
        slots = sum(typical(indices.shape[2], TOP_K) for indices in lists)
        queries, row_bytes = tokens * self.head_groups, width * self.types["kv"].dtype.bytes
        tiles = self.cores if is_split else max(queries, 1)
        own_slots = max(ceil_div(queries * slots, tiles), self.slots)
        return Work(
            sizes=f"{tokens} tokens",
            tiles=tiles,
            memory_bytes=row_bytes * (tokens * slots if is_split else min(tokens * slots, CONTEXT)),
            loaded_bytes=own_slots * row_bytes + self.heads * width * q.dtype.bytes,
            stored_bytes=self.heads * self.op.d_v * q.dtype.bytes,
            flops=2 * self.heads * own_slots * (width + self.op.d_v),
        )

    def query_count(self, buffers: Buffers) -> tl.Value:
        return (buffers["live"].read(0) if "live" in buffers else buffers["q"].size(0)) * self.head_groups

    def query(self, buffers: Buffers, number: tl.Value) -> Query:
        """A token's groups of heads are neighbours, so that they share its rows in the cache."""
        heads = tl.Span(number % self.head_groups * self.heads, self.heads)
        if isinstance(self.op, SparseMlaSplitKv):
            return Split(self.op, buffers, number // self.head_groups, heads)
        return Query(buffers, number // self.head_groups, heads)

    def scores(self, qk: tl.Value, mask: tl.Value) -> tl.Value:
        return qk * (self.op.sm_scale * LOG2_E) + mask


class PersistentMla(MlaSchedule):
    """Hopper's blocks each take many queries, and gather for the next while they finish one."""

    prefetches: int

    def why_it_cannot_run(self) -> str | None:
        q = self.types["q"]
        if reason := why_not_hopper(self.target, q.dtype.bits):
            return reason
        if q.extent(2) not in KEY_WIDTHS or self.op.d_v != VALUE_WIDTH:
            return f"it needs d_qk 512 or 576 and d_v 512, not {q.extent(2)} and {self.op.d_v}"
        for name in [name for name in self.op.names if name.endswith("kv")]:
            rows, strides = self.types[name], strides_behind(self.op.inputs[name])
            vector = gcd(rows.extent(-1) * rows.dtype.bytes, self.target.vector_bytes)
            if strides and strides.alignment < vector:
                return f"it gathers {vector} bytes at a time, and the cache is aligned to {strides.alignment}"
        return None

    def rules(self) -> Rules:
        heads, width = self.types["q"].extent(1), self.types["q"].extent(2)
        return {
            "heads": one_of([WGMMA_ROWS], "a block's heads are the rows of one wgmma"),
            "slots": one_of([SLOTS], "two blocks of rows and the queries fill shared memory"),
            "prefetches": one_of(
                [1, 0] if self.dequantizes and (width == VALUE_WIDTH or heads > WGMMA_ROWS) else [0, 1],
                "asking L2 for FP8 rows early pays where their scales lie apart, or blocks share the asking",
            ),
        }

    def blocks(self) -> Size:
        if planned := self.types.get("first_splits"):
            return (planned.shape[0] - 1) * self.head_groups
        return persistent_blocks(self.most_queries)

    def own_queries(self, buffers: Buffers) -> Iterator[tuple[Query, tl.Value]]:
        """A loop over the block's queries, each with the count of its earlier ones."""
        if first_splits := buffers.get("first_splits"):
            partition, group = tl.block_id() // self.head_groups, tl.block_id() % self.head_groups
            start, stop = (tl.unsigned(first_splits.read(partition + end, 0)) for end in (0, 1))
            for split in tl.loop(start, stop):
                yield self.query(buffers, split * self.head_groups + group), tl.unsigned(split - start)
        else:
            for number, iteration in round_robin(self.query_count(buffers)):
                yield self.query(buffers, number), iteration

    def own_blocks(self, buffers: Buffers) -> Iterator[tuple[Query, tl.Value, tl.Value, tl.Value]]:
        """`own_queries`, each with the start and the stop of its blocks of rows among all of this block's."""
        start = tl.Variable(0)
        for query, iteration in self.own_queries(buffers):
            stop = start + query.block_count(self.slots)
            yield query, iteration, start.get(), stop
            start.set(stop)
