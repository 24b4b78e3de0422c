"""How the kernels read their arguments: shared heads, the gates' activations, and states."""

from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.kernels.linear_attention import Recurrence, has_channel_gates
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.activations import sigmoid
from tilegate.passes.schedules.schedule import (
    LOG2_E,
    Buffers,
)

LEAST_LOG_GATE = -30.0
"""A full reset, -inf, would make differences of summed gates NaN; a lower floor would cost them digits."""
MOST_LOG = 88.0
"""Whose exponential is finite in f32."""
NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class Head:
    """What one head takes from the tokens. Each result has a row for each token."""

    op: Recurrence
    buffers: Buffers
    number: tl.Value
    heads: int

    def rows(self, name: str, tokens: tl.Span, channels: tl.Span) -> tl.Matrix:
        """Part of q, k, v or o. An array with fewer heads shares each among neighbours."""
        buffer = self.buffers[name]
        return buffer[tokens, self.number // (self.heads // buffer.extent(1)), channels]

    def prepared(
        self, name: str, sequence: tl.Value, tokens: tl.Span, keys: tl.Span | None = None
    ) -> tl.Matrix:
        """A chunk's part of one result of `PrepareChunks`, with all columns unless `keys` are given."""
        buffer, row = self.buffers[name], tl.unsigned(tokens.start) // tokens.size + sequence
        if name == "gates":
            return buffer[row, self.number, tl.Span(0, buffer.extent(2)), tl.Span(0, tokens.size)]
        columns = keys or tl.Span(0, buffer.extent(2))
        return (
            buffer[row, self.number, columns]
            if name == "chunk_decay"
            else buffer[self.number, tokens, columns]
        )

    def raw_gate(self, tokens: tl.Span, keys: tl.Span) -> tl.Value:
        if (gate := self.buffers.get("log_gate")) is None:
            return tl.zeros((tokens.size, 1))
        match len(self.op.input_types["log_gate"].shape):
            case 1:
                return tl.full((tokens.size, 1), gate.read(self.number))
            case 2:
                return gate[tokens, self.number].load()
        return gate[tokens, self.number, keys].load()

    def raw_beta(self, tokens: tl.Span) -> tl.Value:
        beta = self.buffers.get("beta")
        return beta[tokens, self.number].load() if beta else tl.full((tokens.size, 1), 1.0)

    def prefetch_gate(self, tokens: tl.Span) -> None:
        """If there is one for each token."""
        if "log_gate" in self.buffers and len(self.op.input_types["log_gate"].shape) == 2:
            tl.prefetch(self.buffers["log_gate"][tokens, self.number])

    def log_decay(self, raw: tl.Value, tokens: tl.Span, keys: tl.Span) -> tl.Value:
        """In base 2. Tokens past the end leave the state alone."""
        if "log_gate" not in self.buffers:
            return raw
        gate = raw.to(f32)
        if bias := self.buffers.get("dt_bias"):
            is_wide = has_channel_gates(self.op.input_types)
            own = bias[self.number, keys].load() if is_wide else bias.read(self.number)
            gate = gate + own.to(f32)
        logs = self.buffers.get("A_log")
        log_rate = logs.read(self.number).to(f32) if logs else None
        match self.op.gate:
            case "linear":
                gate = tl.log2(gate) * (1 / LOG2_E)
            case "softplus":
                gate = -_scaled_softplus(gate, log_rate)
            case "sigmoid":
                # Zero times a rate that has overflowed is still zero.
                slope = 1.0 if log_rate is None else _exp(tl.where(log_rate > MOST_LOG, MOST_LOG, log_rate))
                if self.op.gate_bound >= LEAST_LOG_GATE:
                    bound = tl.full((tokens.size, 1), self.op.gate_bound * LOG2_E)
                    return sigmoid(gate, slope) * _until_stop(bound, tokens)
                gate = sigmoid(gate, slope) * self.op.gate_bound
        # Unlike a maximum, this keeps a NaN, which would otherwise pass for a reset.
        return _until_stop(tl.where(gate < LEAST_LOG_GATE, LEAST_LOG_GATE, gate) * LOG2_E, tokens)

    def beta(self, raw: tl.Value, tokens: tl.Span) -> tl.Value:
        beta = raw.to(f32)
        if activation := self.op.beta_activation:
            beta = sigmoid(beta) * (2.0 if activation == "double_sigmoid" else 1.0)
        return _until_stop(beta, tokens)


@dataclass(frozen=True)
class State:
    """Where one head's state lies. Its tiles have a row for each value channel, whatever the layout."""

    buffer: tl.Buffer
    row: tl.Value
    head: tl.Value
    layout: str = "kv"

    def load(self, keys: tl.Span, values: tl.Span) -> tl.Value:
        stored = self.window(keys, values).load().to(f32)
        return stored.T if self.layout == "kv" else stored

    def store(self, state: tl.Value, keys: tl.Span, values: tl.Span) -> None:
        self.window(keys, values).store(state.T if self.layout == "kv" else state)

    def window(self, keys: tl.Span, values: tl.Span) -> tl.Matrix:
        rows, columns = (keys, values) if self.layout == "kv" else (values, keys)
        return self.buffer[self.row, self.head, rows, columns]


def state_of(buffers: Buffers, name: str, sequence: tl.Value, head: tl.Value, layout: str) -> State | None:
    """A sequence's slot of the pool if there is one, and else its row of the buffer `name`."""
    if "pool" in buffers:
        return State(buffers["pool"], tl.as_index(buffers["slots"].read(sequence)), head, layout)
    return State(buffers[name], sequence, head, layout) if name in buffers else None


def inverse_length(squares: tl.Value) -> tl.Value:
    """What the L2 norm multiplies each row by."""
    return tl.rsqrt(tl.reduce("sum", squares, tl.COLUMNS) + NORM_EPSILON)


def _until_stop(value: tl.Value, tokens: tl.Span) -> tl.Value:
    if tokens.stop is None:
        return value
    return tl.where(tl.iota(tokens.size, tl.ROWS) + tokens.start < tokens.stop, value, 0.0)


def _exp(x: tl.Value) -> tl.Value:
    return tl.exp2(x * LOG2_E)


def _scaled_softplus(x: tl.Value, log_rate: tl.Value | None) -> tl.Value:
    """exp(log_rate) softplus(x).

    Slow gates are small results, whose digits 1 + e would lose; a series keeps them. There the
    exponents are added first, as the rate alone may overflow where the softplus vanishes.
    """
    e = _exp(-abs(x))
    series, is_small = 1.0 - e * (0.5 - e * (1 / 3 - e * 0.25)), e < 0.03
    softplus = tl.where(x < 0, 0.0, x) + tl.where(is_small, e * series, tl.log2(1.0 + e) * (1 / LOG2_E))
    if log_rate is None:
        return softplus
    return tl.where(is_small & (x < 0), _exp(x + log_rate) * series, softplus * _exp(log_rate))
