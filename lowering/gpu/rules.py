"""The rule for each op that every GPU lowers alike. A back end may add and replace entries."""

from tilegate.dialect import tile
from tilegate.lowering.gpu import control, elementwise, kernel, load_store, mma, reductions, shapes
from tilegate.lowering.gpu.backend import Rules
from tilegate.lowering.gpu.thread import ELEMENTWISE

RULES: Rules = {
    "func.func": kernel.body,
    "func.return": kernel.return_,
    tile.BlockId: kernel.block_id_or_count,
    tile.BlockCount: kernel.block_id_or_count,
    tile.WarpgroupId: kernel.warpgroup_id,
    tile.Extent: kernel.extent,
    tile.Barrier: kernel.barrier,
    "scf.for": control.for_,
    "scf.if": control.if_,
    "scf.yield": control.yield_,
    ELEMENTWISE: elementwise.elementwise,
    "tensor.splat": shapes.splat,
    tile.Iota: shapes.iota,
    tile.Broadcast: shapes.broadcast,
    tile.Scalar: shapes.scalar,
    tile.Transpose: shapes.transpose,
    tile.Slice: shapes.slice_,
    tile.Concatenate: shapes.concatenate,
    tile.Interleave: shapes.interleave,
    tile.Deinterleave: shapes.deinterleave,
    tile.Repack: shapes.repack,
    tile.Window: shapes.view,
    tile.SmemAlloc: shapes.view,
    tile.Slot: shapes.view,
    tile.Reduce: reductions.reduce,
    tile.Dot: reductions.dot,
    tile.Scan: reductions.scan,
    tile.Read: load_store.read,
    tile.Peek: load_store.read,
    tile.LaunchDependents: lambda op, thread: None,
    tile.Load: load_store.load,
    tile.Store: load_store.store,
    tile.Mma: mma.warp_mma,
}
