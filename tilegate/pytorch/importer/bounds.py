"""The indices that a model looks up, and which of them must be checked when it runs."""

import operator
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from tilegate.pytorch.importer import views
from tilegate.pytorch.importer.nodes import value_of

aten = torch.ops.aten

_ALONG_EACH_AXIS = [aten.index.Tensor, aten.index_put.default]
_ALONG_ONE_AXIS = [
    *(aten.gather.default, aten.index_select.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two),
]


def lookups(node: Node) -> Iterator[tuple[Any, Node]]:
    """The length of each axis that the node indexes, and its indices. No clamp helps on an empty one."""
    if node.target is aten.embedding.default:
        yield value_of(node.args[0]).shape[0], node.args[1]
    elif node.target in _ALONG_ONE_AXIS and value_of(node.args[0]).ndim:
        yield value_of(node.args[0]).shape[node.args[1]], node.args[2]
    elif node.target in _ALONG_EACH_AXIS:
        pairs = zip(value_of(node.args[0]).shape, node.args[1], strict=False)
        yield from ((extent, i) for extent, i in pairs if i is not None and value_of(i).dtype != torch.bool)


def least_index(node: Node, length: Any) -> Any:
    """Only indexing with brackets counts from the end."""
    return 0 - length if node.target in _ALONG_EACH_AXIS else 0


class Interval(NamedTuple):
    low: Any
    high: Any


_ANY = Interval(-sympy.oo, sympy.oo)
_SAME_VALUES = {
    *(aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default, aten.repeat.default),
    *(
        aten.gather.default,
        aten.index.Tensor,
        aten.index_select.default,
        aten.flip.default,
        aten.clone.default,
    ),
}


class Ranges:
    """Interval arithmetic on integer arrays, whose ends may be dynamic sizes."""

    def __init__(self) -> None:
        self.of = cache(self._interval)

    def is_within(self, indices: Node, least: Any, length: Any) -> bool:
        low, high = self.of(indices)
        return _at_most(_exact(least), low) and _at_most(high, _exact(length) - 1)

    def _interval(self, node: Any) -> Interval:
        value = value_of(node) if isinstance(node, Node) else node
        if isinstance(value, int | torch.SymInt):
            return Interval(_exact(value), _exact(value))
        if getattr(value, "dtype", None) not in (torch.int32, torch.int64) or node.op != "call_function":
            return _ANY
        is_widened = (
            node.target is aten._to_copy.default and value.itemsize >= value_of(node.args[0]).itemsize
        )
        if node.target in _SAME_VALUES or is_widened or views.source_of(node) is not node:
            return _ANY if node.target is aten.view.dtype else self.of(node.args[0])
        if (count := _choices(node)) is not None:
            return Interval(sympy.S.Zero, _exact(count) - 1)
        return self._of_arithmetic(node)

    def _of_arithmetic(self, node: Node) -> Interval:
        match getattr(node.target, "overloadpacket", None), node.args:
            case aten.arange, [start, stop] | [start, stop, 1]:
                return Interval(self.of(start).low, self.of(stop).high - 1)
            case aten.add | aten.sub as op, [a, b] if not node.kwargs:
                a, b = self.of(a), self.of(b)
                b = b if op is aten.add else Interval(-b.high, -b.low)
                return Interval(a.low + b.low, a.high + b.high)
            case aten.remainder, [_, divisor] if _at_most(1, self.of(divisor).low):
                return Interval(sympy.S.Zero, self.of(divisor).high - 1)
            case aten.clamp, [x, *ends]:
                (low, high), (least, most) = self.of(x), [*ends, None, None][:2]
                if least is not None:
                    low, high = self.of(least).low, sympy.Max(high, self.of(least).high)
                if most is not None:
                    top = self.of(most)
                    low, high = low if _at_most(low, top.low) else sympy.Min(low, top.low), top.high
                return Interval(low, high)
        return _ANY


def _choices(node: Node) -> Any:
    """How many places there are, if the node holds those that a search has chosen."""
    if node.target in (aten.argmax.default, aten.argmin.default):
        source, dim = value_of(node.args[0]), [*node.args, None][1]
        return source.numel() if dim is None or not source.ndim else source.shape[dim]
    if node.target is operator.getitem and (whole := node.args[0]).target is torch.ops.tilegate.route.default:
        return value_of(whole.args[0][0]).shape[1]
    return None


def _exact(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _at_most(a: Any, b: Any) -> bool:
    """At all sizes from 1 up. `min_sizes` refuses a lookup along an empty axis."""
    return bool(sympy.sympify(b - a).is_nonnegative)
