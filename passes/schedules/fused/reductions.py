"""Reductions and scans of f32, i32 and i64, from tile ops that take no i64."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

from tilegate.dialect.graph.ordinary import identity_of
from tilegate.dialect.ir.dtypes import DType, i32, i64
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.fused.functions import FUNCTIONS
from tilegate.passes.schedules.fused.nest import COMBINING

LIMB_BITS = 16
"""Limbs of an i64 are summed in i32, which holds 2^15 of them."""
NO_PLACE = 2**31 - 1
COMBINE = {kind: FUNCTIONS[name] for kind, name in COMBINING.items()}

RowReduction = Callable[[str, tl.Value], tl.Value]


def within_warp(kind: str, value: tl.Value) -> tl.Value:
    return tl.reduce(kind, value, tl.COLUMNS, propagate_nan=True)


def within_block(threads: int, run: int, kind: str, value: tl.Value) -> tl.Value:
    """Each thread folds its own runs of the row first, so that only one number of each changes hands."""
    combine, step = COMBINE[kind], threads * run
    runs = reduce(combine, (value[:, first : first + step] for first in range(0, value.shape[1], step)))
    return within_warp(kind, reduce(combine, tl.deinterleave(runs, run, tl.COLUMNS)) if run > 1 else runs)


class Accumulator:
    """Reduces a sequence of tiles element by element, and at last along the columns."""

    def __init__(self, kind: str, dtype: DType, shape: Shape) -> None:
        self.kind, self.finds_place = kind.removeprefix("arg"), kind.startswith("arg")
        self.identity = tl.as_value(identity_of(self.kind, dtype), dtype)
        self.value = tl.Variable(tl.full(shape, self.identity))
        self.place = tl.Variable(tl.full(shape, NO_PLACE))

    def add(
        self, value: tl.Value, place: tl.Value, counts: tl.Value | None, *, is_only: bool = False
    ) -> None:
        """Elements outside the mask `counts` are left out."""
        shape = self.value.shape
        if counts is not None:
            value, place = tl.where(counts, value, self.identity), tl.where(counts, place, NO_PLACE)
        if self.finds_place:
            best = self.value
            is_better = (value > best if self.kind == "max" else value < best) | (self.place == NO_PLACE)
            if value.dtype.is_float:
                is_better |= (value != value) & (best == best)
            self.place.set(tl.full(shape, place) if is_only else tl.where(is_better, place, self.place))
        self.value.set(tl.full(shape, value) if is_only else COMBINE[self.kind](self.value, value))

    def result(self) -> tl.Value:
        return (self.place if self.finds_place else self.value).get()

    def across_columns(self, along: RowReduction) -> tl.Value:
        value = self.value.get()
        best = (
            _sums(partial(along, "sum"), value) if self.kind == "sum" else _extreme(along, self.kind, value)
        )
        if not self.finds_place:
            return best
        return along("min", tl.where((value == best) | (value != value), self.place, NO_PLACE))


def running_sums(value: tl.Value) -> tuple[tl.Value, tl.Value]:
    """Along the columns, and each row's total."""
    return _sums(lambda limb: tl.scan(limb, tl.COLUMNS), value), _sums(partial(within_warp, "sum"), value)


def _sums(summed: Callable[[tl.Value], tl.Value], value: tl.Value) -> tl.Value:
    if value.dtype != i64:
        return summed(value)
    limbs = {bit: (value >> bit & (1 << LIMB_BITS) - 1).to(i32) for bit in range(0, 64, LIMB_BITS)}
    return reduce(add, (summed(limb).to(i64) << bit for bit, limb in limbs.items()))


def _extreme(along: RowReduction, kind: str, value: tl.Value) -> tl.Value:
    if value.dtype == i64:
        high, low = (value >> 32).to(i32), value.to(i32) ^ 1 << 31
        best_high = along(kind, high)
        loser = -(2**31) if kind == "max" else 2**31 - 1
        best_low = along(kind, tl.where(high == best_high, low, loser)) ^ 1 << 31
        return best_high.to(i64) << 32 | best_low.to(i64, unsigned=True)
    return along(kind, value)
