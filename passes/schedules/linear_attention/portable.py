"""Chunked linear attention for every target and shape: a block for each work tile."""

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.sizes import Size, round_up
from tilegate.dialect.kernels.linear_attention import has_channel_gates
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.chunk import Chunk, chunk_in, prepared_chunk
from tilegate.passes.schedules.linear_attention.common import (
    ChunkedSchedule,
    FiniteCheck,
    SegmentDecay,
    SegmentHead,
)
from tilegate.passes.schedules.schedule import MMA_STEP
from tilegate.passes.schedules.tiling import Rule, Rules, halving, power_of_two_above

STATE_BYTES = 32 * 1024
"""Of a block's registers, at 16-bit operands; wider ones need the smem themselves."""


class PortableLinearAttention(ChunkedSchedule):
    may_not_fit = True

    @property
    def key_width(self) -> int:  # type: ignore[override]
        return round_up(self.types.get("chunk_decay", self.types["k"]).extent(2), MMA_STEP)

    def why_it_cannot_run(self) -> str | None:
        is_raw = has_channel_gates(self.types) and not self.is_prepared
        return "it needs a launch that prepares chunks with a gate for each channel" if is_raw else None

    def rules(self) -> Rules:
        return {"columns": self._columns, "chunk": self._chunk}

    def _columns(self) -> Rule:
        if not self.target.is_gpu:
            widest = min(128, round_up(self.state_columns, MMA_STEP))
            return Rule(
                halving(widest, max(MMA_STEP, widest // 2)), "a block's state stays in a core's cache"
            )
        held = STATE_BYTES // (2 * self.key_width * self.types["v"].dtype.bytes)
        widest = min(64, held, power_of_two_above(self.state_columns))
        legal = [columns for columns in (64, 32) if columns <= widest]
        return Rule([*legal, MMA_STEP], "a block holds its state in registers, in steps of 16 value channels")

    def _chunk(self, **_: int) -> Rule:
        if self.is_prepared:
            return Rule([self.types["gates"].extent(3)], "the chunks were prepared at that size")
        has_room = self.target.is_gpu and self.types["v"].dtype.bits == 16
        return Rule(halving(64 if has_room else 32, MMA_STEP), "a block holds a chunk's scores in registers")

    def blocks(self) -> Size:
        return sizes.maximum(self.most_tiles, 1)

    def program(self, **buffers: tl.Buffer) -> None:
        self.zero_unowned_output(buffers)
        number, value_tile = tl.block_id() // self.value_tiles, tl.block_id() % self.value_tiles
        with tl.when(number < self.segment_head_count(buffers)):
            work, values = (
                SegmentHead(self, buffers, number),
                tl.Span(value_tile * self.columns, self.columns),
            )
            state, decay = work.load_state(values), SegmentDecay(work)
            check = FiniteCheck(values, self.operand_dtype)
            for index in tl.loop(0, work.chunks):
                tokens = work.tokens(index)
                chunk = self._load(work, tokens, values)
                readout = chunk.read_state(state)
                decay.watch(chunk)
                output, next_state = chunk.advance(readout, chunk.residual(readout))
                if output is not None:
                    output = check.watch(*tl.mma_wait(output, pending=1))
                    work.head.rows("o", tokens, values).store(chunk.scaled(output).T)
                state.set(*tl.mma_wait(next_state))
                work.store_checkpoint(state, index, values)
            decay.store(values)
            with tl.when(~check.has_passed(state)):
                # Its bounds are read again, as keeping them through the main loop would spill.
                state.set(SegmentHead(self, buffers, number).redo_by_tokens(values))
            work.store_state(state, values)

    def _load(self, work: SegmentHead, tokens: tl.Span, values: tl.Span) -> Chunk:
        head, keys, dtype = work.head, work.keys, self.operand_dtype
        smem = {
            name: tl.staged(name, work.window(name, tokens), kind) for name, (_, kind) in self.loaded.items()
        }
        smem["v"] = tl.staged("v", head.rows("v", tokens, values), dtype)
        return chunk_in(self.op, smem) if self.is_prepared else prepared_chunk(head, smem, tokens, keys)
