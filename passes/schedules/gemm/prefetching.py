"""Keeps device memory busy from one launch to the next.

A GEMM's weights do not depend on the launch before it. So under programmatic dependent launch its blocks ask
L2 for their first ones before they wait, and say themselves when they are about to end.
"""

from tilegate.dialect.ir.sizes import ceil_div, round_up
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.schedule import Buffers

SM_BYTES = 96 * 1024
"""What an SM would have loaded in the time between two launches."""
DEPTH_STEP = 256


def peeked(buffers: Buffers) -> Buffers:
    return {name: buffer.peeked for name, buffer in buffers.items()}


def prefetched(gemm: GemmSchedule, shares: int = 1) -> tuple[int, int]:
    """How many tiles make up one of so many `shares` of an SM's bytes, and how much of their K."""
    w = gemm.types["w"]
    tile_bytes = gemm.parts * gemm.columns * w.extent(2) * w.dtype.bytes
    depth = round_up(ceil_div(gemm.full_depth * SM_BYTES, shares * tile_bytes), DEPTH_STEP)
    return max(1, depth // gemm.full_depth), min(depth, gemm.full_depth)


def prefetch_weights(gemm: GemmSchedule, buffers: Buffers, work: WorkTile, depth: int) -> None:
    for own, place in gemm.products(buffers, work):
        for w in gemm.weights(own, place):
            tl.prefetch(w.window(0, depth))
