"""The router, and the kernels that sort tokens by expert and sum their results again."""

from math import inf

from tilegate.dialect import kernels
from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import f32, i32
from tilegate.dialect.sizes import Size, ceil_div
from tilegate.passes.schedules.schedule import LOG2_E, Schedule, power_of_two_above

SWEEP = 128
"""Table entries that a block handles at a time."""


class Route(Schedule[kernels.Route]):
    tokens: int
    width: int

    def tiling(self) -> dict[str, int]:
        width = power_of_two_above(self.types["logits"].extent(1))
        return {"tokens": max(4, 1024 // width), "width": width}

    def blocks(self) -> Size:
        return ceil_div(self.types["logits"].shape[0], self.tokens)

    def program(self, logits: tl.Buffer, ids: tl.Buffer, weights: tl.Buffer) -> None:
        tokens, top_k = tl.Span(tl.block_id() * self.tokens, self.tokens), self.op.top_k
        expert = tl.iota(self.width, tl.COLUMNS)
        is_expert = expert < logits.extent(1)
        scores = tl.where(is_expert, logits[tokens, tl.Span(0, self.width)].load().to(f32), -inf)
        keys = tl.maximum(scores, -inf)  # a NaN ranks last

        rank = tl.Variable(tl.full(scores.shape, top_k))
        for choice in tl.loop(0, top_k, carrying=[rank]):
            is_open = rank == top_k
            best = tl.reduce("max", tl.where(is_open, keys, -inf), tl.COLUMNS)
            chosen = tl.reduce("min", tl.where(is_open & (keys == best), expert, self.width), tl.COLUMNS)
            ids[tokens, choice].store(chosen)
            rank.set(tl.where(expert == chosen, choice, rank))

        odds = tl.exp2((scores - tl.reduce("max", keys, tl.COLUMNS)) * LOG2_E)
        counted = tl.where(rank < top_k, odds, 0.0) if self.op.method == "renormalize" else odds
        shares = odds / tl.reduce("sum", counted, tl.COLUMNS)
        for choice in tl.loop(0, top_k):
            weights[tokens, choice].store(tl.reduce("sum", tl.where(rank == choice, shares, 0.0), tl.COLUMNS))


def local_experts(op: kernels.PairKernel, ids: tl.Buffer, start: tl.Value, size: int) -> tl.Value:
    """A row with the local expert of each pair from `start`, or -1 where there is none."""
    given = tl.as_index(ids[tl.Span(start, size)].load())
    is_local = (given >= op.expert_offset) & (given < op.expert_offset + op.experts)
    exists = tl.iota(size, tl.COLUMNS) + start < ids.size(0)
    return tl.where(is_local & exists, given - op.expert_offset, -1)


class CountPairs(Schedule[kernels.CountPairs]):
    EXPERTS_AT_A_TIME = 32

    def blocks(self) -> Size:
        return self.types["counts"].shape[1]

    def program(self, ids: tl.Buffer, counts: tl.Buffer) -> None:
        block, step = tl.block_id(), self.EXPERTS_AT_A_TIME
        chosen = local_experts(self.op, ids, block * self.op.block_pairs, self.op.block_pairs)
        for first in tl.loop(0, self.op.experts, step):
            hits = chosen == tl.iota(step, tl.ROWS) + first
            counts[tl.Span(first, step), block].store(tl.reduce("sum", hits.to(i32), tl.COLUMNS))


class SumCounts(Schedule[kernels.SumCounts]):
    warps = 1

    def blocks(self) -> Size:
        return self.types["counts"].shape[0]

    def program(self, counts: tl.Buffer, earlier: tl.Buffer, group_sizes: tl.Buffer) -> None:
        expert, step = tl.block_id(), 4 * SWEEP
        total = tl.Variable(tl.full((1, 1), 0))
        for first in tl.loop(0, counts.size(1), step, carrying=[total]):
            some = counts[expert, tl.Span(first, step)].load()
            earlier[expert, tl.Span(first, step)].store(total + tl.scan(some, tl.COLUMNS) - some)
            total.set(total + tl.reduce("sum", some, tl.COLUMNS))
        group_sizes[expert].store(total)


class PlanTiles(Schedule[kernels.PlanTiles]):
    """One block for each group. Sizes are clamped, so wild ones cannot overrun the table."""

    warps = 1

    def blocks(self) -> Size:
        return self.types["group_sizes"].extent(0) + self.op.covers_rest

    def program(
        self, group_sizes: tl.Buffer, rows: tl.Buffer, starts: tl.Buffer, tiles: tl.Buffer, live: tl.Buffer
    ) -> None:
        group, groups = tl.block_id(), group_sizes.extent(0)
        row_tile, row_count = self.op.row_tile, rows.size(0)
        start, first_tile = tl.Variable(tl.full((1, 1), 0)), tl.Variable(tl.full((1, 1), 0))
        for first in tl.loop(0, group, SWEEP, carrying=[start, first_tile]):
            sizes = tl.clamp(tl.as_index(group_sizes[tl.Span(first, SWEEP)].load()), 0, row_count)
            sizes = tl.where(tl.iota(SWEEP, tl.COLUMNS) + first < group, sizes, 0)
            start.set(tl.clamp(start + tl.reduce("sum", sizes, tl.COLUMNS), 0, row_count))
            first_tile.set(first_tile + tl.reduce("sum", ceil_div(sizes, row_tile), tl.COLUMNS))
        starts[group].store(start)

        size = tl.where(
            group < groups, tl.clamp(tl.as_index(group_sizes.read(group)), 0, row_count), row_count
        )
        stop = tl.minimum(start + size, row_count)
        for first in tl.loop(0, ceil_div(size, row_tile), SWEEP):
            number = tl.iota(SWEEP, tl.ROWS) + first
            first_row = start + number * row_tile
            entry = tl.where(first_row < stop, first_tile + number, -1)
            for field, value in enumerate((group, first_row, stop)):
                tiles[entry, field].store(value)
        with tl.when(group == tl.block_count() - 1):
            live[0].store(first_tile + ceil_div(stop - start, row_tile))


class PlacePairs(Schedule[kernels.PlacePairs]):
    RIVALS_AT_A_TIME = 16

    def blocks(self) -> Size:
        return self.types["earlier"].shape[1]

    def program(
        self,
        ids: tl.Buffer,
        earlier: tl.Buffer,
        starts: tl.Buffer,
        route_map: tl.Buffer,
        row_of_pair: tl.Buffer,
    ) -> None:
        block, size, step = tl.block_id(), self.op.block_pairs, self.RIVALS_AT_A_TIME
        first = block * size
        pair, expert = tl.iota(size, tl.ROWS) + first, local_experts(self.op, ids, first, size).T
        row = tl.Variable(starts[expert].load() + earlier[expert, block].load())
        for start in tl.loop(first, first + size, step, carrying=[row]):
            is_ahead = tl.iota(step, tl.COLUMNS) + start < pair
            is_rival = local_experts(self.op, ids, start, step) == expert
            row.set(row + tl.reduce("sum", (is_ahead & is_rival).to(i32), tl.COLUMNS))
        placed = tl.where(expert >= 0, row, -1)
        route_map[placed].store(pair // self.op.top_k)
        row_of_pair[tl.Span(first, size)].store(placed.T)


class Combine(Schedule[kernels.Combine]):
    columns: int

    def tiling(self) -> dict[str, int]:
        return {"columns": min(1024, power_of_two_above(self.types["y"].extent(1)))}

    @property
    def pieces(self) -> int:
        return ceil_div(self.types["y"].extent(1), self.columns)

    def blocks(self) -> Size:
        return self.types["y"].shape[0] * self.pieces

    def program(self, rows: tl.Buffer, row_of_pair: tl.Buffer, weights: tl.Buffer, y: tl.Buffer) -> None:
        token, top_k = tl.block_id() // self.pieces, weights.extent(1)
        columns = tl.Span(tl.block_id() % self.pieces * self.columns, self.columns)
        chosen = [row_of_pair.read(token * top_k + choice) for choice in range(top_k)]
        terms = [rows[row, columns].load() for row in chosen]
        total = tl.zeros((1, self.columns))
        for choice, (row, term) in enumerate(zip(chosen, terms, strict=True)):
            total = total + term.to(f32) * tl.where(row >= 0, weights.read(token, choice).to(f32), 0.0)
        y[token, columns].store(total)
