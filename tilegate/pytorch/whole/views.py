"""Ops that change no bytes. Every array is row-major here, whatever its strides were in torch."""

from torch import Tensor, ops
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilegate.pytorch.whole.nodes import is_update, value_of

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
CHEAP = _RESHAPES | _PARTS | {aten.permute.default}


def simplify(graph: Graph) -> None:
    """Drops what the results do not need, copies of whole arrays, and permutations that cancel."""
    for node in graph.nodes:
        if node.target is aten.permute.default and node.args[0].target is aten.permute.default:
            source, inner = node.args[0].args
            node.args = source, [inner[axis] for axis in node.args[1]]
        if _is_identity(node) and not any(map(is_update, node.users)):
            node.replace_all_uses_with(node.args[0])
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


def is_reshape(node: Node) -> bool:
    if node.target in _RESHAPES:
        return True
    if node.target is aten.permute.default:
        shape = value_of(node.args[0]).shape
        moved = [axis % len(shape) for axis in node.args[1] if not statically_known_true(shape[axis] == 1)]
        return moved == sorted(moved)
    return node.target in _PARTS and _keeps_bytes(value_of(node.args[0]), value_of(node))


def source_of(node: Node) -> Node:
    """The node of which this one is only another shape."""
    return source_of(node.args[0]) if is_reshape(node) else node


def _is_identity(node: Node) -> bool:
    if node.target in _SAME:
        return True
    if not is_reshape(node) or node.target is aten.view.dtype:
        return False
    old, new = value_of(node.args[0]).shape, value_of(node).shape
    return len(old) == len(new) and all(statically_known_true(a == b) for a, b in zip(old, new, strict=True))


def _keeps_bytes(old: Tensor, new: Tensor) -> bool:
    return old.dtype == new.dtype and statically_known_true(old.numel() == new.numel())
