"""Attention on Hopper: a producer loads keys and values, and the consumers play ping-pong.

Each consumer is a warpgroup with 64 of a tile's queries. When it has the tensor cores, it starts
q @ k of the next keys and probs @ v of the last, and it takes its softmax while the others' MMAs run.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import equal_blocks, most_rows
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.attention.common import AttentionSchedule, Queries
from tilegate.passes.schedules.attention.redo import store_or_redo
from tilegate.passes.schedules.pipeline import Pipeline, ScalarPipeline
from tilegate.passes.schedules.schedule import (
    WGMMA_ROWS,
    Buffers,
    why_not_hopper,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.tile_scheduler import persistent_blocks
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.work import Work

TMA_ELEMENTS = 8
"""TMA moves rows in units of 16 bytes."""
KEY_TILES = (128, 96, 80, 64, 32)
SPLIT_ELEMENTS = 16384
"""Of a tile's keys and values, which keep memory busy. Longer tiles would only make splits less even."""
TILE_REGISTERS = {1: 192, 2: 192, 3: 104}
"""What each of so many consumers can spend on its output, its scores and their probs."""
PRODUCER_REGISTERS = {1: 56, 2: 40, 3: 32}
"""What they leave to a producer that gathers their queries."""


class HopperAttention(AttentionSchedule):
    name = "hopper"
    HEAD_STEP = 64
    query_stages: int
    """With none, each consumer loads its own queries, and waits for them."""
    stages: int

    def why_it_cannot_run(self) -> str | None:
        widths = self.head_widths
        is_aligned = all(width % TMA_ELEMENTS == 0 for width in widths)
        unaligned = f"it needs head sizes that {TMA_ELEMENTS} divides, not {widths[0]} and {widths[1]}"
        return why_not_hopper(self.target, self.types["q"].dtype.bits) or (None if is_aligned else unaligned)

    def rules(self) -> Rules:
        tall = 2 * WGMMA_ROWS if self.has_few_queries else most_rows(*self.head_widths)
        rows = [WGMMA_ROWS, tall] if self.has_few_queries or self.op.has_few_tiles else [tall, WGMMA_ROWS]
        ahead = [0] if "cos" in self.types else [2, 0]
        return {
            "rows": one_of(
                rows, "each consumer takes 64 queries, and only the narrowest heads gain by three"
            ),
            "keys": self._keys,
            "query_stages": one_of(ahead, "the producer can load queries ahead, but not rotate them"),
            **({"per_sm": one_of([2], "they hide each other's waits")} if self.op.shares_sms else {}),
            "stages": lambda **_: Stages(enough=3 if self.has_few_queries and not self.op.shares_sms else 2),
        }

    @property
    def consumers(self) -> int:
        return self.rows // WGMMA_ROWS

    @property
    def own_rows(self) -> Shape:
        """Of a consumer's shared memory, which holds its queries and then its output."""
        return WGMMA_ROWS, max(self.qk_width, self.v_width)

    @property
    def holds_queries(self) -> bool:
        """In registers, if some are left, which spares shared memory a fifth of its reads in prefill."""
        return not self.has_few_queries and self._spare_registers(self.rows, self.keys) >= self.qk_width // 4

    def _spare_registers(self, rows: int, keys: int) -> int:
        return TILE_REGISTERS[rows // WGMMA_ROWS] - self.v_width // 2 - keys // 2 - keys // 4

    def _keys(self, rows: int) -> Rule:
        because = "a consumer holds a tile's scores and probs in registers beside its output"
        legal = [keys for keys in KEY_TILES if self._spare_registers(rows, keys) >= 0]
        most = SPLIT_ELEMENTS // (self.qk_width + self.v_width) if self.has_few_queries else legal[0]
        return Rule(sorted(legal, key=lambda keys: keys > max(most, WGMMA_ROWS)), because)

    def work(self) -> Work:
        return super().work()._replace(round_trips=1)

    def blocks(self) -> Size:
        if self.op.is_decoding and not self.op.shares_sms:
            return equal_blocks(self.most_tiles)
        return persistent_blocks(self.most_tiles, per_sm=self.per_sm or 1)

    def own_tiles(self, buffers: Buffers) -> Iterator[tuple[tl.Value, Queries, tl.Variable]]:
        """The block's queries by number, and a counter of their key tiles, which the caller keeps."""
        number, item = tl.Variable(0), tl.Variable(0)
        for queries in self.own_queries(buffers):
            yield number.get(), queries, item
            number += 1

    def program(self, **buffers: tl.Buffer) -> None:
        dtype, widths = buffers["q"].dtype, {"k": self.qk_width, "v": self.v_width}
        k, v = (Pipeline(name, self.stages, {name: ((self.keys, widths[name]), dtype)}) for name in widths)
        q = QueryPipeline(self, dtype) if self.query_stages else None
        places, order = PlacePipeline(), tl.Channel("MMA order", self.consumers, round_robin=True)
        with tl.role("consumer", warps=4, warpgroups=self.consumers) as consumer:
            self.attend(buffers, places, q, k, v, order, consumer)
        with tl.role("producer", warps=4, registers=PRODUCER_REGISTERS[self.consumers] if q else None):
            for number, queries, first in self.own_tiles(buffers):
                start, stop = queries.key_range(self.keys)
                count = ceil_div(tl.maximum(stop - start, 1), self.keys)
                places.put(number, queries, start, count)
                if q:
                    q.load(number, queries)
                for index in tl.loop(0, count):
                    keys = tl.Span(start + index * self.keys, self.keys)
                    for name, pipeline in ("k", k), ("v", v):
                        with pipeline.produce(first + index) as stage:
                            queries.load(stage, name, keys)
                first += count

    def attend(
        self,
        buffers: Buffers,
        places: "PlacePipeline",
        q_tiles: "QueryPipeline | None",
        k_tiles: Pipeline,
        v_tiles: Pipeline,
        order: tl.Channel,
        consumer: tl.Value,
    ) -> None:
        dtype = buffers["q"].dtype
        with tl.when(consumer == self.consumers - 1):
            order.commit(0)

        def turn(item: tl.Value) -> tl.Value:
            return item * self.consumers + consumer

        for number, blank, first in self.own_tiles(buffers):
            tile, start, count = places.take(number, blank)
            queries = tile.part(consumer, WGMMA_ROWS)
            if q_tiles:
                q_tiles.wait(number)
                rows = q_tiles.rows[turn(number)]
            else:
                rows = tl.smem("queries", self.own_rows, dtype)
                queries.stage(rows[:, : self.qk_width])
            staged, staging = rows[:, : self.qk_width], rows[:, : self.v_width]
            q = staged.load() if self.holds_queries else staged
            softmax, acc = OnlineSoftmax(WGMMA_ROWS), tl.Variable(tl.zeros((WGMMA_ROWS, self.v_width)))

            order.wait(turn(first))
            qk = tl.mma(q, k_tiles.wait(first)["k"].T, is_async=True)
            order.commit(turn(first) + 1)
            (qk,) = tl.mma_wait(qk)
            k_tiles.release(first)
            _, first_probs = queries.update(softmax, qk, tl.Span(start, self.keys))
            probs = tl.Variable(first_probs.to(dtype))

            for index in tl.loop(1, count):
                item, keys = first + index, tl.Span(start + index * self.keys, self.keys)
                k, v = k_tiles.wait(item)["k"], v_tiles.wait(item - 1)["v"]
                order.wait(turn(item))
                qk = tl.mma(q, k.T, is_async=True)
                pv = tl.mma(probs, v, acc, is_async=True)
                order.commit(turn(item) + 1)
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
            if q_tiles:
                q_tiles.release(number)
            first += count

    def store(self, queries: Queries, softmax: OnlineSoftmax, acc: tl.Value, staging: tl.Matrix) -> None:
        if self.is_split:
            return queries.store(softmax, acc)
        staging.store(acc * queries.normalizer(softmax))
        tl.copy(staging, queries.out(self.v_width))


class PlacePipeline(ScalarPipeline):
    """Tells the consumers where a tile lies. To work that out would hold up the tensor cores."""

    SCALARS = 16

    def __init__(self) -> None:
        super().__init__("place", self.SCALARS)

    def put(self, number: tl.Value, tile: Queries, start: tl.Value, count: tl.Value) -> None:
        self.send(number, [start, count, *self._scalars(tile).values()])

    def take(self, number: tl.Value, blank: Queries) -> tuple[Queries, tl.Value, tl.Value]:
        """The tile, its first key and the count of its key tiles."""
        fields = self._scalars(blank)
        start, count, *values = self.read(number, 2 + len(fields))
        self.release(number)
        fields.update(zip(fields, values, strict=True))
        return replace(blank, **fields), start, count

    @staticmethod
    def _scalars(tile: Queries) -> dict[str, Any]:
        return {name: field for name, field in vars(tile).items() if isinstance(field, tl.Value)}


class QueryPipeline(Pipeline):
    """Each stage has a slot of `rows` for each consumer."""

    def __init__(self, schedule: HopperAttention, dtype: DType) -> None:
        super().__init__("q", schedule.query_stages)
        self.consumers, self.width = schedule.consumers, schedule.qk_width
        self.rows = tl.Ring("queries", schedule.query_stages * self.consumers, schedule.own_rows, dtype)

    def load(self, number: tl.Value, tile: Queries) -> None:
        with self.produce(number) as stage:
            for consumer in range(self.consumers):
                window = tile.part(consumer, WGMMA_ROWS).window("q", tl.Span(0, self.width))
                stage.copy(window, self.rows[number * self.consumers + consumer][:, : self.width])
