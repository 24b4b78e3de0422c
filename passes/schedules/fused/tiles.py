"""The tiles that suit a nest, and how a block's threads share one."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from math import gcd

from tilegate.dialect.graph.ordinary import COSTLY
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.fused.expressions import Call, Load
from tilegate.passes.schedules.fused.nest import Nest
from tilegate.passes.schedules.tiling import Rule, halving, power_of_two_above

THREAD_ELEMENTS = 16
"""Two 16-byte loads of each bf16 array are under way in a thread."""
MANY_CALLS, MANY_LOADS = 40, 3
"""With more than these, a thread takes half as many elements."""
LEAST_RUN = 4
HELD_PER_THREAD = 64
"""Up to so many elements of a row stay in a thread's registers between its reductions."""
LONGEST_WARP_ROW = 1024
"""A longer row takes a whole block, whose warps exchange their partial results through shared memory."""
FEW_ROWS = 64
MOST_THREADS = 256
CPU_ELEMENTS = 8192
DYNAMIC_COLUMNS = {True: 256, False: 64}
"""The tile of a row whose length is unknown, on a GPU and otherwise."""


@dataclass
class Tiles:
    nest: Nest
    target: Target
    warps: int = 0
    """Of the kernel, which may have other nests."""

    @property
    def is_block_per_row(self) -> bool:
        nest = self.nest
        if (
            not (self.target.is_gpu and nest.has_row_reductions)
            or nest.has_scans
            or nest.has_gathered_columns
        ):
            return False
        if nest.columns.is_fixed:
            return nest.columns.count > LONGEST_WARP_ROW
        return nest.columns.count > LONGEST_WARP_ROW or (nest.rows.is_fixed and nest.rows.count <= FEW_ROWS)

    @property
    def wanted_warps(self) -> int:
        nest, lanes = self.nest, self.target.lanes
        if self.is_block_per_row:
            length = nest.columns.count if nest.columns.is_fixed else MOST_THREADS * THREAD_ELEMENTS
            return min(max(power_of_two_above(length // THREAD_ELEMENTS) // lanes, 4), MOST_THREADS // lanes)
        return 1 if nest.has_row_reductions and nest.is_scattered else 4

    @property
    def threads(self) -> int:
        return self.warps * self.target.lanes

    @property
    def elements(self) -> int:
        """Of a tile. Loops within a thread, and long chains of calls, are better spread over more threads."""
        if not self.target.is_gpu:
            return CPU_ELEMENTS // power_of_two_above(self.nest.segments)
        if self.nest.has_serial_loops:
            return self.threads
        nodes, segments = self.nest.nodes, self.nest.segments
        calls = sum(1 + 8 * (node.function in COSTLY) for node in nodes if isinstance(node, Call))
        is_heavy = calls > MANY_CALLS or len(self.wide_loads) > MANY_LOADS
        own = THREAD_ELEMENTS // max(2 if is_heavy else 1, power_of_two_above(segments))
        is_only_read = self.nest.has_row_reductions and not any(self.nest.is_wide)  # no store is under way
        return self.threads * max(own * (1 + is_only_read), LEAST_RUN)

    @property
    def wide_loads(self) -> list[Load]:
        return [
            node for node, how in self.nest.accesses.items() if isinstance(node, Load) and how.has_columns
        ]

    @cached_property
    def vector(self) -> int:
        """The neighbours in a row that make the widest access to the narrowest array."""
        nest = self.nest
        wide = [*self.wide_loads, *compress(nest.results, nest.is_wide)]
        narrowest = min((max(node.dtype.bytes, 2) for node in wide), default=4)
        return gcd(self.target.vector_bytes // narrowest, nest.columns.count if nest.columns.is_fixed else 1)

    def run(self, shape: Shape) -> int | None:
        """The neighbours that a thread holds of every tile; None leaves that to layout inference."""
        if not self.target.is_gpu or self.nest.has_scans or self.nest.has_gathered_columns:
            return None
        return gcd(self.vector, power_of_two_above(shape[0] * shape[1] // self.threads))

    def columns(self) -> Rule:
        nest, is_gpu = self.nest, self.target.is_gpu
        length = nest.columns.count if nest.columns.is_fixed else DYNAMIC_COLUMNS[is_gpu]
        if is_gpu and not nest.has_row_reductions:  # a row of T * 2048 is known to be long
            length = max(length, nest.columns.count)
        if self.is_block_per_row:
            step = self.threads * self.vector
            is_held = nest.columns.is_fixed and length <= self.threads * HELD_PER_THREAD
            widest = round_up(length if is_held else self.threads * THREAD_ELEMENTS, step)
            return Rule(halving(widest, max(widest // 2, step)), "a block's threads share a row evenly")
        widest = min(power_of_two_above(length), self.elements, 1024)
        if nest.has_row_reductions:
            held = self.target.lanes * HELD_PER_THREAD // 2 if is_gpu else CPU_ELEMENTS
            whole = (
                round_up(length, 256) if length > 256 and not nest.has_scans else power_of_two_above(length)
            )
            widest = whole if whole <= held else widest
        return Rule(halving(widest, widest // 2), "a tile takes whole rows, or long runs of them")

    def rows(self, columns: int) -> Rule:
        if self.is_block_per_row:
            return Rule([1], "a long row takes a whole block")
        if self.nest.is_scattered:
            return Rule([1], "an access whose offsets differ along both axes takes one row at a time")
        least = self.warps if self.nest.has_row_reductions and self.target.is_gpu else 1
        most = max(least, power_of_two_above(self.elements // columns))
        if self.nest.rows.is_fixed:
            most = min(most, max(least, power_of_two_above(self.nest.rows.count)))
        return Rule(halving(most, max(least, most // 4)), "a block's threads hold its tile in registers")

    def blocks(self, shape: Shape) -> Size:
        across = 1 if self.nest.has_row_reductions else ceil_div(self.nest.columns.size, shape[1])
        return ceil_div(self.nest.rows.size, shape[0]) * across
