"""Preparing a chunk whose tokens have a gate for each key channel: GLA and KDA.

The decay from token j to token i now lies inside the sum over channels, so it must go into the
operands of the MMA. Any token m between the two splits it into decays from j to m and from m
to i, neither of which can overflow. Halving the chunk again and again gives every pair such an m:
the middle of the smallest part that holds both. That is one MMA for each level of halving.

Where a part decays by less than the operands' type has range to spare, its middle serves all
its pairs, as one factor may then grow by what the other shrinks too much. That ends the halving
early, and often before it starts.

K K' is symmetric, so the same MMA has room for Q K' too. Its right operand has the keys of each
part's first half and the queries of its second. The product then has K K' below the diagonal, and
K Q' on and above it.
"""

from tilegate.dialect.ir.dtypes import DType, f16, f32, i32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.linear_attention.chunk import fine_dtype
from tilegate.passes.schedules.schedule import MMA_STEP

STEP = 64
"""Channels whose decays are in registers together, where three results need them."""
MOST_GROWTH = 80
"""Of 2's exponent. It leaves bf16 and f32 room for queries and keys from 2**-40 to 2**40."""


class Panel:
    """Some key channels of a chunk, in shared memory."""

    def __init__(self, size: int, channels: int, dtype: DType) -> None:
        self.q, self.k, self.scratch = (
            tl.smem(name, (size, channels), dtype) for name in ("q", "k", "decayed")
        )
        self.log_gate = tl.smem("log_gate", (size, channels), fine_dtype(dtype))

    def grid(self) -> tuple[tl.Value, tl.Value]:
        """The tokens as a column and as a row. Made outside a loop, they would hold on to registers."""
        size = self.k.shape[tl.ROWS]
        return tl.iota(size, tl.ROWS), tl.iota(size, tl.COLUMNS)

    def survey(self) -> tuple[tl.Value, tl.Value]:
        """Each channel's decay over the whole chunk, and the number of levels that need no MMA of their own.

        Column c of the sums is over the tokens of node c of a binary tree, whose root is node 1.
        """
        size = self.k.shape[tl.ROWS]
        node, depths = tl.iota(MMA_STEP, tl.COLUMNS), range(1, MMA_STEP.bit_length() - 1)
        depth = sum((node >= 1 << bit).to(i32) for bit in depths)
        is_below = tl.unsigned(tl.iota(size, tl.ROWS) + size) >> size.bit_length() - 1 - depth == node
        sums = tl.mma(self.log_gate.T, tl.where(is_below, 1.0, 0.0).to(self.log_gate.dtype))
        whole = tl.exp2(tl.reduce("sum", tl.where(node == 1, sums, 0.0), tl.COLUMNS)).T
        if self.k.dtype == f16:
            return whole, tl.as_value(0)
        # A part's halves lie one level further down the tree.
        usable = tl.where(depth == depths[-1], 0, size.bit_length() - 1 - depth)
        levels = tl.where(abs(sums) <= MOST_GROWTH, size.bit_length() - 1, usable)
        least = tl.smem("levels", (1, 1), i32)
        least.store(tl.reduce("min", tl.reduce("min", levels, tl.COLUMNS), tl.ROWS))
        return whole, tl.scalar(least.load())

    def products(self, joint_levels: tl.Value, *, with_keys: bool) -> tl.Value:
        """With their decays; below the diagonal only `with_keys`. It overwrites q and k."""
        size = self.k.shape[tl.ROWS]
        products = tl.Variable(tl.zeros((size, size)))
        for level in tl.loop(joint_levels, size.bit_length() - 1):
            (row, token), half = self.grid(), tl.as_value(1) << level
            middle = row & -half | half
            decay = self._decay(_is_between(token, row, middle))
            q, k, decay = self.q.load(), self.k.load(), decay.to(self.k.dtype)
            self.scratch.store((tl.where(row >= middle, q, k) if with_keys else q) * decay)
            # Pairs that are further apart are replaced again at their own level.
            products.set(tl.where((row ^ token) & -half != 0, tl.mma(k * decay, self.scratch.T), products))
        (row, token), length = self.grid(), tl.as_value(1) << joint_levels
        return tl.where((row ^ token) < length, self._within_parts(length, with_keys=with_keys), products)

    def write_decayed(self, counts: tl.Value, *copies: tuple[tl.Matrix, tl.Matrix]) -> None:
        """Copies queries or keys to their windows, each row decayed over the tokens that count for it."""
        decay = self._decay(counts)
        for vectors, window in copies:
            self.scratch.store(vectors.load().to(f32) * decay)
            tl.copy(self.scratch, window)

    def _within_parts(self, length: tl.Value, *, with_keys: bool) -> tl.Value:
        """The products that are right for pairs in one part of `length` tokens."""
        row, token = self.grid()
        middle = (row & -length) + (tl.unsigned(length - 1) >> 1)
        signs = tl.where(_is_between(token, row, middle), tl.where(row > middle, 1.0, -1.0), 0.0)
        for first in range(0, self.k.shape[tl.COLUMNS], STEP):
            part = (slice(None), slice(first, first + STEP))
            since_middle = tl.mma(signs, self.log_gate[part])
            decay, q, k = tl.exp2(since_middle), self.q[part].load().to(f32), self.k[part].load().to(f32)
            self.scratch[part].store(k * tl.exp2(-since_middle))
            self.q[part].store(q * decay)
            if with_keys:
                self.k[part].store(k * decay)
        if not with_keys:
            return tl.mma(self.scratch, self.q.T)
        pairs = (self.k, self.scratch), (self.scratch, self.q)
        return tl.where(row > token, *tl.mma_wait(*(tl.mma(x, y.T, is_async=True) for x, y in pairs)))

    def _decay(self, counts: tl.Value) -> tl.Value:
        return tl.exp2(tl.mma(tl.where(counts, 1.0, 0.0), self.log_gate))


def _is_between(token: tl.Value, one: tl.Value, other: tl.Value) -> tl.Value:
    """Whether its gate acts on the way from the earlier of two tokens to the later."""
    return (token > tl.minimum(one, other)) & (token <= tl.maximum(one, other))
