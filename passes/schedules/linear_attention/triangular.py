"""The inverse of a unit lower triangular matrix, from matrix products."""

from collections.abc import Iterable

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import DType
from tilegate.passes.schedules.schedule import MMA_STEP


def invert_identity_minus(lower: tl.Value, dtype: DType) -> tl.Value:
    """(I - lower)^-1 for a strictly lower triangle whose size is a power of two, at least 16.

    Given the inverses P and Q of two neighbouring diagonal blocks, the inverse of the pair has
    Q X P in its corner, where X is that corner of `lower`. Doubling the blocks this way is as
    stable as substitution, whereas a power series is not. Products round to `dtype`.
    """
    size = lower.shape[tl.ROWS]
    row, blocks = tl.iota(size, tl.ROWS), size // MMA_STEP

    # Blocks of up to 16 are worked on as a stack, which spares the zeros between them.
    stack = lower[:, :MMA_STEP]
    for block in range(1, blocks):
        stack = tl.where(row // MMA_STEP == block, lower[:, block * MMA_STEP : (block + 1) * MMA_STEP], stack)
    apart = row % MMA_STEP ^ tl.iota(MMA_STEP, tl.COLUMNS)
    pairs = tl.where(apart == 0, 1.0, tl.where(apart == 1, stack, 0.0))
    if blocks == 1:
        return _double(pairs, _share("diagonal", stack, dtype), apart, (2, 4, 8))

    triangle = _share("triangle", lower, dtype)
    stacked = _double(pairs, _share("diagonal", stack, dtype), apart, (2, 4, 8))
    spread = [tl.where(row // MMA_STEP == block, stacked, 0.0) for block in range(blocks)]
    widths = [MMA_STEP << level for level in range(blocks.bit_length() - 1)]
    return _double(tl.concatenate(spread, tl.COLUMNS), triangle, row ^ tl.iota(size, tl.COLUMNS), widths)


def _double(inverse: tl.Value, lower: tl.Matrix, apart: tl.Value, widths: Iterable[int]) -> tl.Value:
    """Merges blocks of each width in turn. `apart` is row XOR column, which tells a pair's corner."""
    blocks = lower.shape[tl.ROWS] // lower.shape[tl.COLUMNS]
    for width in widths:
        shared_inverse = _share("inverse", inverse, lower.dtype)
        corner = tl.where(apart // width == 1, tl.mma(shared_inverse, lower, blocks=blocks), 0.0)
        inverse = tl.mma(corner, shared_inverse, inverse, blocks=blocks)
    return inverse


def _share(label: str, value: tl.Value, dtype: DType) -> tl.Matrix:
    matrix = tl.shared(label, value.shape, dtype)
    matrix.store(value)
    return matrix
