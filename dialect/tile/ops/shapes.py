"""Ops that rearrange a tile, or look at shared memory in another way."""

from __future__ import annotations

from tilegate.dialect.ir.ops import Attribute, Op, Operand, require
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import Shape
from tilegate.dialect.tile.ops.operands import is_matrix, require_axis
from tilegate.dialect.tile.types import TileType, is_tile, shape_of


class Slice(Op, name="tile.slice"):
    """The part of a tile, or a view of the part of shared memory, that starts at `origin`."""

    is_pure = True
    source = Operand(0)
    origin = Attribute[list[int]]()

    def check(self) -> None:
        require(is_matrix(self.source), "takes a tile or a matrix in shared memory")
        whole, part = shape_of(self.source), shape_of(self.result)
        inside = all(0 <= o <= w - p for o, w, p in zip(self.origin, whole, part, strict=True))
        require(inside, f"{part} at {self.origin} does not lie within {whole}")


class Transpose(Op, name="tile.transpose"):
    """A tile or a view of shared memory with its axes exchanged. It moves no data."""

    is_pure = True
    source = Operand(0)

    def check(self) -> None:
        require(is_matrix(self.source), "takes a tile or a matrix in shared memory")
        require(shape_of(self.result) == shape_of(self.source)[::-1], "must exchange rows and columns")


class Concatenate(Op, name="tile.concatenate"):
    """Tiles of one shape, side by side along `axis`."""

    is_pure = True
    axis = Attribute[int]()

    def check(self) -> None:
        _check_join(self, self.axis)


class Interleave(Op, name="tile.interleave"):
    """Tiles of one shape, round-robin along `axis`. With shifts, it unpacks narrow numbers."""

    is_pure = True
    axis = Attribute[int]()

    def check(self) -> None:
        _check_join(self, self.axis)


def _check_join(op: Op, axis: int) -> None:
    require_axis(axis)
    shape = list(shape_of(op.operands[0]))
    require(len({str(part.type) for part in op.operands}) == 1, "joins tiles of one type only")
    shape[axis] *= len(op.operands)
    require(tuple(shape) == shape_of(op.result), f"must return {tuple(shape)}")


class Deinterleave(Op, name="tile.deinterleave"):
    """Every `ways`-th row or column of a tile, from number `first`."""

    is_pure = True
    source = Operand(0)
    axis = Attribute[int]()
    ways = Attribute[int]()
    first = Attribute[int]()

    def check(self) -> None:
        require_axis(self.axis)
        shape = list(shape_of(self.result))
        shape[self.axis] *= self.ways
        require(
            is_tile(self.source) and tuple(shape) == shape_of(self.source), f"takes a tile of {tuple(shape)}"
        )
        require(0 <= self.first < self.ways, f"first is {self.first}; it must be below {self.ways}")


class Repack(Op, name="tile.repack"):
    """The bits of each row as elements of another width, of which the first has the lowest."""

    is_pure = True
    source = Operand(0)

    @property
    def widths(self) -> tuple[int, int]:
        """The bits of an element, before and after."""
        return dtype_of(self.source).bits, dtype_of(self.result).bits

    def check(self) -> None:
        require(is_tile(self.source) and min(self.widths) >= 8, "takes a tile of whole bytes")
        (rows, columns), (old, new) = shape_of(self.source), self.widths
        require((rows, columns * old / new) == shape_of(self.result), "must keep the bits of each row")


class Broadcast(Op, name="tile.broadcast"):
    """Stretches a tile by repeating each element in place, as a block's scale covers its block."""

    is_pure = True
    source = Operand(0)

    @property
    def repeats(self) -> Shape:
        (rows, columns), (new_rows, new_columns) = shape_of(self.source), shape_of(self.result)
        return new_rows // rows, new_columns // columns

    def check(self) -> None:
        old, new = shape_of(self.source), shape_of(self.result)
        fits = all(
            o == 1 or (o * r == n and r.bit_count() == 1)
            for o, r, n in zip(old, self.repeats, new, strict=True)
        )
        require(fits, f"cannot stretch {old} to {new}: each axis is 1 wide, or grows by a power of two")


class Scalar(Op, name="tile.scalar"):
    """The one element of a 1 x 1 tile, which can then steer loops and conditions."""

    is_pure = True
    source = Operand(0)

    def check(self) -> None:
        require(is_tile(self.source) and shape_of(self.source) == (1, 1), "takes a tile of 1x1")


class Convert(Op, name="tile.convert"):
    """The same tile in another layout."""

    is_pure = True
    source = Operand(0)

    def check(self) -> None:
        old, new = TileType.of(self.source), TileType.of(self.result)
        require((old.shape, old.dtype) == (new.shape, new.dtype), "must keep the shape and the type")
