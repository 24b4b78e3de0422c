"""The algebra of one chunk of tokens.

With S the state on entry, G the running sum of the log gates and D[i, j] = exp(G[i] - G[j]) beta[j]:

    U  = (I + tril(K K' * D, -1))^-1 (V - exp(G) K S)      without the delta rule, V
    O  = scale (exp(G) Q S + tril(Q K' * D) U)
    S  = exp(G[last]) S + K' (exp(G[last] - G) beta U)

U is flash-linear-attention's v_new, and the inverse its UT transform. S, U and O are held
transposed, so that each is the left operand of its next MMA and the state never leaves its
registers. Only exponentials of at most 0 are ever used. The L2 norm never touches Q or K: it scales
the rows and columns of their products. Gates are loaded before a wait for an MMA and used after it,
as shared memory answers slowly while wgmma runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilegate.dialect.ir.dtypes import DType, bf16, f16, f32
from tilegate.dialect.kernels.linear_attention import GATE_ROWS, Recurrence
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.inputs import Head, inverse_length
from tilegate.passes.schedules.linear_attention.triangular import diagonal_blocks, inverse_below_diagonal
from tilegate.passes.schedules.schedule import (
    MMA_STEP,
)

WIDEST_ROUNDED, ROUNDED_PANEL = 128, 64
"""A wider state leaves registers for only a panel of its rounded copy."""


def fine_dtype(dtype: DType) -> DType:
    """For numbers that are known to be small, f16's extra digits come free."""
    return f32 if dtype == f32 else f16


class Gates:
    """A chunk's numbers for each token, as the rows of a matrix in shared memory.

    `decay_to_end` is how much of a token's write, with its beta, is left at the chunk's end.
    """

    def __init__(self, matrix: tl.Matrix) -> None:
        self.matrix, rows = matrix, [matrix[row : row + 1, :] for row in range(GATE_ROWS)]
        self.log_decay, self.decay_from_start, self.decay_to_end, self.beta, self.output_scale = rows[:5]
        self._by_key_norms = dict(zip(rows[1:4], rows[5:], strict=True))

    def fill(self, log_gate: tl.Value, beta: tl.Value) -> None:
        size = log_gate.shape[tl.ROWS]
        log_decay = tl.scan(log_gate.T, tl.COLUMNS)
        whole = tl.reduce("sum", tl.where(tl.iota(size, tl.COLUMNS) == size - 1, log_decay, 0.0), tl.COLUMNS)
        rows = [log_decay, tl.exp2(log_decay), tl.exp2(whole - log_decay) * beta.T, beta.T]
        for first in range(0, self.matrix.shape[tl.COLUMNS], size):
            self.matrix[: len(rows), first : first + size].store(tl.concatenate(rows, tl.ROWS))

    def fill_undecayed(self, op: Recurrence, beta: tl.Value, squares: Mapping[str, tl.Value]) -> None:
        """The rows that a `ChannelGatedChunk` needs. Those of `squares` sum to squared lengths."""
        if not op.l2norm:
            return self.decay_to_end.T.store(beta)
        norms = inverse_length(squares["k"])
        self.by_key_norms(self.decay_from_start).T.store(norms)
        self.by_key_norms(self.decay_to_end).T.store(norms * beta)
        self.output_scale.T.store(inverse_length(squares["q"]) * op.scale)

    def scale_by_key_norms(self, norms: tl.Value) -> None:
        for row, scaled in self._by_key_norms.items():
            scaled.T.store(row.T.load() * norms)

    def by_key_norms(self, row: tl.Matrix) -> tl.Matrix:
        return self._by_key_norms[row]


class Readout(NamedTuple):
    """The state on entry, and what keys and queries find in it."""

    state: tl.Value
    k_state: tl.Value | None
    q_state: tl.Value | None
    decay_from_start: tl.Operand
    """The decay that both still lack."""


