"""Guards for the ops that are left to IREE: indices stay in range, and 16-bit ops compute in f32.

IREE checks no index. It would also round each constant and partial sum to 16 bits, which torch does not.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilegate.pytorch.importer.nodes import value_of
from tilegate.pytorch.importer.ordinary import DTYPES

aten = torch.ops.aten

_NARROW = {torch.bfloat16, torch.float16}
_ALONG_EACH_AXIS = [aten.index.Tensor, aten.index_put.default]
_ALONG_ONE_AXIS = [
    *(aten.gather.default, aten.index_select.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two),
]
_clamping = threading.local()


def _with_clamped(clamp: Callable[..., tuple[Any, ...]], op: Any, *arguments: Any, **keywords: Any) -> Any:
    """`op` itself, after `clamp` has replaced its first arguments."""
    if arguments[0].dtype in DTYPES or getattr(_clamping, "is_done", False):
        return NotImplemented
    clamped = clamp(*arguments)
    _clamping.is_done = True
    try:
        return op(*clamped, *arguments[len(clamped) :], **keywords)
    finally:
        _clamping.is_done = False


def _clamp_ids(table: Tensor, ids: Tensor, *_: Any) -> tuple[Any, ...]:
    return table, ids.clamp(0, table.shape[0] - 1)


def _clamp_along(x: Tensor, dim: int, index: Tensor, *_: Any) -> tuple[Any, ...]:
    return x, dim, index.clamp(0, x.shape[dim] - 1 if x.ndim else 0)


def _clamp_each(x: Tensor, indices: Sequence[Tensor | None], *_: Any) -> tuple[Any, ...]:
    clamped, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype == torch.bool
        clamped.append(index if index is None or is_mask else index.clamp(-x.shape[axis], x.shape[axis] - 1))
        axis += index.ndim if index is not None and is_mask else 1
    return x, clamped


def lookups(node: Node) -> Iterator[tuple[Any, Node]]:
    """The length of each axis that the node indexes, and its indices. No clamp helps on an empty one."""
    if node.target is aten.embedding.default:
        yield value_of(node.args[0]).shape[0], node.args[1]
    elif node.target in _ALONG_ONE_AXIS and value_of(node.args[0]).ndim:
        yield value_of(node.args[0]).shape[node.args[1]], node.args[2]
    elif node.target in _ALONG_EACH_AXIS:
        pairs = zip(value_of(node.args[0]).shape, node.args[1], strict=False)
        yield from ((extent, index) for extent, index in pairs if index is not None)


def in_f32(op: Any, *arguments: Any, **keywords: Any) -> Any:
    types = {argument.dtype for argument in arguments if isinstance(argument, Tensor)}
    if len(types) != 1 or not types <= _NARROW or keywords.get("dtype") not in (None, *types):
        return NotImplemented
    wide = [argument.float() if isinstance(argument, Tensor) else argument for argument in arguments]
    result = op(*wide, **{key: value for key, value in keywords.items() if key != "dtype"})
    return result.to(*types) if isinstance(result, Tensor) else (result[0].to(*types), *result[1:])


_GUARDS: dict[Callable[..., Any], list[Any]] = {
    partial(_with_clamped, _clamp_ids): [aten.embedding.default],
    partial(_with_clamped, _clamp_each): _ALONG_EACH_AXIS,
    partial(_with_clamped, _clamp_along): _ALONG_ONE_AXIS,
    in_f32: [aten.avg_pool2d.default, aten.avg_pool3d.default, aten._adaptive_avg_pool2d.default],
}
RULES = {op: partial(guard, op) for guard, ops in _GUARDS.items() for op in ops}
