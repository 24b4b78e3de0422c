"""A kernel's prologue or epilogue as tile ops."""

from collections.abc import Callable, Mapping
from functools import cache

from iree.compiler import ir

from tilegate.dialect.graph.ordinary import Constant, Elementwise, Reduce
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.kernels.regions import PRODUCT, Region
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.types import MemoryType
from tilegate.passes.schedules.fused import functions
from tilegate.passes.schedules.schedule import Buffers


def evaluate(
    region: Region,
    value: ir.Value,
    argument: Callable[[str], tl.Value],
    row_sum: Callable[[Reduce], tl.Value] | None = None,
) -> tl.Value:
    """A tile of one of the region's values, from the same tile of each `argument` that it needs."""
    names = {given: name for name, given in region.arguments.items()}

    kinds = {op.kind for op in region.ops if isinstance(op, Elementwise)}
    is_smooth = kinds.isdisjoint(functions.DISCONTINUOUS) and all(
        dtype_of(op.result).is_float for op in region.ops
    )
    is_rough = is_smooth and dtype_of(region.result).bits == 16

    @cache
    def tile_of(array: ir.Value) -> tl.Value:
        dtype = dtype_of(array)
        if array in names:
            return argument(names[array]).to(functions.held_as(dtype))
        if isinstance(op := array.owner.opview, Constant):
            return tl.as_value(op.value, functions.held_as(dtype))  # type: ignore[arg-type]
        if isinstance(op, Reduce):
            assert row_sum
            return row_sum(op)
        if op.kind == "divide" and is_rough:
            return _divide_roughly(*map(tile_of, op.operands))
        return functions.call(op.kind, [*map(tile_of, op.operands)], [*map(dtype_of, op.operands)], dtype)

    return tile_of(value)


def _divide_roughly(a: tl.Value, b: tl.Value) -> tl.Value:
    """Within two units in f32's last place, and with no branch. The reciprocal must be a normal number."""
    scale = tl.where(abs(b) > 2.0**126, 0.25, tl.where(abs(b) < 2.0**-126, 2.0**24, 1.0))
    return a * scale / (b * scale)


def load_arguments(region: Region, buffers: Buffers, rows: tl.Span, columns: tl.Span) -> dict[str, tl.Value]:
    return {name: window.load() for name, window in argument_windows(region, buffers, rows, columns).items()}


def argument_windows(
    region: Region, buffers: Buffers, rows: tl.Span, columns: tl.Span
) -> dict[str, tl.Matrix]:
    names = [name for name in region.arguments if not name.startswith(PRODUCT)]
    return {name: _broadcast_window(buffers[name], rows, columns) for name in names}


def apply_epilogue(region: Region, arguments: Mapping[str, tl.Value]) -> tl.Value:
    return evaluate(region, region.result, arguments.__getitem__)


def _broadcast_window(matrix: tl.Buffer, rows: tl.Span, columns: tl.Span) -> tl.Matrix:
    """Along an axis of length 1, all rows or columns have the same element."""
    height, width = MemoryType.of(matrix.ir).extents
    return matrix[0 if height == 1 else rows, 0 if width == 1 else columns]
