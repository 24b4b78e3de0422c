"""The scalar functions of ordinary ops on tiles, with torch's special values.

Floats are held as f32 and narrow integers as i32. Unlike the activations of a GEMM's epilogue,
each function is right to a few units in the last place over its whole range.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import factorial, inf, log, nan, pi

from tilegate.dialect.graph.ordinary import DIVISIONS
from tilegate.dialect.ir.dtypes import DType, f32, i1, i32, i64
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.values import divide_exactly, elementwise
from tilegate.passes.schedules import activations
from tilegate.passes.schedules.schedule import LOG2_E

MANTISSA_BITS, BIAS = 23, 127
LEAST_NORMAL = 2.0**-126
LN2_HIGH = 0.693359375
"""With so few bits that its product with any exponent is exact."""
LN2_LOW = log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**MANTISSA_BITS
"""Adding it rounds a small float to an integer, which the sum's lowest bits then hold."""
ERFC_SERIES = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)
ROOT_HALF_BITS = 0x3F3504F3
TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB
"""Its first 224 bits."""
WORD = 2**32 - 1
DIVIDED_BITS = 39

DISCONTINUOUS = {"floor", "ceil", "trunc", "round", "equal", "not_equal", "less", "less_equal", *DIVISIONS}
"""They would magnify a rounding that was skipped, so their operands are rounded first."""


def held_as(dtype: DType) -> DType:
    return f32 if dtype.is_float else i32 if 1 < dtype.bits < 32 else dtype


def rounded(value: tl.Value, dtype: DType) -> tl.Value:
    """The number that an array of `dtype` would hold. Integers wrap around."""
    return value.to(dtype).to(held_as(dtype))


def _series(x: tl.Value, coefficients: Sequence[float]) -> tl.Value:
    """The lowest power comes first."""
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], tl.as_value(coefficients[-1]))


def _with_sign_of(x: tl.Value, size: tl.Value) -> tl.Value:
    return (size.bitcast(i32) ^ x.bitcast(i32) & 1 << 31).bitcast(f32)


def _math(name: str, x: tl.Value) -> tl.Value:
    return elementwise(f"math.{name}", [x])


def _scaled(x: tl.Value, exponent: tl.Value) -> tl.Value:
    """Times 2^exponent. Two factors reach both the subnormal results and the largest ones."""
    half = exponent >> 1
    first, second = ((part + BIAS << MANTISSA_BITS).bitcast(f32) for part in (half, exponent - half))
    return x * first * second


def exp(x: tl.Value) -> tl.Value:
    """4^n e^rest. The root of 4^n is a normal float, even where the result is not."""
    bounded = tl.clamp(x, -110.0, 110.0)
    shifted = bounded * (LOG2_E / 2) + ROUNDER
    n, root = shifted - ROUNDER, (shifted.bitcast(i32) + BIAS << MANTISSA_BITS).bitcast(f32)
    rest = bounded - n * (2 * LN2_HIGH) - n * (2 * LN2_LOW)
    return tl.where(x == x, tl.exp2(rest * LOG2_E) * root * root, x)


def exp2(x: tl.Value) -> tl.Value:
    bounded = tl.clamp(x, -160.0, 160.0)
    whole = _math("floor", bounded + 0.5)
    fraction = tl.where(bounded == whole, 1.0, tl.exp2(bounded - whole))
    return tl.where(x == x, _scaled(fraction, whole.to(i32)), x)


def expm1(x: tl.Value) -> tl.Value:
    return tl.where(abs(x) < 0.4, x * _series(x, [1 / factorial(n) for n in range(1, 9)]), exp(x) - 1.0)


