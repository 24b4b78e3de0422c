"""Builds TMA's tensor maps. The stream executor passes them by value, and under IREE blocks write them."""

from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i32, i64
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.control import when
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.dialect.tile.types import MemoryType
from tilegate.dialect.tile.values import Operand, Value, as_condition, as_value, maximum, where
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.addresses import byte_strides
from tilegate.lowering.nvvm import inline_ptx, sync
from tilegate.lowering.nvvm.inline_ptx import smem_address
from tilegate.lowering.nvvm.thread import NvidiaThread
from tilegate.runtime.tensor_maps import ABSENT, ELEMENT_CODES, SWIZZLE_CODES

# A ragged map ends each box at a row of the copy's choosing. Its row axis is only one box tall,
# so starting part-way down cuts off the box's end. An added axis then moves the box into place,
# and another cancels the bias that keeps that coordinate positive, by wrapping around 2^64.
ROW_BIAS = 2**30
WRAPPING_STRIDE = 2**34
PROMOTION_WORD, PROMOTE_256_BYTES = 2, 3 << 17
"""PTX has no name for L2 promotion. `cuTensorMapEncodeTiled` sets these bits for it on Hopper."""


class Axes(NamedTuple):
    """Innermost first. That one has no stride."""

    extents: list[Operand]
    strides: list[Operand]
    box: list[Operand]


def make_tensor_map(op: tile.MakeTensorMap, thread: NvidiaThread) -> None:
    maps, axes = thread.buffer(op.maps), _axes(op, thread)
    own = llvm.advance(maps.pointer, thread.backend.block_id().to(i64) * maps.extents[COLUMNS])
    own = llvm.advance(own, -llvm.address(own, i32) % op.bytes, op.index * op.bytes)
    is_passed, parameter = _offer_to_host(op, axes, thread)
    thread.tensor_maps[op.index] = where(is_passed, parameter, llvm.address(own, i64)).ir
    with when(thread.warp == thread.warps - 1 - op.index % thread.warps):  # the first warps may prefetch
        with when(is_passed & (thread.lane == 0)):
            inline_ptx.emit("prefetch.tensormap [$0];", [parameter.ir])
        with when(~is_passed):
            _publish(own, _draft(op, axes, thread))


def _axes(op: tile.MakeTensorMap, thread: NvidiaThread) -> Axes:
    buffer = thread.buffer(op.buffer)
    extents = [maximum(extent, 1) if isinstance(extent, Value) else extent for extent in buffer.extents]
    strides = byte_strides(buffer, dtype_of(op.buffer).bytes)
    box: list[Operand] = [1] * len(extents)
    box[op.row_axis], box[-1] = thread.scalar(op.rows) if op.rows else op.box[ROWS], op.box[COLUMNS]
    if op.is_ragged:
        pitch, extents[op.row_axis] = strides[op.row_axis], op.box[ROWS]
        extents, strides = [2**31, 2**31, *extents], [pitch, WRAPPING_STRIDE - pitch, *strides]
        box = [1, 1, *box]
    return Axes(extents[::-1], strides[-2::-1], box[::-1])


def _offer_to_host(op: tile.MakeTensorMap, axes: Axes, thread: NvidiaThread) -> tuple[Value, Value]:
    """Whether the map is among the kernel's parameters, and where."""
    formulas = {name: list(map(thread.host.spell, sizes)) for name, sizes in axes._asdict().items()}
    if not all(map(all, formulas.values())):
        return as_condition(False), as_value(0, i64)
    array = MemoryType.of(op.buffer)
    text = ABSENT.format(number=len(thread.passed_maps))
    thread.passed_maps.append(
        {
            "buffer": ir.BlockArgument(op.buffer).arg_number,
            "start": array.strides.start * array.dtype.bytes if array.strides else 0,
            "element_bytes": array.dtype.bytes,
            "swizzle_bytes": op.swizzle_bytes,
            "l2_promotion": op.l2_promotion,
            **formulas,
        }
    )
    is_passed, parameter = map(Value, inline_ptx.emit(text, outputs=[i32.mlir, i64.mlir]))
    return is_passed != 0, parameter


def _draft(op: tile.MakeTensorMap, axes: Axes, thread: NvidiaThread) -> ir.Value:
    """A warp puts the map together in shared memory."""
    draft, word_bytes = llvm.advance(thread.smem, op.offset), op.bytes // thread.target.lanes
    word = where(thread.lane == PROMOTION_WORD, PROMOTE_256_BYTES, 0) if op.l2_promotion else as_value(0)
    llvm.store(llvm.advance(draft, thread.lane * word_bytes), word.ir, word_bytes)
    sync.sync_warp()
    with when(thread.lane == 0):
        _replace(draft, "global_address", llvm.address(thread.buffer(op.buffer).pointer, i64))
        _replace(draft, "rank", len(axes.extents) - 1)
        _replace(draft, "elemtype", ELEMENT_CODES[dtype_of(op.buffer).bytes])
        _replace(draft, "swizzle_mode", SWIZZLE_CODES[op.swizzle_bytes])
        for axis, (extent, size) in enumerate(zip(axes.extents, axes.box, strict=True)):
            _replace(draft, "global_dim", extent, axis)
            _replace(draft, "box_dim", size, axis)
            _replace(draft, "element_stride", 1, axis)
        for axis, stride in enumerate(axes.strides):
            _replace(draft, "global_stride", stride, axis)
    sync.sync_warp()
    return draft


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
