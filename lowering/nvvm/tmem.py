"""Lowers the ops on tensor memory. An address there is a row in the high half and a column in the low."""

from math import gcd

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i1, i32
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.control import when
from tilegate.dialect.tile.layout import COLUMNS, ScaleLayout
from tilegate.dialect.tile.types import shape_of
from tilegate.dialect.tile.values import Value, constant
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.rings import slot_pointer
from tilegate.lowering.nvvm import tcgen05
from tilegate.lowering.nvvm.descriptors import Descriptors
from tilegate.lowering.nvvm.thread import NvidiaThread

STEP_BYTES = 32
WIDEST_LOAD = 64


def reserve(op: tile.TmemReserve, thread: NvidiaThread) -> None:
    with when(thread.warp == 0):
        tcgen05.alloc(llvm.advance(thread.smem, op.offset), op.columns)
    tcgen05.fence_before_thread_sync()


def enter_role(reservation: tile.TmemReserve, thread: NvidiaThread) -> None:
    tcgen05.fence_after_thread_sync()
    thread.tmem = Value(llvm.load(llvm.advance(thread.smem, reservation.offset), 1, i32))


def leave_role(reservation: tile.TmemReserve, block: NvidiaThread, role: NvidiaThread) -> None:
    """The warp that took the memory gives it back, once every role is done with it."""
    tcgen05.fence_before_thread_sync()
    block.backend.barrier(0, block.warps * block.target.lanes)
    with when(block.warp == 0):
        tcgen05.fence_after_thread_sync()
        tcgen05.dealloc(_start(role), reservation.columns)


def _start(thread: NvidiaThread) -> Value:
    assert thread.tmem is not None
    return thread.tmem


def _address(op: tile.TmemOp, thread: NvidiaThread) -> Value:
    return (
        _start(thread)
        + op.accumulator.first_column
        + thread.scalar(op.item) % op.accumulator.slots * op.accumulator.columns
    )


def mma(op: tile.TmemMma, thread: NvidiaThread) -> None:
    dtype, shape = dtype_of(op.lhs), shape_of(op.ring)
    steps = range(0, shape_of(op.lhs)[COLUMNS], STEP_BYTES // dtype.bytes)
    with thread.elected():
        lhs, rhs, acc = Descriptors(op.lhs, thread), Descriptors(op.rhs, thread), _address(op, thread)
        groups = _copy_scales(op, thread)
        for step, k in enumerate(steps):
            accumulates = constant(-1, i1) if step else ~thread.scalar(op.is_first)
            operands = [lhs.at((0, k)), rhs.at((k, 0))]
            if not groups:
                transposes = lhs.view.is_transposed, not rhs.view.is_transposed
                tcgen05.mma(dtype, shape, transposes, acc, operands, accumulates)
                continue
            scales = op.scales[0]
            group, first = divmod(step * shape_of(scales)[COLUMNS] // len(steps), ScaleLayout.CHUNK_COLUMNS)
            tcgen05.mma_block_scaled(
                dtype, dtype_of(scales), shape, acc, operands, groups[group], first, accumulates
            )


def _copy_scales(op: tile.TmemMma, thread: NvidiaThread) -> list[tuple[Value, ...]]:
    """For each four blocks of a row, where both operands' scales now lie in tensor memory.

    As in CUTLASS, one set of columns serves every step: one thread's copies and MMAs run in order.
    """
    column, places = op.scale_column, []
    for view in map(SmemView.of, op.scales):
        (rows, blocks), starts = view.shape, []
        for block in range(0, blocks, ScaleLayout.CHUNK_COLUMNS):
            starts.append(_start(thread) + column)
            for row in range(0, rows, ScaleLayout.CHUNK_ROWS):
                offset = view.allocation.layout.offset(*view.part((row, block), (0, 0)).origin)
                tcgen05.copy_scales(_start(thread) + column, llvm.advance(slot_pointer(view, thread), offset))
                column += ScaleLayout.CHUNK_ROWS // thread.target.lanes
        places.append(starts)
    return list(zip(*places, strict=True))


def load(op: tile.TmemLoad, thread: NvidiaThread) -> Registers:
    columns = shape_of(op.result)[COLUMNS]
    first = _address(op, thread) + op.first_column + (thread.warp * thread.target.lanes << 16)
    width = gcd(columns, WIDEST_LOAD)
    started = [value for column in range(0, columns, width) for value in tcgen05.load(first + column, width)]
    return {(0, column): value for column, value in enumerate(tcgen05.wait_for_loads(started))}
