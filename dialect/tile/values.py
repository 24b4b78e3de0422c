"""Scalars and tiles as Python objects whose operators emit `arith` and `math` ops.

Each operator gives what Python's would, within its type's range, or raises.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from numbers import Integral, Real
from typing import TypeAlias

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import DType, f32, i1, i32, i64
from tilegate.dialect.ir.ops import create
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import Position, Shape
from tilegate.dialect.tile.types import TileType, is_tile, shape_of

# Each operation's op for integers and for floats.
EXACT = "exact"
_ARITHMETIC = {
    "+": ("addi", "addf"),
    "-": ("subi", "subf"),
    "*": ("muli", "mulf"),
    "/": (None, "divf"),
    "//": ("divui", None),
    "%": ("remui", None),
    "maximum": ("maxsi", "maxnumf"),
    "minimum": ("minsi", "minnumf"),
    "maximum or NaN": ("maxsi", "maximumf"),
    "minimum or NaN": ("minsi", "minimumf"),
    "&": ("andi", None),
    "|": ("ori", None),
    "^": ("xori", None),
    "<<": ("shli", None),
    ">>": ("shrui", None),
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "//": 1, "|": 0, "^": 0, "<<": 0, ">>": 0}
_BITWISE = ("&", "|", "^")
# The numbers of arith's predicates: signed for integers; ordered for floats, except "!=".
_PREDICATES = {"==": (0, 1), "!=": (1, 13), "<": (2, 4), "<=": (3, 5), ">": (4, 2), ">=": (5, 3)}


class Value:
    """A scalar or a tile. Python numbers mix in, and shapes broadcast as in NumPy."""

    is_unsigned = False
    """Whether `//`, `%` and `>>` can ignore its sign; see `unsigned`."""

    def __init__(self, value: ir.Value, *, is_unsigned: bool = False) -> None:
        self.ir, self.is_unsigned = value, is_unsigned

    def get(self) -> Value:
        return self

    @property
    def dtype(self) -> DType:
        return dtype_of(self.ir)

    @property
    def shape(self) -> Shape:
        return shape_of(self.ir)

    @property
    def T(self) -> Value:
        op = tile.Transpose.build([self.ir], [TileType(self.shape[::-1], self.dtype).mlir])
        return Value(op.result, is_unsigned=self.is_unsigned)

    def __getitem__(self, key: tuple[slice, slice]) -> Value:
        origin, shape = sliced(self.shape, key)
        op = tile.Slice.build([self.ir], [TileType(shape, self.dtype).mlir], origin=origin)
        return Value(op.result, is_unsigned=self.is_unsigned)

    def to(self, dtype: DType, *, unsigned: bool = False) -> Value:
        """The same number in another type. An `unsigned` integer's top bit is no sign."""
        old, unsigned = self.dtype, unsigned or self.dtype == i1
        if old == checked_dtype(dtype):
            return self.get()
        if dtype == i1:
            return self != 0
        if old.is_float and dtype.is_float:
            if f32 not in (old, dtype) and dtype.bits <= old.bits:
                return self.to(f32).to(dtype)
            name = "extf" if dtype.bits > old.bits else "truncf"
        elif old.is_float or dtype.is_float:
            name = "fptosi" if old.is_float else "uitofp" if unsigned else "sitofp"
        else:
            name = "trunci" if dtype.bits < old.bits else "extui" if unsigned else "extsi"
        return Value(elementwise(f"arith.{name}", [self], dtype).ir, is_unsigned=name == "extui")

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type of the same width."""
        if checked_dtype(dtype).bits != self.dtype.bits:
            raise TypeError(f"cannot bitcast {self.dtype} to {dtype}, which has another width")
        return self.get() if dtype == self.dtype else elementwise("arith.bitcast", [self], dtype)

    def steps_in(self, size: Operand) -> Value:
        """See `ceil_div`. One less than an unsigned divisor is unsigned too."""
        return (size + Value((self - 1).ir, is_unsigned=self.get().is_unsigned)) // self

    def __abs__(self) -> Value:
        return elementwise("math.absf", [self]) if self.dtype.is_float else unsigned(maximum(self, -self))

    def __neg__(self) -> Value:
        return elementwise("arith.negf", [self]) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        """As in NumPy, it negates a condition."""
        return self ^ (True if self.dtype == i1 else -1)

    def __add__(self, other: Operand) -> Value:
        return arithmetic("+", self, other)

    def __sub__(self, other: Operand) -> Value:
        return arithmetic("-", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic("-", other, self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic("*", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return arithmetic("/", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return arithmetic("/", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return arithmetic("//", self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return arithmetic("//", other, self)

    def __mod__(self, other: Operand) -> Value:
        return arithmetic("%", self, other)

    def __rmod__(self, other: Operand) -> Value:
        return arithmetic("%", other, self)

    def __lshift__(self, other: Operand) -> Value:
        return arithmetic("<<", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return arithmetic("<<", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return arithmetic(">>", self, other)

    def __rrshift__(self, other: Operand) -> Value:
        return arithmetic(">>", other, self)

    def __and__(self, other: Operand) -> Value:
        return arithmetic("&", self, other)

    def __or__(self, other: Operand) -> Value:
        return arithmetic("|", self, other)

    def __xor__(self, other: Operand) -> Value:
        return arithmetic("^", self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return compare("==", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return compare("!=", self, other)

    def __lt__(self, other: Operand) -> Value:
        return compare("<", self, other)

    def __le__(self, other: Operand) -> Value:
        return compare("<=", self, other)

    def __gt__(self, other: Operand) -> Value:
        return compare(">", self, other)

    def __ge__(self, other: Operand) -> Value:
        return compare(">=", self, other)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs; use `when` or `where`")


Operand: TypeAlias = Value | int | float


_constants: ContextVar[Callable[[str, float, DType], Value] | None] = ContextVar("constants", default=None)


@contextmanager
def sharing_constants(block: ir.Block) -> Iterator[None]:
    """While active, each constant is made only once, at the start of `block`."""

    @cache
    def shared(
        _spelling: str, number: float, dtype: DType
    ) -> Value:  # -0.0 equals 0.0, but is spelt otherwise
        with ir.InsertionPoint.at_block_begin(block):
            return _new_constant(number, dtype)

    token = _constants.set(shared)
    try:
        yield
    finally:
        _constants.reset(token)


def constant(number: float, dtype: DType) -> Value:
    shared = _constants.get()
    return shared(repr(number), number, dtype) if shared else _new_constant(number, dtype)


def _new_constant(number: float, dtype: DType) -> Value:
    kind = dtype.mlir
    value = ir.FloatAttr.get(kind, number) if dtype.is_float else ir.IntegerAttr.get(kind, int(number))
    return Value(create("arith.constant", [], [kind], value=value).result, is_unsigned=number >= 0)


_is_all_unsigned: ContextVar[bool] = ContextVar("is_all_unsigned", default=False)


@contextmanager
def address_arithmetic() -> Iterator[None]:
    """While active, every integer is `unsigned`, as a back end's addresses and thread numbers are."""
    token = _is_all_unsigned.set(True)
    try:
        yield
    finally:
        _is_all_unsigned.reset(token)


