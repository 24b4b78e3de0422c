"""Ends @main: the model's writes to its arguments and buffers, and its results."""

from collections.abc import Callable

from iree.compiler import ir
from torch.fx import Node

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.arrays import memory_of
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.locations import source_line
from tilegate.pytorch.importer.exporting import Exported
from tilegate.pytorch.importer.functions import location_of


def finish(exported: Exported, array_of: Callable[[Node], ir.Value]) -> list[ir.Value]:
    """The results. Only an argument that is written to and returned shares its memory with one."""
    outputs = exported.graph.output_node().args[0]
    if not outputs:
        raise CompileError(
            "the model returns no tensor, and writes to none", at=source_line(ir.Location.current)
        )
    count = len(outputs) - len(exported.updated)
    ends = dict(zip(exported.updated, outputs[count:], strict=True))
    new = {node: array_of(end) for node, end in ends.items()}
    kept = {*map(memory_of, new.values()), *(memory_of(array_of(n)) for n in exported.keys if n.users)}
    results = {}
    for place, node in enumerate(outputs[:count]):
        if place not in exported.aliases:
            with location_of(node):
                result = array_of(node)
                results[place] = builders.copy(result) if memory_of(result) in kept else result
    for node, end in ends.items():
        with location_of(end):
            new[node] = builders.assign(array_of(node), new[node])
    results |= {place: new[node] for place, node in exported.aliases.items()}
    return [results[place] for place in range(count)]
