"""The algebra of one chunk of tokens.

With S the state on entry, G the running sum of the log gates and D[i, j] = exp(G[i] - G[j]):

    U  = (I + tril(beta K K' * D, -1))^-1 beta (V - exp(G) K S)      without the delta rule, beta V
    O  = scale (exp(G) Q S + tril(Q K' * D) U)
    S  = exp(G[last]) S + K' (exp(G[last] - G) U)

S, U and O are held transposed, so that each is the left factor of its next product and the
state never leaves its registers. Only exponents of at most 0 are ever taken. The L2 norm
never touches Q or K: it scales the rows and columns of their products. Factors are loaded
before a wait for a product and used after it, as shared memory answers slowly while products run.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import DType, f16, f32
from tilegate.dialect.kernels import Recurrence
from tilegate.passes.schedules.linear_attention.inputs import inverse_length
from tilegate.passes.schedules.linear_attention.triangular import invert_identity_minus
from tilegate.passes.schedules.schedule import MMA_STEP


def fine_dtype(dtype: DType) -> DType:
    """For numbers that are known to be small, f16's extra digits come free."""
    return f32 if dtype == f32 else f16


class Factors:
    """A chunk's numbers for each token, as the rows of a matrix in shared memory."""

    ROWS = 6

    def __init__(self, matrix: tl.Matrix) -> None:
        self.log_decay, self.since_start, self.until_end, self.strength, self.key_norm, self.query_norm = (
            matrix[row : row + 1, :] for row in range(self.ROWS)
        )

    def fill_gates(self, log_gate: tl.Value) -> None:
        size = log_gate.shape[tl.ROWS]
        log_decay = tl.scan(log_gate.T, tl.COLUMNS)
        whole = tl.reduce("sum", tl.where(tl.iota(size, tl.COLUMNS) == size - 1, log_decay, 0.0), tl.COLUMNS)
        self.log_decay.store(log_decay)
        self.since_start.store(tl.exp2(log_decay))
        self.until_end.store(tl.exp2(whole - log_decay))


class Reading(NamedTuple):
    """The state after the chunk's whole decay, and what keys and queries find in the state on entry."""

    faded: tl.Value
    by_keys: tl.Value | None
    by_queries: tl.Value | None
    since_start: tl.Value | None
    """The decay that both still lack."""


@dataclass
class Chunk:
    """With one gate for each token. Without `q`, it only advances the state."""

    op: Recurrence
    q: tl.Matrix | None
    k: tl.Matrix
    v: tl.Matrix
    factors: Factors
    attention: tl.Matrix
    """tril(Q K' * D)"""
    solver: tl.Matrix
    """(I + tril(beta K K' * D, -1))^-1 beta"""

    def relate_tokens(self) -> None:
        """All that needs no state: fills `attention`, and under the delta rule `solver`."""
        factors, readers = self.factors, [x for x in (self.q, self.k if self.op.delta else None) if x]
        weight = -factors.strength.T.load()
        related = self._decayed_products(readers)
        if self.q:
            self.attention.store(related[0])
        if self.op.delta:
            weight = weight * factors.key_norm.T.load() if self.op.l2norm else weight
            inverse = invert_identity_minus(related[-1] * weight, fine_dtype(self.k.dtype))
            self.solver.store(inverse * factors.strength.load())

    def read_state(self, state: tl.Value) -> Reading:
        rounded, readers = state.to(self.k.dtype), (self.k if self.op.delta else None, self.q)
        products = [tl.mma(rounded, reader.T, is_async=True) for reader in readers if reader]
        since_start, faded = self._decay_by(self.factors.since_start), state * self._whole_decay()
        found = iter(tl.finish(*products) if products else [])
        by_keys, by_queries = (next(found) if reader else None for reader in readers)
        return Reading(faded, by_keys, by_queries, since_start)

    def compare(self, reading: Reading) -> tl.Value:
        """What the values say beyond what the state recalls."""
        values = self.v.T.load().to(f32)
        if reading.by_keys is None:
            return values
        return values - _weighed(reading.by_keys, self._with_key_norms(reading.since_start))

    def advance(self, reading: Reading, surprise: tl.Value) -> tuple[tl.Value | None, tl.Value]:
        """Starts the products for the output, less its scale, and for the next state."""
        factors, delta = self.factors, self.op.delta
        writes = (
            tl.mma(surprise, self.solver.T, is_async=True) if delta else surprise * factors.strength.load()
        )
        until_end = self._with_key_norms(self._decay_by(factors.until_end))
        output = None if reading.by_queries is None else _weighed(reading.by_queries, reading.since_start)
        if delta:
            (writes,) = tl.finish(writes)
        if output is not None:
            output = tl.mma(writes, self.attention.T, output, is_async=True)
        return output, tl.mma(_weighed(writes, until_end), self._written_keys(), reading.faded, is_async=True)

    def scaled(self, output: tl.Value) -> tl.Value:
        return output * (self.factors.query_norm.load() * self.op.scale if self.op.l2norm else self.op.scale)

    def _decayed_products(self, readers: list[tl.Matrix]) -> list[tl.Value]:
        """tril(X K' * D) for each X."""
        size, log_decay = self.k.shape[tl.ROWS], self.factors.log_decay
        products = [tl.mma(reader, self.k.T, is_async=True) for reader in readers]
        self._find_norms()
        is_causal = tl.iota(size, tl.ROWS) >= tl.iota(size, tl.COLUMNS)
        until_row, until_column = log_decay.T.load(), log_decay.load()
        finished = tl.finish(*products) if products else []
        decay = self._by_key_norms(tl.where(is_causal, tl.exp2(until_row - until_column), 0.0))
        return [product * decay for product in finished]

    def _find_norms(self) -> None:
        for vectors, norm in ((self.k, self.factors.key_norm), (self.q, self.factors.query_norm)):
            if vectors and self.op.l2norm:
                # The narrower the tile that is summed, the fewer lanes share a row.
                width = vectors.shape[tl.COLUMNS]
                squares = tl.zeros((vectors.shape[tl.ROWS], MMA_STEP))
                for first in range(0, width, MMA_STEP):
                    part = vectors[:, first : first + MMA_STEP].load().to(f32)
                    squares = squares + part * part
                norm.T.store(inverse_length(squares))

    def _by_key_norms(self, value: tl.Value) -> tl.Value:
        return value * self.factors.key_norm.load() if self.op.l2norm else value

    def _whole_decay(self) -> tl.Value:
        return self.factors.since_start[:, -1:].load()

    def _written_keys(self) -> tl.Matrix:
        return self.k

    def _decay_by(self, factor: tl.Matrix) -> tl.Value | None:
        return factor.load()

    def _with_key_norms(self, factor: tl.Value | None) -> tl.Value | None:
        return _weighed(self.factors.key_norm.load(), factor) if self.op.l2norm else factor


def _weighed(value: tl.Value, factor: tl.Value | None) -> tl.Value:
    return value if factor is None else value * factor
