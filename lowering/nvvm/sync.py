"""Synchronisation of a warp and of a cluster, and the fence between proxies."""

from iree.compiler.dialects import nvvm

from tilegate.dialect.tile.values import Value, as_value
from tilegate.lowering.nvvm import inline_ptx

ALL_LANES = -1


def sync_warp() -> None:
    nvvm.SyncWarpOp(as_value(ALL_LANES).ir)


def sync_cluster(*, orders_memory: bool) -> None:
    """To order memory, each thread first waits for a round trip to L2."""
    (nvvm.ClusterArriveOp if orders_memory else nvvm.ClusterArriveRelaxedOp)()
    nvvm.ClusterWaitOp()


def fence_async_proxy() -> None:
    """Makes this thread's stores to shared memory visible to wgmma and TMA."""
    nvvm.FenceProxyOp("async.shared", space="cta")


def reduce_warp(kind: str, value: Value) -> Value:
    instruction = f"redux.sync.{'add' if kind == 'sum' else kind}.s32 $0, $1, {ALL_LANES};"
    return Value(inline_ptx.emit(instruction, [value.ir], outputs=[value.ir.type])[0])
