"""Applies `aten_rules`, and finds out which nodes they can translate."""

from collections.abc import Callable
from typing import Any

import torch
from iree.compiler import ir
from torch.fx import Node
from torch.fx.node import map_arg

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.arrays import memory_of
from tilegate.dialect.ir.dtypes import i16
from tilegate.dialect.ir.ops import body_of, create
from tilegate.dialect.ir.types import ArrayType
from tilegate.pytorch.importer import indexing, views  # noqa: F401 (for its rules)
from tilegate.pytorch.importer.aten_rules import RULES
from tilegate.pytorch.importer.nodes import is_size, value_of
from tilegate.pytorch.importer.symbols import Symbols

DTYPES = {
    *(torch.float32, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}


class Translator:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._answers: dict[str, bool] = {}

    def can_translate(self, node: Node) -> bool:
        arrays = [node, *(source for source in node.all_input_nodes if not is_size(source))]
        tensors = [*_tensors(node), *map(value_of, arrays[1:])]
        if node.target not in RULES or not all(getattr(t, "dtype", None) in DTYPES for t in tensors):
            return False
        if views.is_reshape(node):
            return False
        key = repr((node.target, map_arg((node.args, node.kwargs), lambda source: id(value_of(source)))))
        if key not in self._answers:
            self._answers[key] = self._try(node, arrays[1:])
        return self._answers[key]

    def _try(self, node: Node, sources: list[Node]) -> bool:
        scratch = ir.Module.create().operation.opview
        with ir.InsertionPoint(body_of(scratch)):
            function = create("func.func", regions=1)
        body = function.regions[0].blocks.append(*(self.symbols.type_of(source).mlir for source in sources))
        try:
            with ir.InsertionPoint(body):
                self.translate(node, dict(zip(sources, body.arguments, strict=True)).__getitem__)
        except ValueError:
            return False
        return True

    def translate(self, node: Node, array_of: Callable[[Node], ir.Value]) -> ir.Value | list[ir.Value]:
        """Our types have no sign, so a rule sees uint8 as i16."""

        def argument(source: Node) -> Any:
            if is_size(source):
                return self.symbols.size(value_of(source), source)
            if value_of(source).dtype == torch.uint8:
                return builders.elementwise("and", array_of(source), 0xFF, dtype=i16)
            return array_of(source)

        tensors = _tensors(node)
        stored = [self.symbols.type_of(node, tensor) for tensor in tensors]
        seen = [
            i16 if t.dtype == torch.uint8 else array.dtype for t, array in zip(tensors, stored, strict=True)
        ]
        arguments, keywords = map_arg((node.args, node.kwargs), argument)
        built = RULES[node.target](ArrayType(stored[0].shape, seen[0]), *arguments, **keywords)
        results = [
            builders.reshape(builders.cast(builders.cast(result, dtype), array.dtype), array.shape)
            for result, dtype, array in zip(
                built if isinstance(built, list) else [built], seen, stored, strict=True
            )
        ]
        sources = [source for source in node.all_input_nodes if not is_size(source)]
        if any(views.is_updated(views.source_of(array)) for array in (node, *sources)):
            read = {memory_of(array_of(source)) for source in sources}
            results = [builders.copy(y) if memory_of(y) in read else y for y in results]
        return results if isinstance(built, list) else results[0]


def _tensors(node: Node) -> list[Any]:
    value = value_of(node)
    return list(value) if isinstance(value, tuple | list) else [value]
