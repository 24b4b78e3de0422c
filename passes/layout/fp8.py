"""FP8 for hardware that has none: conversions as integer arithmetic, and MMAs in 16 bits."""

from math import nan

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import LARGEST, DType, e4m3, e5m2, f16, f32, i8, i16, i32
from tilegate.dialect.ir.ops import find, name_of, parent_of, replace, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.types import is_tile
from tilegate.passes.manager import compiler_pass

_MANTISSA_AND_BIAS = {e4m3: (3, 7), e5m2: (2, 15)}
_SIGN, _NAN = 0x80, 0x7F


@compiler_pass("emulate-fp8")
def emulate_fp8(module: ir.OpView, target: Target) -> None:
    """Where the target has no FP8, leave it nothing to do with such values but move them."""
    if target.has_fp8:
        return
    for mma in find(module, tile.Mma):
        if dtype_of(mma.lhs) in LARGEST and not target.has_warp_mma(dtype_of(mma.lhs)):
            upcast_operands(mma, target)
    for op in walk(module):
        if name_of(op) in ("arith.extf", "arith.truncf") and _is_in_kernel(op):
            value, dtype = tl.Value(op.operands[0]), dtype_of(op.result)
            if value.dtype in LARGEST or dtype in LARGEST:
                with ir.InsertionPoint(op), op.location:
                    converted = (
                        _encode(value.to(f32), dtype) if dtype in LARGEST else _decode(value).to(dtype)
                    )
                replace(op, [converted.ir])


def _is_in_kernel(op: ir.OpView) -> bool:
    """The functions that IREE compiles have conversions too."""
    return name_of(op) != "builtin.module" and (
        tile.KERNEL_ATTRIBUTE in op.attributes or _is_in_kernel(parent_of(op))
    )


def upcast_operands(mma: tile.Mma, target: Target) -> None:
    """f16 holds every FP8 number exactly."""
    with ir.InsertionPoint(mma), mma.location:
        for index, operand in enumerate((mma.lhs, mma.rhs)):
            value = tl.Value(operand) if is_tile(operand) else tl.Matrix(operand).load()
            mma.operands[index] = value.to(target.operand_dtype(f16)).ir


def _decode(value: tl.Value) -> tl.Value:
    code = value.bitcast(i8).to(i16)
    if value.dtype == e5m2:
        return (code << 8).bitcast(f16)
    # In an f16's fields the exponent is 8 too small, and subnormals stay subnormal. Bit 14 repeats the sign.
    small = (code << 7 & ~0x4000).bitcast(f16).to(f32)
    return tl.where(code & _NAN == _NAN, nan, small * 256.0)


def _encode(value: tl.Value, dtype: DType) -> tl.Value:
    """To the nearest, ties to even, and saturating."""
    mantissa, bias = _MANTISSA_AND_BIAS[dtype]
    dropped = 23 - mantissa
    magnitude = tl.minimum(abs(value), LARGEST[dtype])
    bits = tl.unsigned(magnitude.bitcast(i32))
    normal = (bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped) - (127 - bias << mantissa)
    # Added to this power of two, a number is rounded to whole units of the least subnormal.
    subnormal = (magnitude + 2.0 ** (dropped + 1 - bias)).bitcast(i32) & _NAN
    code = tl.where(value != value, _NAN, tl.where(magnitude < 2.0 ** (1 - bias), subnormal, normal))
    return (code | tl.unsigned(value.bitcast(i32)) >> 24 & _SIGN).to(i8).bitcast(dtype)
