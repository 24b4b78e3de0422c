"""`a @ b.T` for a few rows of `a`: dot products with the rows of `b`, which is read once, where it lies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import gcd

from tilegate.dialect.ir.sizes import ceil_div, round_up
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.dequantized import Dequantized, spread
from tilegate.lowering.cpu.loops import assign, sums_of
from tilegate.lowering.cpu.pairs import PAIR, Paired, Unpaired, multiply_add, to_pairs
from tilegate.lowering.cpu.planes import Planes
from tilegate.lowering.cpu.registers import Index, Register, choose, chunks, constant, fold, index, loop, when
from tilegate.lowering.cpu.scratch import Stored
from tilegate.lowering.cpu.tiles import LINE_BYTES, Reader, Tile

_RUN_LEAD_BYTES, _LEAD_BYTES = 2048, 8192
"""Between loads and their prefetches, in each of two runs and in a single one."""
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

    @abstractmethod
    def emit(self) -> None: ...

    def _finish(self, row: Index, column: Index, vectors: Sequence[Register]) -> None:
        """The lanes of each vector add up to one of some neighbouring products."""
        totals = sums_of(vectors)
        if not self.starts_at_zero:
            totals += self.acc.reader(COLUMNS, row, {})(column, len(vectors))
        self.acc.writer(COLUMNS, row)(column, totals)


def _prefetch(b: Tile, row: Index, first: Index, count: int) -> None:
    for column in range(0, count, b.line_length):
        b.prefetch(row, first + column)


@dataclass(frozen=True)
class Plain(DotProducts):
    b: Tile

    def emit(self) -> None:
        """In two long runs. More read memory more slowly, as their strides tend to be powers of two."""
        a, b = (self._paired_a(), Paired(self.b)) if self.can_pair else (self.a, self.b)
        run = self.acc.shape[COLUMNS] // 2
        for first in loop(0, run):
            columns = [first, first + run]
            for row in loop(0, self.a.live_rows()):
                for column, vector in zip(columns, self._sums(a, b, row, columns), strict=True):
                    self._finish(row, column, [vector])

    def _paired_a(self) -> Stored:
        if self.a.kind == PAIR:
            return self.a
        pairs = self.acc.storage.scratch.matrix((self.most_rows, self.a.shape[COLUMNS] // 2), PAIR)
        assign(pairs, Paired(self.a), self.lanes, self.a.live_rows())
        return pairs

    @staticmethod
    def _sums(a: Stored, b: Tile, row: Index, columns: Sequence[Index]) -> list[Register]:
        """A vector spans several registers, so that none waits for another."""
        depth, lead = a.shape[COLUMNS], _RUN_LEAD_BYTES // LINE_BYTES * b.line_length
        step, left = gcd(depth, _STEP), a.reader(COLUMNS, row, {})
        right = [b.reader(COLUMNS, column, {}) for column in columns]

        def multiply(at: Index, acc: list[Register]) -> list[Register]:
            for column in columns:
                _prefetch(b, column, at + lead, step)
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
        a = self._in_planes()
        one = partial(self._stream, a, 1, 4 if self.lanes >= 16 else 2)
        if self.a.shape[ROWS] == 1:
            one()
        else:
            choose(
                index(self.a.live_rows()).compare("sle", 1), one, partial(self._stream, a, _SHARING_ROWS, 1)
            )

    def _in_planes(self) -> Stored:
        depth, planes = self.b.shape[COLUMNS], self.planes
        step, order = planes.elements, planes.order()
        shape = (self.most_rows, ceil_div(depth, step) * len(order) * planes.width)
        ordered = self.acc.storage.scratch.matrix(shape, planes.kind)
        source = Unpaired(self.a) if self.a.kind == PAIR else self.a
        for row in loop(0, self.a.live_rows()):
            read, write = source.reader(COLUMNS, row, {}), ordered.writer(COLUMNS, row)
            for start, count in chunks(depth, step):
                numbers = read(start, count).part(0, step)
                for i, picks in enumerate(order):
                    plane = numbers.shuffle(numbers, picks)
                    at = (start // step * len(order) + i) * planes.width
                    write(at, to_pairs(plane) if planes.kind == PAIR else plane)
        return ordered

    def _stream(self, a: Stored, height: int, columns: int) -> None:
        live = self.a.live_rows()
        for column in loop(0, self.acc.shape[COLUMNS], columns):
            groups = [self._widened(each, column, columns) for each in self.b.groups]
            for first in loop(0, live if height > 1 else 1, height):
                rows = [first + i for i in range(height)]
                sums = self._sums([a.reader(COLUMNS, row, {}) for row in rows], column, columns, *groups)
                for i, row in enumerate(rows):
                    with when(index(row).compare("slt", live)):
                        self._finish(row, column, sums[i::height])

    def _ahead(self, columns: int) -> int:
        """The rows of `b` between loads and their prefetches."""
        return round_up(ceil_div(_LEAD_BYTES, self.b.stored.shape[COLUMNS]), columns)

    def _widened(self, groups: Tile, column: Index, columns: int) -> list[Reader]:
        """The scales or the zero points of some rows of `b`, as f32 for each lane of a plane."""
        rows, count = groups.shape
        wide = self.acc.storage.scratch.matrix((columns, count), "f32")
        _prefetch(groups, column + 2 * self._ahead(columns), 0, columns * count)
        for i in range(columns):
            row = groups.part(column + i if rows > 1 else 0, 0, (1, count))
            assign(wide.part(i, 0, row.shape), row, self.lanes)
        lanes = self.b.shape[COLUMNS] * self.planes.width // self.planes.elements
        return [spread(wide, lanes).reader(COLUMNS, i, {}) for i in range(columns)]

    def _sums(
        self,
        left: list[Reader],
        column: Index,
        columns: int,
        scales: list[Reader],
        zero_points: list[Reader] | None = None,
    ) -> list[Register]:
        """For each column and then each row, a vector whose lanes add up to the dot product."""
        b, planes = self.b.stored, self.planes
        step, width, count = planes.bytes, planes.width, len(planes.order())
        right = [b.reader(COLUMNS, column + i, {}) for i in range(columns)]

        def multiply(number: Index, acc: list[Register], size: int = step) -> list[Register]:
            def of_groups(read: Reader) -> Register:
                return read(number * width, size * width // step).part(0, width)

            for i in range(columns):
                _prefetch(b, column + (self._ahead(columns) + i), number * step, size)
            stored = [read(number * step, size).part(0, step) for read in right]
            terms = [
                planes.terms(each, of_groups(zero_points[i]) if zero_points else None)
                for i, each in enumerate(stored)
            ]
            runs = [constant(0, "f32", width)] * len(acc)
            for alike in zip(*terms, strict=True):
                x = [read((number * count + alike[0][0]) * width, width) for read in left]
                pairs = zip(product(alike, x), runs, strict=True)
                runs = [multiply_add(each, term, run) for ((_, term), each), run in pairs]
            runs = [run if planes.unit == 1 else run * planes.unit for run in runs]
            factors = [scale for scale in map(of_groups, scales) for _ in left]
            return [run.fma(*rest) for run, *rest in zip(runs, factors, acc, strict=True)]

        whole, rest = divmod(b.shape[COLUMNS], step)
        acc = fold(0, whole, 1, [constant(0, "f32", width)] * columns * len(left), multiply)
        return multiply(whole, acc, rest) if rest else acc
