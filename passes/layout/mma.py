"""Chooses each MMA's instruction, and how the warps share its result."""

from dataclasses import replace
from math import gcd

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import error_at, find, producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import WGMMA, MmaInstruction, Target
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Digit, Layout
from tilegate.dialect.tile.types import is_tile, shape_of
from tilegate.passes.layout.fp8 import upcast_operands
from tilegate.passes.layout.scopes import Scope, scopes
from tilegate.passes.manager import compiler_pass

WGMMA_MAX_N = 256
_ALONG_ROWS = (tile.Interleave, tile.Repack)


@compiler_pass("choose-instructions")
def choose_instructions(module: ir.OpView, target: Target) -> None:
    """Use wgmma wherever its operands allow, and else the warp's own MMA."""
    for scope in scopes(module):
        for mma in find(scope.op, tile.Mma):
            (m, k), n, dtype = shape_of(mma.lhs), shape_of(mma.rhs)[COLUMNS], dtype_of(mma.lhs)
            if dtype.bits == 8 and not (target.has_warp_mma(dtype, k) or _suits_wgmma(mma, scope, target)):
                upcast_operands(mma, target)
            instruction = target.mma_instruction(dtype_of(mma.lhs), k)
            if m % instruction.m or n % instruction.n or k % instruction.k:
                unit = f"{instruction.m}x{instruction.k} by {instruction.k}x{instruction.n}"
                raise error_at(mma, f"{m}x{k} by {k}x{n} is not a multiple of {target.name}'s {unit}")
            if mma.blocks > 1 and m != mma.blocks * instruction.m:
                raise error_at(
                    mma, f"each matrix of a batch needs {instruction.m} rows, not {m // mma.blocks}"
                )
            mma.instruction = WGMMA if _suits_wgmma(mma, scope, target) else instruction.name
            has_two_rows = len(instruction.lhs.offsets(ROWS, instruction.m)) == 2
            if has_two_rows and _interleaves_two_rows(producer(mma.lhs)):
                mma.pairs_rows = True


def _suits_wgmma(mma: tile.Mma, scope: Scope, target: Target) -> bool:
    if not target.warpgroup_warps or scope.warps % target.warpgroup_warps:
        return False
    dtype, (rows, columns) = dtype_of(mma.lhs), shape_of(mma.result)
    return (
        dtype.bits <= 16
        and shape_of(mma.lhs)[COLUMNS] % target.mma_instruction(dtype).k == 0
        and mma.blocks == 1
        and rows % (scope.warps * target.mma_instruction(dtype).m) == 0
        and columns <= WGMMA_MAX_N
        and (is_tile(mma.lhs) or has_descriptor(SmemView.of(mma.lhs), k_axis=COLUMNS))
        and not is_tile(mma.rhs)
        and has_descriptor(SmemView.of(mma.rhs), k_axis=ROWS)
    )


def has_descriptor(view: SmemView, k_axis: int) -> bool:
    """wgmma addresses whole periods of a swizzle, and whole panels unless the operand is K-major."""
    layout = view.allocation.layout
    is_k_major = view.is_transposed != (k_axis == COLUMNS)
    unit = 2 * layout.VECTOR_BYTES // layout.element_bytes if is_k_major else layout.panel_columns
    is_aligned = view.origin[COLUMNS] % unit == view.extents[COLUMNS] % unit == 0
    is_readable = is_k_major or layout.element_bytes == 2  # it transposes only 16-bit elements
    return (
        is_readable
        and layout.swizzle_bytes > 0
        and view.origin[ROWS] % layout.PERIOD_ROWS == 0
        and is_aligned
    )


def instruction_of(mma: tile.Mma, target: Target, depth: int = 0) -> MmaInstruction:
    """Rows that come from registers may be numbered in any way, if those of the result are too."""
    unit = target.mma_instruction(dtype_of(mma.lhs), depth)
    if not mma.pairs_rows:
        return unit
    return replace(unit, lhs=unit.lhs.stretched(ROWS, 2), accumulator=unit.accumulator.stretched(ROWS, 2))


def _interleaves_two_rows(op: ir.OpView | None) -> bool:
    """Or is made row by row from a tile that does."""
    while op is not None and op.operands and (tile.is_elementwise(op) or isinstance(op, _ALONG_ROWS)):
        if isinstance(op, tile.Interleave) and op.axis == ROWS:
            return len(op.operands) == 2
        op = producer(op.operands[0])
    return False


def accumulator_layout(mma: tile.Mma, scope: Scope, target: Target) -> Layout:
    instruction = instruction_of(mma, target)
    rows, columns = shape_of(mma.result)

    def grid(down: int) -> tuple[int, int]:
        return down, gcd(columns // instruction.n, scope.warps // down)

    down, across = grid(gcd(rows // instruction.m, scope.warps))
    # Whole rows in each warp let a result feed the next MMA in place. If none does, the
    # squarest share of the result reads the least from shared memory.
    is_free = mma.instruction != WGMMA and mma.blocks == 1
    if is_free and not any(is_tile(other.lhs) for other in find(scope.op, tile.Mma)):
        grids = [grid(fewer) for fewer in range(down, 0, -1) if down % fewer == 0]
        down, across = min(grids, key=lambda g: (-g[0] * g[1], rows // g[0] + columns // g[1]))
    return instruction.accumulator.then(
        Digit(down, ROWS, instruction.m),
        Digit(across, COLUMNS, instruction.n),
        Digit(scope.warps // (down * across)),
    )
