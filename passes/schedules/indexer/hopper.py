"""The indexer's scores on Hopper: persistent blocks, whose consumers share each tile of keys.

Each consumer has tokens of its own. Weighing and summing the heads takes about as long as their MMA,
so while one does that, the others keep the tensor cores busy. The lanes that share a key add their
sums through shared memory, once for several MMAs, which takes fewer instructions than shuffles.
"""

from collections.abc import Iterator
from operator import add
from typing import NamedTuple, cast

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.indexer import IndexerScores
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.indexer.scores import Epilogue, Range, Scoring, key_rows
from tilegate.passes.schedules.indexer.top_k import range_of
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import WGMMA_ROWS, Buffers, why_not_hopper
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rules, halving, one_of

WIDEST_ROW_BYTES, TMA_BYTES = 256, 16
CONSUMERS, CONSUMER_COLUMNS = 3, 128
"""Two with twice the columns are slower. Four have no registers for the heads' weights."""
KEY_STAGES, STAGE_BYTES = 3, 32 * 1024
LANES_OF_A_KEY = 4
SHORTEST_RUN, LONGEST_RUN = 256, 8192
"""Keys of a work tile."""
WAVES = 4
"""Work tiles for each block, before they grow longer."""


class WorkTile(NamedTuple):
    iteration: tl.Value
    first_token: tl.Value
    start: tl.Value
    stop: tl.Value
    scored_start: tl.Value
    scored_stop: tl.Value
    owner: tl.Value | None = None
    """The sequence whose keys these are, if they lie on pages."""


