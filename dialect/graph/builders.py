"""Array functions as ordinary ops, for both front ends. Each emits at the insertion point."""

from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from typing import Any, TypeAlias

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape, storage_of
from tilegate.dialect.graph.ordinary import (
    FUNCTIONS,
    Assign,
    Concatenate,
    Constant,
    Elementwise,
    Gather,
    Iota,
    Reduce,
    Scan,
    Scatter,
    View,
    broadcast_shape,
)
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import DType, f32, i1, i32, i64
from tilegate.dialect.ir.ops import producer, require
from tilegate.dialect.ir.sizes import Formula, Size
from tilegate.dialect.ir.symbolic import are_equal, element_count, simplify
from tilegate.dialect.ir.types import ArrayType, dtype_of

Number: TypeAlias = bool | int | float | Formula
Operand: TypeAlias = ir.Value | Number

MOST_PARTS = 8
"""Of one concatenation, whose kernel reads them all."""
MOST_SELECTED = 4
"""Times as many elements as an assignment changes are worth computing anew."""
_ON_CONDITIONS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def shape_of(array: ir.Value) -> tuple[Size, ...]:
    return ArrayType.of(array).shape


def axis_of(array: ir.Value, axis: int) -> int:
    rank = len(shape_of(array))
    require(isinstance(axis, int) and -rank <= axis < rank, f"axis: got {axis!r} for {ArrayType.of(array)}")
    return axis % rank


# Numbers


def constant(number: Number, dtype: DType) -> ir.Value:
    if isinstance(number, Formula):
        # A kernel gets a formula as the extent of an array, which cannot be negative.
        parts = [sizes.maximum(part, 0) for part in (number, 0 - number)] if "-" in str(number) else [number]
        values = [Constant.apply({}, value=str(part), dtype=i32.name).result for part in parts]
        return cast(fold(partial(elementwise, "subtract"), values), dtype)
    if dtype.is_float:
        return Constant.apply({}, value=float(number), dtype=dtype.name).result
    half = 1 << dtype.bits - 1
    require(dtype == i1 or -half <= number < half, f"{number} does not fit into {dtype}")
    return Constant.apply({}, value=int(bool(number) if dtype == i1 else number), dtype=dtype.name).result


def iota(size: Size) -> ir.Value:
    return Iota.apply({}, size=size).result


def cast(operand: Operand, dtype: DType) -> ir.Value:
    if not isinstance(operand, ir.Value):
        return constant(operand, dtype)
    if dtype_of(operand) == dtype:
        return operand
    return Elementwise.apply({"a": operand}, kind="cast", dtype=dtype.name).result


def common_dtype(*operands: Operand) -> DType:
    """torch's rule: floats beat integers, which beat conditions, and a Python number has no width."""
    dtypes = [dtype_of(operand) for operand in operands if isinstance(operand, ir.Value)]
    numbers = [operand for operand in operands if not isinstance(operand, ir.Value)]
    if floats := {dtype for dtype in dtypes if dtype.is_float}:
        return floats.pop() if len(floats) == 1 else f32
    if any(isinstance(number, float) for number in numbers):
        return f32
    widest = max(dtypes, key=lambda dtype: dtype.bits, default=i1)
    return i64 if widest == i1 and not all(isinstance(number, bool) for number in numbers) else widest


def elementwise(kind: str, *operands: Operand, dtype: DType | None = None) -> ir.Value:
    """On the operands as `dtype`, or else as their common type."""
    condition = [cast(operands[0], i1)] if kind == "where" else []
    dtype = dtype or common_dtype(*operands[len(condition) :])
    if kind in ("floor", "ceil", "trunc", "round") and not dtype.is_float:
        return cast(operands[0], dtype)
    if dtype == i1:
        kind = _ON_CONDITIONS.get(kind, kind)
    if not dtype.is_float and all(allowed.is_float for allowed in FUNCTIONS[kind].dtypes):
        dtype = f32
    arrays = condition + [cast(operand, dtype) for operand in operands[len(condition) :]]
    return Elementwise.apply(dict(zip("abc", arrays, strict=False)), kind=kind).result


def invert(x: ir.Value) -> ir.Value:
    return elementwise("xor", x, True if dtype_of(x) == i1 else -1)


def power(x: Operand, exponent: Operand) -> ir.Value:
    """A small whole exponent multiplies, which is exact for integers."""
    if isinstance(x, ir.Value) and isinstance(exponent, int | float) and exponent in range(9):
        dtype = common_dtype(x, exponent)
        base = cast(x, f32 if dtype.is_float else dtype)
        factors = [base] * int(exponent) or [expand(constant(1, dtype), shape_of(x))]
        return cast(fold(lambda a, b: elementwise("multiply", a, b), factors), dtype)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return elementwise("sqrt" if exponent > 0 else "rsqrt", x)
    return elementwise("power", x, exponent)


