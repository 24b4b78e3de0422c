"""Attention on Hopper: a producer loads keys and values, and the consumers play ping-pong.

Each consumer is a warpgroup with 64 of a tile's queries. When it has the tensor cores, it starts
q @ k of the next keys and probs @ v of the last, and it takes its softmax while the others' MMAs run.
"""

from collections.abc import Iterator
from functools import partial

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import AttentionSchedule, Queries
from tilegate.passes.schedules.attention.redo import store_or_redo
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import (
    WGMMA_ROWS,
    Buffers,
    why_not_hopper,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, serpentine
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.work import Work

TMA_ELEMENTS = 8
"""TMA moves rows in units of 16 bytes."""
KEY_TILES = (128, 96, 80, 64, 32)
SPLIT_ELEMENTS = 16384
"""Of a tile's keys and values, which keep memory busy. Longer tiles would only make splits less even."""
TILE_REGISTERS = {1: 192, 2: 192, 3: 104}
"""What each of so many consumers can spend on its output, its scores and their probs."""


class HopperAttention(AttentionSchedule):
    name = "hopper"
    HEAD_STEP = 64
    stages: int

    def why_it_cannot_run(self) -> str | None:
        widths = self.head_widths
        is_aligned = all(width % TMA_ELEMENTS == 0 for width in widths)
        unaligned = f"it needs head sizes that {TMA_ELEMENTS} divides, not {widths[0]} and {widths[1]}"
        return why_not_hopper(self.target, self.types["q"].dtype.bits) or (None if is_aligned else unaligned)

    def rules(self) -> Rules:
        # With narrow heads, a softmax takes twice as long as the MMAs between two of them.
        consumers = (3, 2) if max(self.qk_width, self.v_width) == self.HEAD_STEP else (2, 1)
        rows = [count * WGMMA_ROWS for count in ((1, 2) if self.is_split else consumers)]
        return {
            "rows": one_of(
                rows, "each consumer takes 64 queries, and only the narrowest heads gain by three"
            ),
            "keys": self._keys,
            "stages": lambda **_: Stages(enough=2),
        }

    @property
    def holds_queries(self) -> bool:
        """In registers, if some are left, which spares shared memory a fifth of its reads in prefill."""
        return not self.is_split and self._spare_registers(self.rows, self.keys) >= self.qk_width // 4

    def _spare_registers(self, rows: int, keys: int) -> int:
        return TILE_REGISTERS[rows // WGMMA_ROWS] - self.v_width // 2 - keys // 2 - keys // 4

    def _keys(self, rows: int) -> Rule:
        because = "a consumer holds a tile's scores and probs in registers beside its output"
        legal = [keys for keys in KEY_TILES if self._spare_registers(rows, keys) >= 0]
        most = SPLIT_ELEMENTS // (self.qk_width + self.v_width) if self.is_split else legal[0]
        return Rule(sorted(legal, key=lambda keys: keys > max(most, WGMMA_ROWS)), because)

    def work(self) -> Work:
        return super().work()._replace(round_trips=1)

    def blocks(self) -> Size:
        return persistent_blocks(self.most_tiles)

    def own_tiles(self, buffers: Buffers) -> Iterator[tuple[Queries, tl.Value, tl.Value, tl.Value]]:
        """The block's queries, with their first key, and the first item and the count of their key tiles.

        There is at least one key tile. Items are counted on from one tile of queries to the next.
        """
        item = tl.Variable(0)
        for number in serpentine(self.tile_count(buffers)):
            queries = self.queries(buffers, number)
            start, stop = queries.key_range(self.keys)
            count = ceil_div(tl.maximum(stop - start, 1), self.keys)
            yield queries, start, item.get(), count
            item += count

    def program(self, **buffers: tl.Buffer) -> None:
        dtype, widths = buffers["q"].dtype, {"k": self.qk_width, "v": self.v_width}
        kv = {
            name: Pipeline(name, self.stages, {name: ((self.keys, widths[name]), dtype)}) for name in widths
        }
        consumers = range(self.rows // WGMMA_ROWS)
        order = [tl.Channel(f"MMA order {consumer}") for consumer in consumers]
        for consumer in consumers:
            with tl.role(f"consumer {consumer}", warps=4):
                self.attend(buffers, kv["k"], kv["v"], order, consumer)
        with tl.role("producer", warps=4):
            for queries, start, first, count in self.own_tiles(buffers):
                for index in tl.loop(0, count):
                    keys = tl.Span(start + index * self.keys, self.keys)
                    for name, pipeline in kv.items():
                        with pipeline.produce(first + index) as stage:
                            queries.load(stage, name, keys)

    def attend(
        self, buffers: Buffers, k_tiles: Pipeline, v_tiles: Pipeline, order: list[tl.Channel], consumer: int
    ) -> None:
        dtype = buffers["q"].dtype
        rows = tl.smem("queries", (WGMMA_ROWS, max(self.qk_width, self.v_width)), dtype)
        staged, staging = rows[:, : self.qk_width], rows[:, : self.v_width]
        may_start, next_may_start = order[consumer], order[(consumer + 1) % len(order)]
        is_last = int(consumer == len(order) - 1)
        if is_last:
            next_may_start.commit(0)

        for tile, start, first, count in self.own_tiles(buffers):
            queries = tile.part(consumer, WGMMA_ROWS)
            queries.stage(staged)
            q = staged.load() if self.holds_queries else staged
            softmax, acc = OnlineSoftmax(WGMMA_ROWS), tl.Variable(tl.zeros((WGMMA_ROWS, self.v_width)))

            may_start.wait(first)
            qk = tl.mma(q, k_tiles.wait(first)["k"].T, is_async=True)
            next_may_start.commit(first + is_last)
            (qk,) = tl.mma_wait(qk)
            k_tiles.release(first)
            _, first_probs = queries.update(softmax, qk, tl.Span(start, self.keys))
            probs = tl.Variable(first_probs.to(dtype))

            for index in tl.loop(1, count):
                item, keys = first + index, tl.Span(start + index * self.keys, self.keys)
                k, v = k_tiles.wait(item)["k"], v_tiles.wait(item - 1)["v"]
                may_start.wait(item)
                qk = tl.mma(q, k.T, is_async=True)
                pv = tl.mma(probs, v, acc, is_async=True)
                next_may_start.commit(item + is_last)
                (qk,) = tl.mma_wait(qk, pending=1)
                k_tiles.release(item)
                rescale, new_probs = queries.update(softmax, qk, keys)
                # Waiting again ends a basic block, or ptxas would move the next wait up above the softmax.
                if self.holds_queries:  # other tiles gain nothing by that
                    v_tiles.wait(item - 1)
                (pv,) = tl.mma_wait(pv)
                v_tiles.release(item - 1)
                acc.set(pv * rescale)
                probs.set(new_probs.to(dtype))

            with v_tiles.consume(first + count - 1) as stage:
                pv = tl.mma(probs, stage["v"], acc)
            store_or_redo(queries, pv, partial(self.store, queries, softmax, pv, staging))

    def store(self, queries: Queries, softmax: OnlineSoftmax, acc: tl.Value, staging: tl.Matrix) -> None:
        if self.is_split:
            return queries.store(softmax, acc)
        staging.store(acc * queries.normalizer(softmax))
        tl.copy(staging, queries.out(self.v_width))
