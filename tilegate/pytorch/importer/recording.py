"""A functional FX graph while it is being written, and the templates that are pasted into it."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilegate.pytorch.importer.nodes import HELD, is_size, value_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Result(NamedTuple):
    """A tensor that an op returns."""

    fake: torch.Tensor
    node: Node
    viewed: int | None
    """The number of the input whose memory it shares."""
    is_input: bool


class Template(NamedTuple):
    """What one op does to tensors of certain types, in core ATen."""

    inputs: list[Node]
    nodes: list[Node]
    updates: dict[int, Node]
    """The new value of each input that it writes to."""
    returned: Any
    """With a `Result` for each tensor."""


def size() -> None:
    """The target of a node that stands for a dynamic size, which its value says all about."""


class Recording:
    def __init__(self) -> None:
        self.graph = Graph()
        self.origin: dict[str, Any] = {}
        """The user's line and module, which each new node notes."""
        self._numbers: dict[Any, Node] = {}
        self._held: dict[int, Node] = {}

    def add(self, target: Any, arguments: Sequence[Any], keywords: dict[str, Any], value: Any) -> Node:
        node = self.graph.create_node("call_function", target, tuple(arguments), keywords, self._name())
        node.meta = {"val": value, **self.origin}
        return node

    def placeholder(self, fake: torch.Tensor) -> Node:
        node = self.graph.placeholder(self._name())
        node.meta["val"] = fake
        return node

    def held(self, tensor: torch.Tensor, fake: torch.Tensor) -> Node:
        """The placeholder of a tensor that has values, such as a weight."""
        if id(tensor) not in self._held:
            self._held[id(tensor)] = node = self.placeholder(fake)
            node.meta[HELD] = tensor
        return self._held[id(tensor)]

    def number(self, number: Any) -> Node:
        """A size, or else arithmetic on sizes."""
        if (expression := number.node.expr) not in self._numbers:
            is_whole = isinstance(number, torch.SymInt)
            self._numbers[expression] = self.add(size, (), {}, number) if is_whole else self._computed(number)
        return self._numbers[expression]

    def paste(self, template: Template, inputs: Sequence[Node]) -> dict[Node, Node]:
        """Each of the template's nodes, and its copy here."""
        copies = dict(zip(template.inputs, inputs, strict=True))
        for node in template.nodes:
            if node.op == "placeholder":
                copies[node] = self.held(node.meta[HELD], value_of(node))
            elif node.target is size:
                copies[node] = self.number(value_of(node))
            else:
                arguments, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.add(node.target, arguments, keywords, value_of(node))
        return copies

    def finish(self, outputs: Sequence[Node]) -> Graph:
        self.graph.output(list(outputs))
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in self.graph.find_nodes(op="placeholder"):
            first.prepend(node)
        return self.graph

    def _name(self) -> str:
        return f"v{len(self.graph.nodes)}"

    def _computed(self, number: Any) -> Node:
        shape_env, expression = number.node.shape_env, number.node.expr
        tracer, start = torch.fx.proxy.GraphAppendingTracer(self.graph), len(self.graph.nodes)
        sizes = {s: self.number(shape_env.create_symintnode(s, hint=None)) for s in expression.free_symbols}
        proxies = {symbol: torch.fx.Proxy(node, tracer) for symbol, node in sizes.items()}
        result: Node = sympy_interp(PythonReferenceAnalysis, proxies, expression).node
        for node in list(self.graph.nodes)[start:]:
            if not is_size(node):
                node.meta = {"val": node.target(*map_arg(node.args, value_of)), **self.origin}
        return result

    def parts(self, node: Node) -> list[Node]:
        """Those of a node whose value is a sequence."""
        return [self.add(operator.getitem, (node, i), {}, part) for i, part in enumerate(value_of(node))]
