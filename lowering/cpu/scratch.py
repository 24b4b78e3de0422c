"""A block's own memory. Every element takes a 32-bit word, or two; places are chosen last."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from tilegate.dialect.ir.ops import create
from tilegate.dialect.ir.sizes import round_up
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Shape
from tilegate.lowering.cpu.registers import Index, Register, constant, emit, index
from tilegate.lowering.cpu.tiles import LINE_BYTES, Memory, Reader, Readers, Writer, other

WORD_BYTES = 4
_LINE_WORDS = LINE_BYTES // WORD_BYTES


@dataclass(eq=False)
class Storage:
    """Some words, and the first and last moments in program order at which they are in use."""

    scratch: Scratch
    words: int
    start: Register
    first: int
    last: int
    offset: int = 0

    def touch(self) -> None:
        self.last = self.scratch.moment


@dataclass(eq=False)
class Scratch:
    """Create it at the top of a function, and call `finish` at the end."""

    memory: ir.Value = field(default_factory=lambda: _allocate(1))
    storages: list[Storage] = field(default_factory=list)
    moment: int = 0

    def matrix(self, shape: Shape, kind: str, slots: int = 1) -> Stored:
        rows, columns = shape
        # An odd number of cache lines to a row spreads a column over all of the cache's sets.
        stride = (round_up(columns, _LINE_WORDS) | _LINE_WORDS) if columns > 4 * _LINE_WORDS else columns
        words = round_up(slots * rows * stride * _words(kind), _LINE_WORDS)
        with ir.InsertionPoint(self.memory.owner):
            storage = Storage(self, words, index(0), self.moment, self.moment)
        self.storages.append(storage)
        return Stored(storage, shape, kind, (stride, 1))

    def advance(self) -> None:
        """Storage that is not used again from here on may be given to another matrix."""
        self.moment += 1

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """What a loop uses from before it must last through all its iterations."""
        earlier = list(self.storages)
        self.advance()
        start = self.moment
        yield
        for storage in earlier:
            if storage.last >= start:
                storage.touch()

    def finish(self) -> int:
        """Gives each storage the lowest place that is free all its life, and returns the bytes in all."""
        placed: list[Storage] = []
        for storage in sorted(self.storages, key=lambda storage: -storage.words):
            for rival in sorted(placed, key=lambda rival: rival.offset):
                coexists = rival.first <= storage.last and storage.first <= rival.last
                if coexists and rival.offset < storage.offset + storage.words:
                    storage.offset = max(storage.offset, rival.offset + rival.words)
            storage.start.ir.owner.attributes["value"] = ir.IntegerAttr.get(
                ir.IndexType.get(), storage.offset
            )
            placed.append(storage)
        words = max((storage.offset + storage.words for storage in placed), default=1)
        self.memory.set_type(_memory_type(words))
        return words * WORD_BYTES


def _memory_type(words: int) -> ir.Type:
    return ir.Type.parse(f"memref<{words}xf32, #iree_codegen.workgroup_local>")


def _allocate(words: int) -> ir.Value:
    no_operands = ir.DenseI32ArrayAttr.get([0, 0])
    return create(
        "memref.alloc", [], [_memory_type(words)], alignment=LINE_BYTES, operandSegmentSizes=no_operands
    ).result


def _words(kind: str) -> int:
    return 2 if kind == "i64" else 1


@dataclass(eq=False)
class Stored(Memory):
    """A matrix in scratch memory. Its strides and offset count elements."""

    storage: Storage
    shape: Shape
    kind: str
    strides: tuple[int, int]
    offset: Index = 0
    filled_rows: Index | None = None
    """Set on an MMA's left operand whose later rows are zero, and mostly left unwritten."""

    def __post_init__(self) -> None:
        self.contiguous_axis = COLUMNS if self.strides[COLUMNS] == 1 else ROWS

    def live_rows(self) -> Index:
        return self.shape[ROWS] if self.filled_rows is None else self.filled_rows

    def part(self, row: Index, column: Index, shape: Shape) -> Stored:
        offset = self.offset + row * self.strides[ROWS] + column * self.strides[COLUMNS]
        return Stored(self.storage, shape, self.kind, self.strides, offset)

    def every(self, step: int, column: Index) -> Stored:
        """The columns that are `step` apart, from `column` on."""
        spaced = self.part(0, column, (self.shape[ROWS], self.shape[COLUMNS] // step))
        return replace(spaced, strides=(self.strides[ROWS], self.strides[COLUMNS] * step))

    def transposed(self) -> Stored:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        start, stride = self._line(axis, line)

        def read(position: Index, lanes: int) -> Register:
            first = start + position * stride
            if stride == _words(self.kind) or lanes == 1:
                return self._load(first, lanes)
            vector = constant(0, self.kind, lanes)
            for lane in range(lanes):
                vector = vector.with_lane(lane, self._load(first + lane * stride, 1).lane(0))
            return vector

        return read

    def writer(self, axis: int, line: Index) -> Writer:
        start, stride = self._line(axis, line)

        def write(position: Index, vector: Register) -> None:
            first = start + position * stride
            if stride == _words(self.kind) or vector.lanes == 1:
                return self._store(first, vector)
            for lane in range(vector.lanes):
                self._store(first + lane * stride, vector.lane(lane).spread(1))

        return write

    def _line(self, axis: int, line: Index) -> tuple[Register, int]:
        """The first word of a line, and the words from one element to the next."""
        self.storage.touch()
        first = self.offset + line * self.strides[other(axis)]
        return self.storage.start + first * _words(self.kind), self.strides[axis] * _words(self.kind)

    def _load(self, word: Register, lanes: int) -> Register:
        words = emit("vector.load", [self.storage.scratch.memory, word.ir], "f32", lanes * _words(self.kind))
        if self.kind == "f32":
            return words
        bits = words.viewed("i64" if self.kind == "i64" else "i32")
        return bits if bits.kind == self.kind else bits.cast("trunci", self.kind)

    def _store(self, word: Register, vector: Register) -> None:
        if self.kind not in ("f32", "i32", "i64"):
            vector = vector.cast("extsi", "i32")
        if self.kind != "f32":
            vector = vector.viewed("f32")
        create("vector.store", [vector.ir, self.storage.scratch.memory, word.ir])
