"""ATen's gathers and scatters as ordinary ops. See `aten_rules` for what a rule is."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.builders import Operand, axis_of, cast, elementwise, shape_of
from tilegate.dialect.graph.ordinary import identity_of
from tilegate.dialect.ir.dtypes import i1, i32, i64
from tilegate.dialect.ir.ops import require
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.pytorch.importer.aten_rules import Array, add, multiply, rule, where
from tilegate.pytorch.importer.views import inverse

_COMBINATIONS = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


class _Merged(NamedTuple):
    """An array whose indexed axes have become the one `axis`, which is where torch puts the indices' own."""

    array: Array
    axis: int
    indices: Array
    order: list[int]

    @staticmethod
    def of(x: Array, indices: Sequence[Array | None]) -> "_Merged":
        given, shape = {axis: index for axis, index in enumerate(indices) if index is not None}, shape_of(x)
        require(all(dtype_of(index) in (i32, i64) for index in given.values()), "a mask gives no fixed size")
        places = {axis: builders.from_the_end(index, shape[axis]) for axis, index in given.items()}
        joined = places[min(given)]
        for axis in list(given)[1:]:
            is_inside = elementwise(
                "and", _is_inside(places[axis], shape[axis]), _is_inside(joined, 2**31 - 1)
            )
            joined = where(is_inside, add(multiply(cast(joined, i64), shape[axis]), places[axis]), -1)
        first = min(given) if max(given) - min(given) < len(given) else 0
        others = [axis for axis in range(len(shape)) if axis not in given]
        order, merged = [*others[:first], *given, *others[first:]], [shape[axis] for axis in others]
        merged.insert(first, element_count(shape[axis] for axis in given))
        return _Merged(builders.reshape(builders.permute(x, order), merged), first, joined, order)


def _is_inside(indices: Array, length: Operand) -> Array:
    return elementwise("and", elementwise("less_equal", 0, indices), elementwise("less", indices, length))


def _with_an_axis(x: Array) -> Array:
    return builders.reshape(x, shape_of(x) or [1])


def _corner(x: Array, like: Array, but_axis: int | None = None) -> Array:
    """The first places along each axis, as many as `like` has."""
    for axis, extent in enumerate(shape_of(like)):
        x = x if axis == but_axis else builders.narrow(x, axis, 0, extent)
    return x


rule("embedding")(lambda y, table, ids, *_: builders.take(table, 0, ids))
rule("index_select")(lambda y, x, dim, indices: builders.take(_with_an_axis(x), dim, indices))


@rule("gather")
def _gather(y: ArrayType, x: Array, dim: int, indices: Array, **_: Any) -> Array:
    if 0 in y.shape:  # torch then takes indices of any type and rank
        return builders.expand(builders.constant(0, y.dtype), y.shape)
    x, indices = _with_an_axis(x), _with_an_axis(indices)
    return builders.gather(_corner(x, indices, axis_of(x, dim)), dim, indices)


@rule("index.Tensor")
def _take(y: ArrayType, x: Array, indices: Sequence[Array | None]) -> Array:
    merged = _Merged.of(x, indices)
    return builders.take(merged.array, merged.axis, merged.indices)


@rule("index_put")
def _index_put(
    y: ArrayType, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and dtype_of(given[0][1]) == i1:
        return _masked_put(x, *given[0], values, accumulate)
    x = cast(x, i32) if accumulate and y.dtype == i1 else x
    merged = _Merged.of(x, indices)
    rank = len(shape_of(merged.array)) - 1 + len(shape_of(merged.indices))
    source = builders.reshape(values, shape_of(values)[max(len(shape_of(values)) - rank, 0) :])
    written = builders.put(*merged[:3], source, combine="sum" if accumulate else None)
    moved = builders.reshape(written, [y.shape[axis] for axis in merged.order])
    return builders.permute(moved, inverse(merged.order))


def _masked_put(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    after = len(shape_of(x)) - axis - len(shape_of(mask))
    is_same_everywhere = all(extent == 1 for extent in shape_of(values)[: -after or None])
    require(is_same_everywhere, "the values go by the mask's count")
    values = builders.reshape(values, shape_of(values)[-after:] if after else ())
    spread = builders.reshape(mask, (*shape_of(mask), *[1] * after))
    return where(spread, add(x, values) if accumulate else values, x)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    y: ArrayType,
    x: Array,
    dim: int,
    indices: Array,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    if 0 in shape_of(indices):
        return x
    x, indices = _with_an_axis(cast(x, i32) if reduce and y.dtype == i1 else x), _with_an_axis(indices)
    if isinstance(source, ir.Value):
        source = _corner(_with_an_axis(source), indices)
    corner = partial(_corner, like=indices, but_axis=axis_of(x, dim))
    part, combine = corner(x), _COMBINATIONS.get(reduce or "", reduce)
    if combine and not include_self:
        part = builders.scatter(part, dim, indices, identity_of(combine, dtype_of(x)))
    part = builders.scatter(part, dim, indices, source, combine=combine)
    if reduce == "mean":
        own = builders.expand(builders.constant(int(include_self), i32), shape_of(part))
        counts = elementwise("maximum", builders.scatter(own, dim, indices, 1, combine="sum"), 1)
        part = elementwise("divide" if y.dtype.is_float else "floor_divide", part, counts)
    return builders.put_view(x, corner, part)


rule("scatter_add")(partial(_scatter, reduce="add"))
