"""Lowers an MMA to Hopper's `wgmma`, which a warpgroup issues together and waits for later."""

from collections.abc import Sequence
from itertools import product
from math import gcd

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import WGMMA
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Position
from tilegate.dialect.tile.types import is_tile, layout_of, shape_of
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.mma import corners, pick
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.constants import disguise, may_hold_constants
from tilegate.lowering.nvvm.descriptors import Descriptors
from tilegate.lowering.nvvm.inline_ptx import FP8_NAMES
from tilegate.lowering.nvvm.mma import lhs_words
from tilegate.lowering.nvvm.thread import NvidiaThread
from tilegate.passes.layout.mma import WGMMA_MAX_N, instruction_of
from tilegate.passes.layout.registers import WGMMA_RESERVED_REGISTERS


def mma(op: tile.Mma, thread: NvidiaThread) -> Registers:
    dtype, layout, shape = dtype_of(op.lhs), layout_of(op.result), shape_of(op.result)
    unit, group_warps = instruction_of(op, thread.target), thread.target.warpgroup_warps
    rows, steps = corners(layout, shape, ROWS, unit.m), range(0, shape_of(op.lhs)[COLUMNS], unit.k)
    # Whatever a role's budget, each instruction must fit the registers that a thread starts with.
    fits = shape[COLUMNS] // 2 + WGMMA_RESERVED_REGISTERS <= thread.launch_registers
    width = shape[COLUMNS] if fits else gcd(shape[COLUMNS], WGMMA_MAX_N // 2)
    columns = range(0, shape[COLUMNS], width)
    acc_offsets = [
        (row, first + column)
        for first in range(0, width, unit.n)
        for row, column in unit.accumulator.registers((unit.m, unit.n))
    ]
    rhs = Descriptors(op.rhs, thread)
    transposes = [not rhs.view.is_transposed]
    if is_tile(op.lhs):
        fragments = [
            pick(thread.registers(op.lhs), (r, k), unit.lhs.registers((unit.m, unit.k)))
            for r in rows
            for k in steps
        ]
        words = [thread.backend.word(part) for fragment in fragments for part in lhs_words(fragment)]
        words = inline_ptx.pin(disguise(words) if may_hold_constants(op.lhs) else words)
        lefts = iter(words[first : first + 4] for first in range(0, len(words), 4))
    else:
        own_rows = thread.warp // group_warps * (group_warps * unit.m) if thread.warps > group_warps else 0
        lhs = Descriptors(op.lhs, thread, own_rows)
        transposes.insert(0, lhs.view.is_transposed)
        lefts = ([lhs.at((row, k))] for row in rows for k in steps)

    accumulators = {
        corner: _accumulator(op, thread, corner, acc_offsets) for corner in product(rows, columns)
    }
    nvvm.WgmmaFenceAlignedOp()
    for (row, k), left in zip(product(rows, steps), lefts, strict=True):
        for column in columns:
            accumulators[row, column] = _mma_async(
                dtype, width, left, rhs.at((k, column)), accumulators[row, column], transposes
            )
    nvvm.WgmmaGroupSyncAlignedOp()
    acc = {
        (row + r, column + c): value
        for (row, column), values in accumulators.items()
        for (r, c), value in zip(acc_offsets, values, strict=True)
    }
    return acc if op.is_async else _wait_group([acc], 0)[0]


def _accumulator(
    op: tile.Mma, thread: NvidiaThread, corner: Position, offsets: list[Position]
) -> list[ir.Value]:
    """Pinned before the fence, unless it comes straight from another wgmma."""
    if not op.acc:
        return []
    registers, source = pick(thread.registers(op.acc), corner, offsets), producer(op.acc)
    is_chained = isinstance(source, tile.Mma) and source.instruction == WGMMA
    return registers if is_chained else inline_ptx.pin(registers)


def mma_wait(op: tile.MmaWait, thread: NvidiaThread) -> list[Registers]:
    return _wait_group([thread.registers(operand) for operand in op.operands], op.pending)


def _wait_group(results: Sequence[Registers], pending: int) -> list[Registers]:
    """Inline, so that the results pass through it; LLVM would otherwise read them too early."""
    in_flight = [value for result in results for value in result.values()]
    ready = iter(inline_ptx.emit(f"wgmma.wait_group.sync.aligned {pending};", updates=in_flight))
    return [{at: next(ready) for at in result} for result in results]


def _mma_async(
    dtype: DType,
    columns: int,
    lhs: Sequence[ir.Value],
    rhs: ir.Value,
    acc: Sequence[ir.Value],
    transposes: Sequence[bool],
) -> list[ir.Value]:
    """64 rows of 32 bytes times `columns`. `lhs` is a descriptor or four words; an empty `acc` is zero.

    Inline, since the dialect's op takes no A operand from registers.
    """
    count = columns // 2
    left = f"${count}" if len(lhs) == 1 else inline_ptx.group(count, len(lhs))
    flags = ", ".join(str(int(flag)) for flag in (bool(acc), 1, 1, *(transposes if dtype.bits == 16 else ())))
    kind = FP8_NAMES.get(dtype, dtype.name)
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // dtype.bytes}.f32.{kind}.{kind}"
    text = f"{opcode} {inline_ptx.group(0, count)}, {left}, ${count + len(lhs)}, {flags};"
    return inline_ptx.emit(text, [*lhs, rhs], updates=acc, outputs=[f32.mlir] * count)
