"""The inverse of a unit lower triangular matrix, from MMAs."""

from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import MMA_STEP

PAIR_WIDTHS = (2, 4, 8)


def inverse_below_diagonal(lower: tl.Value, dtype: DType) -> tl.Value:
    """(I - L)^-1 - I, where L is what lies below the diagonal of `lower`. The rest is ignored.

    The blocks on the diagonal are inverted first. With X for the inverse, block column j is then
    (I[:, j] + sum of X[:, i] L[i, j] over i > j) X[j, j]. Like substitution, and unlike a power
    series, this is stable. MMAs round to `dtype`. Rows past the first square only fill the warps.
    """
    rows, size = lower.shape
    blocks = [slice(first, first + MMA_STEP) for first in range(0, size, MMA_STEP)]
    row = tl.iota(rows, tl.ROWS)

    stack = tl.where(row % MMA_STEP > tl.iota(MMA_STEP, tl.COLUMNS), diagonal_blocks(lower), 0.0)
    # Steps alternate between two stacks, so that none has to wait until the last one's is free.
    memory = tl.smem("inverses", (3 * rows, MMA_STEP), dtype)
    original, even, odd = (memory[part * rows : (part + 1) * rows, :] for part in range(3))
    *scratch, diagonal = original, even, odd, even, odd
    if len(blocks) == 1:
        return _without_diagonal(_invert_stack(stack, *scratch))
    triangle = tl.smem("triangle", (rows, size - MMA_STEP), dtype)
    triangle.store(lower[:, : size - MMA_STEP])
    inverses = _invert_stack(stack, *scratch)
    diagonal.store(inverses)

    columns = [tl.where(row // MMA_STEP == len(blocks) - 1, inverses, 0.0)]
    for number in reversed(range(len(blocks) - 1)):
        total = tl.where(row == tl.iota(MMA_STEP, tl.COLUMNS) + number * MMA_STEP, 1.0, 0.0)
        # Operands in registers take mma.sync, which is the quicker at this size.
        for column, block in zip(columns, reversed(blocks), strict=False):
            total = tl.mma(column, triangle[block, blocks[number]].load(), total)
        columns.append(tl.mma(total, diagonal[blocks[number], :].load()))
    return _without_diagonal(tl.concatenate(columns[::-1], tl.COLUMNS))


def diagonal_blocks(square: tl.Value) -> tl.Value:
    """The blocks on the diagonal, one above another."""
    (rows, size), stack = square.shape, square[:, :MMA_STEP]
    for first in range(MMA_STEP, size, MMA_STEP):
        is_own = tl.iota(rows, tl.ROWS) // MMA_STEP == first // MMA_STEP
        stack = tl.where(is_own, square[:, first : first + MMA_STEP], stack)
    return stack


def _without_diagonal(inverse: tl.Value) -> tl.Value:
    row, column = (tl.iota(inverse.shape[axis], axis) for axis in (tl.ROWS, tl.COLUMNS))
    return tl.where(row == column, 0.0, inverse)


def _invert_stack(stack: tl.Value, lower: tl.Matrix, *scratch: tl.Matrix) -> tl.Value:
    """The same for square blocks that stand one above another.

    Given the inverses P and Q of two neighbours on the diagonal, the inverse of the pair has Q C P
    in its corner, where C is that corner of L. Row XOR column tells which pair's corner an element is in.
    """
    size = stack.shape[tl.ROWS]
    apart, blocks = tl.iota(size, tl.ROWS) % MMA_STEP ^ tl.iota(MMA_STEP, tl.COLUMNS), size // MMA_STEP
    lower.store(stack)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, stack, 0.0))
    for width, smem_inverse in zip(PAIR_WIDTHS, scratch, strict=True):
        smem_inverse.store(inverse)
        corner = tl.where(apart // width == 1, tl.mma(inverse, lower, blocks=blocks), 0.0)
        inverse = tl.mma(corner, smem_inverse, inverse, blocks=blocks)
    return inverse
