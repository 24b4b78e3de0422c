"""A GEMV's prologue: the whole block computes its row of x once."""

from dataclasses import replace
from functools import cache
from math import gcd

from tilegate.dialect.graph.ordinary import Reduce
from tilegate.dialect.ir.sizes import round_up
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.regions import Region
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.regions import evaluate, load_arguments
from tilegate.passes.schedules.schedule import Buffers

FOLDED = "_folded"
"""Ends the name of a view in which each warp has a part of every row."""


def folded_views(gemm: GemmSchedule, region: Region) -> dict[str, tuple[str, ArrayType]]:
    """Of the arguments that its sums read."""
    sums = [replace(region, result=op.result) for op in region.ops if isinstance(op, Reduce)]
    summed = {value for part in sums for op in part.ops for value in op.operands}
    folds = gcd(gemm.full_depth, gemm.warps)
    return {
        name + FOLDED: (name, replace(array, shape=(array.shape[0], folds, gemm.full_depth // folds)))
        for name, value in region.arguments.items()
        if value in summed and (array := gemm.types[name]).shape[1] != 1
    }


class Prologue:
    """Making one starts all its loads, so that they take one round trip, beside whatever follows."""

    def __init__(self, gemm: GemmSchedule, region: Region, buffers: Buffers, row: tl.Value) -> None:
        self.gemm, self.region = gemm, region
        spans = [tl.Span(k_tile * gemm.depth, gemm.depth) for k_tile in range(gemm.k_tiles)]
        self.summed = {name: _folded(gemm, buffers, name, row) for name in region.arguments}
        self.k_tiles = [load_arguments(region, buffers, tl.Span(row, 1), span) for span in spans]

    def finish(self) -> list[tl.Value]:
        """Its K tiles."""
        gemm, region = self.gemm, self.region

        @cache
        def row_sum(op: Reduce) -> tl.Value:
            terms = evaluate(region, op.source, self.summed.__getitem__, row_sum)
            if terms.shape[tl.COLUMNS] > (fold := gemm.full_depth // terms.shape[tl.ROWS]):
                terms = tl.where(tl.iota(terms.shape[tl.COLUMNS], tl.COLUMNS) < fold, terms, 0.0)
            return tl.scalar(tl.reduce("sum", tl.reduce("sum", terms, tl.COLUMNS), tl.ROWS))

        k_tiles = []
        for k_tile, arguments in enumerate(self.k_tiles):
            values = evaluate(region, region.result, arguments.__getitem__, row_sum)
            if (left := gemm.full_depth - k_tile * gemm.depth) < gemm.depth:
                values = tl.where(tl.iota(gemm.depth, tl.COLUMNS) < left, values, 0.0)
            k_tiles.append(values.to(gemm.dtype))
        return k_tiles


def _folded(gemm: GemmSchedule, buffers: Buffers, name: str, row: tl.Value) -> tl.Value:
    own = 0 if gemm.types[name].shape[0] == 1 else row
    if (view := buffers.get(name + FOLDED)) is None:
        return buffers[name].read(own, 0)
    width = round_up(view.extent(2), 2 * gemm.target.lanes)  # or few lanes could share a fold
    return view[own, tl.Span(0, view.extent(1)), tl.Span(0, width)].load()
