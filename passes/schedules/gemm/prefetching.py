"""Keeps device memory busy from one launch to the next.

A GEMM's weights do not depend on the launch before it. So under programmatic dependent launch its blocks ask
L2 for their first ones before they wait, and say themselves when they are about to end.
"""

from tilegate.dialect.ir.sizes import ceil_div, round_up
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.schedule import Buffers

SM_BYTES = 32 * 1024
"""About what device memory has in flight for each SM. More would hold up the loads that are due first."""
DEPTH_STEP, EXPERT_DEPTH = 256, 1024


def prefetch_weights(gemm: GemmSchedule, buffers: Buffers, work: WorkTile) -> None:
    """The first columns of a tile's rows."""
    w = gemm.types["w"]
    all_bytes = (gemm.per_sm or 1) * gemm.parts * gemm.columns * w.extent(2) * w.dtype.bytes
    depth = min(round_up(ceil_div(gemm.full_depth * SM_BYTES, all_bytes), DEPTH_STEP), gemm.full_depth)
    for own, place in gemm.products(buffers, work):
        for operand in gemm.weights(own, place):
            tl.prefetch(operand.window(0, depth))


def prefetch_dense(gemm: GemmSchedule, buffers: Buffers) -> None:
    """Only the top row of tiles asks. Requests for the same lines would queue up in front of the loads."""
    work = gemm.tiles(buffers)[tl.block_id()]
    with tl.when(work.start == 0):
        prefetch_weights(gemm, buffers, work)


def prefetch_expert(gemm: GemmSchedule, buffers: Buffers) -> None:
    """For a layer's second GEMM, which starts on the SMs that the first one's last wave leaves idle."""
    tables = {name: buffers[name].peeked for name in ("tiles", "live") if name in buffers}
    for operand in gemm.weights(buffers, gemm.tiles({**buffers, **tables})[tl.block_id()]):
        tl.prefetch(operand.window(0, min(gemm.full_depth, EXPERT_DEPTH)))
