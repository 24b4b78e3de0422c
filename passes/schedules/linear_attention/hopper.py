"""Chunked linear attention on Hopper: persistent blocks with up to three roles.

The producer loads. "intra" does each chunk's own work, which needs no state and so runs ahead. The
warpgroups of "state" each keep 64 value channels of the state in registers from start to end.
Where an earlier launch has prepared the chunks, there is no "intra", and the producer loads its results.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, round_up
from tilegate.dialect.kernels.linear_attention import (
    GATE_ROWS,
    KEY_PANEL,
    STACKED_CHUNK,
    WIDEST_FUSED_KEY,
    WIDEST_HOPPER_KEY,
    has_channel_gates,
    why_heads_miss_hopper,
)
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.chunk import WIDEST_ROUNDED, Chunk, Gates, chunk_in, parts_of
from tilegate.passes.schedules.linear_attention.common import (
    ChunkedSchedule,
    FiniteCheck,
    SegmentDecay,
    SegmentHead,
)
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import (
    WGMMA_ROWS,
    Buffers,
    why_not_hopper,
)
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, serpentine
from tilegate.passes.schedules.tiling import Rule, Rules, one_of

WARPGROUP_COLUMNS = WGMMA_ROWS
INTRA_REGISTERS, PRODUCER_REGISTERS = 64, 32
"""What two warpgroups with states leave to each of two that do the intra-chunk work, and to a fifth."""
PREFETCHED_CHUNKS = 4
"""Without the delta rule, a chunk can take less time than a load from device memory."""
SEGMENT_COST = 64
"""In tokens: what it takes to load and to store a state."""
REDONE_TOGETHER = 16
"""Value channels. With more, doing a work tile again would take registers from the main loop."""


class HopperChunks(ChunkedSchedule):
    takes_prepared: ClassVar[bool] = False

    @property
    def key_width(self) -> int:  # type: ignore[override]
        return round_up(self.types["k"].extent(2), KEY_PANEL)

    @property
    def state_warpgroups(self) -> int:
        return self.columns // WARPGROUP_COLUMNS

    @abstractmethod
    def why_not_these_heads(self) -> str | None: ...

    def why_it_cannot_run(self) -> str | None:
        if self.is_prepared != self.takes_prepared:
            return f"{'another' if self.is_prepared else 'no'} launch prepares the chunks"
        return why_not_hopper(self.target, self.operand_dtype.bits) or self.why_not_these_heads()

    @abstractmethod
    def chunks(self) -> Rule: ...

    def rules(self) -> Rules:
        columns = [2 * WARPGROUP_COLUMNS] * (self.state_columns > WARPGROUP_COLUMNS) + [WARPGROUP_COLUMNS]
        return {
            "chunk": self.chunks,
            "columns": one_of(columns, f"one or two warpgroups hold {WARPGROUP_COLUMNS} value channels each"),
        }

    def blocks(self) -> Size:
        return sizes.maximum(persistent_blocks(self.most_tiles * self.state_warpgroups), 1)


class HopperLinearAttention(HopperChunks):
    name = "hopper"
    intra_warpgroups: int
    """They take the chunks round-robin."""

    def why_not_these_heads(self) -> str | None:
        if has_channel_gates(self.types):
            return "it takes one gate for each token"
        return why_heads_miss_hopper(self.types, WIDEST_FUSED_KEY)

    def chunks(self) -> Rule:
        """The producer would not keep up with short chunks if it had the queries' norms to find too."""
        gains = self.op.delta and "q" in self.types and not self.op.l2norm
        return Rule(
            [STACKED_CHUNK] * gains + [WGMMA_ROWS],
            "a chunk's tokens, or their keys and queries, are a wgmma's rows",
        )

    def rules(self) -> Rules:
        return {**super().rules(), "intra_warpgroups": self._intra_warpgroups}

    def _intra_warpgroups(self, chunk: int, **_: int) -> Rule:
        has_room = chunk == STACKED_CHUNK or (self.op.delta and "q" not in self.types)
        return Rule(
            [2] * has_room + [1],
            "only short chunks, and summaries under the delta rule, have use and room for two",
        )

    def program(self, **buffers: tl.Buffer) -> None:
        block, is_crowded = _FusedBlock(self, buffers), self.intra_warpgroups > 1
        registers = PRODUCER_REGISTERS if is_crowded and "q" in buffers else None
        with tl.role("producer", warps=4, registers=registers):
            self.zero_unowned_output(buffers)
            block.produce()
        registers = INTRA_REGISTERS if is_crowded else None
        with tl.role("intra", warps=4, registers=registers, warpgroups=self.intra_warpgroups) as warpgroup:
            block.prepare_chunks(warpgroup)
        with tl.role("state", warps=4, warpgroups=self.state_warpgroups) as warpgroup:
            block.advance_states(warpgroup)


