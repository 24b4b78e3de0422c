"""The work of chunks that needs no state, as a launch of its own: a block for each chunk and head."""

from collections.abc import Mapping
from functools import partial

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.linear_attention import GATE_ROWS, PrepareChunks
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.channel_gates import Panel
from tilegate.passes.schedules.linear_attention.chunk import Gates, diagonal_of, fine_dtype, prepared_chunk
from tilegate.passes.schedules.linear_attention.inputs import Head, inverse_length
from tilegate.passes.schedules.linear_attention.triangular import invert_identity_minus
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers, Schedule, register_schedules
from tilegate.passes.schedules.sequences import Sequences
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
        if not self.target.warpgroup_warps or self.chunk < WGMMA_ROWS:
            return rules
        because = "blocks fill each other's waits, as far as their registers and shared memory go"
        return {**rules, "per_sm": one_of([3, 2], because)}

    def blocks(self) -> Size:
        return self.types["gates"].shape[0] * self.types["gates"].extent(1)

    def program(self, **buffers: tl.Buffer) -> None:
        heads = buffers["gates"].extent(1)
        sequence, start, stop = self._find_chunk(buffers, tl.block_id() // heads)
        with tl.when(start < stop):
            head, tokens = (
                Head(self.op, buffers, tl.block_id() % heads, heads),
                tl.Span(start, self.chunk, stop),
            )
            prepare = self._with_channel_gates if "chunk_decay" in buffers else self._with_token_gates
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
        smem = prepared_chunk(head, vectors, tokens, keys).smem
        return {name: matrix for name, matrix in smem.items() if name not in vectors}

    def _with_channel_gates(self, head: Head, sequence: tl.Value, tokens: tl.Span) -> Mapping[str, tl.Matrix]:
        op, size, dtype = self.op, self.chunk, self.types["scores"].dtype
        beta, panel = head.beta(head.raw_beta(tokens), tokens), Panel(size, self.panel, dtype)
        vectors = {"q": panel.q, "k": panel.k}
        products = tl.Variable(tl.zeros((size, size)))
        squares = {name: tl.Variable(tl.zeros((size, 1))) for name in vectors if op.l2norm}
        is_one_panel = self.panel == self.key_width
        for first in [0] if is_one_panel else tl.loop(0, self.key_width, self.panel):
            keys = tl.Span(first, self.panel)
            window = partial(head.prepared, sequence=sequence, tokens=tokens, keys=keys)
            for name, matrix in vectors.items():
                tl.copy(head.rows(name, tokens, keys), matrix)
            panel.log_gate.store(head.log_decay(_raw_gate(head, tokens, keys, panel.scratch), tokens, keys))
            row, token = panel.grid()
            panel.write_decayed(token > row, (panel.k, window("keys_to_end")))
            readers = [(vectors[name], window(f"decayed_{name}")) for name in ("qk" if op.delta else "q")]
            panel.write_decayed(token <= row, *readers)
            for name, total in squares.items():
                total.set(
                    total + tl.reduce("sum", diagonal_of(tl.mma(vectors[name], vectors[name].T)), tl.COLUMNS)
                )
            chunk_decay, joint_levels = panel.survey()
            window("chunk_decay").store(chunk_decay)
            found = panel.products(joint_levels, with_keys=op.delta)
            products.set(found if is_one_panel else products + found)

        gates = Gates(tl.smem("gates", (GATE_ROWS, size), f32))
        gates.matrix.store(1.0)
        gates.beta.T.store(beta)
        gates.decay_to_end.T.store(beta)
        if op.l2norm:
            gates.output_scale.T.store(inverse_length(squares["q"]) * op.scale)
            gates.scale_by_key_norms(inverse_length(squares["k"]))
        writes = gates.by_key_norms(gates.beta) if op.l2norm else gates.beta
        smem = {"gates": gates.matrix, "scores": tl.smem("scores", (size, size), dtype)}
        query_row, key_row = panel.grid()[::-1]
        smem["scores"].T.store(tl.where(key_row <= query_row, products * writes.T.load(), 0.0))
        if op.delta:
            norms = gates.by_key_norms(gates.decay_from_start).T.load() if op.l2norm else 1
            smem["inverse"] = tl.smem("inverse", (size, size), dtype)
            smem["inverse"].store(invert_identity_minus(-products * writes.load() * norms, fine_dtype(dtype)))
        return smem


def _raw_gate(head: Head, tokens: tl.Span, keys: tl.Span, staging: tl.Matrix) -> tl.Value:
    """Narrow gates are staged, or each load would be waited for and widened before the next began."""
    if staging.dtype == f32 or head.buffers["log_gate"].dtype != staging.dtype:
        return head.raw_gate(tokens, keys)
    tl.copy(head.rows("log_gate", tokens, keys), staging)
    return staging.load()


register_schedules(PrepareChunks, PortablePreparation)
