"""Ops that compute across the elements of tiles."""

from __future__ import annotations

from tilegate.dialect.formats import LEAST_GROUP, NIBBLES
from tilegate.dialect.ir.dtypes import LARGEST, f32, i8, i32
from tilegate.dialect.ir.ops import Attribute, Op, Operand, require
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.dialect.tile.ops.operands import is_matrix, require_axis
from tilegate.dialect.tile.types import is_tile, shape_of


class Iota(Op, name="tile.iota"):
    """An i32 tile that holds each element's own position along `axis`."""

    is_pure = True
    axis = Attribute[int]()

    def check(self) -> None:
        require(self.axis in (ROWS, COLUMNS) and dtype_of(self.result) == i32, "counts axis 0 or 1 in i32")


class Reduce(Op, name="tile.reduce"):
    """The sum, max or min along `axis`, which keeps size 1. By default, max and min pass over NaN."""

    is_pure = True
    source = Operand(0)
    kind = Attribute[str]()
    axis = Attribute[int]()
    propagate_nan = Attribute[bool](False)

    def check(self) -> None:
        require(self.kind in ("sum", "max", "min"), f"kind is {self.kind!r}; it must be sum, max or min")
        _check_along_axis(self)
        shape = list(shape_of(self.source))
        shape[self.axis] = 1
        require(tuple(shape) == shape_of(self.result), f"must return {tuple(shape)}")


class Dot(Op, name="tile.dot"):
    """The product of each row of `source` with the one row of `vector`, summed in f32."""

    is_pure = True
    source = Operand(0)
    vector = Operand(1)
    axis = COLUMNS

    def check(self) -> None:
        require(is_tile(self.source) and is_tile(self.vector), "multiplies tiles")
        (rows, columns), dtype = shape_of(self.source), dtype_of(self.source)
        require(dtype.is_float and dtype.bits >= 16, f"got {dtype}; it multiplies floats of 16 or 32 bits")
        vector = shape_of(self.vector), dtype_of(self.vector)
        require(vector == ((1, columns), dtype), f"takes a vector of 1x{columns} {dtype}")
        require((shape_of(self.result), dtype_of(self.result)) == ((rows, 1), f32), f"gives {rows}x1 of f32")


class Scan(Op, name="tile.scan"):
    """Inclusive prefix sums along `axis`."""

    is_pure = True
    source = Operand(0)
    axis = Attribute[int]()

    def check(self) -> None:
        _check_along_axis(self)
        require(shape_of(self.source) == shape_of(self.result), "must keep the shape")


def _check_along_axis(op: Reduce | Scan) -> None:
    require(is_tile(op.source) and dtype_of(op.source) in (f32, i32), "works on tiles of f32 and i32")
    require_axis(op.axis)


class Dequantize(Op, name="tile.dequantize"):
    """(stored elements - zero points) * scales, for CPUs. An MMA that reads the result may skip its rounding.

    A byte holds the earlier of two 4-bit elements in its low half. Scales and zero points are f32. Each
    serves an equal group of columns, and one row of them may serve all. Zero points are whole bytes.
    """

    is_pure = True
    stored = Operand(0)
    scales = Operand(1)
    zero_points = Operand(2)
    element = Attribute[str]()

    def check(self) -> None:
        require(self.element in (*NIBBLES, "int8", "fp8"), f"knows no element {self.element!r}")
        stored, (rows, columns) = dtype_of(self.stored), shape_of(self.result)
        require(
            stored in LARGEST if self.element == "fp8" else stored == i8, f"got {stored} for {self.element}"
        )
        per_byte = 2 if self.element in NIBBLES else 1
        require(shape_of(self.stored) == (rows, columns / per_byte), "must return each stored element")
        require(self.zero_points is None or "int" in self.element, "only integers have zero points")
        for groups in filter(None, (self.scales, self.zero_points)):
            height, count = shape_of(groups)
            require(dtype_of(groups) == f32 and height in (1, rows), "needs f32 for each row, or for all")
            size = columns // count
            is_even = size * count == columns and (count == 1 or size.bit_count() == 1)
            require(is_even and size % LEAST_GROUP == 0, f"cannot cut {columns} columns into {count} groups")


class Mma(Op, name="tile.mma"):
    """`lhs @ rhs + acc` in f32. Either operand is a tile or a matrix in shared memory.

    With `blocks` above 1, it is batched: both operands are stacks of that many matrices.
    If `is_async`, the result may only feed another MMA or an `mma_wait`, and the operands in
    shared memory are in use until then.
    """

    is_pure = True
    lhs = Operand(0)
    rhs = Operand(1)
    acc = Operand(2)
    blocks = Attribute[int](1)
    is_async = Attribute[bool](False)
    run = Attribute[int](0)
    """If given, the neighbours along K that each thread holds of both tiles. A sum's order is free."""
    # derived
    instruction = Attribute[str]("")
    pairs_rows = Attribute[bool](False)
    """Whether a thread's two rows of a fragment are neighbours, as those of an interleaved `lhs` must be."""

    def check(self) -> None:
        require(is_matrix(self.lhs) and is_matrix(self.rhs), "multiplies tiles or shared matrices")
        (m, k), (stacked_k, n) = shape_of(self.lhs), shape_of(self.rhs)
        require(k * self.blocks == stacked_k, f"cannot multiply {m}x{k} by {stacked_k}x{n}")
        are_tiles = is_tile(self.lhs) and is_tile(self.rhs) and self.blocks == 1
        require(not self.run or (are_tiles and k % (4 * self.run) == 0), "runs need tiles four of them deep")
        left, right = dtype_of(self.lhs), dtype_of(self.rhs)
        require(left == right and left.is_float, f"operands are {left} and {right}; they need one float type")
        for acc in filter(None, (self.acc, self.result)):
            require((shape_of(acc), dtype_of(acc)) == ((m, n), f32), f"accumulates into {m}x{n} of f32")


class MmaWait(Op, name="tile.mma_wait"):
    """Waits until only the last `pending` asynchronous MMAs of this role are unfinished.

    The operands are results of the finished ones, and are returned ready for use.
    """

    pending = Attribute[int](0)

    def check(self) -> None:
        require([v.type for v in self.operands] == [v.type for v in self.results], "returns its operands")
