"""Keeps device memory busy while a few tokens are routed and sorted, which is all latency.

Only the first experts' weights are prefetched. Later ones would not stay in L2 until their turn.
"""

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.tiling import power_of_two_above

GUESSED_BYTES, PREFETCHED_BYTES = 8 * 2**20, 16 * 2**20
"""What memory delivers while the router runs, and until the GEMM starts. More would hold up the launch."""
BLOCK_BYTES = 128 * 1024


class ExpertPrefetch:
    """Each of a launch's first `blocks` takes some rows of one expert, from among the first `candidates`."""

    def __init__(self, w: ArrayType, candidates: int) -> None:
        row_bytes = w.extent(2) * w.dtype.bytes
        self.candidates = min(candidates, w.extent(0))
        self.rows = power_of_two_above(min(ceil_div(BLOCK_BYTES, row_bytes), w.extent(1)))
        self.shares = ceil_div(w.extent(1), self.rows)
        self.guessers, self.blocks = (
            min(size // (self.rows * row_bytes), self.candidates * self.shares)
            for size in (GUESSED_BYTES, PREFETCHED_BYTES)
        )

    def guess(self, w: tl.Buffer) -> None:
        """For when most experts will be used. It need not wait for the router."""
        with tl.when(tl.block_id() < self.guessers):
            self._share_of(w, tl.block_id() // self.shares)

    def used(self, w: tl.Buffer, group_sizes: tl.Value) -> None:
        """Skips the experts without pairs."""
        used_so_far = tl.scan((group_sizes > 0).to(i32), tl.ROWS)
        expert = tl.scalar(tl.reduce("sum", (used_so_far <= tl.block_id() // self.shares).to(i32), tl.ROWS))
        with tl.when(expert < self.candidates):
            self._share_of(w, expert)

    def _share_of(self, w: tl.Buffer, expert: tl.Value) -> None:
        rows = tl.Span(tl.block_id() % self.shares * self.rows, self.rows)
        tl.prefetch(w[expert, rows, tl.Span(0, w.extent(2))])
