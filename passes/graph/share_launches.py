"""Horizontal fusion: fused kernels that do not wait for each other become the parts of one."""

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape, memory_of
from tilegate.dialect.ir.ops import MAIN, ArrayOp, body_of, symbol
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.targets import Target
from tilegate.passes.graph.fuse import hand_over
from tilegate.passes.graph.grouping import MOST_ARRAYS, MOST_RESULTS
from tilegate.passes.manager import compiler_pass

MOST_PARTS = 4
FURTHEST = 8
"""The launches that a kernel may be put off past. Its inputs stay in memory for that long."""


@compiler_pass("share-launches")
def share_launches(module: ir.OpView, target: Target) -> None:
    """From the last fused kernel to the first, put each off until the latest one that it can run beside."""
    later: list[ir.OpView] = []
    for op in reversed(list(body_of(symbol(module, MAIN)).operations)[:-1]):
        passed = _passed_by(op, later) if isinstance(op, Fused) else []
        hosts = [other for other in passed if isinstance(other, Fused) and _has_room(other, op)]
        if hosts and not (op.tiling or hosts[-1].tiling):
            place = later.index(hosts[-1])
            later[place] = _merge(op, hosts[-1])
        elif not isinstance(op, Reshape):
            later.insert(0, op)


def _passed_by(op: Fused, later: list[ir.OpView]) -> list[ir.OpView]:
    """The launches after it, up to the first that needs its results or overwrites its inputs."""
    read, passed = set(map(memory_of, op.operands)), []
    for other in later[:FURTHEST]:
        overwritten = other.updated.values() if isinstance(other, ArrayOp) else ()
        if set(op.results) & set(map(memory_of, other.operands)) or read & set(map(memory_of, overwritten)):
            break
        passed.append(other)
    return passed


def _has_room(host: Fused, op: Fused) -> bool:
    if host.only_if != op.only_if:
        return False
    arrays = {*map(memory_of, [*host.operands, *op.operands]), *host.results, *op.results}
    count = len(arrays) - len(host.updated) - len(op.updated)
    return len(host.yielded_by_part) < MOST_PARTS and count <= MOST_ARRAYS + MOST_RESULTS


def _merge(first: Fused, second: Fused) -> Fused:
    with ir.InsertionPoint(second), second.location:
        both = Fused.side_by_side(first, second)
    both.why = [*first.why, *second.why]
    if first.only_if != "1":
        both.only_if = first.only_if
    if len(second.yielded_by_part) == 1:
        both.why = [*both.why, "its parts share a launch, as none waits for another"]
    olds = [*first.results, *second.results]
    for old, new in zip(olds, both.results, strict=True):
        hand_over(old, new)
    first.erase()
    second.erase()
    return both
