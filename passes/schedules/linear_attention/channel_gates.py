"""Preparing a chunk whose tokens have a gate for each key channel: GLA and KDA.

The decay from token j to token i now lies inside the sum over channels, so it must go into the
operands of the MMA. Any token m between the two splits it into decays from j to m and from m
to i, neither of which can overflow. Halving the chunk again and again gives every pair such an m:
the middle of the smallest part that holds both. That is one MMA for each level of halving.

Where a part decays by less than the operands' type has range to spare, its middle serves all
its pairs, as one factor may then grow by what the other shrinks too much. That ends the halving
early, and often before it starts.

The *readers* are the keys, under the delta rule, above the queries: one MMA has K K' above Q K'.
"""

from collections.abc import Sequence

from tilegate.dialect.ir.dtypes import DType, f16, f32, i32
from tilegate.dialect.kernels.linear_attention import Recurrence
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.chunk import Gates, causal, fine_dtype, one_above
from tilegate.passes.schedules.linear_attention.triangular import inverse_below_diagonal
from tilegate.passes.schedules.schedule import MMA_STEP

STEP = 64
"""Channels of one MMA."""
MOST_GROWTH = 80
"""Of 2's exponent. It leaves bf16 and f32 room for queries and keys from 2**-40 to 2**40."""
NODES = MMA_STEP
"""Of a binary tree over a chunk's tokens, whose root is node 1."""
DEEPEST = NODES.bit_length() - 2


class Spans:
    """Sets of a chunk's tokens to sum gates over. Each is a row of ones and zeros in shared memory."""

    def __init__(self, size: int, dtype: DType) -> None:
        def stored(has_token: tl.Value) -> tl.Matrix:
            rows = tl.smem("spans", has_token.shape, fine_dtype(dtype))
            rows.store(tl.where(has_token, 1.0, 0.0))
            return rows

        (own, token), node = _grid(size), tl.iota(NODES, tl.ROWS)
        self.nodes = stored(tl.unsigned(token + size) >> size.bit_length() - 1 - _depth(node) == node)
        self.from_start, self.to_end = stored(token <= own), stored(token > own)
        self.to_middle = tl.smem("spans", (size, size), fine_dtype(dtype))


class Panel:
    """Some key channels of a chunk. Its tiles have a row for each, so that the gates stay in registers."""

    def __init__(self, log_gate: tl.Value, spans: Spans, dtype: DType) -> None:
        self.size, self.spans = log_gate.shape[tl.ROWS], spans
        self.log_gate, self.levels = log_gate.T.to(fine_dtype(dtype)), self.size.bit_length() - 1
        nodes = self._sums(spans.nodes)
        whole = tl.reduce("sum", tl.where(tl.iota(NODES, tl.COLUMNS) == 1, nodes, 0.0), tl.COLUMNS)
        self.chunk_decay = tl.exp2(whole).T
        self.joint_levels = tl.as_value(0) if dtype == f16 else self._joint_levels(nodes)
        """Those that need no MMA of their own."""

    def products(
        self, given: Sequence[tl.Matrix], k: tl.Matrix, left: tl.Matrix, right: tl.Matrix
    ) -> tl.Value:
        """Of the readers with the keys, decayed. It overwrites `left` and `right`."""
        (own, token), weights = _grid(self.size), self.spans.to_middle
        length = tl.as_value(1) << self.joint_levels
        middle = (own & -length) + (tl.unsigned(length - 1) >> 1)
        weights.store((token <= own).to(f32) - (token <= middle).to(f32))
        since_middle = self._sums(weights)
        _store_scaled([k], tl.exp2(-since_middle), right)
        _store_scaled(given, tl.exp2(since_middle), left)
        products = tl.Variable(_product(left, right))
        for level in tl.loop(self.joint_levels, self.levels):
            (own, token), half = _grid(self.size), tl.as_value(1) << level
            weights.store(tl.where((token <= own) ^ (token <= (own & -half | half)), 1.0, 0.0))
            decay = tl.exp2(self._sums(weights)).to(k.dtype)
            _store_scaled([k], decay, right)
            _store_scaled(given, decay, left)
            # Pairs that are further apart are replaced again at their own level.
            apart = tl.iota(left.shape[tl.ROWS], tl.ROWS) % self.size ^ token
            products.set(tl.where(apart >= half, _product(left, right), products))
        return products

    def decay(self, given: Sequence[tl.Matrix], k: tl.Matrix, readers: tl.Matrix, keys: tl.Matrix) -> None:
        """Stores the readers decayed from the chunk's start, and the keys to its end."""
        _store_scaled(given, tl.exp2(self._sums(self.spans.from_start)), readers)
        _store_scaled([k], tl.exp2(self._sums(self.spans.to_end)), keys)

    def _joint_levels(self, nodes: tl.Value) -> tl.Value:
        depth = _depth(tl.iota(NODES, tl.COLUMNS))
        # A part's halves lie one level further down the tree.
        usable = tl.where(depth == DEEPEST, 0, self.levels - depth)
        levels = tl.smem("levels", (1, nodes.shape[tl.ROWS]), i32)
        levels.T.store(tl.reduce("min", tl.where(abs(nodes) <= MOST_GROWTH, self.levels, usable), tl.COLUMNS))
        return tl.scalar(tl.reduce("min", levels.load(), tl.COLUMNS))

    def _sums(self, weights: tl.Matrix) -> tl.Value:
        return tl.mma(self.log_gate, weights.T)


def squares_from(op: Recurrence, products: tl.Value, gates: Gates, dtype: DType) -> tl.Value:
    """The chunk's inverse, under the delta rule, above its scores."""
    weighted = products * (gates.by_key_norms(gates.decay_to_end) if op.l2norm else gates.decay_to_end).load()
    if not op.delta:
        return causal(weighted)
    lower = -weighted
    if op.l2norm:
        lower *= tl.concatenate([gates.by_key_norms(gates.decay_from_start).T.load()] * 2, tl.ROWS)
    return one_above(inverse_below_diagonal(lower, fine_dtype(dtype)), causal(weighted))


def _store_scaled(given: Sequence[tl.Matrix], factors: tl.Value, stack: tl.Matrix) -> None:
    size = factors.shape[tl.COLUMNS]
    for place, vectors in enumerate(given):
        stack[place * size : (place + 1) * size, :].T.store(vectors.T.load().to(factors.dtype) * factors)


def _product(left: tl.Matrix, right: tl.Matrix) -> tl.Value:
    """In steps, or wgmma's descriptors would push a loop's scalars out of the uniform registers."""
    total, width = None, left.shape[tl.COLUMNS]
    for first in range(0, width, STEP):
        channels = (slice(None), slice(first, min(first + STEP, width)))
        total = tl.mma(left[channels], right[channels].T, total, is_async=True)
    assert total is not None
    return tl.mma_wait(total)[0]


def _depth(node: tl.Value) -> tl.Value:
    return sum(((node >= 2 << bit).to(i32) for bit in range(DEEPEST)), tl.as_value(0))


def _grid(size: int) -> tuple[tl.Value, tl.Value]:
    """The tokens as a column and as a row. Made outside a loop, they would hold on to registers."""
    return tl.iota(size, tl.ROWS), tl.iota(size, tl.COLUMNS)
