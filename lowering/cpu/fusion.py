"""Decides which tiles are never stored, and which may overwrite one that has just died."""

from collections import defaultdict
from enum import IntEnum

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import name_of, producer, users, walk
from tilegate.dialect.tile.types import is_tile, space_of

_LONGEST_CHAIN = 48
"""Of fused ops, which are emitted by recursion."""
_FREE = (
    "arith.constant",
    "tensor.splat",
    "tile.iota",
    "tile.slice",
    "tile.transpose",
    "tile.broadcast",
    "tile.window",
)


class Access(IntEnum):
    """How a loop reads a tile. Along a chain of ops, the worst counts."""

    IN_STEP = 0
    """Each element once, to compute the same element of the result."""
    ONCE = 1
    OFTEN = 2


def _access(op: ir.OpView, operand: int) -> Access:
    if isinstance(op, tile.Mma):
        return (Access.OFTEN, Access.ONCE, Access.IN_STEP)[operand]
    if isinstance(op, tile.Broadcast | tile.Window) or name_of(op) == "scf.yield":
        return Access.OFTEN
    return Access.IN_STEP if tile.is_elementwise(op) else Access.ONCE


class Fusion:
    """Ops go by their place in the program. One that is not fused is a loop of its own."""

    def __init__(self, kernel: ir.OpView) -> None:
        self.ops = walk(kernel)
        self.fused: set[ir.Value] = set()
        self.readers: dict[ir.Value, dict[int, Access]] = defaultdict(dict)
        """For each value, the loops that read it, however many fused ops lie between."""
        chain: dict[ir.Value, int] = defaultdict(int)
        for place, op in reversed(list(enumerate(self.ops))):
            is_fused = name_of(op) in _FREE or (
                self._can_fuse(op, place) and chain[op.result] < _LONGEST_CHAIN
            )
            if is_fused:
                self.fused.add(op.result)
            for number, operand in enumerate(op.operands):
                readers = self.readers[operand]
                for loop, access in (
                    self.readers[op.result] if is_fused else {place: Access.IN_STEP}
                ).items():
                    readers[loop] = max(access, _access(op, number), readers.get(loop, access))
                if is_fused:
                    chain[operand] = max(chain[operand], chain[op.result] + 1)

    def dying_at(self, op: ir.OpView) -> list[ir.Value]:
        """The stored tiles that `op` reads in step with its result, and that nothing reads later."""
        found, seen, pending = [], set(), list(op.operands)
        while pending:
            value = pending.pop()
            if value in seen or not is_tile(value):
                continue
            seen.add(value)
            source = producer(value)
            if source is not None and value in self.fused:
                pending += source.operands
                continue
            last, access = max(self.readers[value].items())
            if self.ops[last] == op and access == Access.IN_STEP and _is_beside(value, op):
                found.append(value)
        return found

    def passed_through(self, branch: ir.OpView) -> dict[ir.Value, ir.Value]:
        """For results of an `scf.if`, a stored tile that one side yields as it is, and nothing reads later.

        The result can take over its memory, so that this side has nothing to copy.
        """
        found: dict[ir.Value, ir.Value] = {}
        for terminator in (block.operations[-1] for region in branch.regions for block in region.blocks):
            for result, value in zip(branch.results, terminator.operands, strict=True):
                is_stored = is_tile(value) and value not in self.fused and _is_beside(value, branch)
                if is_stored and value not in found.values() and self._dies_in(value, branch):
                    found.setdefault(result, value)
        return found

    def _dies_in(self, value: ir.Value, op: ir.OpView) -> bool:
        return self.ops[max(self.readers[value])] in walk(op)

    def _can_fuse(self, op: ir.OpView, place: int) -> bool:
        if isinstance(op, tile.Load):
            until_read = self.ops[place : max(self.readers[op.result], default=place) + 1]
            if space_of(op.source) != "window" or tile.window_of(op.source).buffer in _written(until_read):
                return False
        elif isinstance(op, tile.Dequantize):
            if not all(isinstance(self.ops[loop], tile.Mma) for loop in self.readers[op.result]):
                return False
        elif not (tile.is_elementwise(op) and is_tile(op.result)):
            return False
        readers = self.readers[op.result]
        return len(readers) <= 1 and all(
            access < Access.OFTEN and self.ops[loop].operation.block == op.operation.block
            for loop, access in readers.items()
        )


def _written(ops: list[ir.OpView]) -> set[ir.Value]:
    stored = (op.destination for op in ops if isinstance(op, tile.Store))
    return {tile.window_of(memory).buffer for memory in stored if space_of(memory) == "window"}


def _is_beside(value: ir.Value, op: ir.OpView) -> bool:
    """Whether both are in one block, so that `op` runs once for each time that `value` is made."""
    source = producer(value)
    return bool((value.owner if source is None else source.operation.block) == op.operation.block)


def is_only_lhs(value: ir.Value) -> bool:
    return all(
        isinstance(op, tile.Mma) and op.blocks == 1 and value not in list(op.operands)[1:]
        for op in users(value)
    )
