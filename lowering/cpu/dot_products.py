"""`a @ b.T` for a few rows of `a`: dot products with the rows of `b`, which is read once, where it lies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import gcd, nan
from typing import cast

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.dequantized import Dequantized, spread
from tilegate.lowering.cpu.loops import assign, sums_of
from tilegate.lowering.cpu.pairs import PAIR, Paired, Unpaired, multiply_add, to_pairs
from tilegate.lowering.cpu.planes import Planes, is_nan_among, largest_codes
from tilegate.lowering.cpu.registers import Index, Register, choose, chunks, constant, fold, index, loop, when
from tilegate.lowering.cpu.scratch import Stored
from tilegate.lowering.cpu.tiles import LINE_BYTES, Reader, Tile

_LEAD_BYTES, _QUANTISED_LEAD_BYTES, _SCALES_LEAD_BYTES = 4096, 8192, 1024
"""What is prefetched ahead of the loads, in all runs together."""
_STEP = 32
_SHARING_ROWS = 4


@dataclass(frozen=True)
class DotProducts(ABC):
    """`acc += a @ b.T`, or with `starts_at_zero`, `acc = a @ b.T`; for the live rows of `a`."""

    acc: Stored
    a: Stored
    starts_at_zero: bool
    lanes: int
    can_pair: bool

    @property
    def most_rows(self) -> int:
        """Up to here, transposing `b` would cost more than it saves."""
        return 4

    @property
    def runs(self) -> int:
        """The places in `b` that are read at once. Memory serves a few faster than one."""
        return 4 if self.lanes >= 16 else 2

    @abstractmethod
    def emit(self) -> None: ...

    def _in_runs(self, count: int) -> Iterator[list[Index]]:
        """A loop over the rows of `b`, in `count` long runs at once."""
        length = self.acc.shape[COLUMNS] // count
        for first in loop(0, length):
            yield [first + length * run for run in range(count)]

    def _finish(self, row: Index, columns: Sequence[Index], vectors: Sequence[Register]) -> None:
        """The lanes of each vector add up to the product with one of `columns`."""
        acc = self.acc.every(self.acc.shape[COLUMNS] // len(columns), columns[0])
        totals = sums_of(vectors, vectors[0].lanes)
        if not self.starts_at_zero:
            totals += acc.reader(COLUMNS, row, {})(0, len(columns))
        acc.writer(COLUMNS, row)(0, totals)


def _prefetch(b: Tile, row: Index, first: Index, count: int, lead: int) -> None:
    """The lines that lie `lead` bytes after these columns, which may be in a later row."""
    for column in range(0, count, b.line_length):
        b.prefetch(row, first + (column + lead // LINE_BYTES * b.line_length), level=1)


@dataclass(frozen=True)
class Plain(DotProducts):
    b: Tile

    def emit(self) -> None:
        a, b = (self._paired_a(), Paired(self.b)) if self.can_pair else (self.a, self.b)
        for columns in self._in_runs(self.runs):
            for row in loop(0, self.a.live_rows()):
                self._finish(row, columns, self._sums(a, b, row, columns))

    def _paired_a(self) -> Stored:
        if self.a.kind == PAIR:
            return self.a
        pairs = self.acc.storage.scratch.matrix((self.most_rows, self.a.shape[COLUMNS] // 2), PAIR)
        assign(pairs, Paired(self.a), self.lanes, self.a.live_rows())
        return pairs

    @staticmethod
    def _sums(a: Stored, b: Tile, row: Index, columns: Sequence[Index]) -> list[Register]:
        """A vector spans several registers, so that none waits for another."""
        depth = a.shape[COLUMNS]
        step, left = gcd(depth, _STEP), a.reader(COLUMNS, row, {})
        right = [b.reader(COLUMNS, column, {}) for column in columns]

        def multiply(at: Index, acc: list[Register]) -> list[Register]:
            for column in columns:
                _prefetch(b, column, at, step, _LEAD_BYTES // len(columns))
            x = left(at, step)
            return [multiply_add(x, read(at, step), total) for read, total in zip(right, acc, strict=True)]

        return fold(0, depth, step, [constant(0, "f32", step)] * len(columns), multiply)


@dataclass(frozen=True)
class Quantized(DotProducts):
    """Each lane sums a few neighbours in a row of `b`. They share a scale, which multiplies only that sum."""

    b: Dequantized

    @cached_property
    def planes(self) -> Planes:
        return Planes.of(self.b, self.lanes, self.can_pair)

    @property
    def most_rows(self) -> int:
        return _SHARING_ROWS * (3 if self.planes.kind == PAIR else 1)

    def emit(self) -> None:
        """Several rows share the work of decoding. One needs several columns, lest its sums wait."""
        self._start(self.b.stored, _QUANTISED_LEAD_BYTES)
        for groups in self.b.groups:
            self._start(groups, _SCALES_LEAD_BYTES)
        a = self._in_planes()
        one = partial(self._stream, a, 1, self.runs)
        if self.a.shape[ROWS] == 1:
            one()
        else:
            is_one = index(self.a.live_rows()).compare("sle", 1)
            choose(is_one, one, partial(self._stream, a, _SHARING_ROWS, 1))

    def _start(self, source: Tile, lead: int) -> None:
        """A run is short, so its first bytes matter too. They arrive while `a` is put in order."""
        for line in loop(0, lead // (self.runs * LINE_BYTES)):
            for run in range(self.runs):
                source.prefetch(run * source.shape[ROWS] // self.runs, line * source.line_length, level=1)

    @property
    def _has_offsets(self) -> bool:
        """If so, a last plane holds minus the sum of each lane's elements, which takes them off at once."""
        return bool(self.planes.offset or self.b.groups[1:])

    def _place(self, step: Index, plane: int) -> Index:
        return (step * (len(self.planes.order()) + self._has_offsets) + plane) * self.planes.width

    def _in_planes(self) -> Stored:
        depth, planes = self.b.shape[COLUMNS], self.planes
        step, order = planes.elements, planes.order()
        shape = (self.most_rows, cast(int, self._place(ceil_div(depth, step), 0)))
        ordered = self.acc.storage.scratch.matrix(shape, planes.kind)
        source = Unpaired(self.a) if self.a.kind == PAIR else self.a
        for row in loop(0, self.a.live_rows()):
            read, write = source.reader(COLUMNS, row, {}), ordered.writer(COLUMNS, row)
            for start, count in chunks(depth, step):
                numbers = read(start, count).part(0, step)
                for i, picks in enumerate(order):
                    plane = numbers.shuffle(numbers, picks)
                    plane = to_pairs(plane) if planes.kind == PAIR else plane * planes.unit(i)
                    write(self._place(start // step, i), plane)
                if self._has_offsets:
                    sums = sums_of([numbers], step // planes.width).apply("arith.negf")
                    write(self._place(start // step, len(order)), sums.viewed(planes.kind))
        return ordered

    def _stream(self, a: Stored, height: int, runs: int) -> None:
        live = self.a.live_rows()
        for columns in self._in_runs(runs):
            groups = [[self._widened(each, column) for column in columns] for each in self.b.groups]
            for first in loop(0, live if height > 1 else 1, height):
                rows = [first + i for i in range(height)]
                sums = self._sums([a.reader(COLUMNS, row, {}) for row in rows], columns, *groups)
                for i, row in enumerate(rows):
                    with when(index(row).compare("slt", live)):
                        self._finish(row, columns, sums[i::height])

    def _widened(self, groups: Tile, column: Index) -> Reader:
        """The scales or the zero points of a row of `b`, as f32 for each lane of a plane."""
        rows, count = groups.shape
        wide = self.acc.storage.scratch.matrix((1, count), "f32")
        _prefetch(groups, column, 0, count, _SCALES_LEAD_BYTES // self.runs)
        assign(wide, groups.part(column if rows > 1 else 0, 0, wide.shape), self.lanes)
        lanes = self.b.shape[COLUMNS] * self.planes.width // self.planes.elements
        return spread(wide, lanes).reader(COLUMNS, 0, {})

    def _sums(
        self,
        left: list[Reader],
        columns: Sequence[Index],
        scales: list[Reader],
        zero_points: list[Reader] | None = None,
    ) -> list[Register]:
        """For each column and then each row, a vector whose lanes add up to the dot product."""
        b, planes = self.b.stored, self.planes
        step, width = planes.bytes, planes.width
        right = [b.reader(COLUMNS, column, {}) for column in columns]
        count = len(columns) * len(left)

        def multiply(number: Index, carried: list[Register], size: int = step) -> list[Register]:
            def of_groups(read: Reader) -> Register:
                return read(number * width, size * width // step).part(0, width)

            def of_a(plane: int) -> list[Register]:
                return [read(self._place(number, plane), width) for read in left]

            for column in columns:
                _prefetch(b, column, number * step, size, _QUANTISED_LEAD_BYTES // len(columns))
            stored = [read(number * step, size).part(0, step) for read in right]
            sums = [zero := constant(0, "f32", width)] * count
            if self._has_offsets:
                offsets = [*map(of_groups, zero_points)] if zero_points else [zero] * len(columns)
                offsets = [each + planes.offset for each in offsets] if planes.offset else offsets
                sums = [each * x.viewed("f32") for each, x in product(offsets, of_a(len(planes.order())))]
            for alike in zip(*map(planes.terms, stored), strict=True):
                pairs = zip(product(alike, of_a(alike[0][0])), sums, strict=True)
                sums = [multiply_add(x, term, total) for ((_, term), x), total in pairs]
            factors = [scale for scale in map(of_groups, scales) for _ in left]
            acc = [total.fma(*rest) for total, *rest in zip(sums, factors, carried[:count], strict=True)]
            return [*acc, *map(largest_codes, carried[count:], stored)]

        whole, rest = divmod(b.shape[COLUMNS], step)
        largest = [constant(-128, "i8", step)] * len(columns) if planes.misses_nans else []
        carried = fold(0, whole, 1, [constant(0, "f32", width)] * count + largest, multiply)
        carried = multiply(whole, carried, rest) if rest else carried
        if not planes.misses_nans:
            return carried
        nans = list(map(is_nan_among, carried[count:]))
        return [nans[i // len(left)].select(nan, total) for i, total in enumerate(carried[:count])]
