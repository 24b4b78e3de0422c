"""What the chunked schedules share: a block's work, and the states at its ends."""

from math import inf, prod

from tilegate.dialect.ir.dtypes import DType, f16, f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.linear_attention import GATE_ROWS, PREPARED, Recurrence, has_channel_gates
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.linear_attention.chunk import Chunk
from tilegate.passes.schedules.linear_attention.inputs import Head, State, state_of
from tilegate.passes.schedules.linear_attention.recurrence import advance_token
from tilegate.passes.schedules.linear_attention.table import PlannedSegments, Segments
from tilegate.passes.schedules.schedule import Buffers, Schedule, uniform
from tilegate.passes.work import PROMPT, Work, typical

DEPENDENT_MMAS = 3
"""Of a chunk. Each, with the work on its result, takes about as long as a load."""


class SegmentHead:
    """One head of one segment. A kernel with no queries summarises it; see `SummarizeSegments`."""

    def __init__(self, schedule: "ChunkedSchedule", buffers: Buffers, number: tl.Value) -> None:
        self.op, self.buffers, self.chunk_size = schedule.op, buffers, schedule.chunk
        self.row, self.keys = number // schedule.heads, tl.Span(0, schedule.key_width)
        self.head = Head(self.op, buffers, number % schedule.heads, schedule.heads)
        fields = schedule.segments(buffers).row(self.row)
        self.sequence, self.start, self.stop, self.sequence_start, sequence_stop = fields
        self.is_last = self.stop == sequence_stop
        self.is_whole = self.is_last & (self.start == self.sequence_start)
        self.chunks = ceil_div(tl.unsigned(self.stop - self.start), self.chunk_size)
        if "summaries" in buffers:
            self.chunks = tl.where(self.is_last, 0, self.chunks)

    def tokens(self, chunk: tl.Value) -> tl.Span:
        return tl.Span(self.start + chunk * self.chunk_size, self.chunk_size, self.stop)

    def window(self, name: str, tokens: tl.Span) -> tl.Matrix:
        """A chunk's part of one of `ChunkedSchedule.loaded`."""
        if name in PREPARED:
            return self.head.prepared(name, self.sequence, tokens)
        return self.head.rows(name, tokens, self.keys)

    def load_state(self, values: tl.Span) -> tl.Variable:
        buffers, keys = self.buffers, self.keys
        if "summaries" in buffers:
            key_of_row = tl.iota(values.size, tl.ROWS) + (values.start - buffers["v"].extent(2))
            return tl.Variable(tl.where(key_of_row == tl.iota(keys.size, tl.COLUMNS), 1.0, 0.0))
        sources = [(self._own("initial_state"), self.is_whole)]
        if entries := buffers.get("entry_states"):
            sources.append((State(entries, self.row, self.head.number), ~self.is_whole))
        state = tl.Variable(tl.zeros((values.size, keys.size)))
        for source, applies in sources:
            if source:
                with tl.when(applies):
                    state.set(source.load(keys, values))
        return state

    def store_state(self, state: tl.Value, values: tl.Span) -> None:
        summaries = self.buffers.get("summaries")
        if exits := self.buffers.get("exit_states"):
            with tl.when(self.row < exits.size(0)):
                State(exits, self.row, self.head.number).store(state, self.keys, values)
        with tl.when(~self.is_last if summaries else self.is_last):
            place = State(summaries, self.row, self.head.number) if summaries else self._own("state")
            assert place
            place.store(state, self.keys, values)

    def store_checkpoint(self, state: tl.Value, chunk: tl.Value, values: tl.Span) -> None:
        """Keeps the state after `chunk`, if one is due there."""
        if checkpoints := self.buffers.get("checkpoints"):
            end, every = self.start + (chunk + 1) * self.chunk_size, self.op.checkpoint_every
            seen = tl.unsigned(end - self.sequence_start)
            with tl.when((end <= self.stop) & (seen % every == 0)):
                first = tl.as_index(self.buffers["checkpoint_starts"].read(self.sequence))
                row = tl.where(first < 0, -1, first + (seen // every - 1))
                State(checkpoints, row, self.head.number, self.op.state_layout).store(
                    state, self.keys, values
                )

    def redo_by_tokens(self, values: tl.Span) -> tl.Value:
        """Stores the outputs and checkpoints again, from the recurrence itself. Returns the last state."""
        state = self.load_state(values)
        for chunk in tl.loop(0, self.chunks):
            first = self.tokens(chunk).start
            for position in tl.loop(first, first + tl.minimum(self.stop - first, self.chunk_size)):
                token = tl.Span(position, 1)
                output, next_state = advance_token(self.head, state, token, self.keys, values)
                if output is not None:
                    self.head.rows("o", token, values).store(output.T)
                state.set(next_state)
            self.store_checkpoint(state, chunk, values)
        return state

    def _own(self, name: str) -> State | None:
        return state_of(self.buffers, name, self.sequence, self.head.number, self.op.state_layout)


class SegmentDecay:
    """Gathers the decays of a work tile's chunks, where a summary needs them."""

    def __init__(self, work: SegmentHead) -> None:
        self.work, self.decays = work, work.buffers.get("decays")
        width = work.keys.size if has_channel_gates(work.op.input_types) else 1
        self.total = tl.Variable(tl.full((1, width), 1.0))

    def watch(self, chunk: Chunk) -> None:
        if self.decays:
            self.total *= chunk.whole_decay()

    def store(self, values: tl.Span) -> None:
        if self.decays:
            with tl.when(~self.work.is_last & (values.start == 0)):
                self.decays[self.work.row, self.work.head.number, self.work.keys].store(self.total)


class FiniteCheck:
    """Tells whether the chunks of a work tile have met an inf or a NaN, and so must be done again by tokens.

    An MMA carries either to earlier tokens, through the zeros of its mask, and an operand can overflow
    f16 where no result does. Both stay in the state for good, so one look at the end is enough. Only
    in f16 can an output overflow by itself.
    """

    def __init__(self, values: tl.Span, operand_dtype: DType) -> None:
        self.output_sums = tl.Variable(tl.zeros((values.size, 1))) if operand_dtype == f16 else None

    def watch(self, output: tl.Value) -> tl.Value:
        if self.output_sums is not None:
            self.output_sums += tl.reduce("sum", output, tl.COLUMNS)
        return output

    def has_passed(self, state: tl.Value) -> tl.Value:
        sums = tl.reduce("sum", state, tl.COLUMNS)
        if self.output_sums is not None:
            sums = sums + self.output_sums
        return abs(uniform(tl.reduce("sum", sums, tl.ROWS))) < inf


class ChunkedSchedule(Schedule[Recurrence]):
    """A work tile is `columns` value channels of a `SegmentHead`, as those are independent."""

    chunk: int
    columns: int
    key_width: int

    @property
    def heads(self) -> int:
        return self.types["o" if "o" in self.types else "summaries"].extent(1)

    @property
    def is_prepared(self) -> bool:
        """Whether `PrepareChunks` has run."""
        return "gates" in self.types

    @property
    def operand_dtype(self) -> DType:
        """`PrepareChunks` may have chosen a wider one than that of the keys."""
        return self.target.operand_dtype(self.types.get("inverse", self.types["k"]).dtype)

    @property
    def loaded(self) -> dict[str, tuple[Shape, DType]]:
        """What a chunk copies into shared memory, but for its values."""
        dtype = self.operand_dtype
        vectors, square = ((self.chunk, self.key_width), dtype), ((self.chunk, self.chunk), dtype)
        names = ("decayed_k", "decayed_q", "keys_to_end") if "chunk_decay" in self.types else ("k", "q")
        matrices = dict.fromkeys(names, vectors) | {"scores": square, "inverse": square}
        matrices |= {"gates": ((GATE_ROWS, self.chunk), f32), "chunk_decay": ((1, self.key_width), f32)}
        return {name: matrix for name, matrix in matrices.items() if name in self.types}

    @property
    def state_columns(self) -> int:
        return self.types["o" if "o" in self.types else "summaries"].extent(-1)

    @property
    def value_tiles(self) -> int:
        return ceil_div(self.state_columns, self.columns)

    @property
    def most_tiles(self) -> Size:
        return self.types.get("summaries", self.types["segments"]).shape[0] * (self.heads * self.value_tiles)

    def work(self) -> Work | None:
        """As if the chunks were shared out evenly. How many need a summary is up to the data."""
        if "summaries" in self.types:
            return None
        v = self.types["v"]
        tokens = typical(v.shape[0], PROMPT)
        chunks = ceil_div(tokens, self.chunk) * self.heads * self.value_tiles
        own, value_bytes = ceil_div(chunks, self.cores), self.chunk * self.columns * v.dtype.bytes
        loaded = value_bytes + sum(prod(shape) * dtype.bytes for shape, dtype in self.loaded.values())
        return Work(
            sizes=f"{tokens} tokens",
            tiles=min(chunks, self.cores),
            memory_bytes=chunks * (loaded + value_bytes),
            loaded_bytes=own * loaded,
            stored_bytes=self.key_width * self.columns * f32.bytes,
            flops=own * 2 * self.chunk * self.columns * (3 * self.key_width + 2 * self.chunk),
            round_trips=own * DEPENDENT_MMAS,
        )

    def segments(self, buffers: Buffers) -> PlannedSegments:
        counts = self.types["segment_count"].shape[0]
        return PlannedSegments(buffers) if isinstance(counts, int) and counts else Segments(buffers)

    def segment_head_count(self, buffers: Buffers) -> tl.Value:
        return self.segments(buffers).count() * self.heads

    def zero_unowned_output(self, buffers: Buffers) -> None:
        """Tokens before the first sequence and after the last belong to none, and give zeros."""
        if (bounds := buffers.get("cu_seqlens")) is None:
            return
        o, step = buffers["o"], 16
        first, last = (tl.clamp(tl.as_index(bounds.read(i)), 0, o.size(0)) for i in (0, bounds.size(0) - 1))
        for start, stop in ((tl.as_value(0), first), (last, o.size(0))):
            for token in tl.loop(tl.block_id() * step, stop - start, tl.block_count() * step):
                for part in tl.loop(0, self.heads * self.value_tiles):
                    values = tl.Span(part % self.value_tiles * self.columns, self.columns)
                    o[tl.Span(start + token, step, stop), part // self.value_tiles, values].store(
                        tl.as_value(0.0)
                    )