class Chunk:
    """With one gate for each token. Without `q`, it only advances the state."""

    SHORT_KEY = 31
    """Short keys overlap much, and so the delta rule spreads each rounding among the tokens."""

    def __init__(self, op: Recurrence, smem: Mapping[str, tl.Matrix]) -> None:
        """In `smem`, the scores are tril(Q K' * D), and the inverse is (I + tril(K K' * D, -1))^-1 - I.

        Its diagonal is left out so that each token's own residual reaches U unrounded. Where there are
        `readers`, K stands above Q, the inverse above the scores in `squares`, and the gates come twice.
        """
        self.op, self.smem, self.size = op, smem, smem["v" if "v" in smem else "k"].shape[tl.ROWS]
        self.gates = Gates(smem["gates"][:, : self.size])

    @property
    def q(self) -> tl.Matrix | None:
        return self.smem.get("q")

    @property
    def k(self) -> tl.Matrix:
        return self.smem["k"]

    def find_query_norms(self) -> None:
        if self.q and self.op.l2norm:
            self.gates.output_scale.T.store(inverse_length(squares_of(self.q)) * self.op.scale)

    def prepare(self) -> None:
        """The intra-chunk work, which needs no state: fills `scores`, and under the delta rule `inverse`."""
        stack = self.smem.get("readers")
        readers = [stack] if stack else [x for x in (self.q, self.k if self.op.delta else None) if x]
        products = [tl.mma(reader, self.k.T, is_async=True) for reader in readers]
        products = tl.mma_wait(*products) if products else []
        key_norms = inverse_length(self._key_squares(products)) if self.op.l2norm else None
        if key_norms is not None:
            self.gates.scale_by_key_norms(key_norms)
        # From each column's token to each row's. Above the diagonal they may overflow.
        decays = tl.exp2(Gates(self.smem["gates"]).log_decay.T.load() - self.gates.log_decay.load())
        weights = decays * self._with_keys(self.gates.beta)
        decayed = [product * weights for product in products]
        if self.q and not stack:
            self.smem["scores"].store(causal(decayed[0]))
        if self.op.delta:
            lower = -decayed[-1] * (1 if key_norms is None else key_norms)
            inverse = inverse_below_diagonal(lower, fine_dtype(self.k.dtype))
            if stack:
                self.smem["squares"].store(one_above(inverse, causal(decayed[0])))
            else:
                self.smem["inverse"].store(inverse)

    def read_state(
        self, state: tl.Value, meanwhile: Callable[[], None] = lambda: None, widest: int = WIDEST_ROUNDED
    ) -> Readout:
        readers = self._readers()
        used = [reader for reader in readers if reader]
        width = state.shape[tl.COLUMNS]
        step = width if width <= widest or width % ROUNDED_PANEL else ROUNDED_PANEL
        products: list[tl.Value] = []
        for first in range(0, width, step):
            keys = (slice(None), slice(first, first + step))
            sums: Sequence[tl.Value | None] = tl.mma_wait(*products) if products else [None] * len(used)
            terms = self._terms(state[keys])
            products = [_add_products(terms, x[keys].T, total) for x, total in zip(used, sums, strict=True)]
        decay_from_start = self._decay_from_start()
        meanwhile()
        found = iter(tl.mma_wait(*products) if products else [])
        k_state, q_state = (next(found) if reader else None for reader in readers)
        return Readout(state, k_state, q_state, decay_from_start)

    def residual(self, readout: Readout) -> tl.Value:
        """What the values say beyond what the state recalls."""
        values = self.smem["v"].T.load().to(f32)
        if readout.k_state is None:
            return values
        decay = self._with_keys(self.gates.decay_from_start) if self.op.l2norm else readout.decay_from_start
        return values - readout.k_state * decay

    def advance(self, readout: Readout, residual: tl.Value) -> tuple[tl.Value | None, tl.Value]:
        """Starts the MMAs for the output, less its scale, and for the next state."""
        v_new = residual
        if self.op.delta:
            v_new = _add_products(self._terms(residual), self.smem["inverse"].T, residual)
        output = None if readout.q_state is None else readout.q_state * readout.decay_from_start
        decayed_state = readout.state * self.whole_decay()
        decay_to_end = self._with_keys(self.gates.decay_to_end)
        if self.op.delta:
            (v_new,) = tl.mma_wait(v_new)
        if output is not None:
            output = _add_products(self._terms(v_new), self.smem["scores"].T, output)
        return output, self._write(v_new * decay_to_end, decayed_state)

    def scaled(self, output: tl.Value) -> tl.Value:
        return output * (self.gates.output_scale.load() if self.op.l2norm else self.op.scale)

    def _terms(self, left: tl.Value, *, always: bool = False) -> list[tl.Value]:
        """The left operand of an MMA, rounded; and then its next digits, where bf16 has too few."""
        rounded = left.to(self.smem["v"].dtype)
        is_short = self.op.input_types["k"].extent(2) <= self.SHORT_KEY
        if self.op.delta and rounded.dtype == bf16 and (is_short or always):
            return [rounded, (left - rounded.to(f32)).to(bf16)]
        return [rounded]

    def _key_squares(self, products: list[tl.Value]) -> tl.Value:
        """Each row sums to a key's squared length."""
        return diagonal_of(products[-1]) if self.op.delta else squares_of(self.k)

    def _with_keys(self, row: tl.Matrix) -> tl.Value:
        """A row of gates for an MMA with K."""
        return (self.gates.by_key_norms(row) if self.op.l2norm else row).load()

    def _readers(self) -> tuple[tl.Matrix | None, tl.Matrix | None]:
        """The keys and the queries that read the state."""
        return self.k if self.op.delta else None, self.q

    def _decay_from_start(self) -> tl.Operand:
        return self.gates.decay_from_start.load()

    def whole_decay(self) -> tl.Value:
        return self.gates.decay_from_start[:, -1:].load()

    def _write(self, updates: tl.Value, state: tl.Value) -> tl.Value:
        return _add_products(self._terms(updates), self.k, state)


