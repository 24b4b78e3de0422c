"""Lazy tiles. Nothing is emitted until a loop asks for a row or a column, a vector at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Shape
from tilegate.lowering.cpu.registers import (
    Index,
    Register,
    constant,
    divisor_of,
    fold,
    index,
    vector_of,
)

LINE_BYTES = 64

Reader: TypeAlias = Callable[[Index, int], Register]
"""Gives so many lanes of one line, from a position along it."""
Writer: TypeAlias = Callable[[Index, Register], None]
Readers: TypeAlias = dict["Tile", Reader]
"""The tiles that have a reader for the same line already."""


def other(axis: int) -> int:
    return ROWS if axis == COLUMNS else COLUMNS


class Tile(ABC):
    shape: Shape
    kind: str
    contiguous_axis: int | None = None
    """The axis along which neighbours lie side by side in memory, if it matters."""
    buffer_bits = 0
    """What an element takes of the buffer that it is read from, if any."""

    @abstractmethod
    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        """Emits what all of a line has in common. A row is the line along `COLUMNS`."""

    def live_rows(self) -> Index:
        """A count of rows past which there are only zeros, and stores are dropped."""
        return self.shape[ROWS]

    def prefetch(self, row: Index, column: Index, level: int = 2) -> None:  # noqa: B027
        """Starts to fetch an element into that level of the cache. It need not exist."""

    @property
    def is_in_buffer(self) -> bool:
        """If so, it likely comes from outside the cache."""
        return self.buffer_bits > 0

    @property
    def line_length(self) -> int:
        """The elements in a cache line of its buffer."""
        return 8 * LINE_BYTES // (self.buffer_bits or 16)

    def bits(self) -> Tile | None:
        """Its elements as integers, if that is how a buffer gives them."""
        return None

    def part(self, row: Index, column: Index, shape: Shape) -> Tile:
        return View(self, shape, (row, column))

    def transposed(self) -> Tile:
        return View(self, self.shape[::-1], (0, 0), is_transposed=True)


class Memory(Tile):
    @abstractmethod
    def writer(self, axis: int, line: Index) -> Writer: ...


class Splat(Tile):
    def __init__(self, shape: Shape, scalar: Register) -> None:
        self.shape, self.kind, self.scalar = shape, scalar.kind, scalar

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        return lambda _, lanes: self.scalar.spread(lanes)


class Iota(Tile):
    def __init__(self, shape: Shape, axis: int) -> None:
        self.shape, self.kind, self.axis = shape, "i32", axis

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        def read(position: Index, lanes: int) -> Register:
            first = index(position if axis == self.axis else line).cast("index_cast", "i32").spread(lanes)
            if axis != self.axis:
                return first
            return first + vector_of(range(lanes), "i32")

        return read


class Broadcast(Tile):
    def __init__(self, shape: Shape, source: Tile) -> None:
        self.shape, self.kind, self.source = shape, source.kind, source

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        read = self.source.reader(axis, line if self.source.shape[other(axis)] > 1 else 0, {})
        if self.source.shape[axis] > 1:
            return read
        return Splat(self.shape, read(0, 1).lane(0)).reader(axis, line, readers)


class View(Tile):
    def __init__(
        self, source: Tile, shape: Shape, origin: tuple[Index, Index], is_transposed: bool = False
    ) -> None:
        self.source, self.shape, self.kind = source, shape, source.kind
        self.origin, self.is_transposed, self.buffer_bits = origin, is_transposed, source.buffer_bits
        self.contiguous_axis = (
            None if source.contiguous_axis is None else self._in_source(source.contiguous_axis)
        )

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        axis = self._in_source(axis)
        read = self.source.reader(axis, self.origin[other(axis)] + line, {})
        return lambda position, lanes: read(self.origin[axis] + position, lanes)

    def prefetch(self, row: Index, column: Index, level: int = 2) -> None:
        if self.is_transposed:
            row, column = column, row
        self.source.prefetch(self.origin[ROWS] + row, self.origin[COLUMNS] + column, level)

    def bits(self) -> Tile | None:
        bits = self.source.bits()
        return bits and View(bits, self.shape, self.origin, self.is_transposed)

    def transposed(self) -> Tile:
        is_whole = self.is_transposed and self.source.shape == self.shape[::-1]
        return self.source if is_whole else super().transposed()

    def _in_source(self, axis: int) -> int:
        return other(axis) if self.is_transposed else axis


class Mapped(Tile):
    """A function of the elements of other tiles."""

    def __init__(
        self, function: Callable[[list[Register]], Register], operands: Sequence[Tile], kind: str
    ) -> None:
        self.function, self.operands = function, operands
        self.shape, self.kind = operands[0].shape, kind
        self.contiguous_axis = next(
            (operand.contiguous_axis for operand in operands if operand.contiguous_axis is not None), None
        )
        self.widest = max(operands, key=lambda operand: operand.buffer_bits)
        self.buffer_bits = self.widest.buffer_bits

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        reads = _shared_readers(self.operands, axis, line, readers)
        return lambda position, lanes: self.function([read(position, lanes) for read in reads])

    def prefetch(self, row: Index, column: Index, level: int = 2) -> None:
        self.widest.prefetch(row, column, level)


class Repeated(Tile):
    """Each column of another tile, several times in a row."""

    def __init__(self, source: Tile, repeats: int) -> None:
        self.source, self.repeats, self.kind = source, repeats, source.kind
        self.shape = (source.shape[ROWS], source.shape[COLUMNS] * repeats)

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        if axis == ROWS:
            return self.source.reader(ROWS, line // self.repeats, {})
        read_source = self.source.reader(COLUMNS, line, {})

        def read(position: Index, lanes: int) -> Register:
            if divisor_of(position, self.repeats) < min(lanes, self.repeats):
                return by_lane(self.kind, lanes, lambda lane: read(position + lane, 1))
            some = read_source(position // self.repeats, ceil_div(lanes, self.repeats))
            return some.shuffle(some, [lane // self.repeats for lane in range(lanes)])

        return read


def by_lane(kind: str, lanes: int, read: Callable[[Index], Register]) -> Register:
    def insert(lane: Index, vector: list[Register]) -> list[Register]:
        return [vector[0].with_lane(lane, read(lane).lane(0))]

    return fold(0, lanes, 1, [constant(0, kind, lanes)], insert)[0]


def _shared_readers(tiles: Sequence[Tile], axis: int, line: Index, readers: Readers) -> list[Reader]:
    for tile in tiles:
        if tile not in readers:
            readers[tile] = cache(tile.reader(axis, line, readers))
    return [readers[tile] for tile in tiles]
