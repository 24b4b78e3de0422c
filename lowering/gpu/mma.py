"""Lowers an MMA to the matrix instructions that each warp issues by itself."""

from collections.abc import Sequence
from functools import cache

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Layout, Position, Shape
from tilegate.dialect.tile.types import is_tile, layout_of, shape_of
from tilegate.dialect.tile.values import Value, constant
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.load_store import SmemLoad, load_smem
from tilegate.lowering.gpu.thread import Thread, positions
from tilegate.passes.layout.mma import instruction_of


def warp_mma(op: tile.Mma, thread: Thread, from_smem: SmemLoad = load_smem) -> Registers:
    dtype, layout, shape = dtype_of(op.lhs), layout_of(op.result), shape_of(op.result)
    depth, is_stack = shape_of(op.lhs)[COLUMNS], op.blocks > 1
    unit = instruction_of(op, thread.target, depth)
    lhs_offsets, rhs_offsets = unit.lhs.registers((unit.m, unit.k)), unit.rhs.registers((unit.k, unit.n))
    acc_offsets = unit.accumulator.registers((unit.m, unit.n))
    zeros = dict.fromkeys(layout.registers(shape), constant(0.0, f32).ir)
    acc = zeros if op.acc is None else _scaled(thread.registers(op.acc), 1 / unit.result_scale)

    def part(operand: ir.Value, origin: Position, size: Shape, held: Layout) -> Registers:
        """Operands in shared memory are loaded a step at a time, so that few registers hold them."""
        if not is_tile(operand):
            return from_smem(SmemView.of(operand).part(origin, size), held, dtype, thread)
        offsets = held.registers(size)
        return dict(zip(offsets, pick(renamed(operand, held), origin, offsets), strict=True))

    @cache
    def renamed(operand: ir.Value, held: Layout) -> Registers:
        """Longer runs are dealt to the instructions in order."""
        own = thread.registers(operand)
        pairs = zip(held.registers(shape_of(operand)), positions(operand), strict=True)
        return {usual: own[at] for usual, at in pairs} if op.run else own

    stack = part(op.rhs, (0, 0), shape_of(op.rhs), unit.rhs_layout(layout, depth)) if is_stack else {}
    for k in range(0, depth, unit.k):
        lhs = part(op.lhs, (0, k), (shape[ROWS], unit.k), unit.lhs_layout(layout))
        rhs = stack or part(op.rhs, (k, 0), (unit.k, shape[COLUMNS]), unit.rhs_layout(layout))
        for row in corners(layout, shape, ROWS, unit.m):
            rhs_row = row // unit.m * depth + k if is_stack else 0
            for column in corners(layout, shape, COLUMNS, unit.n):
                left, right = pick(lhs, (row, 0), lhs_offsets), pick(rhs, (rhs_row, column), rhs_offsets)
                fragment = thread.backend.mma(unit, dtype, left, right, pick(acc, (row, column), acc_offsets))
                acc.update(zip(((row + r, column + c) for r, c in acc_offsets), fragment, strict=True))
    return _scaled(acc, unit.result_scale)


def pick(registers: Registers, corner: Position, offsets: Sequence[Position]) -> list[ir.Value]:
    return [registers[corner[ROWS] + row, corner[COLUMNS] + column] for row, column in offsets]


def corners(layout: Layout, shape: Shape, axis: int, step: int) -> list[int]:
    """Where along `axis` the warp's own instruction-sized fragments of a result start."""
    return [offset for offset in layout.offsets(axis, shape[axis]) if offset % step == 0]


def _scaled(registers: Registers, scale: float) -> Registers:
    return {at: value if scale == 1 else (Value(value) * scale).ir for at, value in registers.items()}
