"""Tensors without values, and what a write to one means for all that share its memory.

The graph is functional: a write gives the memory a new node, and each view is taken anew from that.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from tilegate.pytorch.importer import views
from tilegate.pytorch.importer.nodes import value_of

aten = torch.ops.aten

_RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
}


@dataclass(eq=False)
class Memory:
    node: Node
    """What it holds now, in the shape of the tensor that it was made for."""


class Traced(Tensor):
    """Its `node` is `origin` after a chain of views, each of which takes the one before as first argument."""

    fake: Tensor
    memory: Memory
    origin: Node
    node: Node

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, fake: Tensor, node: Node, device: Any = "cpu", viewed: Traced | None = None) -> Traced:
        layout = fake.shape, fake.stride(), fake.storage_offset()
        self: Traced = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=fake.dtype, device=device, storage_size=0
        )
        self.fake, self.node = fake, node
        self.memory, self.origin = (Memory(node), node) if viewed is None else (viewed.memory, viewed.origin)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"{op} got a tensor that was kept from compiling a model, and so has no values")

    def read(self) -> Node:
        if self.origin is not self.memory.node:
            self.node, self.origin = _replayed(self.node, self.origin, self.memory.node), self.memory.node
        return self.node

    def write(self, value: Node) -> None:
        """It may call torch's ops, so the tracer must be active."""
        view = self.read()
        while view is not self.origin:
            value, view = _scattered(view, _as_tensor(value)).read(), view.args[0]
        self.memory.node = value

    def become(self, view: Traced) -> None:
        """As `unsqueeze_` and its like do."""
        with torch._C._DisableTorchDispatch():
            Tensor.data.__set__(self, view)
        self.fake, self.memory, self.origin, self.node = view.fake, view.memory, view.origin, view.node

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.dtype != self.dtype or value.shape != self.shape:
            raise RuntimeError("a tensor's data can be replaced only by data of its own shape and type")
        self.copy_(value)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """torch's own would reason about the strides at every call."""
        return aten.contiguous.default(self, memory_format=memory_format)

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    def __repr__(self) -> str:
        return f"Traced({list(self.shape)}, {self.dtype})"


def _as_tensor(node: Node) -> Traced:
    return Traced(value_of(node), node)


def _replayed(view: Node, old: Node, new: Node) -> Node:
    if view is old:
        return new
    source = _replayed(view.args[0], old, new)
    return view.graph.node_copy(view, lambda node: source if node is view.args[0] else node)


def _scattered(view: Node, value: Tensor) -> Traced:
    """The view's source, once the view holds `value`."""
    source, others = _as_tensor(view.args[0]), map_arg(view.args[1:], value_of)
    if view.target is aten.slice.Tensor:
        return aten.slice_scatter.default(source, value, *others)
    if view.target is aten.select.int:
        return aten.select_scatter.default(source, value, *others)
    if view.target is aten.diagonal.default:
        return aten.diagonal_scatter.default(source, value, *others)
    if view.target is aten.permute.default:
        return value.permute(views.inverse(*others))
    if view.target is aten.view.dtype:
        return value.contiguous().view(source.dtype)
    if view.target in _RESHAPES and statically_known_true(value.numel() == source.numel()):
        return value.reshape(source.shape)
    raise RuntimeError(f"a view made by {view.target} cannot be written to")
