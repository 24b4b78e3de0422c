"""The kernels that sort tokens by expert, without atomics."""

from collections.abc import Callable

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.routing import (
    CountPairs,
    PairKernel,
    PlacePairs,
    PlanTiles,
    SortPairs,
    SumCounts,
)
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.routing.prefetching import ExpertPrefetch
from tilegate.passes.schedules.schedule import Schedule, register_schedules

SWEEP = 128
"""Table entries that a block handles at a time."""
NEVER = 2**31 - 1


def local_experts(op: PairKernel, ids: tl.Buffer, start: tl.Value, size: int) -> tl.Value:
    """A row with the local expert of each pair from `start`, or -1 where there is none."""
    given = tl.as_index(ids[tl.Span(start, size)].load())
    is_local = (given >= op.expert_offset) & (given < op.expert_offset + op.experts)
    exists = tl.iota(size, tl.COLUMNS) + start < ids.size(0)
    return tl.where(is_local & exists, given - op.expert_offset, -1)


class PortableCountPairs(Schedule[CountPairs]):
    EXPERTS_AT_A_TIME = 32

    def blocks(self) -> Size:
        return self.types["counts"].shape[1]

    def program(self, ids: tl.Buffer, counts: tl.Buffer) -> None:
        block, step = tl.block_id(), self.EXPERTS_AT_A_TIME
        chosen = local_experts(self.op, ids, block * self.op.block_pairs, self.op.block_pairs)
        for first in tl.loop(0, self.op.experts, step):
            hits = chosen == tl.iota(step, tl.ROWS) + first
            counts[tl.Span(first, step), block].store(tl.reduce("sum", hits.to(i32), tl.COLUMNS))


class PortableSumCounts(Schedule[SumCounts]):
    warps = 1

    def blocks(self) -> Size:
        return self.types["counts"].shape[0]

    def program(self, counts: tl.Buffer, offsets: tl.Buffer, group_sizes: tl.Buffer) -> None:
        expert, step = tl.block_id(), 4 * SWEEP
        total = tl.Variable(tl.full((1, 1), 0))
        for first in tl.loop(0, counts.size(1), step):
            some = counts[expert, tl.Span(first, step)].load()
            offsets[expert, tl.Span(first, step)].store(total + tl.scan(some, tl.COLUMNS) - some)
            total.set(total + tl.reduce("sum", some, tl.COLUMNS))
        group_sizes[expert].store(total)


class PortablePlanTiles(Schedule[PlanTiles]):
    """One block for each group. Sizes are clamped, so wild ones cannot overrun the table."""

    warps = 1

    def blocks(self) -> Size:
        return self.types["group_sizes"].extent(0) + self.op.covers_rest

    def program(
        self, group_sizes: tl.Buffer, rows: tl.Buffer, starts: tl.Buffer, tiles: tl.Buffer, live: tl.Buffer
    ) -> None:
        group, groups = tl.block_id(), group_sizes.extent(0)
        tile_rows, row_count = self.op.tile_rows, rows.size(0)
        given = tl.clamp(tl.as_index(group_sizes.read(group)), 0, row_count)
        start, first_tile = tl.Variable(tl.full((1, 1), 0)), tl.Variable(tl.full((1, 1), 0))
        for first in tl.loop(0, group, SWEEP):
            sizes = tl.clamp(tl.as_index(group_sizes[tl.Span(first, SWEEP)].load()), 0, row_count)
            sizes = tl.where(tl.iota(SWEEP, tl.COLUMNS) + first < group, sizes, 0)
            start.set(tl.clamp(start + tl.reduce("sum", sizes, tl.COLUMNS), 0, row_count))
            first_tile.set(first_tile + tl.reduce("sum", ceil_div(sizes, tile_rows), tl.COLUMNS))
        starts[group].store(start)

        size = tl.where(group < groups, given, row_count)
        stop = tl.minimum(start + size, row_count)
        for first in tl.loop(0, ceil_div(size, tile_rows), SWEEP):
            number = tl.iota(SWEEP, tl.ROWS) + first
            first_row = start + number * tile_rows
            entry = tl.where(first_row < stop, first_tile + number, -1)
            for field, value in enumerate((group, first_row, stop, number)):
                tiles[entry, field].store(value)
        with tl.when(group == tl.block_count() - 1):
            live[0].store(first_tile + ceil_div(tl.unsigned(stop - start), tile_rows))


