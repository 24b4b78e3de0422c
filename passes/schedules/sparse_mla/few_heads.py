"""Sparse attention on Hopper for up to 32 heads, with the kv rows on the M side of each MMA ("swap AB").

wgmma's M is always 64, but its N can be 8. So scores are formed as `rows @ q.T` and the output
as `rows.T @ probs.T`, and no head is padding. What remains is the gather, which a deep pipeline of
parts of rows keeps going. One consumer takes the softmax, and another accumulates the values.
"""

from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import round_up
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import (
    Buffers,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax, exponentials, raised_max
from tilegate.passes.schedules.sparse_mla.caches import DEQUANTIZING_WARPS, Gather, Masks
from tilegate.passes.schedules.sparse_mla.common import VALUE_WIDTH, PersistentMla
from tilegate.passes.schedules.tiling import Rules, Stages, one_of

MOST_HEADS, HEAD_STEP = 32, 8
DEQUANTIZING_REGISTERS = 88


@dataclass(frozen=True, eq=False)
class SharedStorage:
    """Blocks of rows are counted on from one query to the next."""

    parts: Pipeline
    masks: Masks
    probs: Pipeline
    normalizer: tl.Matrix
    finals: Pipeline
    """Guards `normalizer`."""


class FewHeadsMla(PersistentMla):
    name = "hopper_few_heads"
    may_not_fit = True
    depth: int
    """Key channels of a part."""
    stages: int

    def why_it_cannot_run(self) -> str | None:
        heads = self.types["q"].extent(1)
        too_many = f"one warpgroup's registers hold the output of {MOST_HEADS} heads, not {heads}"
        return super().why_it_cannot_run() or (too_many if heads > MOST_HEADS else None)

    def rules(self) -> Rules:
        heads, width = self.types["q"].extent(1), self.types["q"].extent(2)
        return {
            **super().rules(),
            "heads": one_of([round_up(heads, HEAD_STEP)], "a block takes all heads, in wgmma's steps of 8"),
            "depth": one_of(
                [128 if width % 192 else 192], "a row is three or four equal parts of whole panels"
            ),
            # Two blocks of rows hide the gather's latency, and a deeper pipeline measures slower.
            "stages": lambda depth, **_: Stages(least=width // depth, enough=2 * width // depth),
        }

    def parts_of(self, block: tl.Value) -> list[tuple[tl.Value, int]]:
        """The item and the first channel of each part of a block."""
        firsts = range(0, self.types["q"].extent(2), self.depth)
        return [(block * len(firsts) + index, first) for index, first in enumerate(firsts)]

    def program(self, **buffers: tl.Buffer) -> None:
        dtype, heads = buffers["q"].dtype, self.heads
        smem = SharedStorage(
            parts=Pipeline("rows", self.stages, {"rows": ((self.slots, self.depth), dtype)}),
            masks=Masks(self.slots),
            probs=Pipeline("probs", 2, {"probs": ((heads, self.slots), dtype), "rescale": ((1, heads), f32)}),
            normalizer=tl.smem("normalizer", (1, heads), f32),
            finals=Pipeline("normalizer"),
        )
        with tl.role("softmax", warps=4):
            self.take_softmax(buffers, smem)
        with tl.role("pv", warps=4):
            self.accumulate(buffers, smem)
        warps, registers = (DEQUANTIZING_WARPS, DEQUANTIZING_REGISTERS) if self.dequantizes else (4, None)
        with tl.role("producer", warps, registers):
            self.produce(buffers, smem)

    def produce(self, buffers: Buffers, smem: SharedStorage) -> None:
        block, parts = tl.Variable(0), smem.parts
        for query, _ in self.own_queries(buffers):
            tl.prefetch(query.queries(tl.Span(0, self.types["q"].extent(2))))
            for index_list in query.index_lists():
                for rows in index_list.blocks(self.slots, prefetches=self.prefetches):
                    smem.masks.put(block, rows)
                    items = self.parts_of(block)
                    index_list.cache.fill(
                        [Gather(parts, i, rows, first, parts[i]["rows"]) for i, first in items]
                    )
                    block += 1

    def take_softmax(self, buffers: Buffers, smem: SharedStorage) -> None:
        q = buffers["q"]
        # The MMAs give a query to a column. Transposed, each query's softmax stays in one warp.
        exchange = tl.smem("scores", (self.heads, self.slots), f32)
        for query, iteration, start, stop in self.own_blocks(buffers):
            queries = tl.staged("queries", query.queries(tl.Span(0, q.extent(2))), q.dtype)
            softmax, sums = OnlineSoftmax(self.heads), tl.Variable(tl.zeros((self.heads, self.slots)))
            for block in tl.loop(start, stop):
                mask = smem.masks.take(block).T
                qk = None
                for item, first in self.parts_of(block):
                    rows = smem.parts.wait(item)["rows"]
                    qk = tl.mma(rows, queries[:, first : first + self.depth].T, qk, is_async=True)
                assert qk is not None
                exchange.T.store(self.scores(tl.mma_wait(qk)[0], mask))
                scores = exchange.load()
                new_max = raised_max(softmax.row_max, scores)
                rescale, probs = exponentials(softmax.row_max, new_max, scores)
                with smem.probs.produce(block) as stage:
                    stage["probs"].store(probs)
                    stage["rescale"].T.store(rescale)
                sums.set(sums * rescale + probs)  # reduced across threads only at the end
                softmax.row_max.set(new_max)
            softmax.row_sum.set(tl.reduce("sum", sums, tl.COLUMNS))
            with smem.finals.produce(iteration):
                smem.normalizer.T.store(query.normalizer(softmax))
            query.store_statistics(softmax)

    def accumulate(self, buffers: Buffers, smem: SharedStorage) -> None:
        firsts = range(0, VALUE_WIDTH, self.depth)
        widths = [min(self.depth, VALUE_WIDTH - first) for first in firsts]
        staging = tl.smem("output", (self.heads, self.depth), buffers["q"].dtype)
        for query, iteration, start, stop in self.own_blocks(buffers):
            accumulators = [tl.Variable(tl.zeros((width, self.heads))) for width in widths]
            for block in tl.loop(start, stop):
                with smem.probs.consume(block) as softmax:
                    rescale = softmax["rescale"].load()
                    for (item, _), width, acc in zip(self.parts_of(block), widths, accumulators, strict=True):
                        with smem.parts.consume(item) as part:
                            acc.set(tl.mma(part["rows"][:, :width].T, softmax["probs"].T, acc * rescale))
            with smem.finals.consume(iteration):
                normalizer = smem.normalizer.load()
            for first, width, acc in zip(firsts, widths, accumulators, strict=True):
                query.store((acc * normalizer).T, first, staging[:, :width])
