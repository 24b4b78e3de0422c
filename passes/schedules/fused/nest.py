"""A region of ordinary ops as expressions over a loop nest of rows and columns.

Each op says what its element at a flat offset is, so reshapes cost nothing and views only change the
offset. Any region can be written over any nest; the one whose loads and reductions suit it best is taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce, singledispatchmethod
from math import gcd

from iree.compiler import ir

from tilegate.dialect.graph import ordinary
from tilegate.dialect.graph.arrays import Reshape, storage_of
from tilegate.dialect.graph.builders import row_major_strides
from tilegate.dialect.ir.dtypes import i1, i32
from tilegate.dialect.ir.ops import ArrayOp, producer
from tilegate.dialect.ir.sizes import Formula, Size
from tilegate.dialect.ir.types import ArrayType
from tilegate.passes.schedules.fused.accesses import Access, access_of, access_to_write
from tilegate.passes.schedules.fused.expressions import (
    Call,
    Expression,
    Literal,
    Load,
    Position,
    Reduction,
    RunningSum,
    Segments,
    Write,
    nodes_of,
)
from tilegate.passes.schedules.fused.indices import (
    ONE,
    Atom,
    Bounded,
    Extent,
    Index,
    Indirect,
    Quotient,
    Variable,
)

VECTOR = 16
"""Contiguous elements beyond which a load gets no cheaper."""
UNALIGNED_VECTOR = 4
"""What a dynamic row length is worth, as nothing is known of its alignment."""
SERIAL_COST = 64
MOST_SEGMENTS, LONGEST_SEGMENTED = 8, 1024
"""A thread holds its part of every segment at once."""
COMBINING = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def elements_of(array: ir.Value) -> Extent:
    return Extent.of(*ArrayType.of(array).shape)


def _shape_computed(result: ir.Value) -> tuple[Size, ...]:
    """A scatter goes through its source, and along the axis in a loop if the order matters."""
    if not isinstance(op := producer(result), ordinary.Scatter):
        return ArrayType.of(result).shape
    shape = ArrayType.of(op.source).shape
    return shape if op.is_unique else (*shape[: op.axis], *shape[op.axis + 1 :])


def best_nest(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Nest:
    """The last output has an element for each row and column, or for each row."""
    shapes = dict.fromkeys(_shapes(outputs))
    nests = (Nest(rows, columns, inputs, outputs, segments) for rows, columns, segments in shapes)
    return min((nest for nest in nests if nest.is_valid), key=lambda nest: (nest.cost, -nest.width))


def _shapes(outputs: Sequence[ir.Value]) -> Iterator[tuple[Extent, Extent, int]]:
    """Rows, columns and segments."""
    count, arrays = Extent.of(*_shape_computed(outputs[-1])), list(outputs[::-1])
    for array in arrays:
        arrays += [v for v in getattr(producer(array), "operands", ()) if v not in arrays]
    cuts = [cut for array in arrays for cut in _joined_lengths(array)]
    for rows, columns in _whole_rows(count, arrays):
        yield rows, columns, 1
        if columns.is_fixed and 0 < columns.count <= LONGEST_SEGMENTED:
            segment = gcd(columns.count, *cuts)
            if segment >= VECTOR and columns.count <= MOST_SEGMENTS * segment:
                yield rows, Extent(segment), columns.count // segment


def _joined_lengths(array: ir.Value) -> list[int]:
    """Those of the parts, if they are joined along the last axis."""
    if not isinstance(op := producer(array), ordinary.Concatenate) or op.axis != len(op.type.shape) - 1:
        return []
    return [Extent.of(ArrayType.of(part).shape[-1]).count for part in op.operands]


def _whole_rows(count: Extent, arrays: Sequence[ir.Value]) -> Iterator[tuple[Extent, Extent]]:
    yield count, ONE
    for array in arrays:
        shape, op = ArrayType.of(array).shape, producer(array)
        for columns in (Extent.of(*shape[-axes:]) for axes in (1, 2)):
            if (rows := count.over(columns)) is not None:
                yield rows, columns
        if isinstance(op, ordinary.Reduce):
            yield count, Extent.of(ArrayType.of(op.source).shape[op.axis])
        elif isinstance(op, ordinary.Scan):
            yield Extent.of(*shape[:-1]), Extent.of(shape[-1])


class Nest:
    """A row may be several `segments` of `columns`, which are unrolled.

    A concatenation then knows which of its parts each one comes from, so RoPE computes nothing twice.
    """

    def __init__(
        self,
        rows: Extent,
        columns: Extent,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        segments: int = 1,
    ):
        self.rows, self.columns, self.segments, self.inputs = rows, columns, segments, list(inputs)
        self.length = columns * Extent(segments)
        self.row, self.column = Variable(rows, "row"), Variable(columns, "column")
        self.evaluated: dict[ir.Value, dict[Index, Expression]] = defaultdict(dict)
        """Each array's elements, at all the offsets where they are needed."""
        counts = [Extent.of(*_shape_computed(output)) for output in outputs]
        self.is_wide = [count == rows * self.length for count in counts]
        """For each output, whether it has columns."""
        self._fits = all(count in (rows, rows * self.length) for count in counts)
        self.results = list(map(self._result, outputs, self.is_wide))

    def _result(self, output: ir.Value, is_wide: bool) -> Expression:
        if not is_wide:
            return self.at(output, Index.at(self.row))
        first, *others = self._row_of(output, Index.at(self.row))
        self._fits &= not (others and isinstance(first, Write))
        return Segments(first.dtype, (first, *others)) if others else first

    def _row_of(self, array: ir.Value, row: Index) -> list[Expression]:
        """Its element in the nest's column of each segment."""
        starts = (Index.at(self.columns * Extent(segment)) for segment in range(self.segments))
        return [self.at(array, row * self.length + start + Index.at(self.column)) for start in starts]

    @property
    def is_valid(self) -> bool:
        is_narrow_write = isinstance(self.results[-1], Write) and not self.is_wide[-1]
        return self._fits and not is_narrow_write and (all(self.is_wide) or self.has_row_reductions)

    @cached_property
    def nodes(self) -> list[object]:
        return list(nodes_of(self.results))

    @cached_property
    def accesses(self) -> dict[Load | Write, Access]:
        return {node: self._access(node) for node in self.nodes if isinstance(node, Load | Write)}

    def _access(self, node: Load | Write) -> Access:
        if isinstance(node, Write) and node.place and self.column in node.place.variables:
            return Access(ONE, node.offset, 0, has_columns=False)
        find = access_of if isinstance(node, Load) else access_to_write
        return find(node.offset, elements_of(self.inputs[node.array]), self.column)

    @property
    def has_row_reductions(self) -> bool:
        return self.has_scans or any(isinstance(n, Reduction) and n.over == self.column for n in self.nodes)

    @property
    def has_scans(self) -> bool:
        return any(isinstance(node, RunningSum) for node in self.nodes)

    @property
    def has_serial_loops(self) -> bool:
        return any(isinstance(n, Reduction | Write) and n.over not in (None, self.column) for n in self.nodes)

    @property
    def has_gathered_columns(self) -> bool:
        return self.is_scattered or any(self.column in each.row.variables for each in self.accesses.values())

    @property
    def pitches(self) -> list[Extent]:
        """The length of the rows of each output, as it is written."""
        return [
            self.accesses[result].pitch if isinstance(result, Write) else self.columns if is_wide else ONE
            for result, is_wide in zip(self.results, self.is_wide, strict=True)
        ]

    @cached_property
    def extents(self) -> list[Extent]:
        """Those that its program computes with."""
        extents = [self.columns, self.rows if isinstance(self.results[-1], Write) else ONE]
        for node in nodes_of([*self.results, *(access.row for access in self.accesses.values())]):
            if isinstance(node, Index):
                extents += [step for _, step in node.terms]
            elif isinstance(node, Atom) and node != self.row:
                extents.append(node.divisor if isinstance(node, Quotient) else node.extent or ONE)
        return extents

    @property
    def is_scattered(self) -> bool:
        """Whether some access has an offset of its own for every element of a tile."""
        return self.columns != ONE and any(
            {self.row, self.column} <= access.row.variables
            or (isinstance(node, Write) and not access.has_columns)
            for node, access in self.accesses.items()
        )

    @property
    def width(self) -> int:
        return self.columns.count if self.columns.is_fixed else UNALIGNED_VECTOR

    @property
    def cost(self) -> float:
        """Roughly the instructions that an element's loads, stores and serial reductions take."""
        vector = 1 / min(max(self.width, 1), VECTOR)
        cost = vector * len(self.results) * self.segments
        for access in self.accesses.values():
            is_gathered = self.column in access.row.variables
            cost += (1 if self.row in access.row.variables else 1 / VECTOR) if is_gathered else vector
        serial = sum(isinstance(n, Reduction) and n.over != self.column for n in self.nodes)
        return cost / self.segments * (VECTOR if self._repeats_rows else 1) + SERIAL_COST * serial

    @property
    def _repeats_rows(self) -> bool:
        """Whether several elements of the result each go through one row."""
        sums = (array for array in self.evaluated if isinstance(producer(array), ordinary.Reduce))
        return not self.is_wide[-1] and any(elements_of(array) != self.rows for array in sums)

    def at(self, array: ir.Value, offset: Index) -> Expression:
        known = self.evaluated[array]
        if offset not in known:
            if array in self.inputs:
                known[offset] = Load(ArrayType.of(array).dtype, self.inputs.index(array), offset)
            else:
                known[offset] = self._element(producer(array), offset)
        return known[offset]

    @singledispatchmethod
    def _element(self, op: ArrayOp, offset: Index) -> Expression:
        raise NotImplementedError(op.OPERATION_NAME)

    @_element.register
    def _same(self, op: Reshape | ordinary.Assign, offset: Index) -> Expression:
        return self.at(op.source, offset)

    @_element.register
    def _scan(self, op: ordinary.Scan, offset: Index) -> Expression:
        start = offset - Index.at(self.column)
        self._fits &= Extent.of(op.type.shape[-1]) == self.columns == self.length and start.variables <= {
            self.row
        }
        return RunningSum(op.type.dtype, self.at(op.source, offset), self.column)

    @_element.register
    def _constant(self, op: ordinary.Constant, offset: Index) -> Expression:
        if isinstance(op.value, str):
            return Position(op.type.dtype, Index.at(Extent.of(Formula(op.value))))
        return Literal(op.type.dtype, repr(op.value))

    @_element.register
    def _iota(self, op: ordinary.Iota, offset: Index) -> Expression:
        return Position(i32, offset)

    @_element.register
    def _view(self, op: ordinary.View, offset: Index) -> Expression:
        return self.at(
            op.source, _strided(offset, op.type.shape, op.strides) + Index.at(Extent.of(op.offset))
        )

    @_element.register
    def _elementwise(self, op: ordinary.Elementwise, offset: Index) -> Expression:
        shape, operands = op.type.shape, []
        for operand in op.operands:
            own = ArrayType.of(operand).shape
            strides = [
                0 if extent == 1 else stride
                for extent, stride in zip(own, row_major_strides(own), strict=True)
            ]
            operands.append(
                self.at(operand, _strided(offset, shape, [0] * (len(shape) - len(own)) + strides))
            )
        return Call(op.type.dtype, op.kind, tuple(operands))

    @_element.register
    def _concatenate(self, op: ordinary.Concatenate, offset: Index) -> Expression:
        """Unless the part is known, all are evaluated and one is selected. The others' loads are harmless."""
        shape = op.type.shape
        lengths = [Extent.of(*ArrayType.of(part).shape[op.axis :]) for part in op.operands]
        outer, within = _split(offset, shape[: op.axis], Extent.of(*shape[op.axis :]))
        common = reduce(Extent.gcd, lengths)
        unit = self.columns if common.over(self.columns) else Extent.of(*shape[op.axis + 1 :])
        place, inner = divmod(within, unit)
        start, chosen = Index(), None
        for part, length in zip(op.operands, lengths, strict=True):
            units = length.over(unit) or Extent(0)
            if units.is_fixed and not place.variables and (place - start).is_below(units):
                return self.at(part, outer * length + (place - start) * unit + inner)
            own = Index.at(Bounded(units, place - start))
            element = self.at(part, outer * length + own * unit + inner)
            has_begun = Call(i1, "less_equal", (Position(i32, start), Position(i32, place)))
            chosen = element if chosen is None else Call(op.type.dtype, "where", (has_begun, element, chosen))
            start += Index.at(units)
        assert chosen
        return chosen

    @_element.register
    def _gather(self, op: ordinary.Gather, offset: Index) -> Expression:
        shape, length = op.type.shape, Extent.of(ArrayType.of(op.source).shape[op.axis])
        stride = Extent.of(*shape[op.axis + 1 :])
        outer, within = _split(offset, shape[: op.axis], Extent.of(*shape[op.axis :]))
        _, inner = _split(within, shape[op.axis : op.axis + 1], stride)
        place, _ = self._place(op.indices, offset, length)
        return self.at(op.source, (outer * length + place) * stride + inner)

    @_element.register
    def _scatter(self, op: ordinary.Scatter, offset: Index) -> Expression:
        shape, length = ArrayType.of(op.source).shape, Extent.of(op.type.shape[op.axis])
        entries, stride = Extent.of(shape[op.axis]), Extent.of(*shape[op.axis + 1 :])
        if over := None if op.is_unique else Variable(entries, "entry"):
            outer, inner = _split(offset, shape[: op.axis], stride)
            offset = (outer * entries + Index.at(over)) * stride + inner
        else:
            outer, within = _split(offset, shape[: op.axis], entries * stride)
            _, inner = _split(within, shape[op.axis : op.axis + 1], stride)
        place, read = self._place(op.indices, offset, length)
        array, value = self.inputs.index(storage_of(op.target)), self.at(op.source, offset)
        return Write(
            op.type.dtype, array, (outer * length + place) * stride + inner, read, value, op.combine, over
        )

    def _place(self, indices: ir.Value, offset: Index, length: Extent) -> tuple[Index, Indirect | None]:
        """Along an axis of `length`, and its atom unless it is sure to be in range."""
        index = self.at(indices, offset)
        if isinstance(index, Position) and _are_places_in(indices, length):
            return index.index, None
        return Index.at(read := Indirect(length, index)), read

    @_element.register
    def _reduce(self, op: ordinary.Reduce, offset: Index) -> Expression:
        shape = ArrayType.of(op.source).shape
        length, stride = Extent.of(shape[op.axis]), Extent.of(*shape[op.axis + 1 :])
        outer, inner = _split(offset, shape[: op.axis], stride)
        is_of_row = length == self.length and stride == ONE and offset.variables <= {self.row}
        can_fold = self.segments == 1 or (op.kind in COMBINING and op.type.dtype.is_float)
        if is_of_row and can_fold and op.kind != "prod":
            row = reduce(
                lambda *both: Call(op.type.dtype, COMBINING[op.kind], both), self._row_of(op.source, outer)
            )
            return Reduction(op.type.dtype, op.kind, row, self.column)
        step = Variable(length, f"step {len(offset.variables)} {len(self.evaluated)}")
        source = self.at(op.source, (outer * length + Index.at(step)) * stride + inner)
        return Reduction(op.type.dtype, op.kind, source, step)


