"""The weighted sum of each token's rows, which undoes the sort by expert."""

from collections.abc import Sequence
from math import inf

from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.regions import PRODUCT
from tilegate.dialect.kernels.routing import Combine
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.regions import apply_epilogue, load_arguments
from tilegate.passes.schedules.schedule import Buffers, Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rules, halving, one_of, power_of_two_above

LOADED_TOGETHER = 16
"""Rows whose loads are all started before the first is added."""


def shared_term(buffers: Buffers, token: tl.Value, columns: tl.Span) -> tl.Value | None:
    if "shared" not in buffers:
        return None
    weight = buffers["shared_weights"].read(token).to(f32) if "shared_weights" in buffers else 1
    return buffers["shared"][token, columns].load().to(f32) * weight


class PortableCombine(Schedule[Combine]):
    columns: int

    def rules(self) -> Rules:
        widest = min(Combine.COLUMNS, power_of_two_above(self.types["y"].extent(1)))
        widths = halving(widest, widest if self.op.marks_overflows else widest // 2)
        return {"columns": one_of(widths, "a block takes a whole row, or a long run of one")}

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.types["y"].extent(1), self.columns)

    def blocks(self) -> Size:
        return self.types["y"].shape[0] * self.column_tiles

    def program(
        self,
        rows: tl.Buffer,
        row_of_pair: tl.Buffer,
        y: tl.Buffer,
        weights: tl.Buffer | None = None,
        **others: tl.Buffer,
    ) -> None:
        token = tl.block_id() // self.column_tiles
        columns = tl.Span(tl.block_id() % self.column_tiles * self.columns, self.columns)

        def plus(total: tl.Value, choices: Sequence[tl.Operand]) -> tl.Value:
            chosen = [row_of_pair.read(token, choice) for choice in choices]
            shares = [weights.read(token, choice).to(f32) if weights else None for choice in choices]
            terms = [rows[row, columns].load(is_last_use=True) for row in chosen]
            for row, share, term in zip(chosen, shares, terms, strict=True):
                total = total + term.to(f32) * (1 if share is None else tl.where(row >= 0, share, 0.0))
            return total

        region, shared = self.op.epilogue, shared_term(others, token, columns)
        arguments = load_arguments(region, others, tl.Span(token, 1), columns) if region else {}
        top_k, total = row_of_pair.extent(1), tl.zeros((1, self.columns))
        if looped := (top_k - 1) // LOADED_TOGETHER * LOADED_TOGETHER:
            total = running = tl.Variable(total)
            for first in tl.loop(0, looped, LOADED_TOGETHER):
                running.set(plus(running, [first + offset for offset in range(LOADED_TOGETHER)]))
        total = plus(total, range(looped, top_k))
        total = total if shared is None else total + shared
        if overflows := others.get("overflows"):
            count = tl.reduce("sum", (~(abs(total) < inf)).to(i32), tl.COLUMNS)
            overflows[token, tl.block_id() % self.column_tiles].store(count)
        if region:
            total = apply_epilogue(region, arguments | {PRODUCT: total})
        y[token, columns].store(total)


register_schedules(Combine, PortableCombine)
