"""Software-pipelines loops that have no roles: each iteration loads what the next one will use."""

from typing import TypeAlias

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, name_of, producer, replace, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.alignment import constant_of
from tilegate.dialect.tile.types import shape_of, space_of
from tilegate.passes.dead_code import erase_unused, is_pure
from tilegate.passes.layout.copies import choose_swizzle
from tilegate.passes.layout.scopes import scopes, smem_reads, smem_writes
from tilegate.passes.layout.smem import plan, planned_bytes
from tilegate.passes.manager import compiler_pass

STAGES = 2
MAX_PREFETCH_REGISTERS = 40

Fill: TypeAlias = tile.Copy | tile.Store
"""A cp.async, or a store of what was loaded, that fills a matrix made anew in each iteration."""


@compiler_pass("prefetch-loops")
def prefetch_loops(module: ir.OpView, target: Target) -> None:
    """Double-buffer what a loop brings into shared memory, where that has the room."""
    for scope in scopes(module):
        for loop in [] if scope.is_role else [op for op in walk(scope.op) if name_of(op) == "scf.for"]:
            fills = [op for op in body_of(loop).operations if _can_prefetch(op, loop)]
            stored = sum(_allocation(fill).bytes for fill in fills if isinstance(fill, tile.Store))
            if stored > 4 * MAX_PREFETCH_REGISTERS * scope.warps * target.lanes:
                fills = [fill for fill in fills if isinstance(fill, tile.Copy)]
            if fills and not _runs_once(loop) and _bytes_with_rings(scope.op, fills) <= target.smem_bytes:
                _prefetch(loop, fills)
                erase_unused(scope.op)


def _allocation(fill: Fill) -> tile.SmemAlloc:
    return SmemView.of(fill.destination).allocation


def _bytes_with_rings(kernel: ir.OpView, fills: list[Fill]) -> int:
    """A ring lives through the whole loop, so it shares neither of its slots."""
    filled = list(map(_allocation, fills))
    return planned_bytes(plan(kernel, without=filled)) + STAGES * sum(op.bytes for op in filled)


def _runs_once(loop: ir.OpView) -> bool:
    start, stop, step = (constant_of(bound) for bound in list(loop.operands)[:3])
    return start is not None and stop is not None and step is not None and start + step >= stop


def _can_prefetch(op: ir.OpView, loop: ir.OpView) -> bool:
    if not (isinstance(op, tile.Store) or (isinstance(op, tile.Copy) and op.engine == "cp.async")):
        return False
    allocation, body = producer(op.destination), body_of(loop)
    if not isinstance(allocation, tile.SmemAlloc) or allocation.operation.block != body:
        return False
    writes = [view for other in walk(loop) for view in smem_writes(other) if view.allocation == allocation]
    definitions = _backward_slice(op.source, body)
    buffers = [each.buffer for each in definitions if isinstance(each, tile.Window | tile.Read)]
    carried = list(body.arguments)[1:]
    # No loop or condition is pure, so nothing is repeated that uses values besides its operands.
    is_repeatable = all(is_pure(each) and not smem_reads(each) for each in definitions)
    follows_from_counter = not any(value in carried for each in (op, *definitions) for value in each.operands)
    return (
        len(writes) == 1
        and is_repeatable
        and follows_from_counter
        and bool(buffers)
        and not any(_is_written(buffer, loop) for buffer in buffers)
    )


def _backward_slice(value: ir.Value, body: ir.Block) -> list[ir.OpView]:
    """The ops of `body` that `value` comes from, in order."""
    needed, found = {value}, []
    for op in reversed(list(body.operations)):
        if needed.intersection(op.results):
            found.append(op)
            needed.update(op.operands)
    return found[::-1]


def _is_written(buffer: ir.Value, loop: ir.OpView) -> bool:
    destinations = [producer(op.destination) for op in walk(loop) if isinstance(op, Fill)]
    return any(isinstance(window, tile.Window) and window.buffer == buffer for window in destinations)


def _prefetch(loop: ir.OpView, fills: list[Fill]) -> None:
    body = body_of(loop)
    start, stop, step = (tl.Value(bound) for bound in list(loop.operands)[:3])
    counter, allocations = tl.Value(body.arguments[0]), list(map(_allocation, fills))
    slices = [_backward_slice(fill.source, body) for fill in fills]

    def issue(kind: type, known: dict[ir.Value, ir.Value], item: tl.Operand, *, is_prefetch: bool) -> None:
        for fill, ring in zip(fills, rings, strict=True):
            if isinstance(fill, kind):
                source, slot = _recompute(fill.source, body, known), ring[item]
                ahead = fill.clone(ip=ir.InsertionPoint.current)
                ahead.operands[0], ahead.operands[1], ahead.is_prefetch = source, slot.ir, is_prefetch

    with ir.InsertionPoint(loop), loop.location:
        rings = [tl.Ring(op.label, STAGES, shape_of(op.result), dtype_of(op.result)) for op in allocations]
        for ring in rings:
            choose_swizzle(SmemView.of(ring.ir).allocation)
        with tl.when(start < stop):
            issue(ir.OpView, {counter.ir: start.ir}, 0, is_prefetch=False)
    with ir.InsertionPoint.at_block_begin(body), loop.location:
        # Past this barrier the iteration's own slot is full, and nobody still reads the other.
        tile.Barrier.build(waits_cp_async=any(isinstance(fill, tile.Copy) for fill in fills))
        item, has_next = tl.unsigned(counter - start) // tl.unsigned(step), counter + step < stop
        with tl.when(has_next):
            issue(tile.Copy, {counter.ir: (counter + step).ir}, item + 1, is_prefetch=True)
        # Loads into registers start here, and are first needed when the iteration's own work is done.
        following = {counter.ir: tl.where(has_next, counter + step, counter).ir}
        for fill, ops in zip(fills, slices, strict=True):
            for load in ops if isinstance(fill, tile.Store) else ():
                if isinstance(load, tile.Load) and space_of(load.source) == "window":
                    _recompute(load.result, body, following)
        slots = [ring[item] for ring in rings]
    if any(isinstance(fill, tile.Store) for fill in fills):
        with ir.InsertionPoint.at_block_terminator(body), loop.location, tl.when(has_next):
            issue(tile.Store, following, item + 1, is_prefetch=True)
    for fill, allocation, slot in zip(fills, allocations, slots, strict=True):
        fill.erase()
        replace(allocation, [slot.ir])


def _recompute(value: ir.Value, body: ir.Block, known: dict[ir.Value, ir.Value]) -> ir.Value:
    """`value` as another iteration of the loop would compute it, at the insertion point."""
    op = producer(value)
    if value not in known and op is not None and op.operation.block == body:
        operands = [_recompute(operand, body, known) for operand in op.operands]
        copy = op.clone(ip=ir.InsertionPoint.current)
        for index, operand in enumerate(operands):
            copy.operands[index] = operand
        known.update(zip(op.results, copy.results, strict=True))
    return known.get(value, value)
