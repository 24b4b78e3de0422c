"""The `tile` dialect: kernels as programs on matrices.

A kernel is a `func.func` whose arguments are buffers, inputs first. Its values are scalars,
tiles (rank-2 builtin tensors), windows into buffers and views of shared memory. Element-wise
work is `arith` and `math`, `tensor.splat` spreads a scalar, and control flow is `scf.for` and
`scf.if` on scalars, which may both carry tiles. Attributes under "derived" are filled in by the
passes of the layout stage.
"""

from tilegate.dialect.tile.ops.arithmetic import Dequantize, Dot, Iota, Mma, MmaWait, Reduce, Scan
from tilegate.dialect.tile.ops.concurrency import (
    Acquire,
    Barrier,
    Channel,
    ChannelOp,
    Commit,
    Release,
    Role,
    TmaStoreWait,
    Wait,
    WarpgroupId,
    channel_of,
)
from tilegate.dialect.tile.ops.launches import (
    KERNEL_ATTRIBUTE,
    TENSOR_MAPS,
    BlockCount,
    BlockId,
    Launch,
    LaunchDependents,
    cluster_size,
    kernel_facts,
    kernels,
    launches_by_kernel,
    record_facts,
)
from tilegate.dialect.tile.ops.memory import Extent, PackedRing, Slot, SmemAlloc, SmemView, Window, window_of
from tilegate.dialect.tile.ops.operands import is_elementwise
from tilegate.dialect.tile.ops.shapes import (
    Broadcast,
    Concatenate,
    Convert,
    Deinterleave,
    Interleave,
    Repack,
    Scalar,
    Slice,
    Transpose,
)
from tilegate.dialect.tile.ops.tmem import (
    TmemAlloc,
    TmemLoad,
    TmemMma,
    TmemOp,
    TmemReserve,
    scale_columns,
)
from tilegate.dialect.tile.ops.transfers import Copy, Load, MakeTensorMap, Peek, Prefetch, Read, Store
