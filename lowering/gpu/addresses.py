"""Where a thread's share of a window, or of a view of shared memory, lies."""

from collections.abc import Sequence
from math import gcd

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i1, i64
from tilegate.dialect.ir.ops import create
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.alignment import constant_of
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Layout, Position, ScaleLayout
from tilegate.dialect.tile.types import shape_of
from tilegate.dialect.tile.values import Operand, Value, as_value, clamp
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.rings import slot_pointer
from tilegate.lowering.gpu.thread import Buffer, Thread, both

_UNSIGNED_LESS = 6


def is_below(index: Operand, bound: Operand) -> Value:
    """0 <= index < bound, in one comparison."""
    operands = [as_value(index).ir, as_value(bound).ir]
    return Value(create("arith.cmpi", operands, [i1.mlir], predicate=_UNSIGNED_LESS).result)


def byte_strides(buffer: Buffer, element_bytes: int) -> list[Operand]:
    """For a paged axis, it is the pitch of the rows within a page."""
    strides: list[Operand] = [element_bytes]
    for axis in reversed(range(len(buffer.extents) - 1)):
        extent, stride = buffer.extents[axis + 1], strides[0]
        if axis in buffer.steps and axis != buffer.paged_axis:
            extent, stride = 1, _given_stride(buffer, axis)
        elif axis + 1 == buffer.paged_axis:
            extent, stride = extent // buffer.page_rows, _given_stride(buffer, axis + 1)
        strides.insert(0, (extent.to(i64) if isinstance(extent, Value) else extent) * stride)
    return strides


