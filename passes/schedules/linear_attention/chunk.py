"""The algebra of one chunk of tokens.

With S the state on entry, G the running sum of the log gates and D[i, j] = exp(G[i] - G[j]):

    U  = (I + tril(beta K K' * D, -1))^-1 beta (V - exp(G) K S)      without the delta rule, beta V
    O  = scale (exp(G) Q S + tril(Q K' * D) U)
    S  = exp(G[last]) S + K' (exp(G[last] - G) U)

S, U and O are held transposed, so that each is the left factor of its next product and the
state never leaves its registers. Only exponents of at most 0 are ever taken.
"""

from dataclasses import dataclass

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import f16, f32
from tilegate.dialect.kernels import LinearAttention
from tilegate.passes.schedules.linear_attention.triangular import invert_identity_minus
from tilegate.passes.schedules.schedule import LOG2_E

LEAST_LOG_GATE = -30.0
"""A full reset, -inf, would make differences of G NaN; a lower floor would cost them digits."""


class Gates:
    """A chunk's factors for each token, as the rows of a matrix in shared memory."""

    ROWS = 4

    def __init__(self, matrix: tl.Matrix) -> None:
        self.log_decay, self.strength, self.since_start, self.until_end = (
            matrix[row : row + 1, :] for row in range(self.ROWS)
        )

    def fill(self, log_gate: tl.Value, beta: tl.Value) -> None:
        size = log_gate.shape[tl.COLUMNS]
        log_decay = tl.scan(tl.maximum(log_gate, LEAST_LOG_GATE) * LOG2_E, tl.COLUMNS)
        whole = tl.reduce("sum", tl.where(tl.iota(size, tl.COLUMNS) == size - 1, log_decay, 0.0), tl.COLUMNS)
        self.log_decay.store(log_decay)
        self.strength.store(beta)
        self.since_start.store(tl.exp2(log_decay))
        self.until_end.store(tl.exp2(whole - log_decay))


@dataclass(frozen=True)
class Chunk:
    op: LinearAttention
    q: tl.Matrix
    k: tl.Matrix
    v: tl.Matrix
    gates: Gates
    attention: tl.Matrix
    """tril(Q K' * D)"""
    solver: tl.Matrix
    """(I + tril(beta K K' * D, -1))^-1 beta"""

    def relate_tokens(self) -> None:
        """All that needs no state: fills `attention`, and under the delta rule `solver`."""
        size, gates = self.k.shape[tl.ROWS], self.gates
        products = [tl.mma(self.q, self.k.T, is_async=True)]
        if self.op.delta:
            products.append(tl.mma(self.k, self.k.T, is_async=True))
        query_key, *key_key = tl.finish(*products)

        lag = tl.iota(size, tl.ROWS) - tl.iota(size, tl.COLUMNS)
        decay = tl.exp2(gates.log_decay.T.load() - gates.log_decay.load())
        self.attention.store(tl.where(lag >= 0, query_key * decay, 0.0))
        if key_key:
            lower = tl.where(lag > 0, key_key[0] * decay * -gates.strength.T.load(), 0.0)
            # The inverse's entries are small, so f16's extra digits come free.
            inverse = invert_identity_minus(lower, f32 if self.k.dtype == f32 else f16)
            self.solver.store(inverse * gates.strength.load())

    def read_state(self, state: tl.Value) -> list[tl.Value]:
        """What the queries, and under the delta rule the keys, find in the state on entry."""
        rounded = state.to(self.k.dtype)
        readers = (self.q, self.k) if self.op.delta else (self.q,)
        return tl.finish(*(tl.mma(rounded, reader.T, is_async=True) for reader in readers))

    def compare(self, found: list[tl.Value]) -> tuple[tl.Value, tl.Value]:
        """The state's share of the output, and what the values say beyond what it recalls."""
        since_start, values = self.gates.since_start.load(), self.v.T.load().to(f32)
        answer, *recalled = (part * since_start for part in found)
        return answer, values - recalled[0] if recalled else values

    def advance(self, state: tl.Value, answer: tl.Value, surprise: tl.Value) -> tuple[tl.Value, tl.Value]:
        """Starts the products for the output, less its scale, and for the next state."""
        gates = self.gates
        writes = tl.mma(surprise, self.solver.T) if self.op.delta else surprise * gates.strength.load()
        output = tl.mma(writes, self.attention.T, answer, is_async=True)
        state = state * gates.since_start[:, -1:].load()
        return output, tl.mma(writes * gates.until_end.load(), self.k, state, is_async=True)
