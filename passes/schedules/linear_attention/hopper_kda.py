"""KDA on Hopper in one launch, for batches that keep every SM busy.

Decaying a chunk's keys and queries takes longer than all the rest, so two warpgroups of "intra" take
the chunks in turn. That leaves no registers for a producer, and each loads its own.
"""

from functools import partial

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.kernels.linear_attention import (
    GATE_ROWS,
    STACKED_CHUNK,
    why_not_fused_kda,
)
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.channel_gates import Panel, Spans, squares_from
from tilegate.passes.schedules.linear_attention.chunk import ROUNDED_PANEL, Gates, squares_of
from tilegate.passes.schedules.linear_attention.common import SegmentHead
from tilegate.passes.schedules.linear_attention.hopper import Block, HopperChunks
from tilegate.passes.schedules.linear_attention.table import PlannedSegments
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.tiling import Rule

INTRA_WARPGROUPS, INTRA_REGISTERS = 2, 112
STAGES = INTRA_WARPGROUPS + 1


class HopperKda(HopperChunks):
    name = "hopper_kda"

    def why_not_these_heads(self) -> str | None:
        return why_not_fused_kda(self.types)

    def chunks(self) -> Rule:
        return Rule([STACKED_CHUNK], "a chunk's keys and queries are the rows of one wgmma")

    def segments(self, buffers: Buffers) -> PlannedSegments:
        return PlannedSegments(buffers)

    def program(self, **buffers: tl.Buffer) -> None:
        block = _KdaBlock(self, buffers)
        with tl.role("intra", warps=4, registers=INTRA_REGISTERS, warpgroups=INTRA_WARPGROUPS) as warpgroup:
            block.prepare_chunks(warpgroup)
        with tl.role("state", warps=4, warpgroups=self.state_warpgroups) as warpgroup:
            block.advance_states(warpgroup)


class _KdaBlock(Block):
    """The launch for prepared chunks, which comes before, has zeroed the tokens outside every sequence."""

    widest_rounded = ROUNDED_PANEL
    """The states have time to spare, and "intra" needs their registers."""

    def __init__(self, schedule: HopperKda, buffers: Buffers) -> None:
        size, width, dtype = schedule.chunk, schedule.key_width, buffers["k"].dtype
        pipeline, vectors = partial(Pipeline, round_robin=True), ((size, width), dtype)
        keys = pipeline("keys", STAGES, {"readers": ((2 * size, width), dtype)})
        rest = {"keys_to_end": vectors, "squares": ((2 * size, size), dtype)}
        rest |= {"gates": ((GATE_ROWS, size), f32), "chunk_decay": ((1, width), f32)}
        super().__init__(schedule, buffers, keys, pipeline("intra", STAGES, rest), STAGES, round_robin=True)
        raw_gates = {"log_gate": ((size, width), buffers["log_gate"].dtype)}
        self.raw_gates = pipeline("raw gates", INTRA_WARPGROUPS, raw_gates)
        self.vectors = pipeline("vectors", INTRA_WARPGROUPS, dict.fromkeys("kq", vectors))

    @property
    def first_row(self) -> tl.Value:
        return tl.unsigned(self.buffers["segment_count"].read(1))

    def prepare_chunks(self, warpgroup: tl.Value) -> None:
        """`first` is the item of a work tile's first chunk."""
        first, spans = tl.Variable(0), Spans(self.schedule.chunk, self.v.dtype)
        for work, first_value in self.own_tiles():
            own = tl.unsigned(first + warpgroup) % INTRA_WARPGROUPS
            for pipeline in (self.raw_gates, self.vectors):
                self._load(pipeline, work, first, own)
            for index in tl.loop(own, work.chunks, INTRA_WARPGROUPS):
                self._prepare(work, first, index, first_value, spans)
            first += work.chunks

    def _prepare(
        self, work: SegmentHead, first: tl.Value, index: tl.Value, first_value: tl.Value, spans: Spans
    ) -> None:
        op, head, dtype, item, tokens = self.op, work.head, self.v.dtype, first + index, work.tokens(index)
        beta = head.beta(head.raw_beta(tokens), tokens)
        with self.raw_gates.consume(item) as raw:
            panel = Panel(head.log_decay(raw["log_gate"].load(), tokens, work.keys), spans, dtype)
        self._load(self.raw_gates, work, first, index + INTRA_WARPGROUPS)
        with self.intra.produce(item) as stage:
            self.load_values(item, work, tokens, first_value)
            stage["chunk_decay"].store(panel.chunk_decay)
            gates = Gates(stage["gates"])
            with self.keys.produce(item) as keys, self.vectors.consume(item) as raw:
                gates.fill_undecayed(op, beta, {name: squares_of(raw[name]) for name in "kq" if op.l2norm})
                matrices = [raw["k"], raw["q"]], raw["k"], keys["readers"], stage["keys_to_end"]
                products = panel.products(*matrices)
                panel.decay(*matrices)
            self._load(self.vectors, work, first, index + INTRA_WARPGROUPS)
            stage["squares"].store(squares_from(op, products, gates, dtype))

    def _load(self, pipeline: Pipeline, work: SegmentHead, first: tl.Value, index: tl.Value) -> None:
        with tl.when(index < work.chunks), pipeline.produce(first + index) as stage:
            for name in pipeline.rings:
                stage.copy(work.window(name, work.tokens(index)), name)