def ln(x: tl.Value, *, is_binary: bool = False) -> tl.Value:
    """With x = m 2^e and m near 1, log m is an odd series in (m - 1) / (m + 1)."""
    is_tiny = x < LEAST_NORMAL
    bits = tl.where(is_tiny, x * 2.0**MANTISSA_BITS, x).bitcast(i32)
    exponent = bits - ROOT_HALF_BITS >> MANTISSA_BITS
    m = (bits - (exponent << MANTISSA_BITS)).bitcast(f32)
    s, e = (m - 1.0) / (m + 1.0), (exponent - tl.where(is_tiny, MANTISSA_BITS, 0)).to(f32)
    of_m = s * _series(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    result = of_m * LOG2_E + e if is_binary else of_m + e * LN2_LOW + e * LN2_HIGH
    return tl.where((x > 0.0) & (x < inf), result, tl.where(x == 0.0, -inf, tl.where(x < 0.0, nan, x)))


def log1p(x: tl.Value) -> tl.Value:
    s = x / (x + 2.0)
    return tl.where(abs(x) < 0.3, s * _series(s * s, [2 / n for n in (1, 3, 5, 7, 9)]), ln(1.0 + x))


def tanh(x: tl.Value) -> tl.Value:
    near = x * _series(x * x, [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    far = 1.0 - 2.0 / (tl.exp2(abs(x) * (2 * LOG2_E)) + 1.0)
    return tl.where(abs(x) < 0.3, near, _with_sign_of(x, far))


def erf(x: tl.Value) -> tl.Value:
    terms = [2 / pi**0.5 * (-1) ** n / (factorial(n) * (2 * n + 1)) for n in range(7)]
    return tl.where(abs(x) < 0.6, x * _series(x * x, terms), activations.erf(x))


def erfc(x: tl.Value) -> tl.Value:
    """The Chebyshev fit of Numerical Recipes, whose error is relative."""
    t = 1.0 / (1.0 + abs(x) * 0.5)
    tail = t * tl.exp2((_series(t, ERFC_SERIES) - x * x) * LOG2_E)
    return tl.where(x < 0.0, 2.0 - tail, tail)


def _quadrant(size: tl.Value) -> tuple[tl.Value, tl.Value]:
    """Payne and Hanek's reduction: the nearest multiple of pi / 2, modulo 4, and the angle from it."""
    bits = tl.unsigned(size.bitcast(i32))
    mantissa = (bits & (1 << MANTISSA_BITS) - 1 | 1 << MANTISSA_BITS).to(i64)
    # Only 96 bits of 2 / pi matter: those before them give whole turns, and those after too little.
    shift = tl.clamp(BIAS + 153 - (bits >> MANTISSA_BITS), 0, 159)

    def word(place: int) -> tl.Value:
        choices = [tl.as_value(TWO_OVER_PI >> 32 * (first + place) & WORD, i64) for first in range(5)]
        return reduce(
            lambda chosen, n: tl.where(shift >= 32 * n, choices[n], chosen), range(1, 5), choices[0]
        )

    words = list(map(word, range(4)))
    pairs = (tl.unsigned(words[place + 1] << 32 | words[place]) for place in range(3))
    low, middle, high = (mantissa * (pair >> (shift & 31).to(i64) & WORD) for pair in pairs)
    turns = (tl.unsigned(low) >> 32) + middle + (high << 32)
    quadrant = tl.unsigned(turns + (1 << 61)) >> 62
    angle = (turns - (quadrant << 62)).to(f32) * (pi / 2 * 2.0**-62)
    is_small = size < pi / 4
    return tl.where(is_small, 0, quadrant.to(i32)), tl.where(is_small, size, angle)


def _sine(x: tl.Value, quarter_turns: int) -> tl.Value:
    """Of |x| plus so many quarter turns."""
    quadrant, angle = _quadrant(abs(x))
    quadrant, square = quadrant + quarter_turns, angle * angle
    odd, even = (_series(square, [(-1) ** n / factorial(2 * n + k) for n in range(6 - k)]) for k in (1, 0))
    size = tl.where(quadrant & 1, even, angle * odd)
    return tl.where(abs(x) < inf, tl.where(quadrant & 2, -size, size), nan)


def arctan2(y: tl.Value, x: tl.Value) -> tl.Value:
    """A series for the angle from the nearest multiple of pi / 4."""
    short, long = tl.minimum(abs(x), abs(y)), tl.maximum(abs(x), abs(y))
    slope = tl.where(long == 0.0, 0.0, tl.where(short == long, 1.0, divide_exactly(short, long)))
    is_steep = slope > 2**0.5 - 1
    rest = tl.where(is_steep, (slope - 1.0) / (slope + 1.0), slope)
    angle = rest * _series(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle += tl.where(is_steep, pi / 4, 0.0)
    angle = tl.where(abs(y) > abs(x), pi / 2 - angle, angle)
    angle = tl.where(x.bitcast(i32) < 0, pi - angle, angle)
    return tl.where((x == x) & (y == y), _with_sign_of(y, angle), nan)


def _whole_power(x: tl.Value, y: tl.Value) -> tl.Value:
    """By squaring. A fraction is rounded to 0."""
    result, square, bits = tl.as_value(1, x.dtype), x, x.dtype.bits
    for bit in range(bits - 1):
        result, square = tl.where(y >> bit & 1, result * square, result), square * square
    return tl.where((y < 0) & (abs(x) != 1), 0, result)


def power(x: tl.Value, y: tl.Value) -> tl.Value:
    if not x.dtype.is_float:
        return _whole_power(x, y)
    is_whole, size = _math("floor", y) == y, abs(x)
    is_odd = is_whole & (_math("floor", y * 0.5) != y * 0.5)
    result = tl.where((size == 1.0) & (abs(y) == inf), 1.0, exp(y * ln(size)))
    # A whole power of a whole number is whole, which a rounding error must not spoil.
    is_exact = is_whole & (y > 0.0) & (_math("floor", size) == size) & (result < 2.0**20)
    result = tl.where(is_exact, _math("floor", result + 0.5), result)
    result = tl.where(
        is_odd, _with_sign_of(x, result), tl.where((x < 0.0) & (x > -inf) & ~is_whole, nan, result)
    )
    return tl.where((y == 0.0) | (x == 1.0), 1.0, result)


def trunc(x: tl.Value) -> tl.Value:
    return _with_sign_of(x, _math("floor", abs(x)))


def _unpacked(x: tl.Value) -> tuple[tl.Value, tl.Value]:
    """The mantissa of |x| as an integer, and its biased exponent."""
    bits = tl.unsigned(abs(x).bitcast(i32))
    exponent = tl.maximum(bits >> MANTISSA_BITS, 1)
    return tl.unsigned((bits - (exponent - 1 << MANTISSA_BITS)).to(i64)), exponent


def fmod(a: tl.Value, b: tl.Value) -> tl.Value:
    """Exact for floats too: a long division of the mantissas, as many bits at a time as an i64 holds."""
    if not a.dtype.is_float:
        return tl.where(b == 0, 0, a - trunc_divide(a, b) * b)
    (rest, above), (divisor, exponent) = _unpacked(a), _unpacked(b)
    for done in range(0, 2 * BIAS, DIVIDED_BITS):
        shift = tl.clamp(above - exponent - done, 0, DIVIDED_BITS).to(i64)
        rest = tl.unsigned(rest << shift) % tl.maximum(divisor, 1)
    size = _scaled(rest.to(f32), exponent - (BIAS + MANTISSA_BITS))
    return tl.where(
        (abs(a) < inf) & (abs(b) > 0.0), tl.where(abs(a) < abs(b), a, _with_sign_of(a, size)), nan
    )


def _differs_in_sign(rest: tl.Value, b: tl.Value) -> tl.Value:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def remainder(a: tl.Value, b: tl.Value) -> tl.Value:
    rest = fmod(a, b)
    return tl.where(_differs_in_sign(rest, b), rest + b, rest)


def floor_divide(a: tl.Value, b: tl.Value) -> tl.Value:
    if not a.dtype.is_float:
        return a // tl.where(b == 0, 1, b)
    rest = fmod(a, b)
    nearly = divide_exactly(a - rest, b) - _differs_in_sign(rest, b).to(f32)
    whole = _math("floor", nearly)
    return tl.where(b == 0.0, divide_exactly(a, b), whole + (nearly - whole > 0.5).to(f32))


def trunc_divide(a: tl.Value, b: tl.Value) -> tl.Value:
    if a.dtype.is_float:
        return trunc(divide_exactly(a, b))
    size = abs(a) // tl.where(b == 0, 1, abs(b))
    return tl.where((a ^ b) < 0, -size, size)


def left_shift(a: tl.Value, b: tl.Value) -> tl.Value:
    return tl.where((b >= 0) & (b < a.dtype.bits), a << (b & a.dtype.bits - 1), 0)


def right_shift(a: tl.Value, b: tl.Value) -> tl.Value:
    return a >> tl.where((b >= 0) & (b < a.dtype.bits), b, a.dtype.bits - 1)


FUNCTIONS: dict[str, Callable[..., tl.Value]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": ln,
    "log2": partial(ln, is_binary=True),
    "log1p": log1p,
    "sqrt": partial(_math, "sqrt"),
    "rsqrt": lambda x: divide_exactly(tl.as_value(1.0), _math("sqrt", x)),
    "sin": lambda x: _with_sign_of(x, _sine(x, 0)),
    "cos": partial(_sine, quarter_turns=1),
    "tanh": tanh,
    "sigmoid": activations.sigmoid,
    "erf": erf,
    "erfc": erfc,
    "floor": partial(_math, "floor"),
    "ceil": lambda x: -_math("floor", -x),
    "trunc": trunc,
    "round": lambda x: tl.where(abs(x) < 2.0**23, _with_sign_of(x, abs(x) + 2.0**23 - 2.0**23), x),
    "negative": operator.neg,
    "absolute": abs,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": partial(tl.maximum, propagate_nan=True),
    "minimum": partial(tl.minimum, propagate_nan=True),
    "divide": divide_exactly,
    "arctan2": arctan2,
    "copysign": lambda a, b: _with_sign_of(b, abs(a)),
    "power": power,
    "left_shift": left_shift,
    "right_shift": right_shift,
    "floor_divide": floor_divide,
    "trunc_divide": trunc_divide,
    "remainder": remainder,
    "fmod": fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": tl.where,
}


def call(function: str, operands: Sequence[tl.Value], dtypes: Sequence[DType], result: DType) -> tl.Value:
    """`dtypes` and `result` are the arrays' own types."""
    if function in DISCONTINUOUS or (function == "cast" and not result.is_float):
        operands = list(map(rounded, operands, dtypes))
    if function in ("cast", "to_e4m3"):
        return rounded(operands[0].to(held_as(result)), result)
    value = FUNCTIONS[function](*operands)
    return value if result.is_float or result == i1 else rounded(value, result)
