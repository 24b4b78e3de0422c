"""Quantised matrices, which are decoded in registers as they are read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilegate.dialect.ir.dtypes import DType, e4m3, e5m2
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.registers import Index, Register, divisor_of, index, vector_of
from tilegate.lowering.cpu.tiles import Broadcast, Reader, Readers, Repeated, Tile, by_lane


class Element(NamedTuple):
    bits: int
    lane_bits: int
    decode: Callable[[Register], Register]
    """To f32, from the top bits of each lane, whatever lies below them."""
    unit: float = 1.0
    """What a decoded 1 stands for."""


def _integer(bits: int) -> Element:
    return Element(bits, 32, lambda top: (top >> 32 - bits).cast("sitofp", "f32"))


def from_f16(bits: Register) -> Register:
    """Unlike arithmetic, this conversion keeps subnormal numbers."""
    return bits.cast("bitcast", "f16").cast("extf", "f32")


def _e4m3(top: Register) -> Register:
    bits = top >> 1 & ~0x407F
    return from_f16(bits | bits + 0x80 & 0x4000)  # only a NaN carries that far


_ELEMENTS = {
    "int4": _integer(4),
    "int8": _integer(8),
    "e2m1": Element(4, 16, lambda top: from_f16(top >> 3 & ~0x71FF), 2.0**14),
    e4m3.name: Element(8, 16, _e4m3, 2.0**8),
    e5m2.name: Element(8, 16, lambda top: from_f16(top & ~0xFF)),
}


class Dequantized(Tile):
    """See `tile.Dequantize`. It is not rounded."""

    kind, contiguous_axis = "f32", COLUMNS

    def __init__(self, name: str, stored: Tile, *groups: Tile) -> None:
        self.name, self.element = name, _ELEMENTS[name]
        self.stored, self.groups = stored, groups
        """The scales, and perhaps the zero points."""
        self.per_byte = 8 // self.element.bits
        self.shape = (stored.shape[ROWS], stored.shape[COLUMNS] * self.per_byte)
        self.buffer_bits = stored.buffer_bits // self.per_byte

    def reader(self, axis: int, line: Index, readers: Readers) -> Reader:
        if axis == ROWS:
            return lambda row, lanes: by_lane(
                self.kind, lanes, lambda lane: self.reader(COLUMNS, row + lane, {})(line, 1)
            )
        element, read_stored = self.element, self.stored.reader(COLUMNS, line, {})
        scales, *zero_points = (
            spread(each, self.shape[COLUMNS]).reader(axis, line, {}) for each in self.groups
        )
        kind, shift = f"i{element.lane_bits}", element.lane_bits - element.bits

        def read(position: Index, lanes: int) -> Register:
            if divisor_of(position, lanes) % self.per_byte == 0:
                stored = read_stored(position // self.per_byte, lanes // self.per_byte)
                stored = stored.shuffle(stored, [lane // self.per_byte for lane in range(lanes)])
                shifts = vector_of([shift - 4 * (lane % self.per_byte) for lane in range(lanes)], kind)
            elif lanes == 1:
                stored = read_stored(position // 2, 1)
                shifts = (index(shift) - (index(position) & 1) * 4).cast("index_cast", kind).spread(1)
            else:
                return by_lane(self.kind, lanes, lambda lane: read(position + lane, 1))
            numbers = element.decode(stored.cast("extui", kind).apply("arith.shli", shifts))
            if element.unit != 1:
                numbers *= element.unit
            if zero_points:
                numbers -= zero_points[0](position, lanes)
            return numbers * scales(position, lanes)

        return read

    def prefetch(self, row: Index, column: Index, level: int = 2) -> None:
        self.stored.prefetch(row, column // self.per_byte, level)


def spread(groups: Tile, columns: int) -> Tile:
    """Each column as many times as makes `columns`. A single row serves for all."""
    rows, count = groups.shape
    return Broadcast((rows, columns), groups if count == 1 else Repeated(groups, columns // count))


def element_name(element: str, stored: DType) -> str:
    return stored.name if element == "fp8" else element
