"""Reads what the elements of heads are computed from, whatever views and casts lie in between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from tilegate.dialect.graph.arguments import FLOATS
from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import as_strided, row_major_strides, shape_of
from tilegate.dialect.graph.ordinary import Concatenate, Constant, Elementwise, Reduce, View
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal, element_count, simplify
from tilegate.dialect.ir.types import dtype_of

TOKENS, HEADS, COLUMNS = range(3)


@dataclass(frozen=True)
class Term:
    """Element `i` of a [tokens, heads, columns] is number `offset + sum(i * strides)` of `array`.

    It is traced back to an array that is stored or computed, and not merely moved or cast.
    """

    array: ir.Value
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @staticmethod
    def of(array: ir.Value) -> Term:
        shape = shape_of(array)
        return Term(array, shape, _dense_strides(shape))._traced()

    @property
    def width(self) -> int:
        width = self.shape[COLUMNS]
        assert isinstance(width, int)
        return width

    @property
    def number(self) -> float | None:
        op = producer(self.array)
        return op.value if isinstance(op, Constant) and isinstance(op.value, float) else None

    def columns(self, first: int, count: int) -> Term:
        stride = self.strides[COLUMNS]
        offset = simplify(self.offset + first * stride) if first and stride else self.offset
        return replace(self, shape=(*self.shape[:COLUMNS], count), offset=offset)._traced()

    @property
    def first_head(self) -> Term:
        return replace(self, shape=(self.shape[TOKENS], 1, self.width))

    def of_one_head(self) -> ir.Value:
        """As an array [tokens, columns], at the insertion point."""
        shape, strides = ([both[TOKENS], both[COLUMNS]] for both in (self.shape, self.strides))
        return as_strided(self.array, shape, strides, self.offset)

    def is_whole(self, axes: Sequence[int]) -> bool:
        """Whether it is all of its array in order along these axes, and is repeated along the others."""
        shape = [extent if axis in axes else 1 for axis, extent in enumerate(self.shape)]
        is_as_large = are_equal(element_count(shape), element_count(shape_of(self.array)))
        return is_as_large and (self.strides, self.offset) == (_dense_strides(shape), 0)

    def operands(self, kind: str) -> list[Term]:
        """Those of the elementwise op that computes it, if that is of this kind."""
        op = producer(self.array)
        if not (isinstance(op, Elementwise) and op.kind == kind):
            return []
        rank = len(shape_of(self.array))
        terms = [
            self._in(x, _dense_strides((1,) * (rank - len(shape_of(x))) + shape_of(x))) for x in op.operands
        ]
        return [term for term in terms if term] if all(terms) else []

    def factors(self) -> list[Term]:
        return [factor for term in self.operands("multiply") for factor in term.factors()] or [self]

    def summed(self) -> Term | None:
        """The terms of its sum, if it is one over whole rows as wide as its own."""
        op = producer(self.array)
        if not (isinstance(op, Reduce) and op.kind == "sum" and self.strides[COLUMNS] == 0):
            return None
        shape = shape_of(op.source)
        is_over_rows = op.axis == len(shape) - 1 and shape[-1] == self.width
        first = self._moved(op.source, _dense_strides(shape)) if is_over_rows else None
        return first and replace(first, strides=(*first.strides[:COLUMNS], 1))._traced()

    def _traced(self) -> Term:
        term = replace(self, array=storage_of(self.array))
        match op := producer(term.array):
            case View() if isinstance(op.offset, int):
                return term._in(op.source, op.strides, op.offset) or term
            case Elementwise() if op.kind == "cast" and {*map(dtype_of, (*op.operands, op.result))} <= {
                *FLOATS
            }:
                return replace(term, array=op.operands[0])._traced()
            case Concatenate() if op.axis == len(shape_of(op.result)) - 1 and term.strides[COLUMNS] == 1:
                first = 0
                for part in op.operands:
                    if not isinstance(width := shape_of(part)[-1], int):
                        break
                    if term.lies_within(first + width, first):
                        return term._in(part, _dense_strides(shape_of(part)), -first) or term
                    first += width
        return term

    def _in(self, source: ir.Value, strides: Sequence[Size], offset: int = 0) -> Term | None:
        moved = self._moved(source, strides, offset)
        return moved and moved._traced()

    def _moved(self, source: ir.Value, strides: Sequence[Size], offset: int = 0) -> Term | None:
        """A step along an axis of its array is one of `strides` in `source`. None unless it follows axes."""
        shape, moved = shape_of(self.array), list[Size]()
        steps = _dense_strides(shape)
        for own, (extent, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if stride and stride not in steps:
                return None
            axis = steps.index(stride) if stride else None
            moved.append(0 if axis is None else simplify(strides[axis]))
            if axis is not None and not (
                self.lies_within(shape[axis]) if own == COLUMNS else shape[axis] == extent
            ):
                return None
        if self.offset and self.strides[COLUMNS] != 1:
            return None
        start = simplify(self.offset * moved[COLUMNS] + offset) if self.offset and moved[COLUMNS] else offset
        return Term(source, self.shape, tuple(moved), start)

    def lies_within(self, stop: Size, start: int = 0) -> bool:
        return (
            isinstance(stop, int)
            and isinstance(self.offset, int)
            and start <= self.offset <= stop - self.width
        )


def _dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    """An axis of length 1 has none, so that it broadcasts."""
    strides = zip(shape, row_major_strides(shape), strict=True)
    return tuple(0 if extent == 1 else simplify(stride) for extent, stride in strides)
