"""Sparse attention on Hopper over FP8 rows, where dequantising takes as long as the MMAs.

One warp to a warp scheduler cannot hide its own waits, so the producer has two. To leave them
registers, only the "softmax" role holds scores. It accumulates the left half of the output, and hands
its probs to the "pv" role for the right half. One block of rows is filled while the other is used.
"""

from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import (
    Buffers,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.sparse_mla.caches import DEQUANTIZING_WARPS, Gather, Masks
from tilegate.passes.schedules.sparse_mla.common import HALF, PersistentMla

PRODUCER_REGISTERS = 72
"""With more, the softmax would spill on strided pages, or on two caches."""


@dataclass(frozen=True, eq=False)
class SharedStorage:
    """Blocks of rows are counted on from one query to the next."""

    q: tl.Matrix
    """The output leaves through it too."""
    queries: Pipeline
    rows: Pipeline
    masks: Masks
    probs: tl.Matrix
    rescale: tl.Matrix
    handover: Pipeline
    """Guards `probs` and `rescale`."""
    normalizer: tl.Matrix
    finals: Pipeline
    """Guards `normalizer`."""


class HopperFp8Mla(PersistentMla):
    name = "hopper_fp8"

    def program(self, **buffers: tl.Buffer) -> None:
        dtype, key_width = buffers["q"].dtype, buffers["q"].extent(2)
        smem = SharedStorage(
            q=tl.smem("queries", (self.heads, key_width), dtype),
            queries=Pipeline("queries"),
            rows=Pipeline("rows", 2, {"rows": ((self.slots, key_width), dtype)}),
            masks=Masks(self.slots),
            probs=tl.smem("probs", (self.heads, self.slots), dtype),
            rescale=tl.smem("rescale", (1, self.heads), f32).T,
            handover=Pipeline("probs"),
            normalizer=tl.smem("normalizer", (1, self.heads), f32).T,
            finals=Pipeline("normalizer"),
        )
        with tl.role("softmax", warps=4):
            self.attend_left(buffers, smem)
        with tl.role("pv", warps=4):
            self.attend_right(buffers, smem)
        with tl.role("producer", warps=DEQUANTIZING_WARPS, registers=PRODUCER_REGISTERS):
            self.produce(buffers, smem)

    def produce(self, buffers: Buffers, smem: SharedStorage) -> None:
        block = tl.Variable(0)
        for query, iteration in self.own_queries(buffers):
            with smem.queries.produce(iteration) as stage:
                stage.copy(query.queries(tl.Span(0, smem.q.shape[tl.COLUMNS])), smem.q)
            for index_list in query.index_lists():
                for rows in index_list.blocks(self.slots, prefetches=self.prefetches):
                    smem.masks.put(block, rows)
                    index_list.cache.fill([Gather(smem.rows, block.get(), rows, 0, smem.rows[block]["rows"])])
                    block += 1

    def attend_left(self, buffers: Buffers, smem: SharedStorage) -> None:
        for query, iteration, start, stop in self.own_blocks(buffers):
            softmax, acc = OnlineSoftmax(self.heads), tl.Variable(tl.zeros((self.heads, HALF)))
            smem.queries.wait(iteration)
            for block in tl.loop(start, stop):
                mask = smem.masks.take(block)
                with smem.rows.consume(block) as stage:
                    rows = stage["rows"]
                    rescale, probs = softmax.update(self.scores(tl.mma(smem.q, rows.T), mask))
                    rounded_probs = probs.to(rows.dtype)
                    with smem.handover.produce(block):
                        smem.probs.store(rounded_probs)
                        smem.rescale.store(rescale)
                    acc.set(tl.mma(rounded_probs, rows[:, :HALF], acc * rescale))
            normalizer = query.normalizer(softmax)
            with smem.finals.produce(iteration):
                smem.normalizer.store(normalizer)
            query.store(acc * normalizer, 0, staging=smem.q[:, :HALF])
            query.store_statistics(softmax)
            smem.queries.release(iteration)

    def attend_right(self, buffers: Buffers, smem: SharedStorage) -> None:
        columns = slice(HALF, 2 * HALF)
        for query, iteration, start, stop in self.own_blocks(buffers):
            acc = tl.Variable(tl.zeros((self.heads, HALF)))
            for block in tl.loop(start, stop):
                with smem.handover.consume(block):
                    values = smem.rows[block]["rows"][:, columns]
                    acc.set(tl.mma(smem.probs, values, acc * smem.rescale.load()))
                smem.rows.release(block)
            with smem.finals.consume(iteration):
                normalizer = smem.normalizer.load()
            query.store(acc * normalizer, HALF, staging=smem.q[:, columns])
            smem.queries.release(iteration)