def byte_offset(buffer: Buffer, axis: int, index: Value, stride: Operand) -> Value:
    """From the start of `axis`, whose entry of `byte_strides` is `stride`, to `index`."""
    offset = index.to(i64) * stride
    if axis != buffer.paged_axis:
        return offset
    gap = _given_stride(buffer, axis) - buffer.page_rows * stride
    return offset + (index // buffer.page_rows).to(i64, unsigned=True) * gap


def _given_stride(buffer: Buffer, axis: int) -> Value:
    return buffer.steps[axis].to(i64, unsigned=True) * buffer.alignment


def locate(
    buffer: Buffer, element_bytes: int, indices: Sequence[Value | None]
) -> tuple[ir.Value, Value | None]:
    """The pointer at some of a buffer's indices, and whether they are in range."""
    pointer, is_inside = buffer.pointer, None
    for axis, (index, stride) in enumerate(zip(indices, byte_strides(buffer, element_bytes), strict=True)):
        if index is not None:
            pointer = llvm.advance(pointer, byte_offset(buffer, axis, index, stride))
            is_inside = both(is_inside, is_below(index, buffer.extents[axis]))
    return pointer, is_inside


class WindowAddresses:
    """Offsets are 64-bit. A condition of None is known to hold."""

    def __init__(self, window: tile.Window, layout: Layout, thread: Thread) -> None:
        self.window, self.thread = window, thread
        self.buffer, self.element_bytes = thread.buffer(window.buffer), dtype_of(window.buffer).bytes
        self.origin = thread.origin(layout)
        moving = (window.row_axis, len(window.indices) - 1 if window.has_columns else None)
        fixed = [
            None if axis in moving else thread.scalar(index) for axis, index in enumerate(window.indices)
        ]
        self.base, self.is_inside = locate(self.buffer, self.element_bytes, fixed)
        if window.has_columns:
            own, start = as_value(self.origin[COLUMNS]), thread.scalar(window.indices[-1])
            self.base = llvm.advance(
                self.base, *(column.to(i64) * self.element_bytes for column in (own, start))
            )
        if (axis := window.row_axis) is not None:
            self.pitch, end = byte_strides(self.buffer, self.element_bytes)[axis], self.buffer.extents[axis]
            self.end = end if window.stop is None else clamp(thread.scalar(window.stop), 0, end)
            if window.gathered_rows is None:
                self.first_row = thread.scalar(window.indices[axis]) + self.origin[ROWS]
                self.base = llvm.advance(
                    self.base, byte_offset(self.buffer, axis, self.first_row, self.pitch)
                )

    def row(self, offset: int) -> tuple[ir.Value, Value | None]:
        """The pointer to the thread's first column in one of its rows."""
        window, axis = self.window, self.window.row_axis
        if axis is None:
            return self.base, self.is_inside
        if window.gathered_rows is not None:
            row = Value(self.thread.registers(window.gathered_rows)[offset, 0])
            pointer = llvm.advance(self.base, byte_offset(self.buffer, axis, row, self.pitch))
            return pointer, both(self.is_inside, is_below(row, self.end))
        pointer = llvm.advance(self.base, self.pitch * offset)
        if window.stop is None and self._fits(axis, ROWS):
            return pointer, self.is_inside
        return pointer, both(self.is_inside, is_below(self.first_row + offset, self.end))

    def _fits(self, axis: int, direction: int) -> bool:
        """Whether the window is known to lie within the buffer's `axis`."""
        start, length = constant_of(self.window.indices[axis]), self.window.extents[axis]
        size = shape_of(self.window.result)[direction]
        return start is not None and length is not None and 0 <= start <= length - size

    def column_is_inside(self, offset: int) -> Value | None:
        window = self.window
        if not window.has_columns or self._fits(-1, COLUMNS):
            return None
        column = self.thread.scalar(window.indices[-1]) + self.origin[COLUMNS] + offset
        return is_below(column, self.buffer.extents[-1])


class SmemAddresses:
    """Pointers to the elements at given distances from the thread's origin in `layout`."""

    def __init__(self, view: SmemView, layout: Layout, thread: Thread) -> None:
        self.view, self.memory = view, view.allocation.layout
        self.layout = layout.transposed if view.is_transposed else layout
        self.slot = slot_pointer(view, thread)
        self.thread, self.origin = thread, thread.origin(self.layout)
        self._near: dict[Position, ir.Value] = {}

    def run(self) -> int:
        """How many neighbours in a stored row the thread can move at once."""
        own = self.layout.run(COLUMNS, self.view.extents[COLUMNS])
        is_scales = isinstance(self.memory, ScaleLayout)
        vector = (
            ScaleLayout.CHUNK_COLUMNS if is_scales else self.memory.VECTOR_BYTES // self.memory.element_bytes
        )
        return gcd(own, vector, self.view.origin[COLUMNS], self.memory.shape[COLUMNS])

    def pointer(self, at: Position) -> ir.Value:
        memory = self.memory
        row, column = (
            start + distance for start, distance in zip(self.view.origin, self.view.stored(at), strict=True)
        )
        if isinstance(memory, ScaleLayout):
            return llvm.advance(self.slot, self._offset((row, column)))
        # Whole periods of the swizzle are a constant away, so few addresses need registers.
        near = (row % memory.PERIOD_ROWS, column % memory.period_columns) if memory.swizzle_bytes else (0, 0)
        if near not in self._near:
            self._near[near] = llvm.advance(self.slot, self._offset(near))
        return llvm.advance(self._near[near], memory.unswizzled(row - near[ROWS], column - near[COLUMNS]))

    def _offset(self, near: Position) -> Operand:
        digits = [digit for digit in self.layout.digits if digit.axis is not None]
        never_carries = all(
            d.stride.bit_count() == 1 and near[d.axis or 0] // d.stride % d.size == 0 for d in digits
        )
        if never_carries and self.memory.swizzle_bytes:  # then adding is XOR, which commutes with the swizzle
            own = self.thread.once((self.layout, self.memory), lambda: self.memory.offset(*self.origin))
            return own ^ self.memory.offset(*near)
        return self.memory.offset(self.origin[ROWS] + near[ROWS], self.origin[COLUMNS] + near[COLUMNS])