# Views. One of another is a single view of the first one's source.


def reshape(x: ir.Value, shape: Sequence[Size], dtype: DType | None = None) -> ir.Value:
    """The same memory under another shape, and perhaps type. It costs no launch."""
    dtype = None if dtype == dtype_of(x) else dtype
    if shape_of(x) == tuple(shape) and dtype is None:
        return x
    return Reshape.apply({"source": x}, shape=list(shape), dtype=dtype).result


def permute(x: ir.Value, axes: Sequence[int]) -> ir.Value:
    (source, strides, offset), shape, order = _index_map(x), shape_of(x), [axis_of(x, axis) for axis in axes]
    require(sorted(order) == list(range(len(shape))), f"axes: got {axes}; expected each of {len(shape)} once")
    return as_strided(source, [shape[axis] for axis in order], [strides[axis] for axis in order], offset)


def move_axis(x: ir.Value, axis: int, place: int) -> ir.Value:
    order = [other for other in range(len(shape_of(x))) if other != axis_of(x, axis)]
    order.insert(axis_of(x, place), axis)
    return permute(x, order)


def narrow(x: ir.Value, axis: int, start: Size, length: Size, step: int = 1) -> ir.Value:
    """`length` places along `axis`, which the caller knows to exist. The step may be negative."""
    (source, strides, offset), shape, axis = _index_map(x), list(shape_of(x)), axis_of(x, axis)
    offset += _times(strides[axis], start)
    shape[axis], strides[axis] = length, _times(strides[axis], step)
    return as_strided(source, shape, strides, offset)


def sliced(x: ir.Value, axis: int, start: int, stop: int | None) -> ir.Value:
    """Python's `start:stop` along an axis of any length."""
    length = shape_of(x)[axis]

    def place(bound: int) -> Size:
        return sizes.minimum(bound, length) if bound >= 0 else sizes.maximum(length - -bound, 0)

    first, last = place(start) if start else 0, length if stop is None else place(stop)
    return narrow(x, axis, simplify(first), simplify(sizes.maximum(last - first, 0)))


def windows(x: ir.Value, axis: int, count: Size, length: Size, step: Size) -> ir.Value:
    """`count` runs along `axis` that start `step` apart, each as a new last axis."""
    (source, strides, offset), shape, axis = _index_map(x), list(shape_of(x)), axis_of(x, axis)
    within, shape[axis], strides[axis] = strides[axis], count, _times(strides[axis], step)
    return as_strided(source, [*shape, length], [*strides, within], offset)


def diagonal(x: ir.Value, first: int, second: int) -> ir.Value:
    """Of two axes of one length, as a new last axis."""
    (source, strides, offset), shape, pair = (
        _index_map(x),
        shape_of(x),
        (axis_of(x, first), axis_of(x, second)),
    )
    others = [axis for axis in range(len(shape)) if axis not in pair]
    step = simplify(strides[first] + strides[second])
    return as_strided(
        source, [shape[axis] for axis in (*others, first)], [*(strides[a] for a in others), step], offset
    )


def flip(x: ir.Value, axis: int) -> ir.Value:
    length = shape_of(x)[axis_of(x, axis)]
    return narrow(x, axis, length - 1, length, -1)


def expand(x: ir.Value, shape: Sequence[Size]) -> ir.Value:
    (source, strides, offset), old = _index_map(x), ArrayType.of(x)
    whole = broadcast_shape([ArrayType(tuple(shape), old.dtype), old])
    is_exact = len(whole) == len(shape) and all(map(are_equal, whole, shape))
    require(is_exact, f"shape: got {list(map(str, shape))}; expected one that {old} broadcasts to")
    kept = [0 if extent == 1 else stride for extent, stride in zip(old.shape, strides, strict=True)]
    return as_strided(source, shape, [0] * (len(shape) - len(kept)) + kept, offset)


def row_major_strides(shape: Sequence[Size]) -> list[Size]:
    return [element_count(shape[axis + 1 :]) for axis in range(len(shape))]


def _index_map(x: ir.Value) -> tuple[ir.Value, list[Size], Size]:
    if isinstance(view := producer(x), View):
        return view.source, view.strides, view.offset
    if isinstance(view, Reshape) and _without_ones(x) == _without_ones(inner := view.operands[0]):
        source, strides, offset = _index_map(inner)
        if source != inner:
            kept = iter(
                stride for extent, stride in zip(shape_of(inner), strides, strict=True) if extent != 1
            )
            return source, [0 if extent == 1 else next(kept) for extent in shape_of(x)], offset
    return x, row_major_strides(shape_of(x)), 0