def _are_places_in(indices: ir.Value, length: Extent) -> bool:
    """Whether they are a view of the count along an axis of `length`."""
    if isinstance(op := producer(indices), Reshape | ordinary.View):
        return _are_places_in(op.source, length)
    return isinstance(op, ordinary.Iota) and elements_of(indices) == length


def _split(offset: Index, outer_shape: Sequence[Size], inner: Extent) -> tuple[Index, Index]:
    """An offset is within its array, so where nothing lies outside it needs no division."""
    return (Index(), offset) if Extent.of(*outer_shape) == ONE else divmod(offset, inner)


def _strided(offset: Index, shape: Sequence[Size], strides: Sequence[Size]) -> Index:
    """Follows an index map. Neighbouring axes that lie one after another count as one."""
    axes: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(
        map(Extent.of, reversed(shape)), map(Extent.of, reversed(strides)), strict=True
    ):
        if axes and axes[-1][0] * axes[-1][1] == stride:
            axes[-1] = (axes[-1][0] * extent, axes[-1][1])
        elif extent != ONE:
            axes.append((extent, stride))
    mapped = Index()
    for number, (extent, stride) in enumerate(axes, start=1):
        offset, place = divmod(offset, extent) if number < len(axes) else (offset, offset)
        mapped = place * stride + mapped
    return mapped
