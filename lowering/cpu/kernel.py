"""Walks a tile program and emits the loops of each op that is not fused into another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, singledispatchmethod
from typing import Any

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import bf16
from tilegate.dialect.ir.ops import body_of, error_at, name_of
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.alignment import aligned_run
from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.dialect.tile.types import is_tile, shape_of
from tilegate.lowering.cpu import arithmetic, loops
from tilegate.lowering.cpu.arithmetic import register_kind
from tilegate.lowering.cpu.dequantized import Dequantized, element_name
from tilegate.lowering.cpu.fusion import Fusion, is_only_lhs
from tilegate.lowering.cpu.matmul import MICROKERNEL_ROWS, Matmul
from tilegate.lowering.cpu.pairs import Paired, Unpaired
from tilegate.lowering.cpu.registers import Index, Register, choose, constant, emit, fold, index, loop
from tilegate.lowering.cpu.scratch import WORD_BYTES, Scratch, Stored
from tilegate.lowering.cpu.tiles import Broadcast, Iota, Mapped, Memory, Repeated, Splat, Tile
from tilegate.lowering.cpu.windows import Buffer, Window

Lowered = Register | Tile


class Lowering:
    def __init__(self, kernel: ir.OpView, target: Target) -> None:
        self.target, self.lanes = target, target.vector_bytes // WORD_BYTES
        self.fusion, self.scratch = Fusion(kernel), Scratch()
        self.values: dict[ir.Value, Any] = {}

    def block(self, block: ir.Block, arguments: Sequence[Lowered | Buffer] = ()) -> list[Any]:
        """Emits the block's ops, and returns what it yields."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        *ops, last = block.operations
        for op in ops:
            self.scratch.advance()
            with op.location:
                results = self.lower(op, *(self.values[operand] for operand in op.operands))
            self.values.update(
                zip(op.results, results if isinstance(results, list) else [results], strict=False)
            )
        self.scratch.advance()
        return [self.values[operand] for operand in last.operands]

    @singledispatchmethod
    def lower(self, op: ir.OpView, *operands: Any) -> Lowered | list[Lowered] | None:
        match name_of(op):
            case "scf.for":
                return self._loop(op, *operands)
            case "scf.if":
                return self._branch(op, *operands)
            case "tensor.splat":
                return Splat(shape_of(op.result), *operands)
            case "arith.constant":
                value, dtype = op.attributes["value"], dtype_of(op.result)
                if is_tile(op.result):
                    return Splat(
                        shape_of(op.result), arithmetic.literal(value.get_splat_value().value, dtype)
                    )
                return arithmetic.literal(value.value, dtype)
        if not tile.is_elementwise(op):
            raise error_at(op, f"{name_of(op)} cannot run on a CPU", help="use a schedule without roles")
        return self._elementwise(op, operands) if is_tile(op.result) else arithmetic.apply(op, operands)

    # Where tiles are kept

    def _new(self, value: ir.Value) -> Stored:
        return self.scratch.matrix(shape_of(value), register_kind(dtype_of(value)))

    def _copy(self, source: Tile) -> Stored:
        stored = self.scratch.matrix(source.shape, source.kind)
        loops.assign(stored, source, self.lanes)
        return stored

    def _place_for(self, op: ir.OpView) -> Stored:
        wanted = (shape_of(op.result), register_kind(dtype_of(op.result)))
        dying = (self.values[value] for value in self.fusion.dying_at(op))
        return next((old for old in dying if (old.shape, old.kind) == wanted), None) or self._new(op.result)

    def _keep(self, op: ir.OpView, result: Tile) -> Tile:
        """Evaluates the op's result, unless it is fused into its reader."""
        if op.result in self.fusion.fused:
            return result
        if not is_only_lhs(op.result):
            loops.assign(stored := self._place_for(op), result, self.lanes)
            return stored
        live, is_paired = result.live_rows(), self._is_kept_in_pairs(op.result)
        source = Paired(result) if is_paired else result
        stored = self.scratch.matrix(source.shape, source.kind) if is_paired else self._place_for(op)
        if isinstance(live, Register):
            stored.filled_rows, live = live, (live + (MICROKERNEL_ROWS - 1)).minimum(result.shape[ROWS])
        loops.assign(stored, source, self.lanes, live)
        return Unpaired(stored) if is_paired else stored

    def _is_kept_in_pairs(self, lhs: ir.Value) -> bool:
        return self.target.has_fast_bf16_dot and self._can_pair(lhs)

    def _can_pair(self, lhs: ir.Value) -> bool:
        return self.target.has_bf16_dot and dtype_of(lhs) == bf16 and shape_of(lhs)[COLUMNS] % 2 == 0

    def _elementwise(self, op: ir.OpView, operands: Sequence[Lowered]) -> Tile:
        shape = shape_of(op.result)
        tiles = [Splat(shape, operand) if isinstance(operand, Register) else operand for operand in operands]
        if name_of(op) == "arith.extf":
            return self._keep(op, tiles[0])
        if loops.is_matrix(tiles[0]) and {ROWS, COLUMNS} <= {operand.contiguous_axis for operand in tiles}:
            tiles = [self._copy(operand) if operand.contiguous_axis == ROWS else operand for operand in tiles]
        return self._keep(
            op, Mapped(partial(arithmetic.apply, op), tiles, register_kind(dtype_of(op.result)))
        )

    # Control flow. Scalars travel as scf's own results, and tiles in fixed places.

    def _loop(
        self, op: ir.OpView, start: Register, stop: Register, step: Register, *initial: Any
    ) -> list[Lowered]:
        places = [self._copy(value) if isinstance(value, Tile) else None for value in initial]

        def iteration(counter: Any, scalars: list[Register]) -> list[Register]:
            with self.scratch.repeating():
                return self._yield(self.block(body_of(op), [counter, *_merge(places, scalars)]), places)

        scalars = [value for value in initial if isinstance(value, Register)]
        return _merge(places, fold(start, stop, step, scalars, iteration))

    def _branch(self, op: ir.OpView, condition: Register) -> list[Lowered]:
        kept = self.fusion.passed_through(op)
        places = [
            (self.values[kept[result]] if result in kept else self._new(result)) if is_tile(result) else None
            for result in op.results
        ]

        def branch(region: ir.Region) -> list[Register]:
            return self._yield(self.block(region.blocks[0]), places) if len(region.blocks) else []

        return _merge(places, choose(condition, *(partial(branch, region) for region in op.regions)))

    def _yield(self, yielded: Sequence[Any], places: Sequence[Stored | None]) -> list[Register]:
        """Moves the yielded tiles to their places, and returns the scalars."""
        overwritten = [place.storage for place in places if place]

        def saved(value: Tile) -> Tile:
            """No move may change what a later one reads."""
            is_apart = isinstance(value, Stored) and value.storage not in overwritten
            return value if is_apart or isinstance(value, Splat) else self._copy(value)

        pairs = zip(places, yielded, strict=True)
        moves = [(place, saved(value)) for place, value in pairs if place and value is not place]
        for place, value in moves:
            loops.assign(place, value, self.lanes)
        return [value for value in yielded if isinstance(value, Register)]

    # The ops of the tile dialect

    @lower.register
    def _block_id(self, op: tile.BlockId) -> Register:
        return _workgroup("id")

    @lower.register
    def _block_count(self, op: tile.BlockCount) -> Register:
        return _workgroup("count")

    @lower.register
    def _extent(self, op: tile.Extent, buffer: Buffer) -> Register:
        return index(buffer.extents[op.axis]).cast("index_cast", "i32")

    @lower.register
    def _read(self, op: tile.Read, buffer: Buffer, *indices: Register) -> Register:
        return Window(buffer, (1, 1), indices).reader(COLUMNS, 0, {})(0, 1).lane(0)

    @lower.register
    def _window(self, op: tile.Window, buffer: Buffer, *operands: Any) -> Window:
        indices, stop = operands[: len(buffer.extents)], None if op.stop is None else operands[-1]
        return Window(
            buffer, shape_of(op.result), indices, op.row_axis, op.has_columns, stop, aligned_run(op)
        )

    @lower.register
    def _allocate(self, op: tile.SmemAlloc) -> Stored:
        return self.scratch.matrix(shape_of(op.result), register_kind(dtype_of(op.result)), op.slots)

    @lower.register
    def _slot(self, op: tile.Slot, ring: Stored, item: Register) -> Stored:
        slot = index(item.apply("arith.remui", tile.SmemView.of(op.result).allocation.slots))
        return ring.part(slot * ring.shape[ROWS], 0, ring.shape)

    @lower.register
    def _slice(self, op: tile.Slice, source: Tile) -> Tile:
        return source.part(op.origin[ROWS], op.origin[COLUMNS], shape_of(op.result))

    @lower.register
    def _transpose(self, op: tile.Transpose, source: Tile) -> Tile:
        return source.transposed()

    @lower.register
    def _broadcast(self, op: tile.Broadcast, source: Tile) -> Tile:
        for axis, repeats in enumerate(op.repeats):
            if axis == COLUMNS and repeats % self.lanes == 0 and source.shape[axis] > 1:
                source = Repeated(source, repeats)
            elif repeats > 1 and source.shape[axis] > 1:
                source = self._shuffled([source], axis, 1, repeats, partial(_repeating, repeats))
        return Broadcast(shape_of(op.result), source)

    @lower.register
    def _interleave(self, op: tile.Interleave, *parts: Tile) -> Tile:
        ways = len(parts)
        return self._shuffled(
            parts, op.axis, 1, ways, lambda n: [i % ways * n + i // ways for i in range(n * ways)]
        )

    @lower.register
    def _deinterleave(self, op: tile.Deinterleave, source: Tile) -> Tile:
        return self._shuffled([source], op.axis, op.ways, 1, lambda n: range(op.first, n * op.ways, op.ways))

    def _shuffled(
        self, parts: Sequence[Tile], axis: int, taken: int, given: int, picks: loops.Picks
    ) -> Stored:
        rows, columns = parts[0].shape
        shape = (rows // taken * given, columns) if axis == ROWS else (rows, columns // taken * given)
        result = self.scratch.matrix(shape, parts[0].kind)
        loops.shuffle(result, parts, axis, taken, given, picks, self.lanes)
        return result

    @lower.register
    def _scalar(self, op: tile.Scalar, source: Tile) -> Register:
        return source.reader(COLUMNS, 0, {})(0, 1).lane(0)

    @lower.register
    def _iota(self, op: tile.Iota) -> Tile:
        return Iota(shape_of(op.result), op.axis)

    @lower.register
    def _concatenate(self, op: tile.Concatenate, *parts: Tile) -> Tile:
        whole = self._new(op.result)
        for number, part in enumerate(parts):
            row, column = (number * part.shape[axis] if axis == op.axis else 0 for axis in (ROWS, COLUMNS))
            loops.assign(whole.part(row, column, part.shape), part, self.lanes)
        return whole

    @lower.register
    def _reduce(self, op: tile.Reduce, source: Tile) -> Tile:
        totals = self._new(op.result)
        loops.reduce(
            totals, source, f"{op.kind} or NaN" if op.propagate_nan else op.kind, op.axis, self.lanes
        )
        return totals

    @lower.register
    def _scan(self, op: tile.Scan, source: Tile) -> Tile:
        totals = self._new(op.result)
        loops.scan(totals, source, op.axis, self.lanes)
        return totals

    @lower.register
    def _dequantize(self, op: tile.Dequantize, *operands: Tile) -> Tile:
        numbers: Tile = Dequantized(element_name(op.element, dtype_of(op.stored)), *operands)
        if op.result not in self.fusion.fused:
            numbers = Mapped(lambda each: arithmetic.rounded(each[0], dtype_of(op.result)), [numbers], "f32")
        return self._keep(op, numbers)

    @lower.register
    def _load(self, op: tile.Load, source: Tile) -> Tile:
        return self._keep(op, source)

    @lower.register
    def _prefetch(self, op: tile.Prefetch, window: Window) -> None:
        for row in loop(0, window.shape[ROWS]):
            for column in loop(0, window.shape[COLUMNS], window.line_length):
                window.prefetch(row, column)

    @lower.register
    def _launch_dependents(self, op: tile.LaunchDependents) -> None:
        """Launches do not overlap."""

    @lower.register
    def _store(self, op: tile.Store, source: Tile, destination: Memory) -> None:
        rows: Index | None = destination.live_rows() if loops.is_matrix(source) else None
        loops.assign(destination, source, self.lanes, rows)

    @lower.register
    def _mma(self, op: tile.Mma, lhs: Tile, rhs: Tile, addend: Tile | None = None) -> Tile:
        if self._is_kept_in_pairs(op.lhs):
            lhs = lhs.pairs if isinstance(lhs, Unpaired) else Paired(lhs)
        lhs = lhs if isinstance(lhs, Stored) else self._copy(lhs)
        acc = self._place_for(op)
        if addend is None and lhs.filled_rows is not None:
            addend = Splat(acc.shape, constant(0, "f32"))
        if addend is not None and addend is not acc:
            loops.assign(acc, addend, self.lanes)
        Matmul(acc, lhs, rhs, addend is None, self.lanes, self._can_pair(op.lhs)).emit(op.blocks)
        return acc

    @lower.register
    def _mma_wait(self, op: tile.MmaWait, *results: Tile) -> list[Lowered]:
        return list(map(self._copy, results))


def _repeating(repeats: int, count: int) -> list[int]:
    return [i // repeats for i in range(count * repeats)]


def _merge(places: Sequence[Stored | None], scalars: Sequence[Register]) -> list[Lowered]:
    rest = iter(scalars)
    return [place or next(rest) for place in places]


def _workgroup(what: str) -> Register:
    dimension = ir.IntegerAttr.get(ir.IndexType.get(), 0)
    return emit(f"stream.dispatch.workgroup.{what}", [], "index", dimension=dimension).cast(
        "index_cast", "i32"
    )
