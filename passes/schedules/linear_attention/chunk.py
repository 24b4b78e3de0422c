"""The algebra of one chunk of tokens.

With S the state on entry, G the running sum of the log gates and D[i, j] = exp(G[i] - G[j]) beta[j]:

    U  = (I + tril(K K' * D, -1))^-1 (V - exp(G) K S)      without the delta rule, V
    O  = scale (exp(G) Q S + tril(Q K' * D) U)
    S  = exp(G[last]) S + K' (exp(G[last] - G) beta U)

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
    """A chunk's numbers for each token, as the rows of a matrix in shared memory.

    `lasting` is how much of a token's write is left at the chunk's end.
    """

    ROWS = 6

    def __init__(self, matrix: tl.Matrix) -> None:
        self.matrix = matrix
        self.log_decay, self.since_start, self.lasting, self.strength, self.key_norm, self.query_norm = (
            matrix[row : row + 1, :] for row in range(self.ROWS)
        )

    def fill(self, log_gate: tl.Value, strength: tl.Value) -> None:
        size = log_gate.shape[tl.ROWS]
        log_decay = tl.scan(log_gate.T, tl.COLUMNS)
        whole = tl.reduce("sum", tl.where(tl.iota(size, tl.COLUMNS) == size - 1, log_decay, 0.0), tl.COLUMNS)
        rows = [log_decay, tl.exp2(log_decay), tl.exp2(whole - log_decay) * strength.T, strength.T]
        self.matrix[: len(rows), :].store(tl.concatenate(rows, tl.ROWS))


class Reading(NamedTuple):
    """The state after the chunk's whole decay, and what keys and queries find in the state on entry."""

    faded: tl.Value
    by_keys: tl.Value | None
    by_queries: tl.Value | None
    since_start: tl.Operand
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
    """(I + tril(K K' * D, -1))^-1"""

    def relate_tokens(self) -> None:
        """All that needs no state: fills `attention`, and under the delta rule `solver`."""
        related = self._weighted_products([x for x in (self.q, self.k if self.op.delta else None) if x])
        if self.q:
            self.attention.store(related[0])
        if self.op.delta:
            lower = -related[-1] * (self.factors.key_norm.T.load() if self.op.l2norm else 1)
            self.solver.store(invert_identity_minus(lower, fine_dtype(self.k.dtype)))

    def read_state(self, state: tl.Value) -> Reading:
        rounded, readers = state.to(self.k.dtype), (self.k if self.op.delta else None, self.q)
        products = [tl.mma(rounded, reader.T, is_async=True) for reader in readers if reader]
        since_start, faded = self._since_start(), state * self._whole_decay()
        found = iter(tl.finish(*products) if products else [])
        by_keys, by_queries = (next(found) if reader else None for reader in readers)
        return Reading(faded, by_keys, by_queries, since_start)

    def compare(self, reading: Reading) -> tl.Value:
        """What the values say beyond what the state recalls."""
        values = self.v.T.load().to(f32)
        if reading.by_keys is None:
            return values
        return values - reading.by_keys * self._by_key_norms(reading.since_start)

    def advance(self, reading: Reading, surprise: tl.Value) -> tuple[tl.Value | None, tl.Value]:
        """Starts the products for the output, less its scale, and for the next state."""
        writes = tl.mma(surprise, self.solver.T, is_async=True) if self.op.delta else surprise
        lasting = self._by_key_norms(self.factors.lasting.load())
        output = None if reading.by_queries is None else reading.by_queries * reading.since_start
        if self.op.delta:
            (writes,) = tl.finish(writes)
        if output is not None:
            output = tl.mma(writes, self.attention.T, output, is_async=True)
        return output, tl.mma(writes * lasting, self._written_keys(), reading.faded, is_async=True)

    def scaled(self, output: tl.Value) -> tl.Value:
        return output * (self.factors.query_norm.load() * self.op.scale if self.op.l2norm else self.op.scale)

    def _weighted_products(self, readers: list[tl.Matrix]) -> list[tl.Value]:
        """tril(X K' * D) for each X."""
        size, log_decay = self.k.shape[tl.ROWS], self.factors.log_decay
        products = [tl.mma(reader, self.k.T, is_async=True) for reader in readers]
        self._find_norms()
        # A summary's roles have no registers for loading ahead, and the norms use them up.
        loads_ahead = self.q is not None and not self.op.l2norm
        if products and not loads_ahead:
            products = tl.finish(*products)
        until_row, until_column = log_decay.T.load(), log_decay.load()
        if loads_ahead:
            products = tl.finish(*products)
        is_causal = tl.iota(size, tl.ROWS) >= tl.iota(size, tl.COLUMNS)
        weights = tl.where(is_causal, tl.exp2(until_row - until_column) * self._write_strength(), 0.0)
        return [product * weights for product in products]

    def _find_norms(self) -> None:
        for vectors, norm in ((self.k, self.factors.key_norm), (self.q, self.factors.query_norm)):
            if vectors and self.op.l2norm:
                # The narrower the tile that is summed, the fewer lanes share a row.
                squares = tl.zeros((vectors.shape[tl.ROWS], MMA_STEP))
                for first in range(0, vectors.shape[tl.COLUMNS], MMA_STEP):
                    part = vectors[:, first : first + MMA_STEP].load().to(f32)
                    squares = squares + part * part
                norm.T.store(inverse_length(squares))

    def _by_key_norms(self, factor: tl.Operand) -> tl.Operand:
        return self.factors.key_norm.load() * factor if self.op.l2norm else factor

    def _write_strength(self) -> tl.Operand:
        return self._by_key_norms(self.factors.strength.load())

    def _since_start(self) -> tl.Operand:
        return self.factors.since_start.load()

    def _whole_decay(self) -> tl.Value:
        return self.factors.since_start[:, -1:].load()

    def _written_keys(self) -> tl.Matrix:
        return self.k
