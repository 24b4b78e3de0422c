"""Lowers copies by TMA: loads and stores of boxes, multicast, and Blackwell's gather of rows."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i16, i64
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Layout
from tilegate.dialect.tile.values import Value, as_value, clamp, maximum, minimum, where
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.rings import slot_pointer
from tilegate.lowering.gpu.thread import provided
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.channels import barrier_of
from tilegate.lowering.nvvm.inline_ptx import smem_address
from tilegate.lowering.nvvm.tensor_maps import ROW_BIAS
from tilegate.lowering.nvvm.thread import NvidiaThread

GATHERED_ROWS = 4
EVICT_FIRST, EVICT_NORMAL = 0x12F0 << 48, 0x1000 << 48
"""L2's cache policies, as CUTLASS's `CacheHintSm90` encodes them."""


def copy(op: tile.Copy, thread: NvidiaThread) -> None:
    (_copy_boxes if op.window.gathered_rows is None else _gather)(op, thread)


def wait_for_stores(op: tile.TmaStoreWait, thread: NvidiaThread) -> None:
    with thread.elected():
        nvvm.CpAsyncBulkWaitGroupOp(0, read=not op.until_written)


def _copy_boxes(op: tile.Copy, thread: NvidiaThread) -> None:
    window, view = op.window, SmemView.of(op.shared)
    memory, (rows, columns) = view.allocation.layout, view.shape
    rows, tensor_map = rows // op.multicast_blocks, thread.tensor_maps[op.tensor_map]
    with thread.elected():
        corner, axis = list(map(thread.scalar, window.indices)), window.row_axis or 0
        own_rows = thread.backend.block_id() % op.multicast_blocks * rows if op.multicast_blocks > 1 else 0
        corner[axis] += own_rows
        for index, extent in enumerate(thread.buffer(window.buffer).extents):
            if isinstance(extent, Value):  # a map's axes are at least 1 long, so step past an empty one
                corner[index] = where(extent == 0, 1, corner[index])
        if window.stop is not None:
            first = corner[axis]
            stop = minimum(thread.scalar(window.stop), thread.buffer(window.buffer).extents[axis])
            cut = where(first >= 0, rows - clamp(maximum(stop, 0) - first, 0, rows), rows)
            corner[axis] = cut
            corner = [first - cut + ROW_BIAS, as_value(ROW_BIAS), *corner]
        for column in range(0, columns, memory.panel_columns):
            panel = memory.unswizzled(view.origin[ROWS], view.origin[COLUMNS] + column)
            pointer = llvm.advance(slot_pointer(view, thread), own_rows * memory.pitch, panel)
            innermost_first = [corner[-1] + column, *corner[-2::-1]]
            if op.is_inbound:
                _load_box(pointer, tensor_map, innermost_first, op, thread)
            else:
                _store_box(tensor_map, innermost_first, pointer)
        if not op.is_inbound:
            nvvm.CpAsyncBulkCommitGroupOp()


def _gather(op: tile.Copy, thread: NvidiaThread) -> None:
    layout, view = Layout.parse(op.threads), SmemView.of(op.destination)
    memory, (row_numbers, first_column) = view.allocation.layout, op.window.indices
    rows, own_row = list(thread.registers(row_numbers).values()), thread.origin(layout)[ROWS]
    with provided(thread.holds_first_copy(layout)):
        for column in range(0, view.shape[COLUMNS], memory.panel_columns):
            panel = memory.unswizzled(view.origin[ROWS], view.origin[COLUMNS] + column)
            pointer = llvm.advance(slot_pointer(view, thread), own_row * memory.pitch, panel)
            start = thread.scalar(first_column) + column
            _gather4(pointer, thread.tensor_maps[op.tensor_map], start, rows, barrier_of(op, thread))


def _load_box(
    destination: ir.Value, tensor_map: ir.Value, corner: Sequence[Value], op: tile.Copy, thread: NvidiaThread
) -> None:
    """The box lands at the same place, and counts on the same barrier, in each block of a multicast."""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    barrier = smem_address(barrier_of(op, thread))
    operands = [smem_address(destination), tensor_map, barrier, *(index.ir for index in corner)]
    arguments = f"[$0], [$1, {inline_ptx.group(3, len(corner))}], [$2]"
    if (blocks := op.multicast_blocks) > 1:
        opcode, arguments = f"{opcode}.multicast::cluster", f"{arguments}, ${len(operands)}"
        operands.append(as_value((1 << blocks) - 1, i16).ir)
    if op.evict_first is not None:
        opcode, arguments = f"{opcode}.L2::cache_hint", f"{arguments}, ${len(operands)}"
        policies = (as_value(policy, i64) for policy in (EVICT_FIRST, EVICT_NORMAL))
        operands.append(where(thread.scalar(op.evict_first), *policies).ir)
    inline_ptx.emit(f"{opcode} {arguments};", operands)


def _store_box(tensor_map: ir.Value, corner: Sequence[Value], source: ir.Value) -> None:
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
    operands = [tensor_map, smem_address(source), *(index.ir for index in corner)]
    inline_ptx.emit(f"{opcode} [$0, {inline_ptx.group(2, len(corner))}], [$1];", operands)


def _gather4(
    destination: ir.Value, tensor_map: ir.Value, column: Value, rows: Sequence[ir.Value], barrier: ir.Value
) -> None:
    opcode = "cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.mbarrier::complete_tx::bytes"
    operands = [
        smem_address(destination),
        tensor_map,
        smem_address(barrier),
        column.ir,
        *rows,
    ]
    inline_ptx.emit(f"{opcode} [$0], [$1, {inline_ptx.group(3, 1 + GATHERED_ROWS)}], [$2];", operands)
