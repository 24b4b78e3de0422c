"""The `tile` dialect: kernels as programs on matrices.

A kernel is a `func.func` whose arguments are buffers, inputs first. Its values are scalars,
tiles (rank-2 builtin tensors), windows into buffers and views of shared memory. Element-wise
work is `arith` and `math`, `tensor.splat` spreads a scalar, and control flow is `scf.for` and
`scf.if` on scalars. Attributes under "derived" are filled in by the passes of the layout stage.
"""

from tilegate.dialect.tile.arithmetic import Await, Iota, Mma, Reduce, Scan
from tilegate.dialect.tile.concurrency import (
    Acquire,
    Barrier,
    Channel,
    ChannelOp,
    Commit,
    Drain,
    Release,
    Role,
    TeamId,
    Wait,
    channel_of,
)
from tilegate.dialect.tile.launches import (
    KERNEL_ATTRIBUTE,
    TENSOR_MAPS,
    BlockCount,
    BlockId,
    Launch,
    cluster_size,
    kernel_facts,
    kernels,
    record_facts,
)
from tilegate.dialect.tile.memory import Allocate, Extent, SharedView, Slot, Window, window_of
from tilegate.dialect.tile.operands import is_elementwise
from tilegate.dialect.tile.shapes import (
    Broadcast,
    Concatenate,
    Convert,
    Deinterleave,
    Interleave,
    Scalar,
    Slice,
    Transpose,
)
from tilegate.dialect.tile.tensor_memory import (
    Accumulate,
    LoadSums,
    ReserveTensorMemory,
    Sums,
    SumsOp,
    scale_columns,
)
from tilegate.dialect.tile.transfers import Copy, DescribeTensor, Load, Prefetch, Read, Store
