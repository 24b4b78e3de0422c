"""NVIDIA's rule for each op: those that all GPUs share, a few that it replaces, and its own."""

from functools import partial

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.ops import name_of
from tilegate.dialect.targets import WGMMA
from tilegate.lowering.gpu import control, load_store, reductions, shapes
from tilegate.lowering.gpu.backend import Registers, Rules
from tilegate.lowering.gpu.kernel import barrier
from tilegate.lowering.gpu.mma import warp_mma
from tilegate.lowering.gpu.rules import RULES as COMMON_RULES
from tilegate.lowering.gpu.thread import ELEMENTWISE
from tilegate.lowering.nvvm import (
    channels,
    cp_async,
    kernel,
    ldmatrix,
    loads,
    logic,
    roles,
    sync,
    tensor_maps,
    tma,
    tmem,
    wgmma,
)
from tilegate.lowering.nvvm.hoisting import without_hoisting
from tilegate.lowering.nvvm.host_scalars import DIVISIONS
from tilegate.lowering.nvvm.mainloop import Mainloop
from tilegate.lowering.nvvm.mma import lane_sums
from tilegate.lowering.nvvm.thread import NvidiaThread


def _loop(op: ir.OpView, thread: NvidiaThread) -> list[Registers]:
    mainloop = Mainloop.of(op, thread)
    return mainloop.lower(thread) if mainloop else control.for_(op, thread, enter=without_hoisting)


def _elementwise(op: ir.OpView, thread: NvidiaThread) -> ir.Value | Registers:
    if name_of(op) in DIVISIONS and op.result.type == i32.mlir:
        return thread.host.divide(*map(thread.scalar, op.operands))[DIVISIONS.index(name_of(op))].ir
    return logic.elementwise(op, thread)


def _mma(op: tile.Mma, thread: NvidiaThread) -> Registers:
    return wgmma.mma(op, thread) if op.instruction == WGMMA else warp_mma(op, thread, ldmatrix.load_smem)


def _copy(op: tile.Copy, thread: NvidiaThread) -> None:
    (cp_async.copy if op.engine == "cp.async" else tma.copy)(op, thread)


def _barrier(op: tile.Barrier, thread: NvidiaThread) -> None:
    if op.waits_cp_async:
        cp_async.wait_all()
    if op.needs_proxy_fence:
        sync.fence_async_proxy()
    barrier(op, thread)


RULES: Rules = {
    **COMMON_RULES,
    "func.func": kernel.body,
    "scf.for": _loop,
    ELEMENTWISE: _elementwise,
    tile.Barrier: _barrier,
    tile.Load: loads.load,
    tile.Store: partial(load_store.store, to_smem=ldmatrix.store_smem),
    tile.Mma: _mma,
    tile.MmaWait: wgmma.mma_wait,
    tile.Copy: _copy,
    tile.Prefetch: cp_async.prefetch,
    tile.Peek: kernel.peek,
    tile.LaunchDependents: kernel.launch_dependents,
    tile.Reduce: partial(reductions.reduce, across_warp=sync.reduce_warp),
    tile.Dot: partial(reductions.dot, lane_sums=lane_sums),
    tile.MakeTensorMap: tensor_maps.make_tensor_map,
    tile.TmaStoreWait: tma.wait_for_stores,
    tile.Role: roles.lower_roles,
    tile.Channel: channels.initialize,
    tile.PackedRing: channels.pack,
    tile.Acquire: channels.acquire,
    tile.Commit: channels.commit,
    tile.Wait: channels.wait,
    tile.Release: channels.release,
    tile.TmemReserve: tmem.reserve,
    tile.TmemAlloc: shapes.view,
    tile.TmemMma: tmem.mma,
    tile.TmemLoad: tmem.load,
}