class ChannelGatedChunk(Chunk):
    """With a gate for each key channel. The decays are already in its keys and queries.

    That rounds them once more, and the updates' next digits make up for it at any length of keys.
    """

    SHORT_KEY = 127

    def _readers(self) -> tuple[tl.Matrix | None, tl.Matrix | None]:
        return self.smem.get("decayed_k"), self.smem.get("decayed_q")

    def _decay_from_start(self) -> tl.Operand:
        return 1

    def whole_decay(self) -> tl.Value:
        return self.smem["chunk_decay"].load()

    def _write(self, updates: tl.Value, state: tl.Value) -> tl.Value:
        return _add_products(self._terms(updates, always=True), self.smem["keys_to_end"], state)


def _add_products(terms: Sequence[tl.Value], right: tl.Matrix, total: tl.Value | None) -> tl.Value:
    for term in terms:
        total = tl.mma(term, right, total, is_async=True)
    assert total is not None
    return total


def chunk_in(op: Recurrence, smem: Mapping[str, tl.Matrix]) -> Chunk:
    return (ChannelGatedChunk if "chunk_decay" in smem else Chunk)(op, smem)


def prepared_chunk(head: Head, smem: Mapping[str, tl.Matrix], tokens: tl.Span, keys: tl.Span) -> Chunk:
    """Given its keys and queries, for a block that has no roles."""
    own = {"gates": tl.smem("gates", (GATE_ROWS, tokens.size), f32)}
    own |= {
        name: tl.smem(name, (tokens.size, tokens.size), smem["k"].dtype) for name in ("scores", "inverse")
    }
    chunk = Chunk(head.op, {**own, **smem})
    log_gate = head.log_decay(head.raw_gate(tokens, keys), tokens, keys)
    chunk.gates.fill(log_gate, head.beta(head.raw_beta(tokens), tokens))
    chunk.find_query_norms()
    chunk.prepare()
    return chunk


def causal(products: tl.Value) -> tl.Value:
    """The lower triangle of each square in a stack."""
    rows, size = products.shape
    return tl.where(tl.iota(rows, tl.ROWS) % size >= tl.iota(size, tl.COLUMNS), products, 0.0)


def one_above(upper: tl.Value, lower: tl.Value) -> tl.Value:
    """The first square of one stack, and the second of another."""
    rows, size = upper.shape
    return tl.where(tl.iota(rows, tl.ROWS) < size, upper, lower)


def parts_of(stack: tl.Matrix, *names: str) -> dict[str, tl.Matrix]:
    """The matrices that stand one above another."""
    rows = stack.shape[tl.ROWS] // len(names)
    return {name: stack[place * rows : (place + 1) * rows, :] for place, name in enumerate(names)}


def diagonal_of(square: tl.Value) -> tl.Value:
    """Each row sums to its element on the diagonal."""
    is_diagonal = (tl.iota(square.shape[tl.ROWS], tl.ROWS) ^ tl.iota(MMA_STEP, tl.COLUMNS)) % MMA_STEP == 0
    return tl.where(is_diagonal, diagonal_blocks(square), 0.0)


def squares_of(vectors: tl.Matrix) -> tl.Value:
    """Each row sums to a vector's squared length. The narrower the tile, the fewer lanes share a row."""
    squares = tl.zeros((vectors.shape[tl.ROWS], MMA_STEP))
    for first in range(0, vectors.shape[tl.COLUMNS], MMA_STEP):
        part = vectors[:, first : first + MMA_STEP].load().to(f32)
        squares = squares + part * part
    return squares
