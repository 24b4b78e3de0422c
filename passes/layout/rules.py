"""How each op ties the layout of its result to those of its operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Digit, Layout, Shape
from tilegate.dialect.tile.types import is_tile, shape_of, space_of
from tilegate.passes.layout.mma import accumulator_layout, instruction_of
from tilegate.passes.layout.scopes import Scope


@dataclass(frozen=True)
class Rules:
    scope: Scope
    target: Target

    def coalesced(self, value: ir.Value, shape: Shape | None = None) -> Layout:
        """The layout that moves a tile, or a matrix in memory, with the widest accesses."""
        rows, columns = shape or shape_of(value)
        run = self.target.vector_bytes // dtype_of(value).bytes
        if space_of(value) == "smem" and SmemView.of(value).is_transposed:
            return Layout.blocked((columns, rows), run, self.target.lanes, self.scope.warps).transposed
        return Layout.blocked((rows, columns), run, self.target.lanes, self.scope.warps)

    def coalesced_bytes(self, value: ir.Value) -> Layout:
        """The layout that loads a tile of bytes with the widest accesses that leave no thread idle."""
        shape, threads = shape_of(value), self.target.lanes * self.scope.warps
        run = gcd(self.target.vector_bytes, max(1, prod(shape) // threads))
        return Layout.blocked(shape, run, self.target.lanes, self.scope.warps)

    def working_layout(self, op: ir.OpView, offered: Layout | None) -> Layout | None:
        """The layout in which `op` computes, if an operand comes in `offered`."""
        match op:
            case tile.Mma():
                return accumulator_layout(op, self.scope, self.target)
            case tile.Load() if op.run:
                return Layout.blocked(shape_of(op.result), op.run, self.target.lanes, self.scope.warps)
            case tile.TmemLoad():
                return Layout.of([Digit(tile.TmemAlloc.ROWS, ROWS, 1)])
            case tile.Scan():
                return self._one_run_per_lane(op)
            case tile.Reduce() | tile.Dot():
                is_in_warp = offered and offered.split(self.target.lanes)[1].span(op.axis) == 1
                return offered if is_in_warp else self._within_warps(op)
            case tile.Slice() | tile.Concatenate() if offered and not offered.fits(_common_part(op)):
                return self.coalesced(op.result, _common_part(op))
            case tile.Deinterleave() if offered and not _holds_runs(offered, op.axis, op.ways):
                return self.coalesced(op.result).stretched(op.axis, op.ways)
            case tile.Repack() if offered and not _holds_runs(offered, COLUMNS, _joined(op)):
                return self.coalesced(op.source)
        return offered

    def result_layout(self, op: ir.OpView, working: Layout) -> Layout:
        match op:
            case tile.Reduce() | tile.Dot():
                return working.collapsed(op.axis)
            case tile.Transpose():
                return working.transposed
            case tile.Interleave():
                return working.stretched(op.axis, len(op.operands))
            case tile.Deinterleave():
                return working.coarsened(op.axis, op.ways)
            case tile.Repack():
                return working.coarsened(COLUMNS, _joined(op)).stretched(COLUMNS, _split(op))
        return working

    def layout_to_yield(self, op: ir.OpView, wanted: Layout) -> Layout:
        """The working layout of an op that is free to follow its user, as near to `wanted` as it can."""
        match op:
            case tile.Transpose():
                return wanted.transposed
            case tile.Deinterleave():
                return wanted.stretched(op.axis, op.ways)
            case tile.Interleave() if _holds_runs(wanted, op.axis, len(op.operands)):
                return wanted.coarsened(op.axis, len(op.operands))
            case tile.Interleave():
                return self.coalesced(op.operands[0])
            case tile.Repack() if _holds_runs(wanted, COLUMNS, _split(op)):
                return wanted.coarsened(COLUMNS, _split(op)).stretched(COLUMNS, _joined(op))
            case tile.Repack():
                return self.coalesced(op.source)
        return self.working_layout(op, wanted) or wanted

    def operand_layouts(self, op: ir.OpView, working: Layout) -> Sequence[Layout | None]:
        """What each operand must be in. For a window, it is the layout of the tile that is moved."""
        match op:
            case tile.Mma():
                instruction = instruction_of(op, self.target)
                block_k = shape_of(op.lhs)[COLUMNS] if op.blocks > 1 else 0
                lhs, rhs = instruction.lhs_layout(working), instruction.rhs_layout(working, block_k)
                longer = max(op.run // lhs.run(COLUMNS, instruction.k), 1)
                operands = [lhs.stretched(COLUMNS, longer), rhs.stretched(ROWS, longer)]
                return [*operands, working][: len(op.operands)]
            case tile.Dot():
                return [working, working.collapsed(ROWS)]
            case tile.Broadcast():
                for axis, repeats in enumerate(op.repeats):
                    working = working.coarsened(axis, repeats)
            case tile.Window():
                return [working.collapsed(COLUMNS) if is_tile(index) else None for index in op.operands]
        return [working] * len(op.operands)

    def _within_warps(self, op: tile.Reduce | tile.Dot) -> Layout:
        """Lanes exchange partial results cheaply, and warps do not."""
        shape = shape_of(op.source) if op.axis == COLUMNS else shape_of(op.source)[::-1]
        run = self.target.vector_bytes // dtype_of(op.source).bytes
        if op.axis == COLUMNS and shape[COLUMNS] % (2 * run * self.target.lanes) == 0 and _widens(op.source):
            run *= 2
        layout = Layout.blocked(shape, run, self.target.lanes, self.scope.warps, split_rows=False)
        return layout if op.axis == COLUMNS else layout.transposed

    def _one_run_per_lane(self, op: tile.Scan) -> Layout:
        length, lines = shape_of(op.source)[op.axis], shape_of(op.source)[1 - op.axis]
        lanes, warps = gcd(length, self.target.lanes), gcd(lines, self.scope.warps)
        return Layout.of([
            Digit(lanes, op.axis, length // lanes),
            Digit(self.target.lanes // lanes),
            Digit(warps, 1 - op.axis, 1),
            Digit(self.scope.warps // warps),
        ])  # fmt: skip


def _widens(value: ir.Value, steps: int = 2) -> bool:
    """Whether it is f32, and made in so many elementwise steps from 16-bit loads."""
    op = producer(value)
    if not (steps and op and tile.is_elementwise(op) and dtype_of(value) == f32):
        return False
    return any(
        dtype_of(operand).bits == 16
        if isinstance(producer(operand), tile.Load)
        else _widens(operand, steps - 1)
        for operand in op.operands
    )


def _common_part(op: tile.Slice | tile.Concatenate) -> Shape:
    """The largest grid of equal parts on which the op only renames registers."""
    origin = op.origin if isinstance(op, tile.Slice) else (0, 0)
    rows, columns = (
        gcd(shape_of(op.operands[0])[a], shape_of(op.result)[a], origin[a]) for a in (ROWS, COLUMNS)
    )
    return rows, columns


def _joined(op: tile.Repack) -> int:
    """The elements that make one of the result."""
    return max(1, op.widths[1] // op.widths[0])


def _split(op: tile.Repack) -> int:
    """The elements of the result that one makes."""
    return max(1, op.widths[0] // op.widths[1])


def _holds_runs(layout: Layout, axis: int, length: int) -> bool:
    return layout.run(axis, length) % length == 0
