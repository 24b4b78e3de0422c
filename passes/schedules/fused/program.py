"""Emits a nest's expressions as tile ops, each once and outside every loop that it does not vary with."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce, singledispatchmethod

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.dialect.tile.types import is_tile
from tilegate.passes.schedules.fused import functions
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
from tilegate.passes.schedules.fused.functions import held_as
from tilegate.passes.schedules.fused.indices import (
    Bounded,
    Extent,
    Index,
    Indirect,
    Node,
    Quotient,
    Remainder,
    Variable,
)
from tilegate.passes.schedules.fused.reductions import (
    COMBINE,
    Accumulator,
    running_sums,
    within_block,
    within_warp,
)
from tilegate.passes.schedules.fused.tiles import Tiles

EARLY_LOADS = 32
"""Up to so many elements of each array fit into a thread's registers beside the row."""


class Program:
    """One block's tile of `shape`. With row reductions it has whole rows, and loops over them if need be."""

    def __init__(
        self,
        tiles: Tiles,
        shape: Shape,
        block: tl.Value,
        sources: Mapping[tuple[int, Extent], tl.Buffer],
        symbols: Mapping[str, tl.Value],
    ) -> None:
        self.nest = nest = tiles.nest
        self.shape, self.run, self.sources, self.symbols = shape, tiles.run(shape), sources, symbols
        self.along_row = (
            partial(within_block, tiles.threads, self.run or 1) if tiles.is_block_per_row else within_warp
        )
        self.carries: dict[RunningSum, tl.Variable] = {}
        self.values: ChainMap[Node, tl.Value] = ChainMap()
        self.height, self.width = shape
        self.columns = self.extent(nest.columns)
        self.is_looped = nest.has_row_reductions and not (
            isinstance(self.columns, int) and self.columns <= self.width
        )
        across = 1 if nest.has_row_reductions else ceil_div(self.columns, self.width)
        across = tl.maximum(across, 1) if isinstance(across, tl.Value) else max(across, 1)
        self.first_row = block // across * self.height
        self.values[nest.row] = tl.iota(self.height, tl.ROWS) + self.first_row
        if not self.is_looped:
            self._bind_columns(block % across * self.width)
        if tiles.is_block_per_row and self.width <= tiles.threads * EARLY_LOADS:
            self._load_early()

    def _load_early(self) -> None:
        """What is loaded after a block's barrier would add its latency to that of the row."""
        for load in self.nest.accesses:
            is_plain = not any(isinstance(node, Expression) for node in nodes_of(load.children))
            if isinstance(load, Load) and is_plain and all(v in self.values for v in load.variables):
                self.value(load)

    def store(self, outputs: Sequence[tl.Buffer]) -> None:
        nest, rows = self.nest, tl.Span(self.first_row, self.height)
        results = list(zip(outputs, nest.results, nest.is_wide, strict=True))
        for output, result, is_wide in results:
            if not is_wide:
                output[rows, 0].store(self.value(result))
        wide = [(output, result) for output, result, is_wide in results if is_wide]
        for _ in self._column_tiles([result for _, result in wide]) if wide else ():
            self._hoist(result for _, result in wide)
            for output, result in wide:
                if isinstance(result, Write):
                    self._scatter(result, output)
                elif isinstance(result, Segments):
                    for number, part in enumerate(result.parts):
                        own = self.value(nest.row) * nest.segments + number
                        output[own, tl.Span(self.first_column, self.width)].store(self.value(part))
                else:
                    output[rows, tl.Span(self.first_column, self.width)].store(self.value(result))

    def _scatter(self, write: Write, target: tl.Buffer) -> None:
        if write.over is None:
            self._write(write, target)
            return
        for _ in self._steps(write.over):
            self._write(write, target)

    def _write(self, write: Write, target: tl.Buffer) -> None:
        """What must not be written goes to row -1, which is outside."""
        nest, access = self.nest, self.nest.accesses[write]
        is_written = self.value(nest.row) < self.extent(nest.rows)
        if write.place:
            is_written &= self.value(write.place) == tl.as_index(self.value(write.place.value))
        if not access.has_columns:
            is_written &= self.value(nest.column) < self.columns
        rows = tl.where(is_written, self.value(access.row), -1)
        value = tl.full(self.shape, self.value(write.value))
        if not access.has_columns and self.width > 1:
            rows, value = rows.T, value.T
        window = target[rows, tl.Span(self.first_column, self.width) if access.has_columns else 0]
        if write.combine:
            value = COMBINE[write.combine](window.load().to(value.dtype), value)
        window.store(value)

    def _steps(self, variable: Variable) -> Iterator[tl.Value]:
        assert variable.extent
        for step in tl.loop(0, self.extent(variable.extent)):
            with self._scope():
                self.values[variable] = step
                yield step

    def extent(self, extent: Extent) -> tl.Operand:
        factors = (tl.unsigned(self.symbols[formula]) for formula in extent.formulas)
        return reduce(operator.mul, factors, extent.count)

    def value(self, node: Node) -> tl.Value:
        if node not in self.values:
            self.values[node] = self._emit(node)
        return self.values[node]

    def _bind_columns(self, first: tl.Value) -> None:
        self.first_column = first
        self.values[self.nest.column] = tl.iota(self.width, tl.COLUMNS) + first

    def _column_tiles(self, needed: Sequence[Node]) -> Iterator[None]:
        if not self.is_looped:
            yield
            return
        self._hoist(needed)
        for scan in (node for node in nodes_of(needed) if isinstance(node, RunningSum)):
            self.carries[scan] = tl.Variable(tl.full((self.height, 1), tl.as_value(0, held_as(scan.dtype))))
        for first in tl.loop(0, self.columns, self.width):
            with self._scope():
                self._bind_columns(first)
                yield

    def _hoist(self, nodes: Iterable[Node]) -> None:
        """Emits all parts of `nodes` whose variables have their values already."""
        pending, seen = list(nodes), set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if not isinstance(node, Write | Segments) and all(v in self.values for v in node.variables):
                    self.value(node)
                else:
                    pending += [self.nest.accesses[node].row] if isinstance(node, Load) else node.children

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self.values = self.values.new_child()
        yield
        self.values = self.values.parents

    @singledispatchmethod
    def _emit(self, node: Node) -> tl.Value:
        raise NotImplementedError(type(node).__name__)

    @_emit.register
    def _index(self, index: Index) -> tl.Value:
        terms = [(self.value(atom) if atom else 1) * self.extent(step) for atom, step in index.terms]
        total = tl.as_value(reduce(operator.add, terms) if terms else 0)
        return tl.unsigned(total) if index.is_unsigned else total

    @_emit.register
    def _quotient(self, atom: Quotient) -> tl.Value:
        return self.value(atom.dividend) // self._divisor(atom.divisor)

    @_emit.register
    def _remainder(self, atom: Remainder) -> tl.Value:
        assert atom.extent
        return self.value(atom.dividend) % self._divisor(atom.extent)

    def _divisor(self, extent: Extent) -> tl.Operand:
        """That of an empty array is 0, and its offsets lead nowhere."""
        size = self.extent(extent)
        return tl.maximum(size, 1) if isinstance(size, tl.Value) else max(size, 1)

    @_emit.register
    def _bounded(self, atom: Bounded) -> tl.Value:
        return self.value(atom.index)

    @_emit.register
    def _indirect(self, atom: Indirect) -> tl.Value:
        assert atom.extent
        return tl.maximum(tl.minimum(tl.as_index(self.value(atom.value)), self.extent(atom.extent) - 1), 0)

    @_emit.register
    def _literal(self, literal: Literal) -> tl.Value:
        number = float(literal.spelling) if literal.dtype.is_float else int(literal.spelling)
        return tl.as_value(number, held_as(literal.dtype))

    @_emit.register
    def _position(self, position: Position) -> tl.Value:
        return self.value(position.index)

    @_emit.register
    def _call(self, call: Call) -> tl.Value:
        operands, dtypes = list(map(self.value, call.operands)), [operand.dtype for operand in call.operands]
        return functions.call(call.function, operands, dtypes, call.dtype)

    @_emit.register
    def _load(self, load: Load) -> tl.Value:
        return self._read(load).to(held_as(load.dtype))

    def _read(self, load: Load) -> tl.Value:
        access = self.nest.accesses[load]
        buffer, row = self.sources[load.array, access.pitch], self.value(access.row)
        columns = (
            tl.Span(self.first_column + access.column, self.width) if access.has_columns else access.column
        )
        if not (access.has_columns or is_tile(row.ir)):
            return buffer.read(row, access.column)
        if is_tile(row.ir) and row.shape[tl.COLUMNS] > 1:
            return buffer[row.T, columns].load().T
        is_own_row = access.row == Index.at(self.nest.row) and access.row.terms
        window = buffer[tl.Span(self.first_row, self.height) if is_own_row else row, columns]
        return window.load(run=self.run if access.has_columns and window.shape == self.shape else None)

    @_emit.register
    def _running_sum(self, scan: RunningSum) -> tl.Value:
        sums, total = running_sums(tl.full(self.shape, self.value(scan.source)))
        if not self.is_looped:
            return sums
        sums += self.carries[scan]
        self.carries[scan] += total
        return sums

    @_emit.register
    def _reduction(self, reduction: Reduction) -> tl.Value:
        source, over = reduction.source, reduction.over

        def element() -> tl.Value:
            value = self.value(source)
            is_rounded = reduction.kind.startswith("arg") and not isinstance(source, Load)
            return functions.rounded(value, source.dtype) if is_rounded else value

        if over == self.nest.column:
            acc = Accumulator(reduction.kind, held_as(source.dtype), self.shape)
            is_ragged = (
                not isinstance(self.columns, int) or self.columns % self.width != 0 or self.columns == 0
            )
            for _ in self._column_tiles([source]):
                place = self.value(over)
                acc.add(
                    element(), place, place < self.columns if is_ragged else None, is_only=not self.is_looped
                )
            result = acc.across_columns(self.along_row)
        else:
            self._hoist([source])
            axes = zip((self.nest.row, self.nest.column), self.shape, strict=True)
            rows, columns = (size if variable in source.variables else 1 for variable, size in axes)
            acc = Accumulator(reduction.kind, held_as(source.dtype), (rows, columns))
            for step in self._steps(over):
                acc.add(element(), step, None)
            result = acc.result()
        return result if reduction.dtype.is_float else functions.rounded(result, reduction.dtype)
