"""The schedule of a fused region: its parts' shares of the grid, and the views of its arrays."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import accumulate

from tilegate.dialect.ir.dtypes import i1, i8
from tilegate.dialect.ir.ops import body_of
from tilegate.dialect.ir.sizes import Formula, Size
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.fused.indices import Extent
from tilegate.passes.schedules.fused.nest import best_nest
from tilegate.passes.schedules.fused.program import Program
from tilegate.passes.schedules.fused.tiles import Tiles
from tilegate.passes.schedules.schedule import Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rule, Rules

SIZES = "sizes"
"""An empty array, whose extents are the dynamic sizes that the kernel needs."""


class FusedSchedule(Schedule[Fused]):
    """The tiling has `rows` and `columns` for the first part, and `rows1` and so on for the others."""

    @cached_property
    def parts(self) -> list[Tiles]:
        inputs = list(body_of(self.op).arguments)
        parts = [Tiles(best_nest(inputs, outputs), self.target) for outputs in self.op.yielded_by_part]
        warps = max(part.wanted_warps for part in parts)
        return [Tiles(part.nest, self.target, warps) for part in parts]

    @property
    def warps(self) -> int:  # type: ignore[override]
        return self.parts[0].warps

    def rules(self) -> Rules:
        def columns(number: int, **_: int) -> Rule:
            return self.parts[number].columns()

        def rows(number: int, **chosen: int) -> Rule:
            return self.parts[number].rows(chosen[_key("columns", number)])

        numbers = range(len(self.parts))
        return {_key(rule.__name__, n): partial(rule, n) for n in numbers for rule in (columns, rows)}

    @property
    def shapes(self) -> list[Shape]:
        return [
            (self.tiling[_key("rows", n)], self.tiling[_key("columns", n)]) for n in range(len(self.parts))
        ]

    @property
    def ends(self) -> list[Size]:
        """Of each part's run of blocks."""
        return list(accumulate(map(Tiles.blocks, self.parts, self.shapes)))

    def blocks(self) -> Size:
        return self.ends[-1]

    @cached_property
    def pitches(self) -> dict[str, Extent]:
        """That of each result."""
        pitches = (pitch for part in self.parts for pitch in part.nest.pitches)
        return dict(zip(self.op.output_types, pitches, strict=True))

    @cached_property
    def sources(self) -> dict[tuple[int, Extent], str]:
        """The name of each input's view with each pitch. One that is updated keeps the input's own."""
        inputs = self.op.names
        names = {(inputs.index(name), pitch): name for name, pitch in self.pitches.items() if name in inputs}
        views = [(node.array, how.pitch) for part in self.parts for node, how in part.nest.accesses.items()]
        for array, pitch in sorted(views, key=lambda view: view[0]):
            name = inputs[array]
            names.setdefault((array, pitch), f"{name}_{len(names)}" if name in names.values() else name)
        return names

    @property
    def formulas(self) -> list[str]:
        of_nests = {
            formula for part in self.parts for extent in part.nest.extents for formula in extent.formulas
        }
        return sorted(of_nests | {str(end) for end in self.ends[:-1] if isinstance(end, Formula)})

    def reads(self) -> Mapping[str, tuple[str, ArrayType]]:
        inputs = list(self.op.input_types.items())
        return {
            name: (inputs[number][0], _matrix(inputs[number][1], pitch))
            for (number, pitch), name in self.sources.items()
        }

    def writes(self) -> Mapping[str, ArrayType]:
        views = {name: _matrix(y, self.pitches[name]) for name, y in self.op.output_types.items()}
        return views | ({SIZES: ArrayType((*map(Formula, self.formulas), 0), i8)} if self.formulas else {})

    def program(self, **buffers: tl.Buffer) -> None:
        sources = {view: buffers[name] for view, name in self.sources.items()}
        symbols = {formula: buffers[SIZES].size(axis) for axis, formula in enumerate(self.formulas)}
        outputs = (buffers[name] for name in self.op.output_types)
        starts = [0, *(end if isinstance(end, int) else symbols[str(end)] for end in self.ends[:-1])]
        for part, shape, start, end in zip(self.parts, self.shapes, starts, [*starts[1:], None], strict=True):
            for block in _own_blocks(start, end) if len(starts) > 1 else [tl.block_id()]:
                Program(part, shape, block, sources, symbols).store(
                    [next(outputs) for _ in part.nest.results]
                )


def _own_blocks(start: tl.Operand, end: tl.Operand | None) -> Iterator[tl.Value]:
    """The block's number among them, if it is one."""
    with tl.when((tl.block_id() >= start) & (True if end is None else tl.block_id() < end)):
        yield tl.unsigned(tl.block_id() - start)


def _key(entry: str, part: int) -> str:
    return f"{entry}{part or ''}"


def _matrix(array: ArrayType, pitch: Extent) -> ArrayType:
    """Conditions lie in memory as bytes."""
    rows = Extent.of(*array.shape).over(pitch) or Extent(0)
    return ArrayType((rows.size, pitch.size), i8 if array.dtype == i1 else array.dtype)


register_schedules(Fused, FusedSchedule)
