"""A dense GEMM on Hopper whose tiles get their height at run time, so that any row count fills its waves.

wgmma's M is 64, but its N any multiple of 8. So the weights are A and the tokens the columns of B, and each
height has a mainloop of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.epilogue import TransposedStore
from tilegate.passes.schedules.gemm.hopper import HopperGemm, TileQueue
from tilegate.passes.schedules.gemm.tiles import Tiles, WorkTile
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule
from tilegate.passes.work import Work

COLUMNS = {256: 128, 192: 192, 128: 128}
"""By a tile's most rows. Each of two or three warpgroups has 64 columns."""
STAGING_BYTES = 32 * 1024
PAUSE_SECONDS = 1.7e-6
"""No mainloop hides a tile's epilogue."""


class HopperTallGemm(HopperGemm):
    name = "hopper_tall"
    compile_cost = 2

    def why_not_this_shape(self) -> str | None:
        if not self.is_small_variant:
            return "it is for a variant of a dense GEMM"
        if self.op.transposed or self.op.interleaved or self.format_of("y"):
            return "it takes weights with K last and parts apart, and does not quantise"
        return self.why_not_these_rows()

    def _rows(self) -> Rule:
        return Rule(list(COLUMNS) if self.parts == 1 else [128], "a thread holds at most 128 sums")

    def _columns(self, rows: int = 0, **_: int) -> Rule:
        return Rule([COLUMNS[rows]], "the warpgroups' registers and a deep pipeline allow no more")

    def _staged(self, columns: int, rows: int = 0, **_: int) -> Rule:
        row_bytes = columns * self.types["y"].dtype.bytes * (2 if self.op.epilogue else 1)
        legal = [n for n in (128, 64, 32, 16) if rows % n == 0 and n * row_bytes <= STAGING_BYTES]
        return Rule(legal, f"so many tokens pass through {STAGING_BYTES} B in the epilogue")

    @property
    def consumer_warps(self) -> int:
        return self.columns // MMA_STEP

    @property
    def heights(self) -> range:
        """Lower ones would leave too few bytes in flight."""
        step = 8 if self.rows <= 128 else 16
        return range(round_up(self.rows * 5 // 8, step), self.rows + 1, step)

    def height(self, rows: Any, blocks: Any, maximum: Any = max) -> Any:
        """The least that needs no more waves than the greatest, at compile time or at run time."""
        across, step = self.column_tiles(self.columns), self.heights.step
        waves = ceil_div(ceil_div(rows, self.rows) * across, blocks)
        row_tiles = maximum(waves * blocks // across, 1)
        return maximum(ceil_div(rows, row_tiles * step) * step, self.heights.start)

    def at_height(self, height: int) -> Self:
        return self.tiled(self.tiling | {"rows": height})

    def work_at(self, rows: int) -> Work:
        work = HopperGemm.work_at(self.at_height(self.height(rows, self.cores)), rows)
        return work._replace(round_trips=self.round_trips, pause_seconds=PAUSE_SECONDS)

    def blocks(self) -> Size:
        return HopperGemm.blocks(self.at_height(self.heights.start))

    def tiles(self, buffers: Buffers) -> Tiles:
        height = self.height(buffers["y"].size(0), tl.block_count(), tl.maximum)
        return replace(super().tiles(buffers), height=tl.unsigned(height))

    def by_height(self, buffers: Buffers) -> Iterator[int]:
        """A branch for each."""
        own = tl.as_value(self.tiles(buffers).height)
        for height in self.heights:
            with tl.when(own == height):
                yield height

    def load(
        self,
        buffers: Buffers,
        work: WorkTile,
        x: Operand,
        operands: Pipeline,
        iteration: tl.Value,
        multicast: bool,
    ) -> None:
        for height in self.by_height(buffers):
            short = replace(work, height=height)
            super().load(buffers, short, self.tokens(buffers, short), operands, iteration, multicast)

    def factors(self, stage: Stage) -> tuple[tl.Matrix, tl.Matrix]:
        return stage["weights"], stage["tokens"][: self.rows, :].T

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        output, tiles = TransposedStore(self, buffers, self.staged), self.tiles(buffers)
        weight_rows, step = self.parts * self.columns, self.heights.step
        for _, iteration in round_robin(tiles.count(), cluster=self.cluster):
            sums = tl.Variable(tl.zeros((weight_rows, self.rows)))
            for height in self.by_height(buffers):
                live = self.at_height(height).accumulate(operands, iteration)
                runs = [live[:, top : top + step] for top in range(0, height, step)]
                # It is never stored. This is the filler with which ptxas keeps the MMAs asynchronous.
                filler = runs[-1] if self.op.epilogue else tl.zeros((weight_rows, step))
                runs += [filler] * ((self.rows - height) // step)
                sums.set(tl.concatenate(runs, tl.COLUMNS))
            work = queue.take(iteration)
            work = replace(work, stop=tl.minimum(work.stop, work.start + tiles.height))
            for top in range(0, self.rows, self.staged):
                with tl.when(work.start + top < work.stop):
                    output.store(
                        work, top, [sums[part, top : top + self.staged] for part in self.slices(self.columns)]
                    )
