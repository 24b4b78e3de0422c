"""Decoding: the recurrence itself, for a token or a few. Its time is that of moving the states."""

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.linear_attention import LinearAttentionStepKernel
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.inputs import Head, State
from tilegate.passes.schedules.linear_attention.recurrence import advance_token
from tilegate.passes.schedules.schedule import Schedule, register_schedules
from tilegate.passes.schedules.sequences import Sequences
from tilegate.passes.schedules.tiling import Rule, Rules, halving, one_of, power_of_two_above
from tilegate.passes.work import BATCH, Work, typical

ELEMENTS_PER_LANE = {"vk": 32, "kv": 128}
"""With the values last, a block's rows are short runs of memory, so it pays to take more of each."""
CPU_COLUMNS = 128
SM_WARPS, CROWDED_KEY = 32, 128
"""With keys of that width, an SM has the registers for so many. Others would spill."""
PREFETCHED_BYTES = 4 << 20
"""Of states, while the launch before still runs. More would hold up the loads that are due first."""


class PortableStep(Schedule[LinearAttentionStepKernel]):
    """Each warp has some value channels of one state, so no sum leaves a warp."""

    warps = 1
    columns: int

    @property
    def key_width(self) -> int:
        return power_of_two_above(self.types["k"].extent(2))

    @property
    def value_tiles(self) -> int:
        return ceil_div(self.types["o"].extent(2), self.columns)

    def rules(self) -> Rules:
        elements = ELEMENTS_PER_LANE[self.op.state_layout] * self.target.lanes
        everything = power_of_two_above(self.types["o"].extent(2))
        each = max(1, min(elements // self.key_width if self.target.is_gpu else CPU_COLUMNS, everything))
        # With the values last, further warps would take other keys, and have to share their sums.
        may_share = self.target.is_gpu and self.op.state_layout == "vk"
        warps = [count for count in (1, 2, 4) if count == 1 or (may_share and count * each <= everything)]
        because = f"each warp holds at most {each} value channels of a state"
        rules: Rules = {
            "warps": one_of(warps, "each takes value channels of its own, and a lone one waits for no other"),
            "columns": lambda warps: Rule([share * warps for share in halving(each, each // 2)], because),
        }
        if may_share and self.target.has_dependent_launch and self.key_width == CROWDED_KEY:
            because = "ptxas would otherwise take registers that leave room for fewer blocks"
            return {**rules, "per_sm": lambda warps, **_: Rule([SM_WARPS // warps], because)}
        return rules

    def blocks(self) -> Size:
        o = self.types["o"]
        sequences = self.types["slots"].shape[0] if "slots" in self.types else o.shape[0] // self.op.drafts
        return sequences * (o.extent(1) * self.value_tiles)

    def work(self) -> Work:
        o, state_bytes = self.types["o"], self.key_width * self.columns * self.types["pool"].dtype.bytes
        sequences = typical(o.shape[0] // self.op.drafts, BATCH)
        tiles = sequences * o.extent(1) * self.value_tiles
        moved = (1 + self.op.drafts) * tiles * state_bytes
        return Work(f"{sequences} sequences", tiles, moved, state_bytes, stored_bytes=0, round_trips=0)

    def program(self, **buffers: tl.Buffer) -> None:
        op, pool, heads = self.op, buffers["pool"], buffers["o"].extent(1)
        number, value_tile = tl.block_id() // self.value_tiles, tl.block_id() % self.value_tiles
        sequence, head = number // heads, Head(op, buffers, number % heads, heads)
        keys, values = tl.Span(0, self.key_width), tl.Span(value_tile * self.columns, self.columns)
        slots = buffers.get("slots")
        if self.target.has_dependent_launch:
            with tl.when(tl.block_id() < PREFETCHED_BYTES // (keys.size * values.size * pool.dtype.bytes)):
                likely = tl.as_index(slots.peeked.read(sequence)) if slots else sequence
                tl.prefetch(State(pool, likely, head.number, op.state_layout).window(keys, values))
        slot = tl.as_index(slots.read(sequence)) if slots else sequence
        is_live = (slot >= 0) & (slot < pool.size(0))
        start = sequence * op.drafts
        length: tl.Operand = op.drafts
        if "cu_seqlens" in buffers:
            packed = Sequences(buffers["cu_seqlens"], buffers["o"].size(0))
            start, length = packed.bounds(sequence)
            is_unowned = (sequence < packed.offset(0)) | (sequence >= packed.offset(packed.count))

        # The loop carries the state as it is stored, so that its layout is the one that loads fastest.
        def as_stored(tile: tl.Value) -> tl.Value:
            return tile.T if op.state_layout == "kv" else tile

        stored = tl.Variable(as_stored(State(pool, slot, head.number, op.state_layout).load(keys, values)))
        for draft in tl.loop(0, length):
            position = start + draft
            token = tl.Span(position, 1)
            output, state = advance_token(head, as_stored(stored), token, keys, values)
            assert output is not None
            output = output if "cu_seqlens" in buffers else tl.where(is_live, output, 0.0)
            head.rows("o", token, values).store(output.T)
            if checkpoints := buffers.get("checkpoints"):
                State(checkpoints, tl.where(is_live, position, -1), head.number, op.state_layout).store(
                    state, keys, values
                )
            stored.set(as_stored(state))
        if write_slots := buffers.get("write_slots"):
            slot = tl.where(is_live, tl.as_index(write_slots.read(sequence)), -1)
        State(pool, slot, head.number, op.state_layout).store(as_stored(stored), keys, values)
        if "cu_seqlens" in buffers:
            with tl.when(is_unowned):
                head.rows("o", tl.Span(sequence, 1), values).store(tl.zeros((1, self.columns)))


register_schedules(LinearAttentionStepKernel, PortableStep)