class HopperPreparedChunks(HopperChunks):
    name = "hopper_prepared"
    takes_prepared = True
    may_not_fit = True
    key_stages: int
    """For what reads the state."""
    intra_stages: int
    """For the rest of what was prepared."""

    def why_not_these_heads(self) -> str | None:
        return why_heads_miss_hopper(self.types, WIDEST_HOPPER_KEY)

    def chunks(self) -> Rule:
        return Rule([self.types["gates"].extent(3)], "the chunks were prepared at that size")

    def rules(self) -> Rules:
        because = "four stages hide the loads' latency, where there is room"
        rules = {**super().rules(), **dict.fromkeys(("key_stages", "intra_stages"), one_of([4, 2], because))}
        if self.op.delta and self.chunks().values == [WGMMA_ROWS]:
            rules["columns"] = one_of(
                [WARPGROUP_COLUMNS], "two warpgroups lack the registers for such chunks"
            )
        return rules

    def program(self, **buffers: tl.Buffer) -> None:
        block = _PreparedBlock(self, buffers)
        with tl.role("producer", warps=4):
            self.zero_unowned_output(buffers)
            block.produce()
        with tl.role("state", warps=4, warpgroups=self.state_warpgroups) as warpgroup:
            block.advance_states(warpgroup)


class Block:
    """Each warpgroup counts the chunks that have passed, over all of the block's work tiles, as `item`."""

    widest_rounded = WIDEST_ROUNDED

    def __init__(
        self,
        schedule: HopperChunks,
        buffers: Buffers,
        keys: Pipeline,
        intra: Pipeline,
        stages: int,
        *,
        round_robin: bool = False,
    ) -> None:
        self.schedule, self.buffers, self.op = schedule, buffers, schedule.op
        self.narrow_tiles = sizes.ceil_div(schedule.state_columns, WARPGROUP_COLUMNS)
        self.keys, self.values, self.intra = keys, Pipeline("values", stages, round_robin=round_robin), intra
        shape = (schedule.chunk, WARPGROUP_COLUMNS)
        self.v = tl.Ring("v", stages * schedule.state_warpgroups, shape, buffers["k"].dtype)
        self.pipelines = (self.keys, self.values, self.intra)
        self.released_early = self.pipelines[: has_channel_gates(schedule.types)]
        """Decayed keys only read the state. Others write it too."""

    @property
    def first_row(self) -> tl.Value:
        """Of the segments that are this launch's."""
        return tl.as_value(0)

    def is_narrow(self) -> tl.Value:
        """Whether a work tile is one warpgroup's channels, which takes a quarter less time. The other idles.

        It pays where there are blocks to spare, or no block then gets much more than the longest segment.
        """
        segments = self.schedule.segments(self.buffers)
        count, places = segments.count(), tl.block_count() // (self.schedule.heads * self.narrow_tiles)
        # The first that finds no place follows the shortest that does.
        longest, *pair = (segments.length(self.first_row + row) for row in (0, places - 1, places))
        share = tl.unsigned(self.buffers["v"].size(0) + SEGMENT_COST * count) // tl.maximum(places, 1)
        busiest = tl.maximum(share, pair[0] + pair[1])
        return (count <= places) | ((places > 0) & (busiest - busiest // 5 <= longest))

    def own_tiles(self, warpgroup: tl.Operand = 0) -> Iterator[tuple[SegmentHead, tl.Value]]:
        """This block's work, longest first, with the first value channel that a state warpgroup has of it."""
        schedule, is_narrow = self.schedule, self.is_narrow()
        narrow, wide = self.narrow_tiles, schedule.value_tiles
        per_head = tl.where(is_narrow, tl.where(tl.as_value(warpgroup) == 0, narrow, 0), wide)
        for tile in serpentine(schedule.segment_head_count(self.buffers) * per_head):
            number = tl.where(is_narrow, tile // narrow, tile // wide)
            across = tl.where(is_narrow, tile % narrow, tile % wide * schedule.state_warpgroups + warpgroup)
            number += self.first_row * schedule.heads
            yield SegmentHead(schedule, self.buffers, number), across * WARPGROUP_COLUMNS

    def item_count(self) -> tl.Value:
        count = tl.Variable(0)
        for work, _ in self.own_tiles():
            count += work.chunks
        return count

    def values_of(self, item: tl.Value, warpgroup: tl.Operand) -> tl.Matrix:
        return self.v[item * self.schedule.state_warpgroups + warpgroup]

    def load_values(self, item: tl.Value, work: SegmentHead, tokens: tl.Span, first_value: tl.Value) -> None:
        with self.values.produce(item) as stage:
            for warpgroup in range(self.schedule.state_warpgroups):
                values = tl.Span(first_value + warpgroup * WARPGROUP_COLUMNS, WARPGROUP_COLUMNS)
                stage.copy(work.head.rows("v", tokens, values), self.values_of(item, warpgroup))

    def wait_for_keys(self, item: tl.Value, warpgroup: tl.Operand = 0) -> Chunk:
        self.keys.wait(item)
        return chunk_in(self.op, self.matrices_of(item) | {"v": self.values_of(item, warpgroup)})

    def matrices_of(self, item: tl.Value) -> dict[str, tl.Matrix]:
        smem = {name: ring[item] for name, ring in (self.keys.rings | self.intra.rings).items()}
        if "readers" in smem:
            names = ("decayed_k", "decayed_q") if "chunk_decay" in smem else ("k", "q")
            smem |= parts_of(smem["readers"], *names) | parts_of(smem["squares"], "inverse", "scores")
        return smem

    def wait_for_query_norms(self, item: tl.Value) -> None:
        """Unless they come with the other gates."""

    def idle(self) -> None:
        for item in tl.loop(0, self.item_count()):
            for pipeline in self.pipelines:
                pipeline.wait(item)
                pipeline.release(item)

    def send_output(self, work: SegmentHead, values: tl.Span, staging: tl.Matrix, finished: tl.Value) -> None:
        """Of the last of so many chunks. Its fence and barrier hide behind the next one's first MMAs."""
        if "o" in self.buffers:
            with tl.when(finished > 0):
                tl.copy(staging, work.head.rows("o", work.tokens(finished - 1), values))

    def advance_states(self, warpgroup: tl.Value) -> None:
        item, staging = tl.Variable(0), tl.smem("output", self.v.shape, self.v.dtype)
        if self.schedule.state_warpgroups > 1:
            with tl.when(self.is_narrow() & (warpgroup > 0)):
                self.idle()
        for work, first_value in self.own_tiles(warpgroup):
            values = tl.Span(first_value, WARPGROUP_COLUMNS)
            state, check = work.load_state(values), FiniteCheck(values, self.v.dtype)
            decay, send_output = SegmentDecay(work), partial(self.send_output, work, values, staging)
            for index in tl.loop(0, work.chunks):
                chunk = self.wait_for_keys(item, warpgroup)
                readout = chunk.read_state(state, partial(send_output, index), self.widest_rounded)
                for pipeline in self.released_early:
                    pipeline.release(item)
                self.values.wait(item)
                if self.op.l2norm:
                    self.intra.wait(item)
                residual = chunk.residual(readout)
                if not self.op.l2norm:
                    self.intra.wait(item)
                output, next_state = chunk.advance(readout, residual)
                decay.watch(chunk)
                if output is not None:
                    self.wait_for_query_norms(item)
                    staging.T.store(chunk.scaled(check.watch(*tl.mma_wait(output, pending=1))))
                state.set(*tl.mma_wait(next_state))
                for pipeline in self.pipelines[len(self.released_early) :]:
                    pipeline.release(item)
                work.store_checkpoint(state, index, values)
                item += 1
            send_output(work.chunks)
            decay.store(values)
            has_passed = check.has_passed(state)
            with tl.when(has_passed):
                work.store_state(state, values)
            with tl.when(~has_passed):
                for first in tl.loop(0, values.size, REDONE_TOGETHER):
                    some = tl.Span(first_value + first, REDONE_TOGETHER)
                    work.store_state(work.redo_by_tokens(some), some)


class _FusedBlock(Block):
    def __init__(self, schedule: HopperLinearAttention, buffers: Buffers) -> None:
        self.intra_warpgroups = schedule.intra_warpgroups
        size, dtype, stages = schedule.chunk, buffers["k"].dtype, self.intra_warpgroups + 2
        vectors, squares = schedule.loaded, dict.fromkeys(("scores", "inverse"), ((size, size), dtype))
        if size == STACKED_CHUNK:
            vectors = {"readers": ((2 * size, schedule.key_width), dtype)}
            squares, stages = {"squares": ((2 * size, size), dtype)}, stages + 2
        keys = Pipeline("keys", stages, vectors | {"gates": ((GATE_ROWS, WGMMA_ROWS), f32)})
        intra = Pipeline("intra", 2 * self.intra_warpgroups, squares, round_robin=True)
        super().__init__(schedule, buffers, keys, intra, stages)
        self.has_query_norms = tl.Channel("query norms", stages)
        self.norms_queries = self.op.l2norm and "q" in buffers

    def produce(self) -> None:
        item = tl.Variable(0)
        for work, first_value in self.own_tiles():
            head, keys = work.head, work.keys
            # Gates are read a chunk ahead, so that nothing waits for them.
            first = work.tokens(tl.as_value(0))
            raw_gate, raw_beta = tl.Variable(head.raw_gate(first, keys)), tl.Variable(head.raw_beta(first))
            for index in tl.loop(0, work.chunks):
                tokens = work.tokens(index)
                log_decay, beta = head.log_decay(raw_gate, tokens, keys), head.beta(raw_beta, tokens)
                raw_gate.set(head.raw_gate(work.tokens(index + 1), keys))
                raw_beta.set(head.raw_beta(work.tokens(index + 1)))
                if not self.op.delta:
                    head.prefetch_gate(work.tokens(index + PREFETCHED_CHUNKS))
                with self.keys.produce(item) as stage:
                    for name in self.schedule.loaded:
                        stage.copy(head.rows(name, tokens, keys), self.matrices_of(item)[name])
                    Gates(stage["gates"]).fill(log_decay, beta)
                self.load_values(item, work, tokens, first_value)
                self.find_query_norms(item - 1)
                item += 1
        self.find_query_norms(item - 1)

    def find_query_norms(self, item: tl.Value) -> None:
        """The producer does this in its spare time, for the chunk that it asked for before."""
        if self.norms_queries:
            with tl.when(item >= 0):
                self.wait_for_keys(item).find_query_norms()
                self.has_query_norms.commit(item)

    def prepare_chunks(self, warpgroup: tl.Value) -> None:
        for item in tl.loop(warpgroup, self.item_count(), self.intra_warpgroups):
            with self.intra.produce(item):
                self.wait_for_keys(item).prepare()

    def wait_for_query_norms(self, item: tl.Value) -> None:
        if self.norms_queries:
            self.has_query_norms.wait(item)


class _PreparedBlock(Block):
    def __init__(self, schedule: HopperPreparedChunks, buffers: Buffers) -> None:
        loaded = schedule.loaded
        first = {"decayed_k", "decayed_q"} if "chunk_decay" in loaded else {"k", "q", "gates"}
        keys = Pipeline("keys", schedule.key_stages, {name: loaded[name] for name in loaded if name in first})
        rest = {name: loaded[name] for name in loaded if name not in first}
        super().__init__(
            schedule, buffers, keys, Pipeline("intra", schedule.intra_stages, rest), schedule.intra_stages
        )

    def produce(self) -> None:
        item = tl.Variable(0)
        for work, first_value in self.own_tiles():
            for index in tl.loop(0, work.chunks):
                tokens = work.tokens(index)
                self._load(self.keys, item, work, tokens)
                self._load(self.intra, item, work, tokens)
                self.load_values(item, work, tokens, first_value)
                item += 1

    def _load(self, pipeline: Pipeline, item: tl.Value, work: SegmentHead, tokens: tl.Span) -> None:
        with pipeline.produce(item) as stage:
            for name in pipeline.rings:
                stage.copy(work.window(name, tokens), name)
