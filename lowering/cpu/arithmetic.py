"""Element-wise ops on registers. A bf16 or f16 is held as the f32 of the same value."""

from collections.abc import Callable, Sequence
from math import inf, log, nan

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import DType, bf16, f16, i1
from tilegate.dialect.ir.ops import name_of
from tilegate.dialect.ir.types import dtype_of
from tilegate.lowering import fp8
from tilegate.lowering.cpu.registers import Register, constant, emit

_EXP2_SERIES = (1.0, 0.693147042, 0.240229325, 0.0554852202, 0.00967553263, 0.00124673764, 0.000216138083)
"""A least-squares fit to 2^x between 0 and 1, in relative error."""
_LOG2_SERIES = tuple(2 / log(2) / power for power in (1, 3, 5, 7, 9))
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROOT_HALF_BITS = 0x3F3504F3


def register_kind(dtype: DType) -> str:
    """FP8 is held as its bits."""
    return "i8" if dtype.bits == 8 else "f32" if dtype.is_float else dtype.name


def buffer_kind(dtype: DType) -> str:
    """The type by which a buffer's elements are loaded and stored."""
    return "i8" if dtype.bytes == 1 else "i16" if dtype == bf16 else dtype.name


def literal(number: float, dtype: DType) -> Register:
    return constant(fp8.bits_of(number, dtype) if fp8.is_fp8(dtype) else number, register_kind(dtype))


def from_buffer(stored: Register, dtype: DType) -> Register:
    if dtype == bf16:
        return (stored.cast("extui", "i32") << 16).cast("bitcast", "f32")
    if dtype == f16:
        return stored.cast("extf", "f32")
    return stored.compare("ne", 0) if dtype == i1 else stored


def to_buffer(value: Register, dtype: DType) -> Register:
    if dtype == bf16:
        return (value.cast("bitcast", "i32") >> 16).cast("trunci", "i16")
    if dtype == f16:
        return value.cast("truncf", "f16")
    return value.cast("extui", "i8") if dtype == i1 else value


def rounded(value: Register, dtype: DType) -> Register:
    """The nearest number of `dtype`; a tie goes to the even one."""
    if dtype == f16:
        return from_buffer(to_buffer(value, dtype), dtype)
    if dtype != bf16:
        return value
    bits = value.cast("bitcast", "i32")
    nearest = (bits + ((bits >> 16) & 1) + 0x7FFF) & -0x10000
    is_number = value.compare("eq", value)
    return is_number.select(nearest.cast("bitcast", "f32"), value.like(nan))


def exp2(x: Register) -> Register:
    """Results below the least normal number are 0."""
    # At these bounds the power of two below has the bits of 0 and of infinity. A NaN passes both.
    x = x.compare("slt", -127.0).select(-127.0, x)
    x = x.compare("sgt", 128.0).select(128.0, x)
    whole = x.apply("math.floor")
    # Adding 2^23 leaves an integer in the low bits, and unlike fptosi is defined for a NaN.
    power = (whole + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS)).cast("bitcast", "i32") << _MANTISSA_BITS
    return _polynomial(x - whole, _EXP2_SERIES) * power.cast("bitcast", "f32")


def log2(x: Register) -> Register:
    """With x = m 2^e and m near 1, log2 m is an odd series in (m - 1) / (m + 1)."""
    is_subnormal = x.compare("slt", 2.0**-126)
    bits = is_subnormal.select(x * 2.0**24, x).cast("bitcast", "i32")
    exponent = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = (bits - (exponent << _MANTISSA_BITS)).cast("bitcast", "f32")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    whole = is_subnormal.select(exponent - 24, exponent).cast("sitofp", "f32")
    result = ratio.fma(_polynomial(ratio * ratio, _LOG2_SERIES), whole)
    result = x.compare("eq", inf).select(inf, result)
    return x.compare("sgt", 0.0).select(result, x.compare("eq", 0.0).select(-inf, x.like(nan)))


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


_FUNCTIONS: dict[str, Callable[..., Register]] = {
    "arith.truncf": lambda x: x,
    "arith.extf": lambda x: x,
    "arith.maxnumf": lambda a, b: a.extreme("max", b),
    "arith.minnumf": lambda a, b: a.extreme("min", b),
    "math.exp2": exp2,
    "math.log2": log2,
    "math.rsqrt": lambda x: x.like(1.0) / x.apply("math.sqrt"),
}
_EXACT = ("arith.select", "arith.negf", "arith.maxnumf", "arith.minnumf", "arith.maximumf", "arith.minimumf")


def apply(op: ir.OpView, operands: Sequence[Register]) -> Register:
    """An `arith` or `math` op, on scalars or vectors in place of its own operands."""
    name, dtype = name_of(op), dtype_of(op.result)
    if name == "arith.bitcast":
        stored, kind = to_buffer(operands[0], dtype_of(op.operands[0])), buffer_kind(dtype)
        return from_buffer(stored if stored.kind == kind else stored.cast("bitcast", kind), dtype)
    if name in _FUNCTIONS:
        result = _FUNCTIONS[name](*operands)
    else:
        attributes = {key: op.attributes[key] for key in op.attributes}
        values = [operand.ir for operand in operands]
        result = emit(name, values, register_kind(dtype), operands[-1].lanes, **attributes)
    return result if name in _EXACT else rounded(result, dtype)
