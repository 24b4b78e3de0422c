"""NumPy's operators, methods and functions for arrays that are being traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from iree.compiler import ir

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.builders import shape_of
from tilegate.dialect.graph.ordinary import FUNCTIONS, INTEGERS
from tilegate.dialect.ir import dtypes
from tilegate.dialect.ir.ops import require
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.frontend import lookups
from tilegate.runtime.spec import Spec

Axes = int | Sequence[int] | None
Builder = Callable[..., ir.Value]


def _elementwise(kind: str) -> Builder:
    return partial(builders.elementwise, kind)


def _swapped(build: Builder) -> Builder:
    return lambda a, b: build(b, a)


def _logical(kind: str) -> Builder:
    return partial(builders.elementwise, kind, dtype=dtypes.i1)


_UFUNCS: dict[str, Builder] = {
    **{kind: _elementwise(kind) for kind in FUNCTIONS if isinstance(getattr(np, kind, None), np.ufunc)},
    **{f"bitwise_{kind}": _elementwise(kind) for kind in ("and", "or", "xor")},
    **{f"logical_{kind}": _logical(kind) for kind in ("and", "or", "xor")},
    "logical_not": lambda x: builders.invert(builders.cast(x, dtypes.i1)),
    "invert": builders.invert,
    "greater": _swapped(_elementwise("less")),
    "greater_equal": _swapped(_elementwise("less_equal")),
    "power": builders.power,
    "rint": _elementwise("round"),
    "square": lambda x: builders.power(x, 2),
    "isnan": lambda x: builders.elementwise("not_equal", x, x),
}


def _operator(ufunc: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: ArrayMethods, *others: Any) -> Any:
        return self.build(_UFUNCS[ufunc], *((*others, self) if is_reflected else (self, *others)))

    return method


def _operators(ufunc: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), _operator(ufunc, is_reflected=True)


def _reduction(reduce: Callable[[ir.Value, Sequence[int]], ir.Value]) -> Callable[..., Any]:
    def method(self: ArrayMethods, axis: Axes = None, *, keepdims: bool = False) -> Any:
        axes = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        kept = self.build(lambda x: reduce(x, axes), self)
        return kept if keepdims else self.build(lambda x: builders.without_axes(x, axes), kept)

    return method


class ArrayMethods:
    shape: tuple[Size, ...]

    def build(self, builder: Builder, *operands: Any) -> Self:
        """Calls `builder` with the operands, which are traced arrays or numbers."""
        raise NotImplementedError

    def view(self, builder: Builder) -> Self:
        """As `build` on this array alone, for a result that shares its elements."""
        raise NotImplementedError

    def overwrite(self, elements: Self) -> None:
        raise NotImplementedError

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __abs__, __invert__ = map(_operator, ("negative", "absolute", "invert"))
    __hash__ = object.__hash__

    sum, prod, max, min, argmax, argmin = (
        _reduction(partial(builders.reduce, kind))
        for kind in ("sum", "prod", "max", "min", "argmax", "argmin")
    )
    mean, var = _reduction(builders.mean), _reduction(builders.variance)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return element_count(self.shape)

    def astype(self, dtype: Any) -> Self:
        return self.build(lambda x: builders.cast(x, dtypes.BY_NAME[Spec((), dtype).dtype]), self)

    def transpose(self, *axes: Any) -> Self:
        order = axes[0] if axes and isinstance(axes[0], Sequence) else axes or range(self.ndim)[::-1]
        return self.view(lambda x: builders.permute(x, order))

    def cumsum(self, axis: int) -> Self:
        return self.build(lambda x: builders.cumsum(x, axis), self)

    def __getitem__(self, key: Any) -> Self:
        keys = key if isinstance(key, tuple) else (key,)
        arrays = [key for key in keys if isinstance(key, ArrayMethods)]

        def index(x: ir.Value, *indices: ir.Value) -> ir.Value:
            return _indexed(x, [indices[0] if isinstance(key, ArrayMethods) else key for key in keys])

        return self.build(index, self, *arrays) if arrays else self.view(index)

    def __setitem__(self, key: Any, value: Any) -> None:
        keys = key if isinstance(key, tuple) else (key,)
        places = [place for place, key in enumerate(keys) if isinstance(key, ArrayMethods)]
        if not places:
            self[key].fill(value)
            return
        self[key]  # for its checks
        before, indices, after = keys[: places[0]], keys[places[0]], keys[places[0] + 1 :]
        part = self[(*before, slice(None), *after)]
        axis = part.ndim - 1 - len(after) if ... in before else len(before)

        def put(x: ir.Value, indices: ir.Value, source: builders.Operand) -> ir.Value:
            return builders.put(x, axis, _places(indices, part.shape[axis]), source)

        part.overwrite(self.build(put, part, indices, value))

    def fill(self, value: Any) -> None:
        def spread(x: ir.Value, source: builders.Operand) -> ir.Value:
            return builders.expand(builders.cast(source, dtype_of(x)), self.shape)

        self.overwrite(self.build(spread, self, value))

    def copy(self) -> Self:
        return self.build(builders.copy, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            raise self.unsupported(f"np.{ufunc.__name__} cannot be compiled like this")
        return self.build(_UFUNCS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, _: object, arguments: Sequence[Any], options: Any) -> Any:
        name = function.__name__
        if name == "where" and len(arguments) == 3:
            return self.build(_elementwise("where"), *arguments)
        if name == "arange" and len(arguments) == 1 and not options:
            return self.build(lambda size: builders.cast(builders.iota(size), dtypes.i64), *arguments)
        if name == "zeros_like" and len(arguments) == 1 and not options:
            return self.build(lambda x: builders.expand(builders.constant(0, dtype_of(x)), self.shape), self)
        if name == "concatenate":
            axis = arguments[1] if len(arguments) > 1 else options.get("axis", 0)
            return self.build(lambda *parts: builders.concatenate(parts, axis), *arguments[0])
        if name in ("sum", "prod", "max", "min", "argmax", "argmin", "mean", "var", "cumsum", "transpose"):
            return getattr(self, name)(*arguments[1:], **options)
        raise self.unsupported(f"np.{name} cannot be compiled")

    def unsupported(self, message: str) -> Exception:
        raise NotImplementedError


def _indexed(x: ir.Value, keys: list[Any]) -> ir.Value:
    """Integers, slices, None and one ellipsis, or in place of the integers one array of indices."""
    named = [key for key in keys if key is not None and key is not ...]
    spare, ellipses = len(shape_of(x)) - len(named), sum(key is ... for key in keys)
    require(spare >= 0 and ellipses <= 1, f"index: got {len(keys)} entries for {ArrayType.of(x)}")
    chosen = [key for key in named if not isinstance(key, slice)]
    is_plain = len(chosen) == 1 or not any(isinstance(key, ir.Value) for key in chosen)
    require(is_plain, "index: got an array beside other indices; expected only slices beside it")
    axis = 0
    for key in keys:
        before, after = shape_of(x)[:axis], shape_of(x)[axis:]
        if key is ...:
            axis += spare
        elif key is None:
            x, axis = builders.reshape(x, (*before, 1, *after)), axis + 1
        elif isinstance(key, slice):
            x, axis = _sliced(x, axis, key), axis + 1
        elif isinstance(key, ir.Value):
            x, axis = builders.take(x, axis, _places(key, after[0])), axis + len(shape_of(key))
        else:
            place, length = _integer(key), _fixed(after[0])
            require(-length <= place < length, f"index: got {place} for an axis of {length}")
            x = builders.without_axes(builders.narrow(x, axis, place % length, 1), [axis])
    return x


def _places(indices: ir.Value, length: Size) -> ir.Value:
    require(dtype_of(indices) in INTEGERS, f"index: got {ArrayType.of(indices)}; expected integers")
    lookups.note(indices, length)
    wide = indices if dtype_of(indices).bits >= 32 else builders.cast(indices, dtypes.i32)
    return builders.from_the_end(wide, length)


def _sliced(x: ir.Value, axis: int, key: slice) -> ir.Value:
    if key == slice(None):
        return x
    if key == slice(None, None, -1):
        return builders.flip(x, axis)
    start, stop, step = (
        None if bound is None else _integer(bound) for bound in (key.start, key.stop, key.step)
    )
    if step in (None, 1) and not isinstance(shape_of(x)[axis], int):
        return builders.sliced(x, axis, start or 0, stop)
    places = range(_fixed(shape_of(x)[axis]))[start:stop:step]
    return builders.narrow(x, axis, places.start if places else 0, len(places), places.step)


def _integer(key: Any) -> int:
    is_valid = hasattr(key, "__index__") and not isinstance(key, bool | np.ndarray)
    require(is_valid, f"index: got a {type(key).__name__}; expected an integer, a slice or a traced array")
    return operator.index(key)


def _fixed(length: Size) -> int:
    require(
        isinstance(length, int),
        f"index: the axis has the dynamic size {length}; use a slice without a step, or an array",
    )
    return int(length)  # type: ignore[arg-type]