def _without_ones(x: ir.Value) -> ArrayType:
    return ArrayType(tuple(extent for extent in shape_of(x) if extent != 1), dtype_of(x))


def as_strided(source: ir.Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> ir.Value:
    """One that keeps every element in its place is only a reshape."""
    axes = zip(shape, strides, row_major_strides(shape), strict=True)
    is_in_order = offset == 0 and all(
        extent == 1 or are_equal(stride, dense) for extent, stride, dense in axes
    )
    if is_in_order and are_equal(element_count(shape), element_count(shape_of(source))):
        return reshape(source, shape)
    return View.apply(
        {"source": source}, shape=list(shape), strides=list(strides), offset=offset or None
    ).result


def _times(a: Size, b: Size) -> Size:
    """A formula has no negative numbers, only differences."""
    if 0 in (a, b) or (isinstance(a, int) and isinstance(b, int)):
        return 0 if 0 in (a, b) else a * b
    if isinstance(a, int) or (isinstance(b, int) and b < 0):
        number, formula = (a, b) if isinstance(a, int) else (b, a)
        return 0 - formula * -number if number < 0 else formula * number  # type: ignore[operator]
    return a * b


def concatenate(parts: Sequence[ir.Value], axis: int) -> ir.Value:
    if len(parts) > MOST_PARTS:
        groups = [parts[first : first + MOST_PARTS] for first in range(0, len(parts), MOST_PARTS)]
        return concatenate([concatenate(group, axis) for group in groups], axis)
    dtype, axis = common_dtype(*parts), axis_of(parts[0], axis)
    arrays = {f"part{number}": cast(part, dtype) for number, part in enumerate(parts)}
    return Concatenate.apply(arrays, axis=axis).result if len(parts) > 1 else parts[0]


def gather(x: ir.Value, axis: int, indices: ir.Value) -> ir.Value:
    return Gather.apply({"source": x, "indices": indices}, axis=axis_of(x, axis)).result


def take(x: ir.Value, axis: int, indices: ir.Value) -> ir.Value:
    """`np.take`: the axes of `indices` stand in the place of `axis`."""
    axis, shape, count = axis_of(x, axis), shape_of(x), simplify(element_count(shape_of(indices)))
    before, after = shape[:axis], shape[axis + 1 :]
    spread = expand(reshape(indices, (count, *[1] * len(after))), (*before, count, *after))
    return reshape(gather(x, axis, spread), (*before, *shape_of(indices), *after))


def from_the_end(indices: ir.Value, length: Size) -> ir.Value:
    """Negative indices as Python means them."""
    return elementwise("where", elementwise("less", indices, 0), elementwise("add", indices, length), indices)


# Updates


def copy(x: ir.Value) -> ir.Value:
    """In memory of its own."""
    return Elementwise.apply({"a": x}, kind="cast", dtype=dtype_of(x).name).result


def scatter(target: ir.Value, axis: int, indices: ir.Value, source: Operand, **options: Any) -> ir.Value:
    """The source broadcasts to the shape of the indices. See `Scatter` for the options."""
    if not options.get("combine") and not isinstance(source, ir.Value):
        options["is_unique"] = True
    spread = expand(cast(source, dtype_of(target)), shape_of(indices))
    arrays = {"target": target, "source": spread, "indices": indices}
    return Scatter.apply(arrays, axis=axis_of(target, axis), **options).result


def put(target: ir.Value, axis: int, indices: ir.Value, source: Operand, **options: Any) -> ir.Value:
    """The inverse of `take`. The source broadcasts to the shape that `take` would give."""
    axis, shape, count = axis_of(target, axis), shape_of(target), simplify(element_count(shape_of(indices)))
    before, after = shape[:axis], shape[axis + 1 :]
    if isinstance(source, ir.Value):
        source = reshape(expand(source, (*before, *shape_of(indices), *after)), (*before, count, *after))
    spread = expand(reshape(indices, (count, *[1] * len(after))), (*before, count, *after))
    return scatter(target, axis, spread, source, **options)


def write_rows(pool: ir.Value, slots: ir.Value, rows: ir.Value) -> ir.Value:
    """`pool[slots[t]] = rows[t]` in place, for distinct slots. One that is negative or too large is skipped.

    The pool's leading axes count as one, so `[pages, 16, H, D]` takes rows `[T, H, D]`.
    """
    shape, leading = shape_of(pool), len(shape_of(pool)) - len(shape_of(rows)) + len(shape_of(slots))
    merged = reshape(pool, (element_count(shape[:leading]), *shape[leading:]))
    return reshape(put(merged, 0, slots, rows, is_unique=True, in_place=True), shape)


def put_view(target: ir.Value, view: Callable[[ir.Value], ir.Value], source: Operand) -> ir.Value:
    """With `source` in the place of `view(target)`, which may hold no element twice."""
    shape, counted = shape_of(target), iota(count := element_count(shape_of(target)))
    places = view(reshape(counted, shape))
    if storage_of(places) == counted:
        return reshape(expand(cast(source, dtype_of(target)), shape_of(places)), shape)
    inner = producer(storage_of(source)) if isinstance(source, ir.Value) else None
    puts_back = isinstance(inner, Scatter) and _elements_of(inner.target) == _elements_of(view(target))
    options = {"is_unique": True, "puts_back": puts_back or None}
    return reshape(put(reshape(target, [count]), 0, places, source, **options), shape)


def _elements_of(x: ir.Value) -> object:
    """Equal only for arrays with the same elements of the same memory, in the same order."""
    if not isinstance(view := producer(x := storage_of(x)), View):
        return x
    steps = [step for step in zip(shape_of(x), view.strides, strict=True) if step[0] != 1]
    return _elements_of(view.source), steps, view.offset


def put_slice(target: ir.Value, axis: int, start: Size, step: int, source: ir.Value) -> ir.Value:
    """A large part of an array that is still to be computed is selected, which takes no launch."""
    axis = axis_of(target, axis)
    length, count = shape_of(target)[axis], shape_of(source)[axis]
    is_large = isinstance(length, int) and isinstance(count, int) and count < length <= count * MOST_SELECTED
    if not (is_large and _is_computed(target)):
        return put_view(target, lambda whole: narrow(whole, axis, start, count, step), source)
    distances = elementwise("subtract", iota(length), start)
    places = elementwise("floor_divide", distances, step)
    inside = elementwise(
        "multiply", elementwise("minimum", elementwise("maximum", places, 0), count - 1), step
    )
    is_put = reshape(
        elementwise("equal", inside, distances), [length, *[1] * (len(shape_of(target)) - 1 - axis)]
    )
    spread = source if count == 1 else take(source, axis, places)
    return elementwise("where", is_put, cast(spread, dtype_of(target)), target)


def _is_computed(array: ir.Value) -> bool:
    op = producer(storage_of(array))
    return _is_computed(op.source) if isinstance(op, View) else isinstance(op, Elementwise | Constant)


def assign(target: ir.Value, source: Operand) -> ir.Value:
    """Overwrites `target`. A source that is the target after some scatters costs only those."""
    spread = expand(cast(source, dtype_of(target)), shape_of(target))
    return Assign.apply({"target": target, "source": spread}).result


# Reductions. All keep the axes that they reduce, with size 1.


def reduce(kind: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Sums and products of integers are i64, as are places. Those count through all of `axes`."""
    shape, dtype, axes = shape_of(x), dtype_of(x), sorted({axis_of(x, axis) for axis in axes})
    if kind in ("sum", "prod") and not dtype.is_float:
        dtype = i64
    first = axes[0] if axes else 0
    others = [axis for axis in range(len(shape)) if axis not in axes]
    together = permute(cast(x, i32 if dtype == i1 else dtype), [*others[:first], *axes, *others[first:]])
    merged = [shape[axis] for axis in others]
    merged.insert(first, element_count(shape[axis] for axis in axes))
    require(
        merged[first] != 0 or kind in ("sum", "prod"), f"{ArrayType.of(x)} is empty, and so has no {kind}"
    )
    result = Reduce.apply({"source": reshape(together, merged)}, kind=kind, axis=first).result
    kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    return cast(reshape(result, kept), i64 if kind.startswith("arg") else dtype)


def without_axes(x: ir.Value, axes: Sequence[int]) -> ir.Value:
    gone = {axis_of(x, axis) for axis in axes}
    return reshape(x, [extent for axis, extent in enumerate(shape_of(x)) if axis not in gone])


def mean(x: ir.Value, axes: Sequence[int], correction: float = 0) -> ir.Value:
    count = constant(element_count(shape_of(x)[axis_of(x, axis)] for axis in axes), f32)
    if correction:
        count = elementwise("maximum", elementwise("subtract", count, correction), 0)
    return cast(elementwise("divide", reduce("sum", cast(x, f32), axes), count), common_dtype(x, 0.0))


def variance(x: ir.Value, axes: Sequence[int], correction: float = 0) -> ir.Value:
    wide = cast(x, f32)
    centred = elementwise("subtract", wide, mean(wide, axes))
    return cast(mean(power(centred, 2), axes, correction), common_dtype(x, 0.0))


def cumsum(x: ir.Value, axis: int) -> ir.Value:
    last = move_axis(x if dtype_of(x).is_float else cast(x, i64), axis, -1)
    return move_axis(Scan.apply({"source": last}).result, -1, axis)