class HopperScores(Scoring[IndexerScores]):
    name = "hopper"
    occupancy = 1
    query_stages: int

    def why_it_cannot_run(self) -> str | None:
        q = self.types["q"]
        if reason := why_not_hopper(self.target, max(q.dtype.bits, 16)):
            return reason
        if self.heads > CONSUMER_COLUMNS:
            return f"a consumer's registers hold {CONSUMER_COLUMNS} heads, not {self.heads}"
        if (row_bytes := q.extent(2) * q.dtype.bytes) > WIDEST_ROW_BYTES or row_bytes % TMA_BYTES:
            return f"it needs rows of up to {WIDEST_ROW_BYTES} bytes in steps of {TMA_BYTES}, not {row_bytes}"
        return None

    def rules(self) -> Rules:
        tokens = min(CONSUMER_COLUMNS // self.heads, 4)
        keys = SHORTEST_RUN if SHORTEST_RUN * self.depth * self.types["q"].dtype.bytes <= STAGE_BYTES else 128
        return {
            "tokens": one_of(halving(tokens, tokens // 2), "their heads are the columns of a consumer's MMA"),
            "keys": one_of(halving(keys, keys // 2), "a stage holds the rows of a few wgmmas"),
            "query_stages": one_of(
                [2, 1], "the next work tile's queries are loaded early, where there is room"
            ),
        }

    def blocks(self) -> Size:
        rows, columns, _ = self.types["scores"].shape
        return persistent_blocks(ceil_div(rows, CONSUMERS * self.tokens) * ceil_div(columns, SHORTEST_RUN))

    def own_tiles(self, buffers: Buffers) -> Iterator[WorkTile]:
        """Few tokens get short runs of keys, so that they too fill the device."""
        scores, tokens = buffers["scores"], CONSUMERS * self.tokens
        groups, columns = tl.maximum(ceil_div(scores.size(0), tokens), 1), scores.size(1)
        wanted = ceil_div(WAVES * tl.block_count(), groups) * SHORTEST_RUN
        run = tl.clamp(ceil_div(columns, wanted) * SHORTEST_RUN, SHORTEST_RUN, LONGEST_RUN)
        for tile, iteration in round_robin(groups * ceil_div(columns, run)):
            first_token, start = tile % groups * tokens, tile // groups * run
            covered = self.covered(self._ranges(buffers, first_token, tokens), start, start + run)
            yield WorkTile(iteration, first_token, start, start + run, *covered)

    def _ranges(self, buffers: Buffers, first_token: tl.Value, count: int) -> list[Range]:
        last, size = buffers["q"].size(0) - 1, buffers["scores"].size(1)
        return [range_of(buffers, tl.minimum(first_token + index, last), size) for index in range(count)]

    def rows_of(self, buffers: Buffers, work: WorkTile, tokens: list[tl.Value]) -> list[tl.Value]:
        return tokens

    def key_scales(self, buffers: Buffers, work: WorkTile, first: tl.Value) -> tl.Value:
        return buffers["key_scales"][tl.Span(first, self.keys)].load()

    def _scales(self, buffers: Buffers, work: WorkTile, first: tl.Value) -> tl.Value:
        if "key_scales" not in buffers:
            return tl.full((self.keys, 1), 1.0)
        return self.key_scales(buffers, work, first).T.to(f32)

    def program(self, **buffers: tl.Buffer) -> None:
        dtype = buffers["q"].dtype
        keys = Pipeline("keys", KEY_STAGES, {"keys": ((self.keys, self.depth), dtype)})
        queries = Pipeline("queries", self.query_stages)
        q = tl.Ring("queries", self.query_stages * CONSUMERS, (self.tokens * self.heads, self.depth), dtype)
        with tl.role("producer", warps=4):
            self.produce(buffers, keys, queries, q)
        with tl.role("consumer", warps=4, warpgroups=CONSUMERS) as consumer:
            self.consume(buffers, keys, queries, q, consumer)

    def produce(self, buffers: Buffers, keys: Pipeline, queries: Pipeline, q: tl.Ring) -> None:
        item, heads, depth = tl.Variable(0), tl.Span(0, self.heads), tl.Span(0, self.depth)
        for work in self.own_tiles(buffers):
            with queries.produce(work.iteration) as stage:
                for consumer in range(CONSUMERS):
                    for index, part in enumerate(self.parts):
                        token = work.first_token + consumer * self.tokens + index
                        stage.copy(
                            buffers["q"][token, heads, depth],
                            q[work.iteration * CONSUMERS + consumer][part, :],
                        )
            for parts in self.key_tiles(buffers, work, depth):
                with keys.produce(item) as stage:
                    height = self.keys // len(parts)
                    for at, source in zip(range(0, self.keys, height), parts, strict=True):
                        stage.copy(source, stage["keys"][at : at + height, :])
                item += 1

    def key_tiles(self, buffers: Buffers, work: WorkTile, depth: tl.Span) -> Iterator[list[tl.Matrix]]:
        """A loop over them, each in equal parts."""
        first_rows = key_rows(buffers, tl.Span(work.scored_start, self.keys))
        gathered = tl.Variable(first_rows) if isinstance(first_rows, tl.Value) else None
        for first in tl.loop(work.scored_start, work.scored_stop, self.keys):
            rows = tl.Span(first, self.keys) if gathered is None else gathered.get()
            if gathered is not None:  # a tile ahead, so that nothing waits for them
                gathered.set(cast(tl.Value, key_rows(buffers, tl.Span(first + self.keys, self.keys))))
            yield [buffers["keys"][rows, depth]]

    def consume(
        self, buffers: Buffers, keys: Pipeline, queries: Pipeline, q: tl.Ring, consumer: tl.Value
    ) -> None:
        item = tl.Variable(0)
        sums = [tl.smem("sums", (self.keys, LANES_OF_A_KEY), f32) for _ in range(self.tokens)]
        for work in self.own_tiles(buffers):
            token, own = (
                work.first_token + consumer * self.tokens,
                q[work.iteration * CONSUMERS + consumer],
            )
            tokens = [token + index for index in range(self.tokens)]
            rows, ranges = self.rows_of(buffers, work, tokens), self._ranges(buffers, token, self.tokens)
            epilogue = Epilogue(self, buffers, tokens, rows, ranges)
            next_scales = tl.Variable(self._scales(buffers, work, work.scored_start))
            with queries.consume(work.iteration):
                for first in tl.loop(work.scored_start, work.scored_stop, self.keys):
                    scales = next_scales.get()
                    next_scales.set(self._scales(buffers, work, first + self.keys))
                    with keys.consume(item) as stage:
                        for at in range(0, self.keys, WGMMA_ROWS):
                            part = (slice(at, at + WGMMA_ROWS), slice(None))
                            weighed = epilogue.weigh(tl.mma(stage["keys"][part], own.T))
                            for matrix, pairs in zip(sums, weighed, strict=True):
                                matrix[part].store(add(*tl.deinterleave(pairs, 2, tl.COLUMNS)))
                    epilogue.store([matrix.load() for matrix in sums], scales, first)
                    item += 1
            self.mask(buffers, token, (work.start, work.scored_start), (work.scored_stop, work.stop))
