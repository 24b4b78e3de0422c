"""Splits sequences into segments and orders them, and later finds the state on entry to each."""

from math import prod

from tilegate.dialect.graph.linear_attention import CHECKPOINT_UNIT
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.kernels.linear_attention import (
    FEWEST_PARTS,
    PLANNED_TOGETHER,
    SHORTEST_SPLIT_SEQUENCE,
    ChainDecays,
    ChainSegments,
    PlanSegments,
)
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.handover import Handover
from tilegate.passes.schedules.linear_attention.inputs import State, state_of
from tilegate.passes.schedules.linear_attention.table import sequence_bounds
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers, Schedule, register_schedules, table_row
from tilegate.passes.schedules.tiling import Rules, halving, one_of, power_of_two_above

CHAINING_BLOCKS = 128
"""About as many as a device runs at once. The narrower each is, the sooner its chain ends."""
ONE_SPLIT = 1 << 20
"""Rows of the table and split sequences are counted in the two parts of one word."""
LONGEST_KEY = 1 << 30


class _Group:
    """`PLANNED_TOGETHER` sequences and their parts, as columns."""

    def __init__(self, buffers: Buffers, first: tl.Value, op: PlanSegments) -> None:
        tokens, self.spare_rows = buffers["q"].size(0), tl.unsigned(buffers["splits"].size(0) - 1)
        self.sequences = tl.unsigned(buffers["segments"].size(0) - self.spare_rows)
        self.sequence = sequence = tl.iota(PLANNED_TOGETHER, tl.ROWS) + first
        self.start, self.stop = sequence_bounds(buffers, sequence, self.sequences)
        length = tl.unsigned(self.stop - self.start)
        each = _ceil_div(length, _parts(length, tokens, self.spare_rows, op))
        self.step = ceil_div(each, CHECKPOINT_UNIT) * CHECKPOINT_UNIT
        parts = tl.maximum(_ceil_div(length, tl.maximum(self.step, 1)), 1)
        self.parts = tl.where(sequence < self.sequences, parts, 0)
        self.length = tl.where(sequence < self.sequences, length, 0)
        self.is_split = self.parts > 1
        self.tally = self.parts + tl.where(self.is_split, ONE_SPLIT, 0)


