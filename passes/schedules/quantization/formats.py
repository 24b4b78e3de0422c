"""Quantised formats as functions on tiles. One entry here serves every schedule and target."""

from functools import reduce
from math import frexp
from operator import add

from tilegate.dialect.formats import E2M1_LARGEST, Format
from tilegate.dialect.ir.dtypes import BY_NAME, LARGEST, DType, bf16, f16, f32, i8, i16, i32
from tilegate.dialect.tile import language as tl

_E2M1_LINES = ((2.0, 0), (1.0, 2), (0.5, 4))
LEAST_SCALE = 2.0**-126
MANTISSA_BITS = 23
_UNITS = 1.5 * 2**MANTISSA_BITS
"""Added to a small number, it leaves the nearest integer in the low bits."""


def decode(
    format: Format,
    stored: tl.Value,
    scales: tl.Value | None,
    dtype: DType,
    zero_points: tl.Value | None = None,
) -> tl.Value:
    """Dense stored elements, less their blocks' zero points and times their scales, as `dtype`."""
    if format.integers:
        assert scales is not None
        is_paired = format.element == "int4" and scales.dtype == dtype != f32
        numbers, offset = _offset_pairs(stored, dtype) if is_paired else _offset_integers(format, stored)
        if zero_points is not None:
            offset = tl.broadcast((zero_points.to(f32) + offset).to(numbers.dtype), numbers.shape)
        numbers = numbers - offset
    else:
        numbers = _decode_e2m1(stored, dtype) if format.element == "e2m1" else stored.to(f32)
    if scales is not None:
        scales = scales if scales.dtype == numbers.dtype else decode_scales(scales).to(numbers.dtype)
        numbers = numbers * tl.broadcast(scales, numbers.shape)
    return numbers.to(dtype)


def decode_scales(scales: tl.Value) -> tl.Value:
    return (_unsigned(scales) << MANTISSA_BITS).bitcast(f32) if scales.dtype == i8 else scales.to(f32)


def _decode_e2m1(stored: tl.Value, dtype: DType) -> tl.Value:
    """A code's bits, put at the low end of a wider type's exponent, are its value over a power of two."""
    narrow, shift, power = (bf16, 6, 126) if dtype == bf16 else (f16, 9, 14)
    byte = _unsigned(stored)  # both of its codes at once, in the halves of a word
    sizes = byte * (0x1001 << shift) & 0x0007_0007 << shift
    numbers = _halves(sizes | byte * (0x1001 << 12) & 0x8000_8000, narrow)
    return (numbers if dtype == bf16 else numbers.to(f32)) * 2.0**power


def _offset_integers(format: Format, stored: tl.Value) -> tuple[tl.Value, tl.Operand]:
    """Each plus a constant, and that constant. Put into its mantissa, they need no conversion."""
    codes, sign = (_unpack_nibbles(stored), 8) if format.element == "int4" else (_unsigned(stored), 128)
    return (codes ^ tl.as_value(_UNITS + sign).bitcast(i32)).bitcast(f32), _UNITS + sign


def _offset_pairs(stored: tl.Value, dtype: DType) -> tuple[tl.Value, tl.Operand]:
    """The same for both nibbles of a byte at once, in the 16-bit halves of a word."""
    bits, offset = (0x4308, 128.0 + 8) if dtype == bf16 else (0x6408, 1024.0 + 8)
    return _halves(_unsigned(stored) * (1 | 1 << 12) & 0x000F_000F ^ bits * 0x0001_0001, dtype), offset


def _halves(words: tl.Value, dtype: DType) -> tl.Value:
    words = tl.unsigned(words)
    return tl.interleave([words.to(i16), (words >> 16).to(i16)], tl.COLUMNS).bitcast(dtype)


def encode(
    format: Format, block: tl.Value, dtype: DType, scale_rule: str = "ceil"
) -> tuple[tl.Value, tl.Value]:
    """Each row of `block` as stored elements of `dtype`, and its stored scale."""
    if format.element == "int4":
        needed = tl.reduce("max", tl.maximum(block * (1 / 7), block * (-1 / 8)), tl.COLUMNS)
    else:
        largest = LARGEST.get(dtype, E2M1_LARGEST)
        amax = tl.reduce("max", abs(block), tl.COLUMNS)
        needed = _exponent(amax, largest, scale_rule) if format.scale == "i8" else amax * (1 / largest)
    stored_scale = (
        tl.maximum(needed, LEAST_SCALE) if format.scale == "f32" else needed.to(BY_NAME[format.scale])
    )
    return round_to(format, block * inverse(decode_scales(stored_scale)), dtype), stored_scale


