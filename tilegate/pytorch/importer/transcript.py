"""An exported model as text, by which the cache knows it.

A model's code has to run for this, but then no global, hook or setting that it reads can be overlooked.
"""

from typing import Any

import torch
from torch.fx import Node

from tilegate.pytorch.importer.exporting import Exported
from tilegate.pytorch.importer.nodes import once_per_type


def transcript_of(exported: Exported) -> bytes:
    graph, symbols, *others = exported
    header = torch.__version__, symbols.names, symbols.conditions(), others
    return repr((header, list(map(_line_of, graph.nodes)))).encode()


def _line_of(node: Node) -> object:
    target = [getattr(node.target, part, "") for part in ("__module__", "__qualname__", "__name__")]
    facts = {key: _spelled(fact) if key == "val" else fact for key, fact in node.meta.items()}
    return node, node.op, target, node.args, node.kwargs, facts


def _spelled(value: Any) -> object:
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    return _type_of(value) if isinstance(value, torch.Tensor) else (type(value), value)


@once_per_type
def _type_of(tensor: torch.Tensor) -> str:
    return repr((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))