class PortablePlanSegments(Schedule[PlanSegments]):
    def blocks(self) -> Size:
        return sizes.maximum(ceil_div(sizes.parse(self.op.options["sequences"]), PLANNED_TOGETHER), 1)

    def program(self, **buffers: tl.Buffer) -> None:
        first = tl.block_id() * PLANNED_TOGETHER
        group, earlier, others = _Group(buffers, first, self.op), tl.Variable(0), tl.Variable(0)
        for start in tl.loop(0, tl.where(group.spare_rows > 0, group.sequences, 0), PLANNED_TOGETHER):
            with tl.when(start != first):
                other = _Group(buffers, start, self.op)
                found = tl.scalar(tl.reduce("sum", tl.where(other.is_split, other.tally, 0), tl.ROWS))
                earlier += tl.where(start < first, found, 0)
                others += found
        first_whole = first - earlier // ONE_SPLIT + others % ONE_SPLIT

        # Through shared memory, each thread gets every sequence's figures without working them out.
        figures = tl.smem("figures", (2, PLANNED_TOGETHER), i32)
        keys, tallies = figures[:1, :], figures[1:, :]
        keys.T.store(tl.where(group.is_split, LONGEST_KEY, tl.minimum(group.step, LONGEST_KEY - 1)))
        tallies.T.store(group.tally)
        is_earlier = tl.iota(PLANNED_TOGETHER, tl.COLUMNS) < tl.iota(PLANNED_TOGETHER, tl.ROWS)
        goes_first = keys.load() + is_earlier.to(i32) > keys.T.load()
        ahead = tl.smem("ahead", (PLANNED_TOGETHER, 1), i32)
        ahead.store(tl.reduce("sum", tl.where(goes_first, tallies.load(), 0), tl.COLUMNS))
        row = ahead.load() % ONE_SPLIT + tl.where(group.is_split, earlier % ONE_SPLIT, first_whole)

        place = tl.where(group.is_split, (ahead.load() + earlier) // ONE_SPLIT, -1)
        for column, field in enumerate((group.sequence, row, group.parts)):
            buffers["splits"][place, column].store(field)
        own, stop = tallies.load(), group.stop
        count = first_whole + tl.reduce("sum", own, tl.COLUMNS) % ONE_SPLIT
        if "fused_rows" in buffers:
            buffers["first_rows"][group.sequence].store(row)
            count, stop = self._hand_over(buffers, group, row, tl.scalar(count))
        for part in tl.loop(0, tl.maximum(group.spare_rows, 1)):
            begin, place = group.start + part * group.step, tl.where(part < group.parts, row + part, -1)
            end = begin + tl.minimum(group.step, stop - begin)
            for column, field in enumerate((group.sequence, begin, end, group.start, stop)):
                buffers["segments"][place, column].store(field)
        with tl.when(tl.block_id() == tl.block_count() - 1):
            buffers["segment_count"][tl.Span(0, 1)].store(count)
            split = others + tl.reduce("sum", tl.where(own > ONE_SPLIT, own, 0), tl.COLUMNS)
            buffers["split_counts"][0].store(split % ONE_SPLIT)
            buffers["split_counts"][1].store(split // ONE_SPLIT)

    def _hand_over(
        self, buffers: Buffers, group: _Group, row: tl.Value, rows: tl.Value
    ) -> tuple[tl.Value, tl.Value]:
        """Writes the table of `HopperKda`. Returns the rows left to prepared chunks, and where those stop.

        It takes all or none of several groups, and none where a sequence is split, as that is too long.
        """
        filling, longest = buffers["fused_rows"].size(0) - 2, tl.Variable(0)
        for first in tl.loop(0, tl.where(filling > 0, group.sequences, 0), PLANNED_TOGETHER):
            some = _Group(buffers, first, self.op).length
            longest.set(tl.maximum(longest, tl.scalar(tl.reduce("max", some, tl.ROWS))))
        handover = Handover(tl.unsigned(tl.maximum(filling, 1)), tl.unsigned(longest))
        is_fused = (filling > 0) & (longest <= handover.prepared_time(buffers["q"].size(0), tl.as_value(0)))
        whole, started = tl.Variable(tl.where(is_fused, 0, rows)), tl.Variable(tl.full(row.shape, 0))
        with tl.when((filling > 0) & (tl.block_count() == 1) & (rows == group.sequences)):
            figures = tl.smem("figures", (2, PLANNED_TOGETHER), i32)
            lengths, ranks = figures[:1, :], figures[1:, :]
            lengths.T.store(group.length)
            ranks.T.store(row)
            choice = handover.best_choice(lengths.load(), ranks.load())
            whole.set(tl.minimum(handover.whole_sequences(choice), rows))
            started.set(tl.where(row < whole, 0, handover.prepared_tokens(choice, group.length, row)))
        place, cut = tl.where(group.parts > 0, row, -1), group.start + started
        for column, field in enumerate((group.sequence, cut, group.stop, group.start, group.stop)):
            buffers["fused_segments"][place, column].store(field)
        with tl.when(tl.block_id() == tl.block_count() - 1):
            buffers["fused_rows"][tl.Span(0, 1)].store(rows - whole)
            buffers["fused_rows"][tl.Span(1, 1)].store(whole)
        last = tl.scalar(tl.reduce("max", tl.where(started > 0, row + 1, whole), tl.ROWS))
        return last, tl.where((row >= whole) & (row < last), cut, group.stop)


def _ceil_div(count: tl.Value, step: tl.Value) -> tl.Value:
    return tl.unsigned(count + (step - 1)) // step


def _parts(length: tl.Value, tokens: tl.Value, spare_rows: tl.Value, op: PlanSegments) -> tl.Value:
    """A sequence gets as much of the device as it has of the tokens."""
    share = length // tl.maximum(tokens // tl.maximum(spare_rows, 1), 1)
    parts = tl.minimum(share, tl.minimum(length // op.step + 2, spare_rows))
    if op.delta:  # each summary takes two blocks, so fewer parts need one wave, not two, which can be quicker
        fewer = share // 2 + 1
        parts = tl.where(7 * parts < 10 * fewer, tl.minimum(parts, fewer), parts)
    shortest = tl.where(parts > FEWEST_PARTS[op.delta], SHORTEST_SPLIT_SEQUENCE, 2 * SHORTEST_SPLIT_SEQUENCE)
    return tl.where((parts >= FEWEST_PARTS[op.delta]) & (length >= shortest), parts, 1)


class PortableChainSegments(Schedule[ChainSegments]):
    may_not_fit = True
    columns: int
    staged: int

    @property
    def key_width(self) -> int:
        return power_of_two_above(round_up(self.types["entry_states"].extent(2), MMA_STEP))

    @property
    def warps(self) -> int:  # type: ignore[override]
        return self.key_width // MMA_STEP

    @property
    def value_tiles(self) -> int:
        return ceil_div(self.types["entry_states"].extent(3), self.columns)

    def rules(self) -> Rules:
        states, narrowest = self.types["entry_states"], self.target.mma_instruction(f32).n
        columns = power_of_two_above(states.extent(1) * states.extent(3) // CHAINING_BLOCKS)
        widest = min(max(columns, narrowest), 2 * MMA_STEP)
        return {
            "columns": one_of(
                halving(widest, narrowest), "a block takes whole MMAs, and the blocks fill the GPU"
            ),
            "staged": one_of([1, 0], "a transition either passes through shared memory or does not"),
        }

    def blocks(self) -> Size:
        states = self.types["entry_states"]
        return states.shape[0] // FEWEST_PARTS[True] * (states.extent(1) * self.value_tiles)

    def program(
        self,
        summaries: tl.Buffer,
        splits: tl.Buffer,
        split_counts: tl.Buffer,
        entry_states: tl.Buffer,
        **states: tl.Buffer,
    ) -> None:
        heads, number = summaries.extent(1), tl.block_id() // self.value_tiles
        split, head = number // heads, number % heads
        keys, values = (
            tl.Span(0, self.key_width),
            tl.Span(tl.block_id() % self.value_tiles * self.columns, self.columns),
        )
        with tl.when(split < split_counts.read(1)):
            sequence, first, parts = table_row(splits, split)
            entry = tl.smem("state", (keys.size, values.size), f32)
            initial = state_of(states, "initial_state", sequence, head, self.op.state_layout)
            entry.store(initial.load(keys, values).T if initial else tl.as_value(0.0))
            State(entry_states, first, head).store(entry.load().T, keys, values)
            for row in tl.loop(first, first + parts - 1):
                transition = summaries[row, head, keys, tl.Span(entry_states.extent(3), keys.size)]
                left = tl.staged("transition", transition, f32) if self.staged else transition.load()
                offset = tl.staged("offset", summaries[row, head, keys, values], f32)
                state = tl.mma(left, entry, offset.load())
                entry.store(state)
                State(entry_states, row + 1, head).store(state.T, keys, values)


class PortableChainDecays(Schedule[ChainDecays]):
    """Every element of a state has a chain of its own."""

    KEYS, VALUES = 16, 64

    @property
    def grid(self) -> tuple[int, int, int]:
        """Of the tiles of a sequence's states."""
        states = self.types["entry_states"]
        return (
            states.extent(1),
            ceil_div(states.extent(2), self.KEYS),
            ceil_div(states.extent(3), self.VALUES),
        )

    def blocks(self) -> Size:
        return self.types["entry_states"].shape[0] // FEWEST_PARTS[False] * prod(self.grid)

    def program(
        self,
        summaries: tl.Buffer,
        decays: tl.Buffer,
        splits: tl.Buffer,
        split_counts: tl.Buffer,
        entry_states: tl.Buffer,
        **states: tl.Buffer,
    ) -> None:
        (heads, down, across), block = self.grid, tl.block_id()
        split, head = block // (heads * down * across), block // (down * across) % heads
        keys = tl.Span(block // across % down * self.KEYS, self.KEYS)
        values = tl.Span(block % across * self.VALUES, self.VALUES)
        with tl.when(split < split_counts.read(1)):
            sequence, first, parts = table_row(splits, split)
            initial = state_of(states, "initial_state", sequence, head, self.op.state_layout)
            state = tl.Variable(
                initial.load(keys, values).T if initial else tl.zeros((keys.size, values.size))
            )
            entry_states[first, head, keys, values].store(state)
            for row in tl.loop(first, first + parts - 1):
                state.set(
                    state * decays[row, head, keys].load().T + summaries[row, head, keys, values].load()
                )
                entry_states[row + 1, head, keys, values].store(state)


register_schedules(PlanSegments, PortablePlanSegments)
register_schedules(ChainDecays, PortableChainDecays)
register_schedules(ChainSegments, PortableChainSegments)