def unsigned(value: Operand) -> Value:
    """The same bits, which `//`, `%` and `>>` take as unsigned: cheaper, and the same if not negative.

    Sizes, counters and block numbers are unsigned already, and so are their sums and products.
    """
    return Value(as_value(value).ir, is_unsigned=True)


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise TypeError(f"got {dtype!r} for a type; expected one such as f32 from tilegate.dialect.ir.dtypes")
    return dtype


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    if isinstance(operand, Value):
        return operand.get()
    return literal(operand, dtype or (i32 if isinstance(operand, Integral) else f32))


def literal(number: float, dtype: DType, *, as_bits: bool = False) -> Value:
    """A Python number as a constant of `dtype`, which must hold it. A float is rounded."""
    if not isinstance(number, int | float | Real):
        raise TypeError(f"got {number!r}; expected a scalar, a tile or a number")
    if dtype.is_float:
        return constant(number, dtype)
    if not isinstance(number, int | Integral):
        raise TypeError(f"cannot combine {dtype} with {number}; convert the integers with .to(f32)")
    half = 1 << dtype.bits - 1
    if not -half <= number < (2 * half if as_bits or dtype == i1 else half):
        raise OverflowError(f"{number} does not fit into {dtype}")
    return constant(int(number) - 2 * half * (number >= half), dtype)


