"""Sparse attention on Hopper: a producer gathers, and two consumers share a softmax (FlashMLA's seesaw).

64 heads by 512 outputs are too many registers for one warpgroup, so the "even" consumer keeps the
left half of the output and the "odd" one the right half. Each iteration takes two blocks of slots.
A consumer scores one of them and hands its row_max and its probs to the other, so that one's
softmax overlaps the other's MMAs.
"""

from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import (
    WGMMA_ROWS,
    Buffers,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax, exponentials, raised_max, raised_sum
from tilegate.passes.schedules.sparse_mla.caches import Gather
from tilegate.passes.schedules.sparse_mla.common import HALF, VALUE_WIDTH, PersistentMla, Query


class Half:
    """The left or right columns of a block's rows. Each is refilled as soon as it is used up."""

    def __init__(
        self, label: str, rows: tl.Matrix, part: slice, slots: slice, mask: tl.Matrix | None
    ) -> None:
        self.pipeline, self.part, self.slots, self.mask = Pipeline(label), part, slots, mask
        self.keys, self.values = rows[:, part], rows[:, part.start : part.start + HALF]

    def gather(self, item: tl.Value, listed: tl.Value) -> Gather:
        return Gather(self.pipeline, item, listed[self.slots, :], self.part.start, self.keys, self.mask)


class Block:
    """A block of gathered kv rows, and what the consumer that scores it tells the other."""

    def __init__(self, label: str, slots: slice, q: tl.Matrix, *, has_spare_columns: bool) -> None:
        (heads, key_width), height = q.shape, slots.stop - slots.start
        rows = tl.smem(f"{label} rows", (height, key_width), q.dtype)
        self.mask = tl.smem(f"{label} mask", (1, height), f32)
        self.left = Half(f"{label} left", rows, slice(0, HALF), slots, None)
        self.right = Half(f"{label} right", rows, slice(HALF, key_width), slots, self.mask)
        self.row_max, self.row_sum = (
            tl.smem(f"{label} {name}", (1, heads), f32).T for name in ("row_max", "row_sum")
        )
        # Key columns past the values are dead once scored, and shared memory is otherwise full.
        self.probs = (
            rows[:, VALUE_WIDTH:]
            if has_spare_columns
            else tl.smem(f"{label} probs", (heads, height), q.dtype)
        )
        self.has_row_max, self.has_probs = tl.Channel(f"{label} row_max"), tl.Channel(f"{label} probs")


@dataclass(frozen=True, eq=False)
class SharedStorage:
    """Pairs of blocks are counted on from one query to the next, as `item`."""

    q: tl.Matrix
    queries: Pipeline
    even: Block
    odd: Block
    has_row_sums: tl.Channel

    def qk(self, half: Half, item: tl.Value, acc: tl.Value | None = None) -> tl.Value:
        half.pipeline.wait(item)
        return tl.mma(self.q[:, half.part], half.keys.T, acc, is_async=True)

    def add_row_sums(self, softmax: OnlineSoftmax, iteration: tl.Value, own: Block, other: Block) -> None:
        own.row_sum.store(softmax.row_sum)
        self.has_row_sums.commit(iteration)
        self.has_row_sums.wait(iteration)
        softmax.row_sum += other.row_sum.load()


class HopperMla(PersistentMla):
    name = "hopper"

    def why_it_cannot_run(self) -> str | None:
        work = (
            "dequantise FP8 rows" if self.dequantizes else "extra_kv" in self.types and "gather a second list"
        )
        return super().why_it_cannot_run() or (f"it has no registers left to {work}" if work else None)

    def why_it_should_not_run(self) -> str | None:
        heads = self.types["q"].extent(1)
        return f"it would pad {heads} heads to {WGMMA_ROWS}" if heads <= WGMMA_ROWS // 2 else None

    def program(self, **buffers: tl.Buffer) -> None:
        key_width, slots = buffers["q"].extent(2), self.slots
        q = tl.smem("queries", (self.heads, key_width), buffers["q"].dtype)
        smem = SharedStorage(
            q,
            queries=Pipeline("queries"),
            even=Block("even", slice(0, slots), q, has_spare_columns=key_width > VALUE_WIDTH),
            odd=Block("odd", slice(slots, 2 * slots), q, has_spare_columns=False),
            has_row_sums=tl.Channel("row_sums"),
        )
        for label, attend in (("even", self.attend_even), ("odd", self.attend_odd)):
            with tl.role(label, warps=4):
                first = tl.Variable(0)
                for query, iteration in self.own_queries(buffers):
                    count = query.block_count(2 * slots)
                    smem.queries.wait(iteration)
                    attend(smem, query, iteration, first.get(), first + count - 1)
                    first += count
        with tl.role("producer", warps=4):
            self.produce(buffers, smem)

    def produce(self, buffers: Buffers, smem: SharedStorage) -> None:
        # In the order in which they come free. A query's output leaves through the last two.
        halves = [smem.even.left, smem.odd.right, smem.even.right, smem.odd.left]
        item = tl.Variable(0)
        for query, iteration in self.own_queries(buffers):
            with smem.queries.produce(iteration) as stage:
                stage.copy(query.queries(tl.Span(0, smem.q.shape[tl.COLUMNS])), smem.q)
            for index_list in query.index_lists():
                for rows in index_list.blocks(2 * self.slots, prefetches=self.prefetches):
                    index_list.cache.fill([half.gather(item.get(), rows) for half in halves])
                    item += 1

    def attend_even(
        self, smem: SharedStorage, query: Query, iteration: tl.Value, first: tl.Value, last: tl.Value
    ) -> None:
        even, odd = smem.even, smem.odd
        softmax, acc = OnlineSoftmax(self.heads), tl.Variable(tl.zeros((self.heads, HALF)))
        qk = tl.Variable(*tl.mma_wait(smem.qk(even.right, first, smem.qk(even.left, first))))

        def attend(item: tl.Value) -> tl.Value:
            scores = self.scores(qk, even.mask.load())
            own_max = raised_max(softmax.row_max, scores)
            even.row_max.store(own_max)
            even.has_row_max.commit(item)
            rescale, probs = exponentials(softmax.row_max, own_max, scores)
            own_sum = raised_sum(softmax.row_sum, rescale, probs)
            partial = tl.mma(probs, even.left.values, acc * rescale)
            even.left.pipeline.release(item)

            odd.has_row_max.wait(item)
            softmax.row_max.set(odd.row_max.load())
            rescale = tl.exp2(own_max - softmax.row_max)
            even.probs.store(probs * rescale)
            even.has_probs.commit(item)
            softmax.row_sum.set(own_sum * rescale)
            rescaled = partial * rescale
            odd.has_probs.wait(item)
            return tl.mma(odd.probs, odd.left.values, rescaled, is_async=True)

        for item in tl.loop(first, last):
            pv = attend(item)
            left_qk = smem.qk(even.left, item + 1)
            acc.set(*tl.mma_wait(pv, pending=1))
            odd.left.pipeline.release(item)
            qk.set(*tl.mma_wait(smem.qk(even.right, item + 1, left_qk)))
        smem.queries.release(iteration)
        pv = attend(last)
        smem.add_row_sums(softmax, iteration, even, odd)
        normalizer = query.normalizer(softmax)
        query.store(tl.mma_wait(pv)[0] * normalizer, 0, staging=odd.left.values)
        odd.left.pipeline.release(last)

    def attend_odd(
        self, smem: SharedStorage, query: Query, iteration: tl.Value, first: tl.Value, last: tl.Value
    ) -> None:
        even, odd = smem.even, smem.odd
        softmax, acc = OnlineSoftmax(self.heads), tl.Variable(tl.zeros((self.heads, HALF)))
        for item in tl.loop(first, last + 1):
            (qk,) = tl.mma_wait(smem.qk(odd.left, item, smem.qk(odd.right, item)))
            with tl.when(item == last):
                smem.queries.release(iteration)
            scores = self.scores(qk, odd.mask.load())
            even.has_row_max.wait(item)
            new_max = raised_max(even.row_max.load(), scores)
            odd.row_max.store(new_max)
            odd.has_row_max.commit(item)
            rescale, probs = exponentials(softmax.row_max, new_max, scores)
            rounded_probs = probs.to(odd.probs.dtype)
            partial = tl.mma(rounded_probs, odd.right.values, acc * rescale, is_async=True)
            odd.probs.store(rounded_probs)
            odd.has_probs.commit(item)
            softmax.row_sum.set(raised_sum(softmax.row_sum, rescale, probs))
            softmax.row_max.set(new_max)

            even.has_probs.wait(item)
            pv = tl.mma(even.probs, even.right.values, partial, is_async=True)
            tl.mma_wait(pending=1)
            odd.right.pipeline.release(item)
            acc.set(*tl.mma_wait(pv))
            with tl.when(item != last):
                even.right.pipeline.release(item)
        smem.add_row_sums(softmax, iteration, odd, even)
        query.store(acc * query.normalizer(softmax), HALF, staging=even.right.values)
        query.store_statistics(softmax)
        even.right.pipeline.release(last)
