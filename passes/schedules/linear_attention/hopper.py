"""Chunked linear attention on Hopper: a block for each SM, which works through its tasks without a pause.

One role loads. One relates each chunk's tokens to each other, which needs no state and so runs
ahead. The others each keep 64 value channels of the state in registers from start to end.
"""

from collections.abc import Iterator

from tilegate.dialect import language as tl
from tilegate.dialect import sizes
from tilegate.dialect.dtypes import f32
from tilegate.dialect.sizes import Size, round_up
from tilegate.passes.schedules.linear_attention.chunk import Chunk, Factors
from tilegate.passes.schedules.linear_attention.common import AttentionSchedule, Buffers, Strand
from tilegate.passes.schedules.linear_attention.inputs import has_channel_gates
from tilegate.passes.schedules.schedule import why_not_hopper

CHUNK = ROLE_COLUMNS = PANEL = 64
WIDEST_KEY = 128
ROW_UNIT = 8
"""The tensor copy engine moves rows in pieces of 16 bytes."""
VALUE_SLOTS = 2
SHARED_TURN_REGISTERS = 64
"""What two state roles leave to each of two that relate."""


class HopperLinearAttention(AttentionSchedule):
    name = "hopper"
    relaters: int
    """Roles that take turns to relate a chunk's tokens."""

    @property
    def key_width(self) -> int:  # type: ignore[override]
        return round_up(self.types["k"].extent(2), PANEL)

    def why_it_cannot_run(self) -> str | None:
        dk, dv = self.types["k"].extent(2), self.types["v"].extent(2)
        if reason := why_not_hopper(self.target, self.types["k"].dtype.bits):
            return reason
        if has_channel_gates(self.op):
            return "its roles have too few registers for a gate on each channel"
        if dk > WIDEST_KEY or dk % ROW_UNIT or dv % ROW_UNIT:
            return f"it needs dk up to {WIDEST_KEY}, and dk and dv multiples of {ROW_UNIT}, not {dk} and {dv}"
        return None

    def tiling(self) -> dict[str, int]:
        columns = ROLE_COLUMNS * (2 if self.state_columns > ROLE_COLUMNS else 1)
        # Only a summary, which has no queries, leaves the registers for a second one.
        relaters = 2 if self.op.delta and "q" not in self.types else 1
        return {"chunk": CHUNK, "columns": columns, "relaters": relaters}

    def blocks(self) -> Size:
        return sizes.maximum(sizes.minimum(self.most_tasks * (self.columns // ROLE_COLUMNS), sizes.CORES), 1)

    def program(self, **buffers: tl.Buffer) -> None:
        pipeline = _Pipeline(self, buffers)
        with tl.role("load", warps=4):
            self.zero_unowned_output(buffers)
            pipeline.load()
        for turn in range(self.relaters):
            with tl.role(
                f"relate {turn}", warps=4, registers=SHARED_TURN_REGISTERS if self.relaters > 1 else None
            ):
                pipeline.relate(turn)
        for role in range(self.columns // ROLE_COLUMNS):
            with tl.role(f"state {role}", warps=4):
                pipeline.advance(role)


class _Pipeline:
    """Each role counts the chunks that have passed, over all of the block's tasks, as `item`."""

    def __init__(self, schedule: HopperLinearAttention, buffers: Buffers) -> None:
        self.schedule, self.buffers, self.op = schedule, buffers, schedule.op
        dtype, slots, relation_slots = buffers["k"].dtype, 2 * schedule.relaters + 1, 2 * schedule.relaters
        self.keys = {
            name: tl.Ring(name, slots, (CHUNK, schedule.key_width), dtype) for name in "kq" if name in buffers
        }
        self.factors = tl.Ring("factors", slots, (Factors.ROWS, CHUNK), f32)
        self.v = tl.Ring("v", VALUE_SLOTS, (CHUNK, schedule.columns), dtype)
        self.attention, self.solver = (
            tl.Ring(name, relation_slots, (CHUNK, CHUNK), dtype) for name in ("attention", "solver")
        )
        self.has_keys, self.has_values = tl.Channel("keys", slots), tl.Channel("values", VALUE_SLOTS)
        self.has_relations = tl.Channel("relations", relation_slots)

    def division(self) -> tuple[tl.Value, tl.Value, tl.Value]:
        """The number of tasks, how many of them a strand makes, and the state roles that each one needs.

        Where there are blocks to spare, a task is one role's channels, and the other role rests.
        """
        schedule, strands = self.schedule, self.schedule.strand_count(self.buffers)
        narrow_pieces = sizes.ceil_div(schedule.state_columns, ROLE_COLUMNS)
        is_narrow = strands * narrow_pieces <= tl.block_count()
        pieces = tl.where(is_narrow, narrow_pieces, schedule.pieces)
        return strands * pieces, pieces, tl.where(is_narrow, 1, schedule.columns // ROLE_COLUMNS)

    def tasks(self, item: tl.Variable, role: int = 0) -> Iterator[tuple[Strand, tl.Value]]:
        """Each strand of this block and the first value channel that a state role has of it.

        Tasks come longest first. Dealing them out back and forth evens out the blocks' sums.
        """
        (count, pieces, roles), block, blocks = self.division(), tl.block_id(), tl.block_count()
        count = tl.where(role < roles, count, 0)

        def place(lap: tl.Value) -> tl.Value:
            return tl.where(lap % 2 == 0, block, blocks - 1 - block)

        laps = count // blocks
        for lap in tl.loop(0, tl.where(place(laps) < count % blocks, laps + 1, laps), carrying=[item]):
            task = lap * blocks + place(lap)
            yield (
                Strand(self.schedule, self.buffers, task // pieces),
                (task % pieces * roles + role) * ROLE_COLUMNS,
            )

    def arrived(self, item: tl.Value, values: slice = slice(None)) -> Chunk:
        self.has_keys.wait(item)
        q = self.keys["q"][item] if "q" in self.keys else None
        k, v, factors = self.keys["k"][item], self.v[item][:, values], Factors(self.factors[item])
        return Chunk(self.op, q, k, v, factors, self.attention[item], self.solver[item])

    def load(self) -> None:
        item = tl.Variable(0)
        for strand, first_value in self.tasks(item):
            head, keys, values = strand.head, strand.keys, tl.Span(first_value, self.schedule.columns)
            for index in tl.loop(0, strand.chunks, carrying=[item]):
                tokens = strand.tokens(index)
                # Asked for first and used last, so that no copy waits for them.
                gate, beta = head.raw_gate(tokens, keys), head.raw_beta(tokens)
                with self.has_keys.filling(item):
                    for name, ring in self.keys.items():
                        self.has_keys.copy(item, head.rows(name, tokens, keys), ring[item])
                    Factors(self.factors[item]).fill(
                        head.log_decay(gate, tokens, keys), head.strength(beta, tokens)
                    )
                with self.has_values.filling(item):
                    self.has_values.copy(item, head.rows("v", tokens, values), self.v[item])
                item.set(item + 1)

    def items(self) -> Iterator[tl.Value]:
        count = tl.Variable(0)
        for strand, _ in self.tasks(count):
            count.set(count + strand.chunks)
        return tl.loop(0, count)

    def rest(self) -> None:
        for item in self.items():
            for channel in (self.has_keys, self.has_values, self.has_relations):
                channel.wait(item)
                channel.release(item)

    def relate(self, turn: int) -> None:
        for item in self.items():
            with self.has_relations.filling(item):
                chunk, relaters = self.arrived(item), self.schedule.relaters
                with tl.when(item % relaters == turn):
                    chunk.relate_tokens()
            self.has_keys.release(item)

    def advance(self, role: int) -> None:
        item, staging = tl.Variable(0), tl.shared("output", (CHUNK, ROLE_COLUMNS), self.v.dtype)
        own = slice(role * ROLE_COLUMNS, (role + 1) * ROLE_COLUMNS)
        if role:
            with tl.when(self.division()[2] <= role):
                self.rest()
        for strand, first_value in self.tasks(item, role):
            values = tl.Span(first_value, ROLE_COLUMNS)
            state = strand.load_state(values)
            for index in tl.loop(0, strand.chunks, carrying=[state, item]):
                chunk = self.arrived(item, own)
                reading = chunk.read_state(state)
                self.has_values.wait(item)
                if self.op.l2norm:
                    self.has_relations.wait(item)
                surprise = chunk.compare(reading)
                self.has_values.release(item)
                if not self.op.l2norm:
                    self.has_relations.wait(item)
                output, next_state = chunk.advance(reading, surprise)
                if output is not None:
                    staging.T.store(chunk.scaled(*tl.finish(output, pending=1)))
                    tl.copy(staging, strand.head.rows("o", strand.tokens(index), values))
                state.set(*tl.finish(next_state))
                self.has_keys.release(item)
                self.has_relations.release(item)
                strand.store_checkpoint(state, index, values)
                item.set(item + 1)
            strand.store_state(state, values)
