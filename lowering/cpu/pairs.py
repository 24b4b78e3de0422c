"""Operands of AVX-512's BF16 dot product, which multiplies two neighbours along K in each 32-bit lane."""

from __future__ import annotations

from collections.abc import Callable

from tilegate.dialect.ir.dtypes import bf16
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.arithmetic import from_buffer
from tilegate.lowering.cpu.registers import Index, Register, intrinsic, joined
from tilegate.lowering.cpu.scratch import Stored
from tilegate.lowering.cpu.tiles import Reader, Readers, Tile

PAIR = "i32"
PAIR_LANES = 16


def multiply_add(a: Register, b: Register, total: Register) -> Register:
    """Of two vectors of f32, or of pairs."""
    return _by_registers(_dot, total, a, b) if a.kind == PAIR else a.fma(b, total)


def _dot(total: Register, a: Register, b: Register) -> Register:
    return intrinsic("x86.avx512bf16.dpbf16ps.512", [total, a.viewed("bf16"), b.viewed("bf16")], "f32", 16)


def to_pairs(numbers: Register) -> Register:
    """Rounds to the nearest, with ties to even."""

    def convert(low: Register, high: Register) -> Register:
        return intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", [high, low], "bf16", 32).viewed(PAIR)

    step = 2 * PAIR_LANES
    halves = [numbers.part(start, PAIR_LANES) for start in range(0, numbers.lanes + step, PAIR_LANES)]
    words = [convert(*halves[i : i + 2]) for i in range(0, -(-numbers.lanes // PAIR_LANES), 2)]
    return joined(words).part(0, numbers.lanes // 2)


def _by_registers(function: Callable[..., Register], *vectors: Register) -> Register:
    """LLVM neither splits nor pads the operands of an intrinsic."""
    lanes = vectors[0].lanes
    starts = range(0, lanes, PAIR_LANES)
    return joined([function(*(each.part(at, PAIR_LANES) for each in vectors)) for at in starts]).part(
        0, lanes
    )


class Paired(Tile):
    """Every two columns of a tile of bf16 as one."""

    kind = PAIR

    def __init__(self, source: Tile) -> None:
        self.source, self.shape = source, (source.shape[ROWS], source.shape[COLUMNS] // 2)
        self.contiguous_axis = source.contiguous_axis
        self.runs = 2 if self.contiguous_axis == ROWS else 1
        """The places in memory that a pair comes from."""
        self.buffer_bits = 2 * source.buffer_bits // self.runs

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        if axis == ROWS:
            even, odd = (self.source.reader(ROWS, 2 * line + i, {}) for i in range(2))
            return lambda row, lanes: to_pairs(even(row, lanes).interleave(odd(row, lanes)))
        if (bits := self.source.bits()) is not None:
            read_bits = bits.reader(COLUMNS, line, {})
            return lambda position, lanes: read_bits(2 * position, 2 * lanes).viewed(PAIR)
        read = self.source.reader(COLUMNS, line, {})
        return lambda position, lanes: to_pairs(read(2 * position, 2 * lanes))

    def prefetch(self, row: Index, column: Index, level: int = 2) -> None:
        for run in range(self.runs):
            self.source.prefetch(row, 2 * column + run, level)


class Unpaired(Tile):
    """A tile of bf16 that is kept as pairs, since only MMAs read it."""

    kind, contiguous_axis = "f32", COLUMNS

    def __init__(self, pairs: Stored) -> None:
        self.pairs, self.shape = pairs, (pairs.shape[ROWS], 2 * pairs.shape[COLUMNS])

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        assert axis == COLUMNS
        read = self.pairs.reader(COLUMNS, line, {})
        return lambda position, lanes: from_buffer(read(position // 2, lanes // 2).viewed("i16"), bf16)
