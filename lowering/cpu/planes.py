"""Ways to decode a whole register of quantised elements, in whatever order takes the fewest instructions.

Each result is a plane. The other operand of a dot product is put into the same order beforehand.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tilegate.dialect.formats import E2M1_LARGEST, NIBBLES
from tilegate.dialect.ir.dtypes import e4m3
from tilegate.lowering.cpu.dequantized import Dequantized, from_f16
from tilegate.lowering.cpu.pairs import PAIR, PAIR_LANES
from tilegate.lowering.cpu.registers import Register, intrinsic, vector_of
from tilegate.lowering.cpu.scratch import WORD_BYTES
from tilegate.runtime.spec import NUMPY_DTYPES

AVX2_LANES = 8

Terms = list[tuple[int, Register]]
"""Vectors that add up to the elements, each with the number of its plane."""


class Planes(ABC):
    kind, width = PAIR, PAIR_LANES
    """Of a plane. Over all planes, a lane's elements lie in one group."""
    offset: float = 0
    """By how much each element is too large."""
    misses_nans = False
    """Whether e4m3's NaN comes out as a number, so that the caller must look for it."""

    def __init__(self, matrix: Dequantized, lanes: int) -> None:
        self.name, self.element = matrix.name, matrix.element
        self.bytes = lanes * WORD_BYTES
        self.elements = self.bytes * matrix.per_byte
        if self.kind != PAIR:
            self.width = self.elements // len(self.order())

    @staticmethod
    def of(matrix: Dequantized, lanes: int, has_pairs: bool) -> "Planes":
        if has_pairs and lanes == PAIR_LANES:
            return (ByteTables if matrix.name in NUMPY_DTYPES else NibbleTables)(matrix, lanes)
        if matrix.name == "e2m1" and lanes == AVX2_LANES:
            return Halves(matrix, lanes)
        if matrix.name == e4m3.name and lanes == AVX2_LANES:
            return Finite(matrix, lanes)
        return (Masked if matrix.name.startswith("int") else Converted)(matrix, lanes)

    @abstractmethod
    def order(self) -> Sequence[Sequence[int]]:
        """The elements of each plane."""

    @abstractmethod
    def terms(self, stored: Register) -> Terms: ...

    def unit(self, plane: int) -> float:
        """What a 1 in that plane stands for."""
        return 1.0

    def _every(self, step: int) -> list[range]:
        return [range(first, self.elements, step) for first in range(step)]


class Converted(Planes):
    """Small floats to f32: the first element of every lane, then the second, and so on."""

    kind = "f32"

    def order(self) -> list[range]:
        return self._every(self.element.lane_bits // self.element.bits)

    def terms(self, stored: Register) -> Terms:
        lanes, bits = stored.viewed(f"i{self.element.lane_bits}"), self.element.bits
        return [
            *enumerate(self.element.decode(lanes << bits * i) for i in reversed(range(len(self.order()))))
        ]

    def unit(self, plane: int) -> float:
        return self.element.unit


class Finite(Converted):
    """e4m3 by way of f16, in two instructions for a register of those."""

    misses_nans = True

    def terms(self, stored: Register) -> Terms:
        factors = vector_of([-128, 0] * self.width, "i8")
        even = intrinsic("x86.avx2.pmadd.ub.sw", [factors, stored], "i16", self.width)
        return [*enumerate(from_f16(bits & ~0x407F) for bits in (even, stored.viewed("i16") >> 1))]


class Masked(Converted):
    """Integers to f32. Made unsigned, they need no shift within a half of their lane."""

    def __init__(self, matrix: Dequantized, lanes: int) -> None:
        super().__init__(matrix, lanes)
        self.offset = 1 << self.element.bits - 1

    def terms(self, stored: Register) -> Terms:
        bits = self.element.bits
        low = stored.apply("arith.xori", -0x78 if bits == 4 else -0x80).viewed("i32")
        fields = [half & (1 << bits) - 1 << at for half in (low, low >> 16) for at in range(0, 16, bits)]
        return [*enumerate(field.cast("sitofp", "f32") for field in fields)]

    def unit(self, plane: int) -> float:
        return 2.0 ** -(plane * self.element.bits % 16)


class Halves(Planes):
    """e2m1 to f32, by looking up a byte that counts the halves above the least element."""

    kind, offset = "f32", E2M1_LARGEST

    def order(self) -> list[range]:
        return self._every(8)

    def terms(self, stored: Register) -> Terms:
        table = vector_of(2 * [int(2 * (number + self.offset)) for number in NIBBLES[self.name]], "i8")
        codes = [(stored.viewed("i32") >> at).viewed("i8") & 15 for at in (0, 4)]
        counts = [intrinsic("x86.avx2.pshuf.b", [table, c], "i8", self.bytes).viewed("i32") for c in codes]
        fields = [word >> half & 255 << at for half in (0, 16) for at in (0, 8) for word in counts]
        return [*enumerate(field.cast("sitofp", "f32") for field in fields)]

    def unit(self, plane: int) -> float:
        return 2.0 ** -(1 + plane // 2 % 2 * 8)


class NibbleTables(Planes):
    """To bf16, by looking each nibble up. An int8 is the sum of its two."""

    def order(self) -> list[range]:
        return self._every(16 // self.element.bits)

    def terms(self, stored: Register) -> Terms:
        tables = (
            [NIBBLES[self.name]] if self.name in NIBBLES else [range(16), np.multiply(NIBBLES["int4"], 16)]
        )
        lanes, terms = stored.viewed("i16"), []
        for nibble in range(4):
            plane, part = divmod(nibble, len(tables))
            table = vector_of(2 * _bf16_bits(tables[part]).tolist(), "i16")  # the lookup reads a fifth bit
            numbers = intrinsic("x86.avx512.permvar.hi.512", [table, lanes >> 4 * nibble], "i16", 32)
            terms.append((plane, numbers.viewed(PAIR)))
        return terms


class ByteTables(Planes):
    """FP8 to bf16, by looking up both of its bytes for the seven bits after the sign."""

    def order(self) -> list[list[int]]:
        """Bytes interleave within 16 in one instruction."""
        return [[i for i in range(self.elements) if i // 8 % 2 == half] for half in range(2)]

    def terms(self, stored: Register) -> Terms:
        sizes = np.arange(128, dtype=np.int8).view(NUMPY_DTYPES[self.name])
        low, high = (
            self._look_up(table, stored) for table in _bf16_bits(sizes).view(np.int8).reshape(-1, 2).T
        )
        high |= stored & -128
        picks = ([i + byte * self.bytes for i in plane for byte in range(2)] for plane in self.order())
        return [*enumerate(low.shuffle(high, each).viewed(PAIR) for each in picks)]

    def _look_up(self, table: np.ndarray, codes: Register) -> Register:
        first, second = (vector_of(half.tolist(), "i8") for half in np.split(table, 2))
        return intrinsic("x86.avx512.vpermi2var.qi.512", [first, codes, second], "i8", self.bytes)


def largest_codes(so_far: Register, stored: Register) -> Register:
    """With their signs set, the bytes of e4m3 go up from -128 for zero to -1 for NaN."""
    return so_far.maximum(stored | -128)


def is_nan_among(largest: Register) -> Register:
    return intrinsic("vector.reduce.smax", [largest], "i8", 0).compare("eq", -1)


def _bf16_bits(numbers: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.asarray(numbers, np.float32).astype(NUMPY_DTYPES["bf16"]).view(np.int16)
