"""Lets operators read a slice of another's result where it lies, such as q, k and v of one convolution."""

from collections.abc import Iterator
from functools import partial

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Columns, is_plain_reshape, memory_of
from tilegate.dialect.graph.builders import reshape, row_major_strides, shape_of
from tilegate.dialect.graph.ordinary import View
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal, element_count
from tilegate.dialect.kernels.kernel import KernelOp
from tilegate.dialect.targets import Target
from tilegate.passes.graph.tracing import readers
from tilegate.passes.manager import compiler_pass


@compiler_pass("read-slices-in-place")
def read_slices_in_place(module: ir.OpView, target: Target) -> None:
    """Spare the copy of some columns of a kernel's result, if all who read them can take strided rows."""
    for view in find(module, View):
        if (columns := _as_columns(view)) and _stays_as_written(memory_of(view.source)):
            rows, pitch, count = columns
            if all(map(partial(_takes_rows_apart, rows), _uses(view.result))):
                with ir.InsertionPoint(view), view.location:
                    matrix = reshape(view.source, (rows, pitch))
                    part = Columns.apply({"source": matrix}, first=view.offset, count=count).result
                    replace(view, [reshape(part, view.type.shape)])


def _as_columns(view: View) -> tuple[Size, int, int] | None:
    """The rows, their pitch and the number of columns, if `Columns` can say what it is."""
    axes = [axis for axis, extent in enumerate(view.type.shape) if extent != 1]
    shape, strides = [view.type.shape[axis] for axis in axes], [view.strides[axis] for axis in axes]
    if not axes or not all(map(are_equal, strides[1:], row_major_strides(shape[1:]))):
        return None
    rows, pitch, count = shape[0], strides[0], element_count(shape[1:])
    if not (isinstance(pitch, int) and isinstance(count, int) and isinstance(view.offset, int)):
        return None
    is_whole = are_equal(rows * pitch, element_count(shape_of(view.source)))
    return (
        (rows, pitch, count)
        if is_whole and Columns.fits(pitch, view.offset, count, view.type.dtype)
        else None
    )


def _stays_as_written(memory: ir.Value) -> bool:
    is_fresh = isinstance(op := producer(memory), KernelOp) and memory not in op.updated
    updates = (array for reader in readers(memory) for array in getattr(reader, "updated", {}).values())
    return is_fresh and memory not in map(memory_of, updates)


def _uses(array: ir.Value) -> Iterator[ir.OpOperand]:
    for use in array.uses:
        yield from _uses(use.owner.result) if is_plain_reshape(use.owner.opview) else [use]


def _takes_rows_apart(rows: Size, use: ir.OpOperand) -> bool:
    op, place = use.owner.opview, use.operand_number
    return (
        isinstance(op, KernelOp)
        and op.names[place] in op.takes_slices
        and are_equal(shape_of(op.operands[place])[0], rows)
    )
