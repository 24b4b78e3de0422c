"""Turns stored elements into numbers, by their bits where a conversion would take longer."""

from dataclasses import dataclass

from tilegate.dialect.formats import Format
from tilegate.dialect.ir.dtypes import DType, bf16, f16, f32, i16, i32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.quantization.formats import (
    MANTISSA_BITS,
    UNITS,
    decode_scales,
    unpack_nibbles,
    unsigned_bytes,
)

BOTH = 0x0001_0001
"""Times this, a constant serves both halves of a word."""
SIGNS = 0x8000 * BOTH


@dataclass(frozen=True)
class Decoder:
    """Gives (elements - zero points) * scales as `dtype`. Nibbles go two at a time, in a word's halves."""

    format: Format
    dtype: DType
    is_shuffled: bool = False
    """Whether the columns may come in the order of `ordered`, which takes the fewest instructions."""
    may_fold: bool = False
    """Whether the caller can give it `folded` scales."""

    @property
    def is_folded(self) -> bool:
        return self.may_fold and self.format.name == "mxfp4" and self.dtype == bf16

    def folded(self, scales: tl.Value) -> dict[str, tl.Value]:
        """Scales that include the factor of `_e2m1`, which saves a product for each weight.

        Only scales up to 2 have room for it, so larger ones are in "units", by which to multiply a row's sum.
        """
        exponents = unsigned_bytes(scales)
        excess = tl.maximum(tl.reduce("max", exponents, tl.COLUMNS), 128) - 128
        return {
            "scales": (exponents + (126 - excess) << 7).to(i16).bitcast(bf16),
            "units": (excess + 127 << MANTISSA_BITS).bitcast(f32),
        }

    def __call__(
        self, stored: tl.Value, scales: tl.Value | None = None, zero_points: tl.Value | None = None
    ) -> tl.Value:
        if scales is not None and scales.dtype.bits == 8:
            scales = decode_scales(scales).to(self.scale_dtype(scales.dtype))
        if self.format.integers:
            numbers = self._integers(stored, zero_points)
        elif self.format.element == "fp8":
            numbers = stored.to(f32)
        else:
            assert scales is not None
            numbers, factor = self._e2m1(stored)
            numbers = numbers if self.is_folded else numbers.to(scales.dtype) * factor
        if scales is None:
            return numbers.to(self.dtype)
        exact = numbers.dtype if numbers.dtype == scales.dtype else f32
        return (numbers.to(exact) * tl.broadcast(scales.to(exact), numbers.shape)).to(self.dtype)

    def scale_dtype(self, stored: DType) -> DType:
        """The type that holds scales exactly, and leaves least to convert."""
        if stored.bits > 8:
            return stored
        is_held = self.dtype == bf16 or stored.is_float
        return self.dtype if self.format.element == "e2m1" and is_held else f32

    def ordered(self, x: tl.Value) -> tl.Value:
        """Columns in the order of the decoded ones. Those that share a word lie four apart."""
        if not (self.is_shuffled and self.format.per_byte == 2):
            return x
        columns = tl.deinterleave(x, 8, tl.COLUMNS)
        return tl.interleave([columns[first + 4 * half] for first in range(4) for half in (0, 1)], tl.COLUMNS)

    def _integers(self, stored: tl.Value, zero_points: tl.Value | None) -> tl.Value:
        """Put into the mantissa of a constant, they need no conversion."""
        offset: tl.Operand
        if self.format.element == "int4" and self.dtype != f32:
            bits, offset = (0x4308, 128.0 + 8) if self.dtype == bf16 else (0x6408, 1024.0 + 8)
            numbers = self._halves(
                [pair & 0xF * BOTH ^ bits * BOTH for pair in self._pairs(stored)], self.dtype
            )
        else:
            is_narrow = self.format.element == "int4"
            codes, offset = (
                (unpack_nibbles(stored), UNITS + 8) if is_narrow else (unsigned_bytes(stored), UNITS + 128)
            )
            numbers = (codes ^ tl.as_value(offset).bitcast(i32)).bitcast(f32)
        if zero_points is not None:
            offset = tl.broadcast((zero_points.to(f32) + offset).to(numbers.dtype), numbers.shape)
        return numbers - offset

    def _e2m1(self, stored: tl.Value) -> tuple[tl.Value, float]:
        """At the low end of a wider type's exponent, a code's bits are its value over a factor."""
        narrow, shift, factor = (bf16, 6, 2.0**126) if self.dtype == bf16 else (f16, 9, 2.0**14)
        sizes = (7 << shift) * BOTH
        if narrow == f16:
            words = [pair << shift & sizes | pair << 12 & SIGNS for pair in self._pairs(stored)]
            return self._halves(words, narrow), factor
        if self.is_shuffled:  # a byte's two signs move away from its two sizes, and the four do not collide
            word = tl.unsigned(tl.repack(stored, i32))
            moved = (word << 8, word << 2), (word, word >> 6)
            spread = [(signs ^ rest) & (SIGNS | SIGNS >> 4) ^ rest for signs, rest in moved]
            words = [codes << bits for codes in spread for bits in (4, 0)]
        else:  # a signed byte extends the upper sign, and the sums keep it out of other fields
            byte = stored.to(i32)
            words = [byte * (1 << shift | 1 << shift + 12) + (128 << shift) | (byte << 12) + (128 << 12)]
        return self._halves([word & (sizes | SIGNS) for word in words], narrow), factor

    def _pairs(self, stored: tl.Value) -> list[tl.Value]:
        """Words with a nibble at the low end of each half, and other bits above it."""
        if not self.is_shuffled:
            return [unsigned_bytes(stored) * (1 | 1 << 12)]
        words = tl.unsigned(tl.repack(stored, i32))
        return [words >> bits for bits in (0, 4, 8, 12)]

    def _halves(self, words: list[tl.Value], dtype: DType) -> tl.Value:
        if self.is_shuffled:
            return tl.repack(tl.interleave(words, tl.COLUMNS), dtype)
        word = tl.unsigned(*words)
        return tl.interleave([word.to(i16), (word >> 16).to(i16)], tl.COLUMNS).bitcast(dtype)
