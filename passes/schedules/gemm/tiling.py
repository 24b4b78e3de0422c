"""The rules for the two entries of a GEMM's tiling that also decide its launches and its schedule."""

from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.targets import Target
from tilegate.passes.schedules.tiling import Rule

FEW_ROWS = 16
"""The rows of a tile where groups are small."""
MOST_SPLITS = 8
SM_THREADS = 512
"""So many have the registers to stream weights through them."""


def row_rule(dtype: DType, target: Target) -> Rule:
    if not target.is_gpu:
        return Rule([96, 64, 48, 32, 16], "a tile is whole steps of 16 rows that stay in a core's cache")
    because = f"warps share a tile's rows evenly, and hold its accumulators beside {dtype} operands"
    return Rule([128, 64, 32, 16] if dtype.bits == 16 else [64, 32, 16], because)


def split_rule(dtype: DType, target: Target) -> Rule:
    """The parts of K that separate blocks sum."""
    if target.is_gpu and dtype.bits == 16:
        return Rule(range(1, MOST_SPLITS + 1), "one thread adds up an element's partial sums")
    return Rule([1], "only the swapped schedule does split-K, and it needs a GPU and 16-bit activations")