def inverse(scale: tl.Value) -> tl.Value:
    return tl.where(scale >= LEAST_SCALE, 1.0 / scale, 0.0)


def round_to(format: Format, numbers: tl.Value, dtype: DType) -> tl.Value:
    """To the nearest element, with ties to even. What is too large saturates."""
    if format.element == "fp8":
        return numbers.to(dtype)
    if integers := format.integers:
        nearest = (tl.clamp(numbers, float(integers[0]), float(integers[-1])) + _UNITS).bitcast(i32)
        return _pack_nibbles(nearest & 15) if format.element == "int4" else nearest.to(i8)
    # As a function of the size, the code is the least of three lines, which end at 7.
    size = tl.clamp(abs(numbers), 0.0, E2M1_LARGEST)
    codes = reduce(tl.minimum, (size * slope + (_UNITS + start) for slope, start in _E2M1_LINES))
    return _pack_nibbles(codes.bitcast(i32) & 7 | (numbers < 0.0).to(i32) << 3)


def _exponent(amax: tl.Value, largest: float, scale_rule: str) -> tl.Value:
    """ceil(log2(amax / largest)), or the difference of their exponents; biased, and on the bits."""
    fraction, exponent = frexp(largest)
    round_up = round((2 - 2 * fraction) * 2**MANTISSA_BITS) - 1 if scale_rule == "ceil" else 0
    return tl.maximum((tl.unsigned(amax.bitcast(i32)) + round_up >> MANTISSA_BITS) - (exponent - 1), 0)


def expand(kept: tl.Value, metadata: tl.Value) -> tl.Value:
    """Puts each two kept bytes back among the zeros of their four places."""
    first, second = tl.deinterleave(_unsigned(kept.bitcast(i8)), 2, tl.COLUMNS)
    places = tl.unsigned(_unpack_nibbles(metadata))
    word = tl.unsigned(first << (places & 3) * 8 | second << (places >> 2) * 8)
    return tl.interleave([(word >> 8 * place).to(i8) for place in range(4)], tl.COLUMNS).bitcast(kept.dtype)


def prune(format: Format, stored: tl.Value) -> tuple[tl.Value, tl.Value]:
    """The largest two of every four bytes, and their places. A tie keeps the earlier."""
    candidates = tl.deinterleave(_unsigned(stored.bitcast(i8)), 4, tl.COLUMNS)
    keys = [_magnitude(format, byte) << 2 | 3 - place for place, byte in enumerate(candidates)]
    best = reduce(tl.maximum, keys)
    runner_up = reduce(tl.maximum, [tl.where(key == best, 0, key) for key in keys])
    chosen = [3 - (key & 3) for key in (best, runner_up)]
    first, second = tl.minimum(*chosen), tl.maximum(*chosen)
    word = tl.unsigned(reduce(add, (byte << 8 * place for place, byte in enumerate(candidates))))
    kept = tl.interleave([(word >> place * 8).to(i8) for place in (first, second)], tl.COLUMNS)
    return kept.bitcast(stored.dtype), _pack_nibbles(first | second << 2)


def _magnitude(format: Format, byte: tl.Value) -> tl.Value:
    """An integer that orders bytes by size; one with two elements goes by the larger, then the other."""
    if format.element == "fp8":
        return byte & 127
    low, high = byte & 7, tl.unsigned(byte) >> 4 & 7
    return tl.maximum(low, high) << 3 | tl.minimum(low, high)


def _unsigned(stored: tl.Value) -> tl.Value:
    return stored.to(i32, unsigned=True)


def _unpack_nibbles(stored: tl.Value) -> tl.Value:
    return tl.interleave([_unsigned(stored) & 15, _unsigned(stored) >> 4], tl.COLUMNS)


def _pack_nibbles(codes: tl.Value) -> tl.Value:
    low, high = tl.deinterleave(codes, 2, tl.COLUMNS)
    return (low | high << 4).to(i8)
