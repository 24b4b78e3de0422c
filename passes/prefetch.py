"""Pipelines loops that have no roles: each turn loads what the next one will use."""

from iree.compiler import ir

from tilegate.dialect import language as tl
from tilegate.dialect import tile
from tilegate.dialect.core import body_of, name_of, producer, replace, walk
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import SharedView
from tilegate.dialect.types import dtype_of, shape_of
from tilegate.dialect.values import constant_of
from tilegate.passes.cleanup import erase_unused, is_pure
from tilegate.passes.manager import compiler_pass
from tilegate.passes.memory import plan, planned_bytes
from tilegate.passes.scopes import scopes, shared_reads
from tilegate.passes.transfers import choose_swizzle

SLOTS = 2


@compiler_pass("prefetch-loops")
def prefetch_loops(module: ir.OpView, target: Target) -> None:
    """Double-buffer a loop's background copies, where shared memory has the room."""
    for scope in scopes(module):
        for loop in [] if scope.is_role else [op for op in walk(scope.op) if name_of(op) == "scf.for"]:
            copies = [op for op in body_of(loop).operations if _can_run_ahead(op, loop)]
            if copies and not _runs_once(loop) and _bytes_with_rings(scope.op, copies) <= target.shared_bytes:
                _prefetch(loop, copies)
                erase_unused(scope.op)


def _bytes_with_rings(kernel: ir.OpView, copies: list[tile.Copy]) -> int:
    """A ring lives through the whole loop, so it shares neither of its slots."""
    filled = [SharedView.of(copy.destination).allocation for copy in copies]
    return planned_bytes(plan(kernel, without=filled)) + SLOTS * sum(op.bytes for op in filled)


def _runs_once(loop: ir.OpView) -> bool:
    start, stop, step = (constant_of(bound) for bound in list(loop.operands)[:3])
    return start is not None and stop is not None and step is not None and start + step >= stop


def _can_run_ahead(op: ir.OpView, loop: ir.OpView) -> bool:
    if not isinstance(op, tile.Copy) or op.engine != "async":
        return False
    allocation = producer(op.destination)
    is_fresh = isinstance(allocation, tile.Allocate) and allocation.operation.block == body_of(loop)
    return is_fresh and _follows_from_counter(op.source, body_of(loop))


def _follows_from_counter(value: ir.Value, body: ir.Block) -> bool:
    op = producer(value)
    if op is None:
        return value.owner != body or value == body.arguments[0]
    if op.operation.block != body:
        return True
    is_repeatable = is_pure(op) and not shared_reads(op)
    return is_repeatable and all(_follows_from_counter(operand, body) for operand in op.operands)


def _prefetch(loop: ir.OpView, copies: list[tile.Copy]) -> None:
    body = body_of(loop)
    start, stop, step = (tl.Value(bound) for bound in list(loop.operands)[:3])
    counter = tl.Value(body.arguments[0])

    def issue(at: tl.Value, item: tl.Operand, is_prefetch: bool) -> None:
        known = {counter.ir: at.ir}
        for copy, ring in zip(copies, rings, strict=True):
            source, slot = _recompute(copy.source, body, known), ring[item]
            ahead = copy.clone(ip=ir.InsertionPoint.current)
            ahead.operands[0], ahead.operands[1], ahead.is_prefetch = source, slot.ir, is_prefetch

    allocations = [SharedView.of(copy.destination).allocation for copy in copies]
    with ir.InsertionPoint(loop), loop.location:
        rings = [tl.Ring(op.label, SLOTS, shape_of(op.result), dtype_of(op.result)) for op in allocations]
        for ring in rings:
            choose_swizzle(SharedView.of(ring.ir).allocation)
        issue(start, 0, is_prefetch=False)
    with ir.InsertionPoint.at_block_begin(body), loop.location:
        # Past this barrier the turn's own slot is full, and nobody still reads the other.
        tile.Barrier.build(async_copies=True)
        item = (counter - start) // step
        with tl.when(counter + step < stop):
            issue(counter + step, item + 1, is_prefetch=True)
        slots = [ring[item] for ring in rings]
    for copy, allocation, slot in zip(copies, allocations, slots, strict=True):
        copy.erase()
        replace(allocation, [slot.ir])


def _recompute(value: ir.Value, body: ir.Block, known: dict[ir.Value, ir.Value]) -> ir.Value:
    """`value` as another turn of the loop would compute it, at the insertion point."""
    op = producer(value)
    if value not in known and op is not None and op.operation.block == body:
        operands = [_recompute(operand, body, known) for operand in op.operands]
        copy = op.clone(ip=ir.InsertionPoint.current)
        for index, operand in enumerate(operands):
            copy.operands[index] = operand
        known.update(zip(op.results, copy.results, strict=True))
    return known.get(value, value)