class PortablePlacePairs(Schedule[PlacePairs]):
    COMPARED_AT_A_TIME = 16
    warps = 8

    def blocks(self) -> Size:
        return self.types["offsets"].shape[1]

    def program(
        self,
        ids: tl.Buffer,
        offsets: tl.Buffer,
        starts: tl.Buffer,
        pair_of_row: tl.Buffer,
        row_of_pair: tl.Buffer,
    ) -> None:
        block, size, step = tl.block_id(), self.op.block_pairs, self.COMPARED_AT_A_TIME
        first = block * size
        pair, expert = tl.iota(size, tl.ROWS) + first, local_experts(self.op, ids, first, size).T
        ahead = tl.full((size, step), 0)
        for start in range(0, size, step):
            is_ahead = tl.iota(step, tl.COLUMNS) + start < tl.iota(size, tl.ROWS)
            others = tl.as_index(ids[tl.Span(first + start, step)].load())
            ahead = ahead + (is_ahead & (others == expert + self.op.expert_offset)).to(i32)
        row = starts[expert].load() + offsets[expert, block].load() + tl.reduce("sum", ahead, tl.COLUMNS)
        placed = tl.where(expert >= 0, row, -1)
        pair_of_row[placed].store(pair)
        row_of_pair[tl.Span(first, size)].store(placed.T)


class PortableSortPairs(Schedule[SortPairs]):
    """A pair's row is the number of pairs that sort before it.

    The first blocks prefetch, and the last ones count the experts' pairs.
    """

    COUNTS, COMPARED_AT_A_TIME = 16, 256

    @property
    def prefetch(self) -> ExpertPrefetch:
        return ExpertPrefetch(self.types["w"], self.COUNTS)

    @property
    def prefetchers(self) -> int:
        return self.prefetch.blocks if "w" in self.types else 0

    def blocks(self) -> Size:
        counters = ceil_div(self.op.experts, self.COUNTS)
        return self.prefetchers + ceil_div(self.types["ids"].shape[0], self.COUNTS) + counters

    def program(
        self,
        ids: tl.Buffer,
        pair_of_row: tl.Buffer,
        row_of_pair: tl.Buffer,
        group_sizes: tl.Buffer,
        w: tl.Buffer | None = None,
    ) -> None:
        size, pairs = self.COUNTS, ids.size(0)
        first_pair = (tl.block_id() - self.prefetchers) * size
        first_expert = first_pair - ceil_div(pairs, size) * size
        if w:
            with tl.when(pairs >= self.op.experts):
                self.prefetch.guess(w)
            with tl.when(first_pair < 0):
                self.prefetch.used(w, self._group_sizes(ids, 0))
        with tl.when((first_pair >= 0) & (first_expert < 0)):
            pair, expert = (
                tl.iota(size, tl.ROWS) + first_pair,
                local_experts(self.op, ids, first_pair, size).T,
            )
            key = expert * pairs + pair
            row = self._count(ids, lambda other, its: tl.where(its < 0, NEVER, its * pairs + other) < key)
            placed = tl.where(expert >= 0, row, -1)
            pair_of_row[placed].store(pair)
            row_of_pair[tl.Span(first_pair, size)].store(placed.T)
        with tl.when(first_expert >= 0):
            group_sizes[tl.Span(first_expert, size)].store(self._group_sizes(ids, first_expert).T)

    def _group_sizes(self, ids: tl.Buffer, first: tl.Operand) -> tl.Value:
        own = tl.iota(self.COUNTS, tl.ROWS) + first
        return self._count(ids, lambda _, its: its == own)

    def _count(self, ids: tl.Buffer, holds: Callable[[tl.Value, tl.Value], tl.Value]) -> tl.Value:
        """For each row of `holds(pairs, their experts)`, the pairs of which it is true."""
        step, count = self.COMPARED_AT_A_TIME, tl.Variable(tl.full((self.COUNTS, 1), 0))
        for first in tl.loop(0, ids.size(0), step):
            hits = holds(tl.iota(step, tl.COLUMNS) + first, local_experts(self.op, ids, first, step))
            count.set(count + tl.reduce("sum", hits.to(i32), tl.COLUMNS))
        return count.get()


register_schedules(CountPairs, PortableCountPairs)
register_schedules(SumCounts, PortableSumCounts)
register_schedules(PlanTiles, PortablePlanTiles)
register_schedules(PlacePairs, PortablePlacePairs)
register_schedules(SortPairs, PortableSortPairs)
