"""Finds the buffers that a kernel may read while the launch before it still runs."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.graph.arrays import memory_of
from tilegate.dialect.ir.ops import find, producer, symbol_name
from tilegate.dialect.targets import Target
from tilegate.passes.manager import compiler_pass


@compiler_pass("find-settled-buffers")
def find_settled_buffers(module: ir.OpView, target: Target) -> None:
    """Mark the buffers that no launch writes. They are complete once a call's first launch has started."""
    launches = find(module, tile.Launch) if target.has_dependent_launch else []
    updated = {memory_of(array) for launch in launches for array in launch.updated.values()}
    settled: dict[str, set[int]] = {}
    for launch in launches:
        memories = enumerate(map(memory_of, launch.operands))
        own = {place for place, memory in memories if producer(memory) is None and memory not in updated}
        settled[launch.kernel] = settled.get(launch.kernel, own) & own
    for kernel in tile.kernels(module):
        if places := settled.get(symbol_name(kernel)):
            tile.record_facts(kernel, settled=sorted(places))
