"""What the linear attention schedules share: one block's sequence, heads and state."""

from dataclasses import dataclass

from tilegate.dialect import language as tl
from tilegate.dialect import sizes
from tilegate.dialect.dtypes import f32
from tilegate.dialect.kernels import LinearAttention
from tilegate.dialect.sizes import Size, ceil_div
from tilegate.passes.schedules.linear_attention.chunk import Gates
from tilegate.passes.schedules.schedule import Schedule


@dataclass(frozen=True)
class AttentionBuffers:
    q: tl.Buffer
    k: tl.Buffer
    v: tl.Buffer
    o: tl.Buffer
    final_state: tl.Buffer
    log_gate: tl.Buffer | None = None
    beta: tl.Buffer | None = None
    cu_seqlens: tl.Buffer | None = None
    initial_state: tl.Buffer | None = None


class Strand:
    """One head of one sequence. Its bounds are clamped, so wild ones stay inside the arrays."""

    def __init__(self, buffers: AttentionBuffers, number: tl.Value, chunk_size: int) -> None:
        self.buffers, self.chunk_size = buffers, chunk_size
        self.heads, tokens = buffers.o.extent(1), buffers.o.size(0)
        self.sequence, self.head = number // self.heads, number % self.heads
        self.start, self.stop = tl.as_value(0), tokens
        if bounds := buffers.cu_seqlens:
            self.start = tl.clamp(tl.as_index(bounds.read(self.sequence)), 0, tokens)
            self.stop = tl.clamp(tl.as_index(bounds.read(self.sequence + 1)), self.start, tokens)
        self.chunks = ceil_div(self.stop - self.start, chunk_size)

    def tokens(self, chunk: tl.Value) -> tl.Span:
        return tl.Span(self.start + chunk * self.chunk_size, self.chunk_size, self.stop)

    def rows(self, buffer: tl.Buffer, chunk: tl.Value, channels: tl.Span) -> tl.Matrix:
        """A chunk of q, k, v or o. An array with fewer heads shares each among neighbours."""
        return buffer[self.tokens(chunk), self.head // (self.heads // buffer.extent(1)), channels]

    def fill_gates(self, gates: Gates, chunk: tl.Value) -> None:
        def per_token(buffer: tl.Buffer | None, default: float) -> tl.Value:
            if buffer is None:
                return tl.full((1, self.chunk_size), default)
            return buffer[self.tokens(chunk), self.head].load().T.to(f32)

        gates.fill(per_token(self.buffers.log_gate, 0.0), per_token(self.buffers.beta, 1.0))

    def load_state(self, keys: tl.Span, values: tl.Span) -> tl.Variable:
        if initial := self.buffers.initial_state:
            return tl.Variable(initial[self.sequence, self.head, keys, values].load().T.to(f32))
        return tl.Variable(tl.zeros((values.size, keys.size)))

    def store_state(self, state: tl.Value, keys: tl.Span, values: tl.Span) -> None:
        self.buffers.final_state[self.sequence, self.head, keys, values].store(state.T)

    def zero_unowned_output(self, values: tl.Span) -> None:
        """Tokens before the first sequence and after the last belong to none, and give zeros."""
        if self.buffers.cu_seqlens is None:
            return
        o, step = self.buffers.o, 16
        is_last = self.sequence + 1 >= self.buffers.final_state.size(0)
        before = (tl.as_value(0), tl.where(self.sequence == 0, self.start, 0))
        for start, stop in (before, (self.stop, tl.where(is_last, o.size(0), 0))):
            for token in tl.loop(start, stop, step):
                o[tl.Span(token, step, stop), self.head, values].store(tl.as_value(0.0))


class AttentionSchedule(Schedule[LinearAttention]):
    chunk: int
    columns: int
    """Value channels of one block. The columns of a state do not depend on each other."""

    @property
    def pieces(self) -> int:
        return ceil_div(self.types["v"].extent(2), self.columns)

    def blocks(self) -> Size:
        state = self.types["final_state"]
        return sizes.maximum(state.shape[0], 1) * (state.extent(1) * self.pieces)

    def own_work(self, buffers: AttentionBuffers) -> tuple[Strand, tl.Span]:
        """This block's strand and value channels."""
        strand = Strand(buffers, tl.block_id() // self.pieces, self.chunk)
        return strand, tl.Span(tl.block_id() % self.pieces * self.columns, self.columns)
