"""Attention for every target and shape."""

from functools import partial

from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.kernels.attention import CPU_SPLIT_ROWS, WIDEST_PART
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import AttentionSchedule, Queries
from tilegate.passes.schedules.attention.redo import store_or_redo
from tilegate.passes.schedules.schedule import MMA_STEP
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.tiling import Rule, Rules, one_of

MOST_KV_BYTES = 32 * 1024
"""A GPU's tile of keys and values. It leaves room for the next one, and registers for the output."""
MOST_TF32_COLUMNS = 128
"""The output that one warp has registers for, where f32 operands are split for 3xTF32."""


class PortableAttention(AttentionSchedule):
    HEAD_STEP = MMA_STEP

    @property
    def is_3xtf32(self) -> bool:
        return self.types["q"].dtype.bits == 32 and self.target.backend == "nvvm"

    def rules(self) -> Rules:
        is_short = self.is_split and not self.target.is_gpu
        rows = one_of(
            [CPU_SPLIT_ROWS, 32, 64] if is_short else [64, 32, 16],
            "each of up to four warps takes 16 queries",
        )
        return {"rows": rows, "keys": self._keys} | ({"warps": self._warps} if self.target.is_gpu else {})

    def _keys(self, **_: int) -> Rule:
        key_bytes = (self.qk_width + self.v_width) * self.types["q"].dtype.bytes * (1 + self.is_3xtf32)
        most = max(MMA_STEP, MOST_KV_BYTES // key_bytes) if self.target.is_gpu else 64
        because = "a warp holds a tile of keys and values in registers beside its output"
        return Rule([keys for keys in (64, 32, 16) if keys <= most], because)

    def _warps(self, rows: int, **_: int) -> Rule:
        across = 2 if self.is_3xtf32 and self.v_width > MOST_TF32_COLUMNS else 1
        return Rule([rows // MMA_STEP * across], "a warp takes 16 queries, and as much output as it can hold")

    def blocks(self) -> Size:
        return self.most_tiles

    def program(self, **buffers: tl.Buffer) -> None:
        for queries in self.own_queries(buffers):
            q, softmax, acc = self.start(queries)
            attend(queries, q, softmax, acc, self.keys)
            store_or_redo(queries, acc, partial(queries.store, softmax, acc))

    def start(self, queries: Queries) -> tuple[tl.Matrix, OnlineSoftmax, tl.Variable]:
        q = tl.smem("queries", (self.rows, self.qk_width), self.target.operand_dtype(self.types["q"].dtype))
        queries.stage(q)
        return q, OnlineSoftmax(self.rows), tl.Variable(tl.zeros((self.rows, self.v_width)))


def attend(
    queries: Queries,
    q: tl.Matrix,
    softmax: OnlineSoftmax,
    acc: tl.Variable,
    tile_keys: int,
    *,
    prefetches: bool = False,
) -> None:
    """Takes in all the keys of `queries`, a tile at a time."""
    for first_key in tl.loop(*queries.key_range(tile_keys), tile_keys):
        keys = tl.Span(first_key, tile_keys)
        if prefetches:
            tl.prefetch(queries.key_window("v", keys, acc.shape[tl.COLUMNS]))
        qk, v = _scores_and_values(queries, q, keys, acc.shape[tl.COLUMNS])
        if prefetches:
            tl.prefetch(
                queries.key_window("k", tl.Span(first_key + tile_keys, tile_keys), q.shape[tl.COLUMNS])
            )
        rescale, probs = queries.update(softmax, qk, keys)
        acc.set(tl.mma(probs, v, acc * rescale))


def _scores_and_values(
    queries: Queries, q: tl.Matrix, keys: tl.Span, v_width: int
) -> tuple[tl.Value, tl.Matrix]:
    """Wide keys come a part at a time and before the values, so that all can share their memory."""
    rows, qk_width = q.shape
    if qk_width <= WIDEST_PART:
        k = queries.staged("k", keys, qk_width, q.dtype)
        v = queries.staged("v", keys, v_width, q.dtype)
        return tl.mma(q, k.T), v
    qk = tl.zeros((rows, keys.size))
    for first in range(0, qk_width, WIDEST_PART):
        width = min(WIDEST_PART, qk_width - first)
        k = queries.staged("k", keys, width, q.dtype, first)
        qk = tl.mma(q[:, first : first + width], k.T, qk)
    return qk, queries.staged("v", keys, v_width, q.dtype)
