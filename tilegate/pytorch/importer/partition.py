"""Groups the ops that are left to IREE, so that each group computes one stored array."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from tilegate.pytorch.importer import bounds, views
from tilegate.pytorch.importer.nodes import is_ours, is_size, value_of
from tilegate.runtime.spec import NUMPY_DTYPES, dtype_name


class Group(NamedTuple):
    inputs: list[Node]
    """Stored arrays, in any shape, and sizes."""
    nodes: list[Node]
    """In order. The last is the result."""


def given_nodes(graph: Graph, is_ordinary: Callable[[Node], bool]) -> set[Node]:
    """The arguments, and all that our own kernels compute."""
    given: set[Node] = set()
    for node in graph.nodes:
        is_part = node.target is operator.getitem and node.args[0] in given
        if is_part or node.op == "placeholder" or is_ours(node) or is_ordinary(node):
            given.add(node)
    return given


def partition(graph: Graph, given: set[Node]) -> dict[Node, Group]:
    """An array is stored if it is read outside IREE, holds indices, or would be computed by two groups."""
    stored = set(given)
    needed_by: dict[Node, set[Node]] = {node: set() for node in graph.nodes}
    for node in reversed(graph.nodes):
        if node in given or node.op == "output":
            stored.update(views.source_of(source) for source in node.all_input_nodes if not is_size(source))
        elif not is_size(node):
            stored.update(views.source_of(indices) for _, indices in bounds.lookups(node))
            if len(needed_by[node]) > 1 and _is_worth_storing(node):
                stored.add(node)
            for source in node.all_input_nodes:
                needed_by[source] |= {node} if node in stored else needed_by[node]
    order = {node: place for place, node in enumerate(graph.nodes)}
    return {node: _group(node, stored, order) for node in stored - given}


def _is_worth_storing(node: Node) -> bool:
    value = value_of(node)
    can_be = isinstance(value, torch.Tensor) and dtype_name(value.dtype) in NUMPY_DTYPES
    return can_be and not views.is_reshape(node)


def _group(result: Node, stored: set[Node], order: dict[Node, int]) -> Group:
    inputs: dict[Node, None] = {}
    nodes, pending = {result}, [result]
    while pending:
        for source in pending.pop().all_input_nodes:
            if is_size(source) or views.source_of(source) in stored:
                inputs[source] = None
            elif source not in nodes:
                nodes.add(source)
                pending.append(source)
    return Group(list(inputs), sorted(nodes, key=order.__getitem__))
