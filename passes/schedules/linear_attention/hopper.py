"""Chunked linear attention on Hopper.

One role loads. One relates each chunk's tokens to each other, which needs no state and so runs
ahead. The others each keep 64 value channels of the state in registers from start to end.
"""

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import f32
from tilegate.passes.schedules.linear_attention.chunk import Chunk, Gates
from tilegate.passes.schedules.linear_attention.common import AttentionBuffers, AttentionSchedule
from tilegate.passes.schedules.schedule import why_not_hopper

CHUNK = ROLE_COLUMNS = 64
KEY_WIDTHS = (64, 128)
# Slots of each ring. Whatever the role that runs ahead reads needs one more.
GATE_SLOTS, KEY_SLOTS, VALUE_SLOTS, RELATION_SLOTS = 4, 3, 2, 2


class HopperLinearAttention(AttentionSchedule):
    name = "hopper"

    def why_it_cannot_run(self) -> str | None:
        k, v = self.types["k"], self.types["v"]
        if reason := why_not_hopper(self.target, k.dtype.bits):
            return reason
        if k.extent(2) not in KEY_WIDTHS or v.extent(2) % ROLE_COLUMNS:
            return f"it needs dk 64 or 128 and dv a multiple of 64, not {k.extent(2)} and {v.extent(2)}"
        return None

    def tiling(self) -> dict[str, int]:
        is_even = self.types["v"].extent(2) % (2 * ROLE_COLUMNS) == 0
        return {"chunk": CHUNK, "columns": ROLE_COLUMNS * (2 if is_even else 1)}

    def program(self, **arguments: tl.Buffer) -> None:
        buffers = AttentionBuffers(**arguments)
        dtype, keys = buffers.q.dtype, tl.Span(0, buffers.k.extent(2))
        strand, values = self.own_work(buffers)

        q, k = (tl.Ring(name, KEY_SLOTS, (CHUNK, keys.size), dtype) for name in "qk")
        v = tl.Ring("v", VALUE_SLOTS, (CHUNK, self.columns), dtype)
        gates = tl.Ring("gates", GATE_SLOTS, (Gates.ROWS, CHUNK), f32)
        attention, solver = (
            tl.Ring(n, RELATION_SLOTS, (CHUNK, CHUNK), dtype) for n in ("attention", "solver")
        )
        has_q, has_k, has_v = (
            tl.Channel("q", KEY_SLOTS),
            tl.Channel("k", KEY_SLOTS),
            tl.Channel("v", VALUE_SLOTS),
        )
        has_gates, has_relations = tl.Channel("gates", GATE_SLOTS), tl.Channel("relations", RELATION_SLOTS)

        def arrived(n: tl.Value, part: slice = slice(None)) -> Chunk:
            for channel in (has_k, has_q, has_gates):
                channel.wait(n)
            return Chunk(self.op, q[n], k[n], v[n][:, part], Gates(gates[n]), attention[n], solver[n])

        with tl.role("load", warps=4):
            for n in tl.loop(0, strand.chunks):
                with has_gates.filling(n):
                    strand.fill_gates(Gates(gates[n]), n)
                for channel, buffer, ring in ((has_k, buffers.k, k), (has_q, buffers.q, q)):
                    with channel.filling(n):
                        channel.copy(n, strand.rows(buffer, n, keys), ring[n])
                # Values are needed a chunk later, and waiting for their slot must not hold up the keys.
                with tl.when(n > 0), has_v.filling(n - 1):
                    has_v.copy(n - 1, strand.rows(buffers.v, n - 1, values), v[n - 1])
            last = strand.chunks - 1
            with tl.when(last >= 0), has_v.filling(last):
                has_v.copy(last, strand.rows(buffers.v, last, values), v[last])

        with tl.role("relate", warps=4):
            strand.zero_unowned_output(values)
            for n in tl.loop(0, strand.chunks):
                with has_relations.filling(n):
                    arrived(n).relate_tokens()
                for channel in (has_q, has_k, has_gates):
                    channel.release(n)

        for first in range(0, self.columns, ROLE_COLUMNS):
            with tl.role(f"state {first // ROLE_COLUMNS}", warps=4):
                own_values = tl.Span(values.start + first, ROLE_COLUMNS)
                staging = tl.shared("output", (CHUNK, ROLE_COLUMNS), dtype)
                state = strand.load_state(keys, own_values)
                for n in tl.loop(0, strand.chunks, carrying=[state]):
                    chunk = arrived(n, slice(first, first + ROLE_COLUMNS))
                    found = chunk.read_state(state)
                    has_q.release(n)
                    has_v.wait(n)
                    answer, surprise = chunk.compare(found)
                    has_v.release(n)
                    has_relations.wait(n)
                    output, next_state = chunk.advance(state, answer, surprise)
                    (output,) = tl.finish(output, pending=1)
                    staging.T.store(output * self.op.scale)
                    tl.copy(staging, strand.rows(buffers.o, n, own_values))
                    state.set(*tl.finish(next_state))
                    for channel in (has_k, has_gates, has_relations):
                        channel.release(n)
                strand.store_state(state, keys, own_values)
