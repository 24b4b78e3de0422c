"""Quantised formats as functions on tiles. One entry here serves every schedule and target."""

from functools import reduce
from math import frexp
from operator import add

from tilegate.dialect.formats import E2M1_LARGEST, Format
from tilegate.dialect.ir.dtypes import BY_NAME, LARGEST, DType, f32, i8, i32
from tilegate.dialect.tile import language as tl

_E2M1_LINES = ((2.0, 0), (1.0, 2), (0.5, 4))
LEAST_SCALE = 2.0**-126
MANTISSA_BITS = 23
UNITS = 1.5 * 2**MANTISSA_BITS
"""Added to a small number, it leaves the nearest integer in the low bits."""


def decode_scales(scales: tl.Value) -> tl.Value:
    """A byte is an exponent, but for 0, which stands for a subnormal number."""
    if scales.dtype != i8:
        return scales.to(f32)
    return tl.maximum(unsigned_bytes(scales) << MANTISSA_BITS, 1 << MANTISSA_BITS - 1).bitcast(f32)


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
        nearest = (tl.clamp(numbers, float(integers[0]), float(integers[-1])) + UNITS).bitcast(i32)
        return _pack_nibbles(nearest & 15) if format.element == "int4" else nearest.to(i8)
    # As a function of the size, the code is the least of three lines, which end at 7.
    size = tl.clamp(abs(numbers), 0.0, E2M1_LARGEST)
    codes = reduce(tl.minimum, (size * slope + (UNITS + start) for slope, start in _E2M1_LINES))
    return _pack_nibbles(codes.bitcast(i32) & 7 | (numbers < 0.0).to(i32) << 3)


def _exponent(amax: tl.Value, largest: float, scale_rule: str) -> tl.Value:
    """ceil(log2(amax / largest)), or the difference of their exponents; biased, and on the bits."""
    fraction, exponent = frexp(largest)
    round_up = round((2 - 2 * fraction) * 2**MANTISSA_BITS) - 1 if scale_rule == "ceil" else 0
    return tl.maximum((tl.unsigned(amax.bitcast(i32)) + round_up >> MANTISSA_BITS) - (exponent - 1), 0)


def expand(kept: tl.Value, metadata: tl.Value) -> tl.Value:
    """Puts each two kept bytes back among the zeros of their four places."""
    first, second = tl.deinterleave(unsigned_bytes(kept.bitcast(i8)), 2, tl.COLUMNS)
    places = tl.unsigned(unpack_nibbles(metadata))
    word = tl.unsigned(first << (places & 3) * 8 | second << (places >> 2) * 8)
    return tl.interleave([(word >> 8 * place).to(i8) for place in range(4)], tl.COLUMNS).bitcast(kept.dtype)


def prune(format: Format, stored: tl.Value) -> tuple[tl.Value, tl.Value]:
    """The largest two of every four bytes, and their places. A tie keeps the earlier."""
    candidates = tl.deinterleave(unsigned_bytes(stored.bitcast(i8)), 4, tl.COLUMNS)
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


def unsigned_bytes(stored: tl.Value) -> tl.Value:
    return stored.to(i32, unsigned=True)


def unpack_nibbles(stored: tl.Value) -> tl.Value:
    return tl.interleave([unsigned_bytes(stored) & 15, unsigned_bytes(stored) >> 4], tl.COLUMNS)


def _pack_nibbles(codes: tl.Value) -> tl.Value:
    low, high = tl.deinterleave(codes, 2, tl.COLUMNS)
    return (low | high << 4).to(i8)
