"""Ops that change no bytes. Every array is row-major here, whatever its strides were in torch."""

from collections.abc import Sequence
from typing import Any

from torch import Tag, Tensor, ops
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilegate.pytorch.importer.nodes import is_update, once_per_type, value_of

aten = ops.aten

_SAME = {aten.alias.default, aten.clone.default, aten.detach.default, aten.lift_fresh_copy.default}
_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.view.dtype,
}
_PARTS = {aten.slice.Tensor, aten.select.int, aten.expand.default, aten._to_copy.default}
"""These change nothing if they keep the type and the number of elements."""


def simplify(graph: Graph) -> None:
    """Drops what the results do not need, copies of whole arrays, and permutations that cancel."""
    _drop_unused(graph)
    for node in graph.nodes:
        if _is_permutation(node) and _is_permutation(node.args[0]):
            source, inner = node.args[0].args
            node.args = source, [inner[axis] for axis in node.args[1]]
        if _is_identity(node) and not (is_updated(node) or is_updated(node.args[0])):
            node.replace_all_uses_with(node.args[0])
        elif node.target in (aten.slice.Tensor, aten.cat.default) or is_pointwise(node):
            _permute_afterwards(node)
    _drop_unused(graph)


def permuted(node: Node, axes: Sequence[int]) -> Node:
    """A new node, at the graph's insertion point."""
    view = node.graph.call_function(aten.permute.default, (node, list(axes)))
    view.meta = node.meta | {"val": _permutation(value_of(node), *axes)}
    return view


@once_per_type
def _permutation(tensor: Tensor, *axes: int) -> Tensor:
    return tensor.permute(axes)


def slice_arguments(node: Node) -> list[Any]:
    """The source, the axis, the start, the stop and the step."""
    return list(node.args) + [None, 0, None, None, 1][len(node.args) :]


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=lambda place: axes[place] % len(axes))


def _permute_afterwards(node: Node) -> None:
    """Lets an op on transposed arrays work on them as they lie, since models often transpose them back."""
    tensors = [source for source in node.all_input_nodes if getattr(value_of(source), "ndim", 0)]
    moved = [source for source in tensors if _is_permutation(source) and not is_reshape(source)]
    if not moved or not isinstance(value_of(node), Tensor):
        return
    axes = [axis % value_of(moved[0]).ndim for axis in moved[0].args[1]]
    back = inverse(axes)

    def is_free(source: Node) -> bool:
        if source in moved:
            return inverse(source.args[1]) == back
        return value_of(source).ndim == len(axes) and _keeps_order(value_of(source), *back)

    if value_of(node).ndim != len(axes) or not all(map(is_free, tensors)):
        return
    for source in tensors:
        with node.graph.inserting_before(node):
            node.replace_input_with(source, source.args[0] if source in moved else permuted(source, back))
    if not is_pointwise(node):
        first, dim, *rest = (*node.args, 0) if len(node.args) == 1 else node.args
        node.args = first, axes[dim], *rest
    node.meta["val"] = _permutation(value_of(node), *back)
    with node.graph.inserting_after(node):
        view = permuted(node, axes)
    node.replace_all_uses_with(view, lambda user: user is not view)


def _drop_unused(graph: Graph) -> None:
    """torch's own would keep assertions, and all that they read."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


def is_updated(node: Node) -> bool:
    """Then a copy of it, or the copy that it is, has to be made."""
    return any(is_update(user) and node in user.kwargs["_all_bases"] for user in node.users)


def _is_permutation(node: Node) -> bool:
    return node.target is aten.permute.default


def is_pointwise(node: Node) -> bool:
    return node.target is aten._to_copy.default or Tag.pointwise in getattr(node.target, "tags", ())


@once_per_type
def _keeps_order(tensor: Tensor, *axes: int) -> bool:
    moved = [axis % tensor.ndim for axis in axes if not statically_known_true(tensor.shape[axis] == 1)]
    return moved == sorted(moved)


def is_reshape(node: Node) -> bool:
    if node.target in _RESHAPES:
        return True
    if _is_permutation(node):
        return _keeps_order(value_of(node.args[0]), *node.args[1])
    is_whole = node.target in _PARTS and _keeps_bytes(value_of(node.args[0]), value_of(node))
    return is_whole and not (is_updated(node) or is_updated(node.args[0]))


def source_of(node: Node) -> Node:
    """The node of which this one is only another shape."""
    return source_of(node.args[0]) if is_reshape(node) else node


def _is_identity(node: Node) -> bool:
    if node.target in _SAME:
        return True
    if not is_reshape(node) or node.target is aten.view.dtype:
        return False
    return _keeps_shape(value_of(node.args[0]), value_of(node))


@once_per_type
def _keeps_shape(old: Tensor, new: Tensor) -> bool:
    pairs = zip(old.shape, new.shape, strict=False)
    return old.ndim == new.ndim and all(statically_known_true(a == b) for a, b in pairs)


@once_per_type
def _keeps_bytes(old: Tensor, new: Tensor) -> bool:
    return old.dtype == new.dtype and statically_known_true(old.numel() == new.numel())
