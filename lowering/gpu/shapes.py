"""Lowers the ops that make or rearrange tiles. No element moves to another thread."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Position
from tilegate.dialect.tile.types import is_tile, layout_of, shape_of
from tilegate.dialect.tile.values import as_value
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.thread import Thread, positions


def splat(op: ir.OpView, thread: Thread) -> Registers:
    return dict.fromkeys(positions(op.result), thread.lowered[op.operands[0]])


def iota(op: tile.Iota, thread: Thread) -> Registers:
    origin = thread.origin(layout_of(op.result))[op.axis]
    return {at: as_value(origin + at[op.axis]).ir for at in positions(op.result)}


def broadcast(op: tile.Broadcast, thread: Thread) -> Registers:
    source, (down, across) = thread.registers(op.source), op.repeats
    return {(row, column): source[row // down, column // across] for row, column in positions(op.result)}


def scalar(op: tile.Scalar, thread: Thread) -> ir.Value:
    return thread.registers(op.source)[0, 0]


def transpose(op: tile.Transpose, thread: Thread) -> Registers | None:
    return (
        {at[::-1]: value for at, value in thread.registers(op.source).items()} if is_tile(op.source) else None
    )


def slice_(op: tile.Slice, thread: Thread) -> Registers | None:
    if not is_tile(op.source):
        return None
    source, (top, left) = thread.registers(op.source), op.origin
    return {(row, column): source[top + row, left + column] for row, column in positions(op.result)}


def concatenate(op: tile.Concatenate, thread: Thread) -> Registers:
    (rows, columns), axis = shape_of(op.operands[0]), op.axis
    parts, extent = [thread.registers(part) for part in op.operands], (rows, columns)[axis]
    return {
        at: parts[at[axis] // extent][at[ROWS] % rows, at[COLUMNS] % columns] for at in positions(op.result)
    }


def interleave(op: tile.Interleave, thread: Thread) -> Registers:
    parts, axis = [thread.registers(part) for part in op.operands], op.axis
    return {
        _moved(at, axis, at[axis] * len(parts) + way): value
        for way, part in enumerate(parts)
        for at, value in part.items()
    }


def deinterleave(op: tile.Deinterleave, thread: Thread) -> Registers:
    source, axis, ways, first = thread.registers(op.source), op.axis, op.ways, op.first
    return {at: source[_moved(at, axis, at[axis] * ways + first)] for at in positions(op.result)}


def repack(op: tile.Repack, thread: Thread) -> Registers:
    source, backend, old = thread.registers(op.source), thread.backend, positions(op.source)
    joined, split = (max(op.widths) // bits for bits in op.widths)
    kind, elements = llvm.vector_type(split, dtype_of(op.result)), []
    for first in range(0, len(old), joined):
        packed = backend.pack([source[at] for at in old[first : first + joined]])
        elements += backend.unpack(llvm.bitcast(packed, kind))
    return dict(zip(positions(op.result), elements, strict=True))


def _moved(at: Position, axis: int, offset: int) -> Position:
    return (offset, at[COLUMNS]) if axis == ROWS else (at[ROWS], offset)


def view(op: ir.OpView, thread: Thread) -> None:
    """Addresses depend on the layout of what is moved, so each user works out its own."""
