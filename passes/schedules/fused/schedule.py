"""The schedule of a fused region: its tiling, and the views through which it sees its arrays."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from tilegate.dialect.graph.ordinary import COSTLY
from tilegate.dialect.ir.dtypes import i1, i8
from tilegate.dialect.ir.ops import body_of
from tilegate.dialect.ir.sizes import Formula, Size, ceil_div, round_up
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.fused.expressions import Call, Write, nodes_of
from tilegate.passes.schedules.fused.indices import ONE, Atom, Extent, Index, Quotient
from tilegate.passes.schedules.fused.nest import Nest, best_nest
from tilegate.passes.schedules.fused.program import Program
from tilegate.passes.schedules.schedule import Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rule, Rules, halving, power_of_two_above

THREAD_ELEMENTS = 16
"""Two 16-byte loads of each bf16 array are under way in a thread."""
HEAVY_NEST = 40
"""With more calls than this, a thread takes half as many elements."""
HELD_PER_LANE = 64
"""Up to so many elements of a row stay in a lane's registers between its reductions."""
CPU_ELEMENTS = 8192
DYNAMIC_COLUMNS = {True: 256, False: 64}
"""The tile of a row whose length is unknown, on a GPU and otherwise."""
SIZES = "sizes"
"""An empty array, whose extents are the dynamic sizes that the kernel needs."""


class FusedSchedule(Schedule[Fused]):
    rows: int
    columns: int

    @cached_property
    def nest(self) -> Nest:
        return best_nest(self.op.ops, list(body_of(self.op).arguments), self.op.yielded)

    @property
    def warps(self) -> int:  # type: ignore[override]
        """A row is reduced within one warp, so more warps need more rows."""
        return 1 if self.nest.has_row_reductions and self.nest.is_scattered else 4

    @property
    def tile_elements(self) -> int:
        if not self.target.is_gpu:
            return CPU_ELEMENTS
        calls = sum(1 + 8 * (node.function in COSTLY) for node in self.nest.nodes if isinstance(node, Call))
        return self.warps * self.target.lanes * THREAD_ELEMENTS // (2 if calls > HEAVY_NEST else 1)

    def rules(self) -> Rules:
        return {"columns": self._columns, "rows": self._rows}

    def _columns(self) -> Rule:
        nest, lanes = self.nest, self.target.lanes
        length = nest.columns.count if nest.columns.is_fixed else DYNAMIC_COLUMNS[self.target.is_gpu]
        widest = min(power_of_two_above(length), self.tile_elements, 1024)
        if nest.has_row_reductions:
            held = lanes * HELD_PER_LANE if self.target.is_gpu else CPU_ELEMENTS
            whole = round_up(length, 256) if length > 256 else power_of_two_above(length)
            widest = whole if whole <= held and not nest.is_scan else widest
        return Rule(halving(widest, widest // 2), "a tile takes whole rows, or long runs of them")

    def _rows(self, columns: int) -> Rule:
        if self.nest.is_scattered:
            return Rule([1], "a load whose offsets differ along both axes takes one row at a time")
        least = self.warps if self.nest.has_row_reductions and self.target.is_gpu else 1
        most = max(least, power_of_two_above(self.tile_elements // columns))
        if self.nest.rows.is_fixed:
            most = min(most, max(least, power_of_two_above(self.nest.rows.count)))
        return Rule(halving(most, max(least, most // 4)), "a block's threads hold its tile in registers")

    def blocks(self) -> Size:
        across = 1 if self.nest.has_row_reductions else ceil_div(self.nest.columns.size, self.columns)
        return ceil_div(self.nest.rows.size, self.rows) * across

    @cached_property
    def sources(self) -> dict[tuple[int, Extent], str]:
        """The name of each input's view with each pitch. One that is updated keeps the input's own."""
        names = {
            (self.op.names.index(name), pitch): name
            for name, pitch in self.pitches.items()
            if name in self.op.names
        }
        for array, pitch in sorted(
            dict.fromkeys((load.array, access.pitch) for load, access in self.nest.accesses.items()),
            key=lambda view: view[0],
        ):
            name = self.op.names[array]
            names.setdefault((array, pitch), f"{name}_{len(names)}" if name in names.values() else name)
        return names

    @cached_property
    def pitches(self) -> dict[str, Extent]:
        """That of each result."""
        nest = self.nest
        return {
            name: nest.accesses[result].pitch
            if isinstance(result, Write)
            else nest.columns
            if is_wide
            else ONE
            for name, result, is_wide in zip(self.op.output_types, nest.results, nest.is_wide, strict=True)
        }

    @cached_property
    def formulas(self) -> list[str]:
        return sorted({formula for extent in self._extents() for formula in extent.formulas})

    def _extents(self) -> Iterator[Extent]:
        """Those that the program computes with."""
        yield self.nest.columns
        if isinstance(self.nest.results[-1], Write):
            yield self.nest.rows
        for node in nodes_of([*self.nest.results, *(access.row for access in self.nest.accesses.values())]):
            if isinstance(node, Index):
                yield from (step for _, step in node.terms)
            elif isinstance(node, Atom) and node != self.nest.row:
                yield node.divisor if isinstance(node, Quotient) else node.extent or ONE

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
        program = Program(self.nest, (self.rows, self.columns), sources, symbols)
        program.store([buffers[name] for name in self.op.output_types])


def _matrix(array: ArrayType, pitch: Extent) -> ArrayType:
    """Conditions lie in memory as bytes."""
    rows = Extent.of(*array.shape).over(pitch) or Extent(0)
    return ArrayType((rows.size, pitch.size), i8 if array.dtype == i1 else array.dtype)


register_schedules(Fused, FusedSchedule)
