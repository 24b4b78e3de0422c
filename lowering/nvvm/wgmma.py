"""Lowers an MMA to Hopper's `wgmma`, which a warpgroup issues together and waits for later."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import WGMMA
from tilegate.dialect.tile import SmemView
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


class Group:
    """The instructions that make up an MMA: one for each of `rows`, `steps` of K and `columns`."""

    def __init__(self, op: tile.Mma, thread: NvidiaThread) -> None:
        self.op, self.thread, self.unit = op, thread, (unit := instruction_of(op, thread.target))
        shape = shape_of(op.result)
        self.rows = corners(layout_of(op.result), shape, ROWS, unit.m)
        self.steps = range(0, shape_of(op.lhs)[COLUMNS], unit.k)
        # Whatever a role's budget, each instruction must fit the registers that a thread starts with.
        fits = shape[COLUMNS] // 2 + WGMMA_RESERVED_REGISTERS <= thread.launch_registers
        self.width = shape[COLUMNS] if fits else gcd(shape[COLUMNS], WGMMA_MAX_N // 2)
        self.columns = list(range(0, shape[COLUMNS], self.width))
        self.accumulator = [
            (row, first + column)
            for first in range(0, self.width, unit.n)
            for row, column in unit.accumulator.registers((unit.m, unit.n))
        ]

    def lhs_descriptors(self) -> Descriptors:
        thread, warps = self.thread, self.thread.target.warpgroup_warps
        own_rows = thread.warp // warps * (warps * self.unit.m) if thread.warps > warps else 0
        return Descriptors(self.op.lhs, thread, own_rows)

    def instruction(self, width: int, first_sum: int, factors: str, *, adds: bool) -> str:
        """64 rows of 32 bytes times `width` columns. Inline, as the dialect's op has no A in registers."""
        op, dtype = self.op, dtype_of(self.op.lhs)
        transposes = [] if is_tile(op.lhs) else [SmemView.of(op.lhs).is_transposed]
        transposes.append(not SmemView.of(op.rhs).is_transposed)
        flags = ", ".join(str(int(flag)) for flag in (adds, 1, 1, *(transposes if dtype.bits == 16 else ())))
        kind = FP8_NAMES.get(dtype, dtype.name)
        opcode = f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // dtype.bytes}.f32.{kind}.{kind}"
        return f"{opcode} {inline_ptx.group(first_sum, width // 2)}, {factors}, {flags};"


def mma(op: tile.Mma, thread: NvidiaThread) -> Registers:
    group, rhs = Group(op, thread), Descriptors(op.rhs, thread)
    lefts, count = _lefts(group), len(group.accumulator)
    accumulators = {
        corner: _accumulator(op, thread, corner, group.accumulator)
        for corner in product(group.rows, group.columns)
    }
    nvvm.WgmmaFenceAlignedOp()
    for (row, k), left in zip(product(group.rows, group.steps), lefts, strict=True):
        lhs = f"${count}" if len(left) == 1 else inline_ptx.group(count, len(left))
        for column in group.columns:
            sums = accumulators[row, column]
            text = group.instruction(group.width, 0, f"{lhs}, ${count + len(left)}", adds=bool(sums))
            accumulators[row, column] = inline_ptx.emit(
                text, [*left, rhs.at((k, column))], updates=sums, outputs=[f32.mlir] * count
            )
    nvvm.WgmmaGroupSyncAlignedOp()
    acc = {
        (row + r, column + c): value
        for (row, column), values in accumulators.items()
        for (r, c), value in zip(group.accumulator, values, strict=True)
    }
    return acc if op.is_async else _wait_group([acc], 0)[0]


def _lefts(group: Group) -> Iterator[list[ir.Value]]:
    """A descriptor or four words for each of the rows and steps. Words must be ready before the fence."""
    op, thread, unit = group.op, group.thread, group.unit
    places = list(product(group.rows, group.steps))
    if not is_tile(op.lhs):
        lhs = group.lhs_descriptors()
        return ([lhs.at(place)] for place in places)
    fragments = [pick(thread.registers(op.lhs), at, unit.lhs.registers((unit.m, unit.k))) for at in places]
    words = [thread.backend.word(part) for fragment in fragments for part in lhs_words(fragment)]
    words = inline_ptx.pin(disguise(words) if may_hold_constants(op.lhs) else words)
    return (words[first : first + 4] for first in range(0, len(words), 4))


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
