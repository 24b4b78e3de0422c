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
    is_shuffled: bool = False,
    unit: float = 1.0,
) -> tl.Value:
    """Dense stored elements, less their blocks' zero points and times their scales, as `dtype`.

    If `is_shuffled`, that has 16 bits, and the columns come in the order that `shuffled` gives others.
    The numbers are multiples of `unit`, which is 1 or the `cheapest_unit`.
    """
    if format.integers:
        assert scales is not None
        is_paired = format.element == "int4" and dtype != f32
        numbers, offset = (
            _offset_pairs(stored, dtype, is_shuffled) if is_paired else _offset_integers(format, stored)
        )
        if zero_points is not None:
            offset = tl.broadcast((zero_points.to(f32) + offset).to(numbers.dtype), numbers.shape)
        numbers = (numbers - offset).to(numbers.dtype if scales.dtype == dtype else f32)
    elif format.element == "e2m1":
        assert scales is not None
        numbers, factor = _decode_e2m1(stored, dtype, is_shuffled)
        if unit == 1:
            numbers = numbers * factor
        else:
            scales = (scales if scales.dtype == dtype else decode_scales(scales)) * (factor / unit)
    else:
        numbers = stored.to(f32)
    if scales is not None:
        scales = scales if scales.dtype == numbers.dtype else decode_scales(scales).to(numbers.dtype)
        numbers = numbers * tl.broadcast(scales, numbers.shape)
    return numbers.to(dtype)


def cheapest_unit(format: Format | None, dtype: DType) -> float:
    """In this one, a scale has room for the factor that FP4's bits lack, which halves the multiplications."""
    return 2.0**32 if format and format.element == "e2m1" and dtype == bf16 else 1.0


def shuffled(format: Format, x: tl.Value) -> tl.Value:
    """Columns in the order in which `format` decodes fastest: the halves of a word hold nibbles 4 apart."""
    if format.per_byte == 1:
        return x
    columns = tl.deinterleave(x, 8, tl.COLUMNS)
    return tl.interleave([columns[nibble + 4 * half] for nibble in range(4) for half in (0, 1)], tl.COLUMNS)


def widened_dtype(format: Format, scales: DType, dtype: DType) -> DType:
    """A type that holds `scales` exactly, and from which `decode` has least to convert."""
    return scales if scales.bits > 8 else bf16 if format.element == "e2m1" and dtype == bf16 else f32


def decode_scales(scales: tl.Value) -> tl.Value:
    return (_unsigned(scales) << MANTISSA_BITS).bitcast(f32) if scales.dtype == i8 else scales.to(f32)


def _decode_e2m1(stored: tl.Value, dtype: DType, is_shuffled: bool) -> tuple[tl.Value, float]:
    """A code's bits, put at the low end of a wider type's exponent, are its value over a power of two."""
    narrow, shift, power = (bf16, 6, 126) if dtype == bf16 else (f16, 9, 14)
    sizes, signs = 0x0007_0007 << shift, 0x8000_8000
    if not is_shuffled:
        byte = _unsigned(stored)  # both of its codes at once, in the halves of a word
        numbers = _halves(byte * (0x1001 << shift) & sizes | byte * (0x1001 << 12) & signs, narrow)
    elif narrow == bf16:  # one product makes two copies of a code, which do not overlap
        codes = [(words & 0x000F_000F << low, low) for words in _shifted_words(stored, 8) for low in (0, 4)]
        numbers = _pairs(
            [pair * ((1 << shift | 1 << 12) >> low) & (sizes | signs) for pair, low in codes], bf16
        )
    else:
        numbers = _pairs(
            [words << shift & sizes | words << 12 & signs for words in _shifted_words(stored, 4)], f16
        )
    return (numbers if dtype == bf16 else numbers.to(f32)), 2.0**power


def _offset_integers(format: Format, stored: tl.Value) -> tuple[tl.Value, tl.Operand]:
    """Each plus a constant, and that constant. Put into its mantissa, they need no conversion."""
    codes, sign = (_unpack_nibbles(stored), 8) if format.element == "int4" else (_unsigned(stored), 128)
    return (codes ^ tl.as_value(_UNITS + sign).bitcast(i32)).bitcast(f32), _UNITS + sign


def _offset_pairs(stored: tl.Value, dtype: DType, is_shuffled: bool) -> tuple[tl.Value, tl.Operand]:
    """The same for two nibbles at once, in the 16-bit halves of a word."""
    bits, offset = (0x4308, 128.0 + 8) if dtype == bf16 else (0x6408, 1024.0 + 8)
    if is_shuffled:
        return _pairs(
            [w & 0x000F_000F ^ bits * 0x0001_0001 for w in _shifted_words(stored, 4)], dtype
        ), offset
    return _halves(_unsigned(stored) * (1 | 1 << 12) & 0x000F_000F ^ bits * 0x0001_0001, dtype), offset


def _shifted_words(stored: tl.Value, step: int) -> list[tl.Value]:
    words = tl.unsigned(tl.repack(stored, i32))
    return [words >> bits for bits in range(0, 16, step)]


def _pairs(words: list[tl.Value], dtype: DType) -> tl.Value:
    return tl.repack(tl.interleave(words, tl.COLUMNS), dtype)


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
