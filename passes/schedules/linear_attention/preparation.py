"""The work of chunks that needs no state, as a launch of its own: a work tile is one chunk of one head."""

from collections.abc import Mapping
from functools import partial

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.linear_attention import GATE_ROWS, PrepareChunks
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.channel_gates import Panel, Spans, squares_from
from tilegate.passes.schedules.linear_attention.chunk import Gates, parts_of, prepared_chunk, squares_of
from tilegate.passes.schedules.linear_attention.inputs import Head
from tilegate.passes.schedules.linear_attention.table import Segments
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers, Schedule, register_schedules
from tilegate.passes.schedules.sequences import Sequences
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rules, halving, one_of


class PortablePreparation(Schedule[PrepareChunks]):
    may_not_fit = True
    panel: int
    """Key channels that are decayed at a time."""

    @property
    def chunk(self) -> int:
        return self.types["gates"].extent(3)

    @property
    def key_width(self) -> int:
        return int(self.op.options["key_width"])

    def rules(self) -> Rules:
        if "chunk_decay" not in self.types:
            return {}
        panels = [panel for panel in halving(128, MMA_STEP) if self.key_width % panel == 0][:2]
        rules: Rules = {"panel": one_of(panels, "equal panels make up the keys")}
        if not self.target.warpgroup_warps:
            return rules
        because = "blocks fill each other's waits, as far as their registers and shared memory go"
        return {**rules, "per_sm": one_of([4, 3, 2], because)}

    def blocks(self) -> Size:
        tiles = self.types["gates"].shape[0] * self.types["gates"].extent(1)
        return persistent_blocks(tiles, per_sm=self.per_sm) if self.per_sm else tiles

    def program(self, **buffers: tl.Buffer) -> None:
        heads, prepare = buffers["gates"].extent(1), self._with_token_gates
        if "chunk_decay" in buffers:
            prepare = partial(self._with_channel_gates, Spans(self.chunk, self.types["scores"].dtype))
        tiles = buffers["gates"].size(0) * heads
        segments = Segments(buffers) if "segments" in buffers else None
        for number, _ in round_robin(tl.where(segments.count() > 0, tiles, 0) if segments else tiles):
            sequence, start, stop = self._find_chunk(buffers, number // heads)
            if segments:  # `HopperKda` may take the rest of a sequence
                row = buffers["first_rows"].read(segments.if_planned(sequence))
                row = tl.where(segments.is_planned, row, sequence)
                stop = tl.where(row < segments.count(), tl.minimum(stop, segments.row(row)[-1]), 0)
            with tl.when(start < stop):
                head, tokens = Head(self.op, buffers, number % heads, heads), tl.Span(start, self.chunk, stop)
                for name, matrix in prepare(head, sequence, tokens).items():
                    if name in buffers:
                        tl.copy(matrix, head.prepared(name, sequence, tokens))

    def _find_chunk(self, buffers: Buffers, number: tl.Value) -> tuple[tl.Value, tl.Value, tl.Value]:
        """Its sequence, its first token and the sequence's end. A number without a chunk starts past that."""
        size, tokens = self.chunk, buffers["k"].size(0)
        if "cu_seqlens" in buffers:
            packed = Sequences(buffers["cu_seqlens"], tokens)
            sequence = packed.last_where(lambda other: packed.offset(other) // size + other <= number)
            first, length = packed.bounds(sequence)
            return sequence, first + (number - sequence - first // size) * size, first + length
        each = tokens // tl.unsigned(tl.maximum(buffers["gates"].size(0) - tokens // size, 1))
        chunks = tl.maximum(ceil_div(each, size), 1)
        first = number // chunks * each
        return number // chunks, first + number % chunks * size, tl.minimum(first + each, tokens)

    def _with_token_gates(self, head: Head, sequence: tl.Value, tokens: tl.Span) -> Mapping[str, tl.Matrix]:
        keys, dtype = tl.Span(0, self.key_width), self.types["scores"].dtype
        vectors = {name: tl.staged(name, head.rows(name, tokens, keys), dtype) for name in "qk"}
        smem = prepared_chunk(head, vectors | {"gates": _blank_gates(tokens.size).matrix}, tokens, keys).smem
        return {name: matrix for name, matrix in smem.items() if name not in vectors}

    def _with_channel_gates(
        self, spans: Spans, head: Head, sequence: tl.Value, tokens: tl.Span
    ) -> Mapping[str, tl.Matrix]:
        op, size, dtype = self.op, self.chunk, self.types["scores"].dtype
        names, is_one_panel = "kq" if op.delta else "q", self.panel == self.key_width
        beta = head.beta(head.raw_beta(tokens), tokens)
        products = tl.Variable(tl.zeros((len(names) * size, size)))
        squares = {name: tl.Variable(tl.zeros((size, MMA_STEP))) for name in "kq" if op.l2norm}
        for first in [0] if is_one_panel else tl.loop(0, self.key_width, self.panel):
            keys = tl.Span(first, self.panel)
            window = partial(head.prepared, sequence=sequence, tokens=tokens, keys=keys)
            vectors = {name: tl.staged(name, head.rows(name, tokens, keys), dtype) for name in "kq"}
            left, right = (
                tl.smem("decayed", (rows, self.panel), dtype) for rows in (len(names) * size, size)
            )
            panel = Panel(head.log_decay(_raw_gate(head, tokens, keys, right), tokens, keys), spans, dtype)
            window("chunk_decay").store(panel.chunk_decay)
            for name, total in squares.items():
                total.set(total + squares_of(vectors[name]))
            matrices = [vectors[name] for name in names], vectors["k"], left, right
            found = panel.products(*matrices)
            products.set(found if is_one_panel else products + found)
            panel.decay(*matrices)
            decayed = parts_of(left, *(f"decayed_{name}" for name in names))
            for name, matrix in {**decayed, "keys_to_end": right}.items():
                tl.copy(matrix, window(name))

        gates = _blank_gates(size)
        gates.fill_undecayed(op, beta, squares)
        stack = tl.smem("squares", products.shape, dtype)
        stack.store(squares_from(op, products, gates, dtype))
        return {"gates": gates.matrix} | parts_of(stack, *["inverse"] * op.delta, "scores")


def _blank_gates(size: int) -> Gates:
    """All their rows are copied out, also those that no option uses."""
    gates = Gates(tl.smem("gates", (GATE_ROWS, size), f32))
    gates.matrix.store(1.0)
    return gates


def _raw_gate(head: Head, tokens: tl.Span, keys: tl.Span, staging: tl.Matrix) -> tl.Value:
    """Narrow gates are staged, or each load would be waited for and widened before the next began."""
    if staging.dtype == f32 or head.buffers["log_gate"].dtype != staging.dtype:
        return head.raw_gate(tokens, keys)
    tl.copy(head.rows("log_gate", tokens, keys), staging)
    return staging.load()


register_schedules(PrepareChunks, PortablePreparation)