def as_condition(value: Value | bool) -> Value:
    return value.to(i1) if isinstance(value, Value) else literal(bool(value), i1)


def broadcast(value: Value, shape: Shape) -> Value:
    """See `tile.Broadcast`, which unlike NumPy can also stretch an axis that is wider than 1."""
    result = TileType(shape, value.dtype).mlir
    if is_tile(value.ir) and value.shape == shape:
        return value.get()
    build = tile.Broadcast.build if is_tile(value.ir) else partial(create, "tensor.splat")
    op = build([value.ir], [result])
    return Value(op.result, is_unsigned=value.is_unsigned)


def expanded(value: Value, shape: Shape) -> Value:
    """`value` broadcast to `shape` by NumPy's rule."""
    if is_tile(value.ir) and any(old not in (1, new) for old, new in zip(value.shape, shape, strict=True)):
        raise ValueError(f"cannot broadcast a tile of {value.shape} to {shape}")
    return broadcast(value, shape)


def elementwise(
    name: str, operands: Sequence[Value], dtype: DType | None = None, **attributes: object
) -> Value:
    dtype = dtype or operands[-1].dtype
    shapes = [operand.shape for operand in operands if is_tile(operand.ir)]
    result = dtype.mlir
    if shapes:
        shape = (max(rows for rows, _ in shapes), max(columns for _, columns in shapes))
        operands = [expanded(operand, shape) for operand in operands]
        result = TileType(shape, dtype).mlir
    return Value(create(name, [operand.ir for operand in operands], [result], **attributes).result)  # type: ignore[arg-type]


def divide_exactly(a: Value, b: Value) -> Value:
    """IEEE's quotient, where `/` on a GPU multiplies by an approximate reciprocal."""
    return elementwise("arith.divf", [a, b], **{EXACT: True})  # type: ignore[arg-type]


def arithmetic(operation: str, a: Operand, b: Operand) -> Value:
    dtype = _common_dtype(a, b)
    name = _ARITHMETIC[operation][dtype.is_float]
    if name is None or (dtype == i1 and operation not in _BITWISE):
        advice = "use //, or convert" if operation == "/" else "convert"
        raise TypeError(f"{operation} does not take {dtype}; {advice} with .to()")
    if not isinstance(b, Value):
        _check_right_literal(operation, b, dtype)
        if isinstance(a, Value) and _NEUTRAL.get(operation) == b and (dtype.is_float or isinstance(b, int)):
            return a.get()
    left, right = _alike(a, b, as_bits=operation in _BITWISE)
    has_no_sign = _is_all_unsigned.get() or (left.is_unsigned and (right.is_unsigned or operation == ">>"))
    if operation in ("//", "%", ">>") and not has_no_sign:
        return _rounding_down(operation, left, right, b)
    either = operation in ("maximum", "&")
    is_unsigned = (any if either else all)(operand.is_unsigned for operand in (left, right))
    result = elementwise(f"arith.{name}", [left, right])
    return Value(result.ir, is_unsigned=is_unsigned and operation not in ("-", "<<"))


def _check_right_literal(operation: str, number: float, dtype: DType) -> None:
    if operation in ("//", "%") and number == 0:
        raise ZeroDivisionError(f"{operation} by zero")
    if operation in ("<<", ">>") and not 0 <= number < dtype.bits:
        raise ValueError(f"cannot shift {dtype} by {number} bits")


