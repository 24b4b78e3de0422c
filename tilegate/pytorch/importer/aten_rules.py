"""ATen's ops as ordinary ops.

A rule takes the type of the op's first result and then the op's own arguments. It may return another
float or integer type than torch does, and reduced axes of size 1. It raises ValueError for what it cannot do.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, pi, sqrt
from typing import Any, TypeAlias

from iree.compiler import ir
from torch import ops

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.builders import Operand, cast, elementwise, shape_of
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32, i1, i64
from tilegate.dialect.ir.ops import require
from tilegate.dialect.ir.sizes import Formula, Size
from tilegate.dialect.ir.symbolic import simplify
from tilegate.dialect.ir.types import ArrayType

Rule = Callable[..., Any]
Array: TypeAlias = ir.Value

RULES: dict[Any, Rule] = {}
_NAMESAKES = """exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh sigmoid erf erfc floor ceil trunc round
maximum minimum"""

add, subtract, multiply, divide, where = (
    partial(elementwise, kind) for kind in ("add", "subtract", "multiply", "divide", "where")
)


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(translate: Rule) -> Rule:
        for name, _, overload in (name.partition(".") for name in names.split()):
            RULES[getattr(getattr(ops.aten, name), overload or "default")] = translate
        return translate

    return register


def _in_result_type(kind: str, y: ArrayType, *operands: Operand) -> Array:
    return elementwise(kind, *operands, dtype=y.dtype)


def _compare(kind: str, y: ArrayType, a: Operand, b: Operand) -> Array:
    if kind.startswith("greater"):
        kind, a, b = kind.replace("greater", "less"), b, a
    # As in torch, an array without axes has no say in the width.
    arrays = [x for x in (a, b) if isinstance(x, ir.Value) and shape_of(x)]
    dtype, wide = builders.common_dtype(*arrays), builders.common_dtype(a, b)
    return elementwise(kind, a, b, dtype=dtype if dtype.is_float else wide)


# Elementwise

_LOGIC, _SHIFTS = ("and", "or", "xor"), ("left_shift", "right_shift")
for _kind in _NAMESAKES.split():
    rule(_kind)(partial(_in_result_type, _kind))
for _names, _kind in {
    "neg": "negative",
    "abs": "absolute",
    "mul.Tensor mul.Scalar": "multiply",
    "div.Tensor div.Scalar": "divide",
    "where.self": "where",
    "atan2": "arctan2",
    "copysign.Tensor copysign.Scalar": "copysign",
    "__lshift__.Tensor __lshift__.Scalar": "left_shift",
    "__rshift__.Tensor __rshift__.Scalar": "right_shift",
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": "remainder",
    "fmod.Tensor fmod.Scalar": "fmod",
    **{f"logical_{kind} bitwise_{kind}.Scalar": kind for kind in _LOGIC},
    **{f"bitwise_{kind}.Tensor_Scalar": kind for kind in _SHIFTS},
    **{f"bitwise_{kind}.Tensor bitwise_{kind}.Scalar_Tensor": kind for kind in (*_LOGIC, *_SHIFTS)},
}.items():
    rule(_names)(partial(_in_result_type, _kind))
for _name, _kind in {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _kind))

rule("logical_not bitwise_not")(lambda y, x: builders.invert(cast(x, y.dtype)))
rule("isnan")(lambda y, x: elementwise("not_equal", x, x))
rule("isinf")(lambda y, x: elementwise("equal", elementwise("absolute", cast(x, f32)), inf))
rule("reciprocal")(lambda y, x: divide(1.0, x))
rule("relu")(lambda y, x: elementwise("maximum", x, 0))
rule("leaky_relu")(lambda y, x, slope=0.01: where(elementwise("less", 0, x), x, multiply(x, slope)))
rule("_to_copy clone alias detach lift_fresh_copy")(lambda y, x, **_: x)
RULES[ops.prims.convert_element_type.default] = lambda y, x, _: x
rule("copy")(lambda y, _, x, *__: builders.expand(x, y.shape))
rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")(lambda y, x, exponent: builders.power(x, exponent))


def _sum(kind: str, y: ArrayType, a: Operand, b: Operand, alpha: Any = 1) -> Array:
    return _in_result_type(kind, y, a, b if alpha == 1 else _in_result_type("multiply", y, b, alpha))


rule("add.Tensor add.Scalar")(partial(_sum, "add"))
rule("sub.Tensor sub.Scalar")(partial(_sum, "subtract"))


@rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(y: ArrayType, a: Operand, b: Operand, *, rounding_mode: str | None) -> Array:
    return _in_result_type(f"{rounding_mode}_divide" if rounding_mode else "divide", y, a, b)


@rule("clamp clamp.Tensor hardtanh")
def _clamp(y: ArrayType, x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    for kind, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else _in_result_type(kind, y, x, bound)
    return x


@rule("gelu")
def _gelu(y: ArrayType, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        inner = multiply(add(x, multiply(builders.power(x, 3), 0.044715)), sqrt(2 / pi))
        return multiply(x, elementwise("sigmoid", multiply(inner, 2.0)))
    return multiply(multiply(x, 0.5), elementwise("erfc", multiply(x, -sqrt(0.5))))


# New arrays


@rule("full full_like")
def _full(y: ArrayType, _: object, value: Operand, **options: Any) -> Array:
    return builders.expand(cast(value, y.dtype), y.shape)


rule("empty.memory_format empty_permuted empty_strided")(lambda y, *_, **__: _full(y, None, 0))
rule("scalar_tensor")(lambda y, value, **_: cast(value, y.dtype))


@rule("arange.start_step")
def _arange(y: ArrayType, start: Operand, stop: Operand, step: Operand = 1, **options: Any) -> Array:
    if not y.dtype.is_float:
        start, step = (int(number) if isinstance(number, float) else number for number in (start, step))
    require(not isinstance(start, float) and not isinstance(step, float), "torch computes these in f64")
    places = builders.iota(y.shape[0])
    if start == 0 and step == 1:
        return places
    return add(multiply(cast(places, i64), step), start)


# Views

rule("permute")(lambda y, x, axes: builders.permute(x, axes))
rule("expand")(lambda y, x, *_, **__: builders.expand(x, y.shape))
rule("flip")(lambda y, x, axes: reduce(builders.flip, axes if y.shape else (), x))


def _place(index: Size, length: Size) -> Size:
    if isinstance(index, int):
        return index if index >= 0 else simplify(sizes.maximum(length - -index, 0))
    is_negative = 1 - sizes.at_most(0, index)
    return index if "-" not in str(index) else sizes.maximum(index + is_negative * length, 0)


@rule("slice.Tensor")
def _slice(
    y: ArrayType, x: Array, dim: int = 0, start: Size | None = None, end: Any = None, step: Any = 1
) -> Array:
    require(isinstance(step, int), "the step is dynamic")
    return builders.narrow(x, dim, _place(start or 0, shape_of(x)[dim]), y.shape[dim], step)


@rule("select.int")
def _select(y: ArrayType, x: Array, dim: int, index: Size) -> Array:
    return builders.narrow(x, dim, _place(index, shape_of(x)[dim]), 1)


@rule("slice_scatter")
def _slice_scatter(
    y: ArrayType,
    x: Array,
    part: Array,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Any = 1,
) -> Array:
    require(isinstance(step, int), "the step is dynamic")
    return builders.put_slice(x, dim, _place(start or 0, y.shape[dim]), step, part)


@rule("select_scatter")
def _select_scatter(y: ArrayType, x: Array, part: Array, dim: int, index: Size) -> Array:
    axis = builders.axis_of(x, dim)
    row = builders.reshape(part, (*shape_of(part)[:axis], 1, *shape_of(part)[axis:]))
    return builders.put_slice(x, axis, _place(index, y.shape[axis]), 1, row)


@rule("diagonal")
def _diagonal(y: ArrayType, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    for axis, start in ((dim1, -offset), (dim2, offset)):
        x = builders.narrow(x, axis, max(start, 0), y.shape[-1])
    return builders.diagonal(x, dim1, dim2)


@rule("diagonal_scatter")
def _diagonal_scatter(y: ArrayType, x: Array, part: Array, *where: int) -> Array:
    return builders.put_view(x, lambda whole: _diagonal(ArrayType.of(part), whole, *where), part)


@rule("unfold")
def _unfold(y: ArrayType, x: Array, dim: int, size: Size, step: Size) -> Array:
    if not shape_of(x):
        return builders.expand(x, y.shape)
    return builders.windows(x, dim, y.shape[builders.axis_of(x, dim)], size, step)


@rule("repeat")
def _repeat(y: ArrayType, x: Array, repeats: Sequence[Size]) -> Array:
    shape = (1,) * (len(repeats) - len(shape_of(x))) + shape_of(x)
    apart = builders.reshape(x, [size for extent in shape for size in (1, extent)])
    return builders.expand(apart, [size for pair in zip(repeats, shape, strict=True) for size in pair])


@rule("cat")
def _cat(y: ArrayType, parts: Sequence[Array], dim: int = 0) -> Array:
    filled = [cast(part, y.dtype) for part in parts if 0 not in shape_of(part)]
    return builders.concatenate(filled, dim) if filled else _full(y, None, 0)


@rule("constant_pad_nd")
def _pad(y: ArrayType, x: Array, pads: Sequence[Size], value: Operand = 0) -> Array:
    """A negative pad cuts."""

    def positive(size: Size) -> Size:
        return (
            size if isinstance(size, Formula) and "-" not in str(size) else simplify(sizes.maximum(size, 0))
        )

    for place in range(len(pads) // 2):
        shape, axis, pair = shape_of(x), len(y.shape) - 1 - place, pads[2 * place : 2 * place + 2]
        before, after = (
            [builders.expand(cast(value, y.dtype), (*shape[:axis], pad, *shape[axis + 1 :]))]
            if pad != 0
            else []
            for pad in map(positive, pair)
        )
        x = builders.concatenate([*before, x, *after], axis)
        x = builders.narrow(x, axis, simplify(positive(pair[0]) - pair[0]), y.shape[axis])
    return x


# Reductions


def _axes(x: Array, dim: int | Sequence[int] | None) -> Sequence[int]:
    """torch lets an array without axes be reduced along axis 0."""
    return [] if not shape_of(x) else [dim] if isinstance(dim, int) else dim or range(len(shape_of(x)))


def _reduce(kind: str, y: ArrayType, x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
    return builders.reduce(kind, x if kind.startswith("arg") else cast(x, y.dtype), _axes(x, dim))


def _extreme_and_place(kind: str, y: ArrayType, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
    return [builders.reduce(which, x, _axes(x, dim)) for which in (kind, f"arg{kind}")]


for _names, _kind in {
    "sum.dim_IntList": "sum",
    "prod prod.dim_int": "prod",
    "amax max": "max",
    "amin min": "min",
    "argmax": "argmax",
    "argmin": "argmin",
}.items():
    rule(_names)(partial(_reduce, _kind))
for _kind in ("max", "min"):
    rule(f"{_kind}.dim")(partial(_extreme_and_place, _kind))


@rule("any any.dim any.dims")
def _any(y: ArrayType, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    truths = cast(x, i1)
    return truths if dim == [] else cast(builders.reduce("sum", cast(truths, f32), _axes(x, dim)), i1)


@rule("mean mean.dim")
def _mean(y: ArrayType, x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
    return builders.mean(cast(x, y.dtype), _axes(x, dim))


@rule("var.correction")
def _variance(y: ArrayType, x: Array, dim: Any = None, *, correction: float | None = None, **_: Any) -> Array:
    return builders.variance(x, _axes(x, dim), 1 if correction is None else correction)


@rule("cumsum")
def _cumsum(y: ArrayType, x: Array, dim: int, **_: Any) -> Array:
    return builders.cumsum(builders.reshape(cast(x, y.dtype), y.shape or [1]), dim)


def _below_max(x: Array, dim: int) -> Array:
    wide = cast(x, f32)
    return subtract(wide, builders.reduce("max", wide, _axes(x, dim)))


@rule("_softmax")
def _softmax(y: ArrayType, x: Array, dim: int, half_to_float: bool) -> Array:
    weights = elementwise("exp", _below_max(x, dim))
    return multiply(weights, divide(1.0, builders.reduce("sum", weights, _axes(x, dim))))


@rule("_log_softmax")
def _log_softmax(y: ArrayType, x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = _below_max(x, dim)
    return subtract(
        shifted, elementwise("log", builders.reduce("sum", elementwise("exp", shifted), _axes(x, dim)))
    )


@rule("native_layer_norm")
def _layer_norm(
    y: ArrayType, x: Array, shape: Sequence[Size], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    axes, wide = range(-len(shape), 0), cast(x, f32)
    mean = builders.mean(wide, axes)
    centred = subtract(wide, mean)
    scale = elementwise("rsqrt", add(builders.mean(builders.power(centred, 2), axes), eps))
    normal = multiply(centred, scale)
    normal = normal if weight is None else multiply(normal, weight)
    return [normal if bias is None else add(normal, bias), mean, scale]
