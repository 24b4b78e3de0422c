"""Windows into buffers, and a block's shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.ops import Attribute, Op, Operand, producer, require
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Position, ScaleLayout, Shape, SmemLayout
from tilegate.dialect.tile.ops.operands import is_index
from tilegate.dialect.tile.ops.shapes import Slice, Transpose
from tilegate.dialect.tile.strides import Strides
from tilegate.dialect.tile.types import MemoryType, is_tile, shape_of, space_of


class Extent(Op, name="tile.extent"):
    """A buffer's run-time size along `axis`."""

    is_pure = True
    buffer = Operand(0)
    axis = Attribute[int]()

    def check(self) -> None:
        require(MemoryType.of(self.buffer).extents[self.axis] is None, "the axis has a fixed size")


class Window(Op, name="tile.window"):
    """A matrix within a buffer. What lies outside the buffer reads as zero and is never written.

    There is one index per axis. Rows advance along `row_axis` from its index, or, if that index
    is a column of integers, are gathered by it. If `has_columns`, columns advance along the
    last axis. Rows at or past the optional `stop` count as outside.
    """

    is_pure = True
    buffer = Operand(0)
    row_axis = Attribute[int | None](None)
    has_columns = Attribute[bool]()

    @property
    def extents(self) -> tuple[int | None, ...]:
        return MemoryType.of(self.buffer).extents

    @property
    def strides(self) -> Strides | None:
        return MemoryType.of(self.buffer).strides

    @property
    def paged_axis(self) -> int | None:
        return self.strides.paged_axis if self.strides else None

    @property
    def indices(self) -> list[ir.Value]:
        return list(self.operands)[1 : 1 + len(self.extents)]

    @property
    def stop(self) -> ir.Value | None:
        return self.operands[-1] if len(self.operands) > 1 + len(self.extents) else None

    @property
    def gathered_rows(self) -> ir.Value | None:
        return next(filter(is_tile, self.indices), None)

    def runs_along(self, axis: int | None) -> bool:
        """Whether it has several consecutive rows, on this axis."""
        is_run = self.gathered_rows is None and shape_of(self.result)[ROWS] > 1
        return is_run and self.row_axis == axis

    def check(self) -> None:
        rows, columns = shape_of(self.result)
        require(space_of(self.buffer) == "buffer", "looks into a kernel's argument only")
        require(len(self.indices) == len(self.extents), f"needs {len(self.extents)} indices")
        require(self.has_columns or columns == 1, "has several columns but no axis for them")
        require(self.row_axis is not None or (rows == 1 and self.stop is None), "has no axis for its rows")
        require(not self.runs_along(self.paged_axis), "must gather a paged buffer's rows")
        for axis, index in enumerate(self.indices):
            gathers = axis == self.row_axis and is_tile(index) and shape_of(index) == (rows, 1)
            is_valid = is_index(index) or (gathers and dtype_of(index) == i32)
            require(is_valid, f"index {axis} is {index.type}; it must be i32, or {rows}x1 of i32 for rows")


def window_of(value: ir.Value) -> Window:
    window = producer(value)
    if not isinstance(window, Window):
        raise ValueError(f"{value.type} does not come straight from a tile.window")
    return window


class SmemAlloc(Op, name="tile.smem_alloc"):
    """Uninitialised shared memory: one matrix, or, with a third leading extent, a ring of them."""

    is_pure = True
    label = Attribute[str]()
    # derived
    swizzle_bytes = Attribute[int](0)
    holds_scales = Attribute[bool](False)
    offset = Attribute[int](0)
    warpgroups = Attribute[int](1)
    """How many warpgroups each have their own, one after another."""

    @property
    def slots(self) -> int:
        return (1, *MemoryType.of(self.result).extents)[-3] or 1

    @property
    def layout(self) -> SmemLayout:
        kind = ScaleLayout if self.holds_scales else SmemLayout
        return kind(shape_of(self.result), dtype_of(self.result).bytes, self.swizzle_bytes)

    @property
    def bytes(self) -> int:
        return self.warpgroups * self.slots * self.layout.bytes

    def check(self) -> None:
        extents = MemoryType.of(self.result).extents
        require(space_of(self.result) == "smem", "must return shared memory")
        require(len(extents) in (2, 3) and all(extents), "needs two or three fixed, positive sizes")


class PackedRing(Op, name="tile.packed_ring"):
    """A ring whose matrices keep only their first `rows` rows, so that more of them fit.

    Its channel uses that many slots, or all of its own if those are fewer. `rows` is one of `choices`, and is
    worked out before the roles. The missing rows are not copied, and give results that may be anything.
    """

    is_pure = True
    ring = Operand(0)
    channel = Operand(1)
    rows = Operand(2)
    least = Attribute[int]()
    step = Attribute[int]()

    @property
    def choices(self) -> range:
        return range(self.least, shape_of(self.ring)[ROWS] + 1, self.step)

    def check(self) -> None:
        require(isinstance(producer(self.ring), SmemAlloc) and is_index(self.rows), "takes a ring and an i32")
        require(self.ring.type == self.result.type, "must keep the ring's type")
        (rows, columns), period = shape_of(self.ring), SmemLayout.PERIOD_ROWS
        require(
            columns * dtype_of(self.ring).bytes in SmemLayout.SWIZZLES, "needs rows of one swizzle's width"
        )
        is_even = self.step > 0 and self.step % period == self.least % period == 0 and rows in self.choices
        require(is_even, f"its choices must be multiples of {period} that end with {rows}")


class Slot(Op, name="tile.slot"):
    """The matrix of a ring that holds the `item`-th thing to pass through it."""

    is_pure = True
    ring = Operand(0)
    item = Operand(1)

    def check(self) -> None:
        is_ring = isinstance(producer(self.ring), SmemAlloc | PackedRing)
        require(is_ring and is_index(self.item), "takes a ring and an i32")
        require(shape_of(self.ring) == shape_of(self.result), "must keep the shape of the ring's matrices")


@dataclass(frozen=True)
class SmemView:
    """A view of shared memory traced to its allocation, in the allocation's own coordinates."""

    allocation: SmemAlloc
    item: ir.Value | None
    origin: Position
    extents: Shape
    is_transposed: bool = False
    packing: PackedRing | None = None

    @staticmethod
    def of(value: ir.Value) -> SmemView:
        op = producer(value)
        if isinstance(op, SmemAlloc):
            return SmemView(op, None, (0, 0), shape_of(value))
        if isinstance(op, PackedRing):
            return replace(SmemView.of(op.ring), packing=op)
        if isinstance(op, Slot):
            return replace(SmemView.of(op.ring), item=op.item)
        if isinstance(op, Transpose):
            view = SmemView.of(op.source)
            return replace(view, is_transposed=not view.is_transposed)
        if isinstance(op, Slice):
            return SmemView.of(op.source).part((op.origin[0], op.origin[1]), shape_of(value))
        raise ValueError(f"{value.type} is not a view of a tile.smem_alloc")

    @property
    def shape(self) -> Shape:
        return self.stored(self.extents)

    @property
    def loses_rows(self) -> bool:
        """Whether its ring's packing can cut off its end."""
        return self.packing is not None and self.origin[ROWS] + self.extents[ROWS] > self.packing.least

    def stored(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        """A (row, column) pair of the view in the allocation's order, or the reverse."""
        return (pair[1], pair[0]) if self.is_transposed else pair

    def part(self, origin: Position, shape: Shape) -> SmemView:
        row, column = self.stored(origin)
        moved = (self.origin[ROWS] + row, self.origin[COLUMNS] + column)
        return replace(self, origin=moved, extents=self.stored(shape))
