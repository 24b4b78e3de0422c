"""Sparse attention for every target and shape."""

from tilegate.dialect import language as tl
from tilegate.dialect.sizes import Size, ceil_div, round_up
from tilegate.passes.schedules import softmax
from tilegate.passes.schedules.schedule import MMA_STEP, power_of_two_above
from tilegate.passes.schedules.sparse_mla.common import MlaBuffers, MlaSchedule, score_mask

EXCHANGE_ALLOWANCE = 16 * 1024
"""Shared memory kept for moving scores and odds between warps."""


class PortableMla(MlaSchedule):
    depth: int
    """Key channels loaded at a time. If that is all of them, the keys also serve as values."""
    columns: int
    """Value channels of one block."""

    def tiling(self) -> dict[str, int]:
        q, is_gpu = self.types["q"], self.target.is_gpu
        most_heads, most_slots = (32, 32) if is_gpu else (64, 64)
        heads = max(MMA_STEP, min(most_heads, power_of_two_above(q.extent(1))))
        whole_row = round_up(q.extent(2), MMA_STEP)
        row_bytes = whole_row * self.target.operand_dtype(q.dtype).bytes
        rows_that_fit = (self.target.shared_bytes - EXCHANGE_ALLOWANCE) // row_bytes
        tiling = {"heads": heads, "slots": most_slots, "warps": 256 // self.target.lanes}
        columns = round_up(self.op.d_v, MMA_STEP)
        if heads + most_slots <= rows_that_fit and columns <= 512:
            return tiling | {"depth": whole_row, "columns": columns}
        return tiling | {"depth": 64, "columns": min(columns, 256)}

    @property
    def pieces(self) -> int:
        return ceil_div(self.op.d_v, self.columns)

    def blocks(self) -> Size:
        return self.types["q"].shape[0] * (self.head_groups * self.pieces)

    def program(self, **arguments: tl.Buffer) -> None:
        buffers = MlaBuffers(**arguments)
        query, piece = self.query(buffers, tl.block_id() // self.pieces), tl.block_id() % self.pieces
        columns = tl.Span(piece * self.columns, self.columns)
        dtype, key_width = self.target.operand_dtype(buffers.q.dtype), buffers.q.extent(2)
        holds_whole_rows = self.depth >= key_width and self.pieces == 1

        def load_queries(start: tl.Operand) -> tl.Matrix:
            return tl.staged(
                "queries", buffers.q[query.token, query.heads, tl.Span(start, self.depth)], dtype
            )

        def load_keys(rows: tl.Value, start: tl.Operand) -> tl.Matrix:
            return tl.staged("keys", buffers.kv[rows, 0, tl.Span(start, self.depth)], dtype)

        queries = load_queries(0) if holds_whole_rows else None
        peak, mass, total = softmax.start(self.heads, self.columns)
        for first_slot in tl.loop(0, query.length, self.slots, carrying=[peak, mass, total]):
            rows = query.kv_rows(first_slot, self.slots)
            if queries:
                keys = load_keys(rows, 0)
                products, values = tl.mma(queries, keys.T), keys[:, : self.columns]
            else:
                products = partial = tl.Variable(tl.zeros((self.heads, self.slots)))
                for start in tl.loop(0, key_width, self.depth, carrying=[partial]):
                    partial.set(tl.mma(load_queries(start), load_keys(rows, start).T, partial))
                values = tl.staged("values", buffers.kv[rows, 0, columns], dtype)
            scores = self.scores(products, score_mask(rows))
            new_peak = softmax.raise_peak(peak, scores)
            fade, odds = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
            total.set(tl.mma(odds, values, total * fade))
            mass.set(softmax.add_mass(mass, fade, odds))
            peak.set(new_peak)

        buffers.out[query.token, query.heads, columns].store(total * query.normalizer(peak, mass))
        with tl.when(piece == 0):
            query.store_statistics(peak, mass)
