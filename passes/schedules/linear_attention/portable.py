"""Chunked linear attention for every target and shape."""

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import f32
from tilegate.dialect.sizes import round_up
from tilegate.passes.schedules.linear_attention.chunk import Chunk, Gates
from tilegate.passes.schedules.linear_attention.common import AttentionBuffers, AttentionSchedule
from tilegate.passes.schedules.schedule import MMA_STEP, power_of_two_above

STATE_BYTES = 32 * 1024
"""Of a block's registers, at 16-bit operands; wider ones need the room themselves."""


class PortableLinearAttention(AttentionSchedule):
    @property
    def key_width(self) -> int:
        return round_up(self.types["k"].extent(2), MMA_STEP)

    def tiling(self) -> dict[str, int]:
        v = self.types["v"]
        if not self.target.is_gpu:
            return {"chunk": 32, "columns": min(128, round_up(v.extent(2), MMA_STEP))}
        element_bytes = v.dtype.bytes

        def largest(is_small_enough: list[tuple[int, bool]]) -> int:
            return next((size for size, fits in is_small_enough if fits), MMA_STEP)

        columns = largest([(c, 2 * c * self.key_width * element_bytes <= STATE_BYTES) for c in (64, 32)])
        columns = max(MMA_STEP, min(columns, power_of_two_above(v.extent(2))))

        def shared_bytes(chunk: int) -> int:
            inputs, relations = chunk * (2 * self.key_width + columns), 5 * chunk * chunk
            # With fewer rows than warps can share, the state changes hands on its way into a product.
            exchange = columns * self.key_width * (columns < self.warps * MMA_STEP)
            return (inputs + relations + exchange) * element_bytes

        chunks = (64, 32) if element_bytes == 2 else (32,)
        chunk = largest([(c, shared_bytes(c) <= self.target.shared_bytes) for c in chunks])
        return {"chunk": chunk, "columns": columns}

    def program(self, **arguments: tl.Buffer) -> None:
        buffers = AttentionBuffers(**arguments)
        dtype = self.target.operand_dtype(buffers.q.dtype)
        strand, values = self.own_work(buffers)
        keys = tl.Span(0, self.key_width)
        strand.zero_unowned_output(values)

        state = strand.load_state(keys, values)
        for number in tl.loop(0, strand.chunks, carrying=[state]):
            chunk = Chunk(
                self.op,
                q=tl.staged("q", strand.rows(buffers.q, number, keys), dtype),
                k=tl.staged("k", strand.rows(buffers.k, number, keys), dtype),
                v=tl.staged("v", strand.rows(buffers.v, number, values), dtype),
                gates=Gates(tl.shared("gates", (Gates.ROWS, self.chunk), f32)),
                attention=tl.shared("attention", (self.chunk, self.chunk), dtype),
                solver=tl.shared("solver", (self.chunk, self.chunk), dtype),
            )
            strand.fill_gates(chunk.gates, number)
            chunk.relate_tokens()
            answer, surprise = chunk.compare(chunk.read_state(state))
            output, next_state = tl.finish(*chunk.advance(state, answer, surprise))
            strand.rows(buffers.o, number, values).store(output.T * self.op.scale)
            state.set(next_state)
        strand.store_state(state, keys, values)
