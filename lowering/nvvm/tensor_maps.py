"""Builds TMA's tensor maps. IREE cannot pass one by value, so each block writes its own as it starts."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i32, i64
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.control import when
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.dialect.tile.values import Operand, Value, as_value, maximum, where
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.addresses import byte_strides
from tilegate.lowering.nvvm import inline_ptx, sync
from tilegate.lowering.nvvm.inline_ptx import smem_address
from tilegate.lowering.nvvm.thread import NvidiaThread

# A ragged map ends each box at a row of the copy's choosing. Its row axis is only one box tall,
# so starting part-way down cuts off the box's end. An added axis then moves the box into place,
# and another cancels the bias that keeps that coordinate positive, by wrapping around 2^64.
ROW_BIAS = 2**30
WRAPPING_STRIDE = 2**34
PROMOTION_WORD, PROMOTE_256_BYTES = 2, 3 << 17
"""PTX has no name for L2 promotion. `cuTensorMapEncodeTiled` sets these bits for it on Hopper."""
_ELEMENT_CODES = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_SWIZZLE_CODES = {32: 1, 64: 2, 128: 3}


def make_tensor_map(op: tile.MakeTensorMap, thread: NvidiaThread) -> None:
    maps = thread.buffer(op.maps)
    own = llvm.advance(maps.pointer, thread.backend.block_id().to(i64) * maps.extents[COLUMNS])
    tensor_map = llvm.advance(own, -llvm.address(own, i32) % op.bytes, op.index * op.bytes)
    thread.tensor_maps[op.index] = tensor_map
    draft = llvm.advance(thread.smem, op.offset)
    with when(thread.warp == thread.warps - 1 - op.index % thread.warps):  # the first warps may prefetch
        word_bytes = op.bytes // thread.target.lanes
        word = where(thread.lane == PROMOTION_WORD, PROMOTE_256_BYTES, 0) if op.l2_promotion else as_value(0)
        llvm.store(llvm.advance(draft, thread.lane * word_bytes), word.ir, word_bytes)
        sync.sync_warp()
        with when(thread.lane == 0):
            _fill_map(draft, op, thread)
        sync.sync_warp()
        _publish(tensor_map, draft)


def _fill_map(draft: ir.Value, op: tile.MakeTensorMap, thread: NvidiaThread) -> None:
    buffer, element_bytes = thread.buffer(op.buffer), dtype_of(op.buffer).bytes
    extents, strides = list(buffer.extents), byte_strides(buffer, element_bytes)
    box: list[Operand] = [1] * len(extents)
    box[op.row_axis], box[-1] = thread.scalar(op.rows) if op.rows else op.box[ROWS], op.box[COLUMNS]
    if op.is_ragged:
        pitch = strides[op.row_axis]
        extents[op.row_axis] = op.box[ROWS]
        extents, strides, box = (
            [2**31, 2**31, *extents],
            [pitch, WRAPPING_STRIDE - pitch, *strides],
            [1, 1, *box],
        )

    fields: dict[str, Operand] = {
        "global_address": llvm.address(buffer.pointer, i64),
        "rank": len(extents) - 1,
        "elemtype": _ELEMENT_CODES[element_bytes],
        "swizzle_mode": _MAP_SWIZZLE_CODES[op.swizzle_bytes],
    }
    for field, value in fields.items():
        _replace(draft, field, value)
    for axis, (extent, stride, size) in enumerate(zip(extents[::-1], strides[::-1], box[::-1], strict=True)):
        _replace(draft, "global_dim", maximum(extent, 1) if isinstance(extent, Value) else extent, axis)
        _replace(draft, "box_dim", size, axis)
        _replace(draft, "element_stride", 1, axis)
        if axis:
            _replace(draft, "global_stride", stride, axis - 1)


def _replace(draft: ir.Value, field: str, value: Operand, axis: int | None = None) -> None:
    is_wide = field in ("global_address", "global_stride")
    inputs = [smem_address(draft)] + ([value.ir] if isinstance(value, Value) else [])
    arguments = ([] if axis is None else [axis]) + ["$1" if isinstance(value, Value) else value]
    opcode = f"tensormap.replace.tile.{field}.shared::cta.b1024.{'b64' if is_wide else 'b32'}"
    inline_ptx.emit(f"{opcode} [$0], {', '.join(map(str, arguments))};", inputs)


def _publish(tensor_map: ir.Value, draft: ir.Value) -> None:
    """The whole warp moves a finished map to global memory and has TMA see it."""
    release = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    inline_ptx.emit(f"{release} [$0], [$1], 128;", [tensor_map, smem_address(draft)])
    inline_ptx.emit("fence.proxy.tensormap::generic.acquire.gpu [$0], 128;", [tensor_map])
    # The fence runs asynchronously in TMA's queue, so it too must be waited for.
    nvvm.CpAsyncBulkCommitGroupOp()
    nvvm.CpAsyncBulkWaitGroupOp(0, read=True)