def _rounding_down(operation: str, left: Value, right: Value, given: Operand) -> Value:
    """Python's `//`, `%` and `>>` for integers of any sign."""
    if operation == ">>":
        return elementwise("arith.shrsi", [left, right])
    if isinstance(given, int) and given > 0 and given.bit_count() == 1:
        return left >> given.bit_length() - 1 if operation == "//" else left & given - 1
    # With opposite signs, the quotient of the magnitudes is rounded up by way of ~((|x| - 1) // |n|).
    is_negative = left < 0 if right.is_unsigned else ((left ^ right) < 0) & (left != 0)
    divisor = right if right.is_unsigned else abs(right)
    ones = -is_negative.to(left.dtype)
    quotient = unsigned(abs(left) + ones) // divisor ^ ones
    return (
        quotient if operation == "//" else Value((left - quotient * right).ir, is_unsigned=right.is_unsigned)
    )


def compare(relation: str, a: Operand, b: Operand) -> Value:
    left, right = _alike(a, b)
    if left.dtype == i1 and relation not in ("==", "!="):
        left, right = left.to(i32), right.to(i32)
    is_float = left.dtype.is_float
    name = "arith.cmpf" if is_float else "arith.cmpi"
    return elementwise(name, [left, right], i1, predicate=_PREDICATES[relation][is_float])


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    test, choices = as_condition(condition), _alike(if_true, if_false)
    chosen = elementwise("arith.select", [test, *choices])
    return Value(chosen.ir, is_unsigned=all(choice.is_unsigned for choice in choices))


def maximum(a: Operand, b: Operand, *, propagate_nan: bool = False) -> Value:
    """The larger of the two. By default a NaN loses."""
    return arithmetic("maximum or NaN" if propagate_nan else "maximum", a, b)


def minimum(a: Operand, b: Operand, *, propagate_nan: bool = False) -> Value:
    return arithmetic("minimum or NaN" if propagate_nan else "minimum", a, b)


def clamp(value: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def as_index(value: Value) -> Value:
    """An i32 or i64 as i32. What does not fit stays out of every array's range."""
    return clamp(value, -1, 2**31 - 1).to(i32) if value.dtype == i64 else value


def exp2(value: Operand) -> Value:
    return _of_floats("exp2", value)


def log2(value: Operand) -> Value:
    return _of_floats("log2", value)


def rsqrt(value: Operand) -> Value:
    return _of_floats("rsqrt", value)


def _of_floats(function: str, operand: Operand) -> Value:
    value = as_value(operand, f32)
    if not value.dtype.is_float:
        raise TypeError(f"{function} does not take {value.dtype}; convert with .to(f32)")
    return elementwise(f"math.{function}", [value])


def sliced(shape: Shape, key: tuple[slice, slice]) -> tuple[Position, Shape]:
    """The origin and shape that `[rows, columns]` selects."""
    is_pair = isinstance(key, tuple) and len(key) == 2
    if not is_pair or not all(isinstance(part, slice) and part.step in (None, 1) for part in key):
        raise TypeError(f"got the index {key!r}; expected two slices without steps, as in [:, 0:16]")
    rows, columns = (range(extent)[part] for extent, part in zip(shape, key, strict=True))
    if not (rows and columns):
        raise IndexError(f"{key!r} selects nothing of {shape}")
    return (rows.start, columns.start), (len(rows), len(columns))


def _common_dtype(a: Operand, b: Operand) -> DType:
    dtypes = [operand.dtype for operand in (a, b) if isinstance(operand, Value)]
    if not dtypes:
        return i32 if isinstance(a, Integral) and isinstance(b, Integral) else f32
    if dtypes[0] != dtypes[-1]:
        raise TypeError(f"cannot combine {dtypes[0]} with {dtypes[-1]}; convert one with .to()")
    return dtypes[0]


def _alike(a: Operand, b: Operand, *, as_bits: bool = False) -> list[Value]:
    dtype = _common_dtype(a, b)
    return [x if isinstance(x, Value) else literal(x, dtype, as_bits=as_bits) for x in (a, b)]
