"""Buffers whose rows lie apart, such as a server's pages or a slice of a wider array."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from iree.compiler import ir

from tilegate.dialect.ir.ops import ArrayOp, body_of, from_attribute, name_of, producer, require, to_attribute
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal, element_count
from tilegate.dialect.ir.types import ArrayType

STRIDES = "tg.strides"
"""Marks an argument of @main that may come with `Strides`. Tensors are values, and so have none."""


@dataclass(frozen=True)
class Strides:
    """Each launch gives the strides of `axes`. Any other axis steps over the whole of the next one.

    The buffer's offset within its allocation is part of its pointer. That pointer and the given
    strides are multiples of `alignment` bytes, and the strides count in that unit.

    Layer 1 of a cache [pages, 2, 64, 576] has `axes = [0]`. A kernel that sees it as a matrix
    [pages * 64, 576] also has `page_rows = 64`, and finds row r at `r // 64 * stride + r % 64 * pitch`.
    """

    axes: tuple[int, ...]
    alignment: int
    page_rows: int = 1
    start: int = 0
    """The elements from the pointer to the first one, for columns of an array that a kernel has made."""

    @staticmethod
    def parse(attribute: ir.Attribute, array_rank: int) -> Strides:
        fields = from_attribute(attribute)
        strides = Strides(
            tuple(fields["axes"]), fields["alignment"], fields.get("page_rows", 1), fields.get("start", 0)
        )
        outer = [axis for axis in range(array_rank - 1) if axis in strides.axes]
        require(outer and outer == fields["axes"], f"{attribute} must list axes in order, and not the last")
        return strides

    @property
    def mlir(self) -> ir.Attribute:
        page_rows = self.page_rows if self.page_rows > 1 else None
        return to_attribute(
            {
                "axes": self.axes,
                "alignment": self.alignment,
                "page_rows": page_rows,
                "start": self.start or None,
            }
        )

    @property
    def paged_axis(self) -> int | None:
        """The axis whose stride is that from one page of `page_rows` to the next."""
        return self.axes[0] if self.page_rows > 1 else None

    def reshaped(self, array: ArrayType, view: ArrayType) -> Strides | None:
        """The strides of the same elements as `view`; None if a row of it would span a gap."""
        if self.alignment % view.dtype.bytes:
            return None
        axes: list[int] = []
        page_rows = 1
        for axis in self.axes:
            step = row_major_stride(array, axis)
            outer = range(axes[-1] + 1 if axes else 0, len(view.shape) - 1)
            if same := [each for each in outer if are_equal(row_major_stride(view, each), step)]:
                axes.append(same[0])
            elif not axes and step and (paging := _paging(array, axis, view)):
                axes, page_rows = [paging[0]], paging[1]
            else:
                return None
        return replace(self, axes=tuple(axes), page_rows=page_rows)


def _paging(array: ArrayType, axis: int, view: ArrayType) -> tuple[int, int] | None:
    """The axis of `view` that runs through whole steps of `axis`, and how many of its rows make one."""
    page, wholes = row_major_stride(array, axis), [row_major_stride(array, each) for each in range(-1, axis)]
    for candidate in range(len(view.shape) - 1):
        row, whole = row_major_stride(view, candidate), row_major_stride(view, candidate - 1)
        has_whole_pages = any(are_equal(whole, each) for each in wholes)
        if has_whole_pages and isinstance(page, int) and isinstance(row, int) and row and page % row == 0:
            return candidate, page // row
    return None


def row_major_stride(array: ArrayType, axis: int) -> Size:
    """In bytes."""
    return element_count(array.shape[axis + 1 :]) * array.dtype.bytes


def strided_arguments(main: ir.OpView) -> dict[ir.BlockArgument, Strides]:
    marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    found = {}
    for argument, mark in zip(body_of(main).arguments, marks, strict=False):
        if STRIDES in mark:
            array = ArrayType.of(argument)
            found[argument] = strides = Strides.parse(mark[STRIDES], len(array.shape))
            row = [size for size in array.shape[strides.axes[-1] + 1 :] if isinstance(size, int)]
            is_aligned = prod(row) * array.dtype.bytes % strides.alignment == 0
            require(is_aligned, f"a row-major {array} would not have the alignment of {mark[STRIDES]}")
    return found


def strides_behind(array: ir.Value) -> Strides | None:
    """Those of the argument of @main that `array` is, under another shape or after some updates."""
    op = producer(array)
    if op is None:
        return strided_arguments(array.owner.owner).get(ir.BlockArgument(array))
    if not isinstance(op, ArrayOp):
        return None
    name = "source" if name_of(op) == "tg.reshape" else list(op.output_types)[array.result_number]
    return strides_behind(op.inputs[name]) if name in op.names else None


def stride_symbol(argument: ir.BlockArgument, axis: int) -> str:
    return f"_stride_{argument.arg_number}_{axis}"
