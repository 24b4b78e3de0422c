"""A dense GEMM on Hopper whose tiles get their height at run time, so that any row count fills its waves.

wgmma's M is 64, but its N any multiple of 8. So the weights are A and the tokens the columns of B. Low tiles
are over sooner and need more stages to hide a load, which they get from the same shared memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.epilogue import TransposedStore
from tilegate.passes.schedules.gemm.hopper import SWIZZLE_BYTES, HopperGemm
from tilegate.passes.schedules.gemm.prefetching import prefetch_dense
from tilegate.passes.schedules.gemm.tiles import Tiles, TileVariable, WorkTile
from tilegate.passes.schedules.pipeline import PackedPipeline, Pipeline, Stage
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.work import Work

SHAPES = {(128, 1): 256, (64, 1): 256, (192, 1): 192, (256, 1): 128, (128, 2): 128, (64, 2): 128}
"""The most rows of a tile, by its columns and parts. A thread holds at most 128 sums."""
HEIGHT_STEP, LEAST_HEIGHT = 8, 24
STAGING_BYTES = 32 * 1024
PAUSE_SECONDS, COLUMN_SECONDS = 0.2e-6, 6e-9
"""What no mainloop hides between two tiles, and for each column of the last one's epilogue."""
MANY_WAVES, SLOWER_CLOCK = 4, 1.03
"""A long launch is limited by power, of which the multicast of `HopperGemm` saves some."""


class HopperTallGemm(HopperGemm):
    name = "hopper_tall"
    ranked: ClassVar[tuple[str, ...]] = ("columns",)

    def why_not_this_shape(self) -> str | None:
        if not self.is_small_variant:
            return "it is for a variant of a dense GEMM"
        if self.op.transposed or self.op.interleaved or self.format_of("y"):
            return "it takes weights with K last and parts apart, and does not quantise"
        if "route_map" in self.types or self.types["x"].dtype != self.dtype:
            return "only TMA can load a height that varies, and it neither gathers nor converts"
        return self.why_not_these_rows()

    def rules(self) -> Rules:
        depth = SWIZZLE_BYTES // self.dtype.bytes
        return {
            "columns": one_of(
                [columns for columns, parts in SHAPES if parts == self.parts],
                "each of up to three warpgroups has 64 columns, or each of two has 128",
            ),
            "rows": lambda columns: Rule([SHAPES[columns, self.parts]], "a thread holds at most 128 sums"),
            "depth": one_of([depth], f"a K tile is one swizzled row of {SWIZZLE_BYTES} B"),
            "staged": self._staged,
            "band": one_of([16], "the operands of a band must stay in L2"),
            "stages": lambda **_: Stages(),
        }

    def _staged(self, columns: int, rows: int = 0, **_: int) -> Rule:
        most = min(columns, STAGING_BYTES // (columns * self.types["y"].dtype.bytes))
        legal = [tokens for tokens in (128, 64, 32, 16) if rows % tokens == 0 and tokens <= most]
        return Rule(legal, f"so many tokens pass through at most {STAGING_BYTES} B in the epilogue")

    @property
    def consumer_warps(self) -> int:
        return 8 if self.columns == 256 else self.columns // MMA_STEP

    @property
    def heights(self) -> range:
        return range(LEAST_HEIGHT, self.rows + 1, HEIGHT_STEP)

    def height(self, rows: Any, blocks: Any, maximum: Any = max) -> Any:
        """The least that needs no more waves than the greatest, at compile time or at run time."""
        across = self.column_tiles(self.columns)
        waves = ceil_div(ceil_div(rows, self.rows) * across, blocks)
        row_tiles = maximum(waves * blocks // across, 1)
        return maximum(ceil_div(rows, row_tiles * HEIGHT_STEP) * HEIGHT_STEP, LEAST_HEIGHT)

    def at_height(self, height: int) -> Self:
        return self.tiled(self.tiling | {"rows": height})

    def rows_read(self, weight_rows: int) -> int:
        """For each 64 tokens. The tokens are read again for each 64 rows of weights."""
        return weight_rows * (self.rows + WGMMA_ROWS) // self.rows

    def load_cost(self, waves: int) -> float:
        """The narrowest tiles depend most on L2 merging their loads."""
        is_narrowest = self.parts * self.columns == WGMMA_ROWS
        return super().load_cost(waves) * ((2 if waves > 1 else 1.08) if is_narrowest else 1)

    @property
    def pads_tokens(self) -> bool:
        return False

    def work_at(self, rows: int) -> Work:
        work = HopperGemm.work_at(self.at_height(self.height(rows, self.cores)), rows)
        waves = ceil_div(work.tiles, self.cores)
        pauses = (waves - 1) * PAUSE_SECONDS + self.columns * COLUMN_SECONDS
        return work._replace(
            flops=int(work.flops * (SLOWER_CLOCK if waves > MANY_WAVES else 1)),
            pause_seconds=work.pause_seconds + pauses / waves,
        )

    def blocks(self) -> Size:
        return HopperGemm.blocks(self.at_height(LEAST_HEIGHT))

    def tile_height(self, rows: tl.Value) -> tl.Value:
        return tl.unsigned(self.height(rows, tl.block_count(), tl.maximum))

    def program(self, **buffers: tl.Buffer) -> None:
        tiles, stage = self.tiles(buffers), dict(reversed(self.stage_buffers().items()))
        operands = PackedPipeline("operands", self.stages, stage, tl.as_value(tiles.height), self.heights)
        prefetch_dense(self, buffers)
        # As a role of four warps, its loop would branch around each thing that only the first does.
        with tl.role("producer", warps=1, warpgroups=4) as warp, tl.when(warp == 0):
            for number, iteration in round_robin(tiles.count()):
                work = tiles[number]
                self.load(buffers, work, self.tokens(buffers, work), operands, iteration, multicast=False)
        with tl.role("consumer", warps=self.consumer_warps):
            self._consume(buffers, operands, tiles)
            tl.launch_dependents()

    @property
    def edge_rows(self) -> int:
        return super().edge_rows if any(width % WGMMA_ROWS for width in self.widths) else 0

    def fill(
        self, stage: Stage, buffers: Buffers, work: WorkTile, x: Operand, k_tile: tl.Value, multicast: bool
    ) -> None:
        """Columns past the end are never stored, so any weights do for them, and come sooner than zeros."""
        width = buffers["y"].extent(1)
        run = self.columns if self.edge_rows or width % self.columns == 0 else WGMMA_ROWS
        for left in range(0, self.columns, run):
            column = tl.minimum(work.column + left, width - run) if run < self.columns else work.column
            weights = self.weights(buffers, replace(work, column=column, width=run))
            for w, part in zip(weights, self.slices(self.columns), strict=True):
                top = part.start + left
                stage.copy(w.window(k_tile, self.depth), stage["weights"][top : top + run, :])
        stage.copy(x.window(k_tile, self.depth), "tokens")

    def factors(self, stage: Stage) -> tuple[tl.Matrix, tl.Matrix]:
        return stage["weights"], stage["tokens"].T

    def _consume(self, buffers: Buffers, operands: Pipeline, tiles: Tiles) -> None:
        output = _DeferredStore(self, buffers)
        for number, iteration in round_robin(tiles.count()):
            work = tiles[number]
            work = replace(work, stop=tl.minimum(work.stop, work.start + tiles.height))
            self.prefetch_arguments(buffers, work)
            sums = self._sums(operands, iteration, output)
            output.hold([sums[part, :] for part in self.slices(self.columns)], work)
        for subtile in range(output.subtiles):
            output.store(subtile)

    def _sums(self, operands: Pipeline, iteration: tl.Value, leaving: "_DeferredStore") -> tl.Value:
        """In runs of K tiles, between which the rest of the tile before leaves."""
        first, most = iteration * self.k_tiles, 1 + leaving.subtiles
        runs = tl.where(iteration > 0, most, 1)
        acc = tl.Variable(tl.zeros((self.parts * self.columns, self.rows)))
        for run in tl.loop(0, runs):
            for subtile in range(leaving.subtiles):
                with tl.when(run == 1 + subtile):
                    leaving.store(subtile)
            stop = tl.where(run + 1 < runs, (run + 1) * self.k_tiles // most, self.k_tiles)
            acc.set(self.accumulate(operands, first + run * self.k_tiles // most, first + stop, acc.get()))
        return acc.get()


class _DeferredStore:
    """A tile's first tokens leave at once. Its other `subtiles` wait in registers, for TMA to read those."""

    def __init__(self, gemm: HopperTallGemm, buffers: Buffers) -> None:
        self.output = TransposedStore(gemm, buffers, gemm.staged, in_place=True)
        self.shape = gemm.staged, gemm.columns
        self.subtiles = gemm.rows // gemm.staged - 1
        self.held = [tl.Variable(tl.zeros(self.shape).to(buffers["y"].dtype)) for _ in range(self.subtiles)]
        self.place = TileVariable()

    def hold(self, parts: Sequence[tl.Value], work: WorkTile) -> None:
        self.place.set(work)

        def finished(number: int) -> tl.Value:
            tokens = slice(number * self.shape[0], (number + 1) * self.shape[0])
            return self.output.finished(self._place(number), [part[:, tokens] for part in parts])

        for number, held in enumerate(self.held, 1):
            held.set(tl.zeros(self.shape).to(held.get().dtype))
            with tl.when(self._place(number).start < work.stop):
                held.set(finished(number))
        self.output.write(self._place(0), finished(0))

    def store(self, subtile: int) -> None:
        place = self._place(1 + subtile)
        with tl.when(place.start < place.stop):
            self.output.write(place, self.held[subtile].get())

    def _place(self, number: int) -> WorkTile:
        return self.place.subtile(self.shape, down=number)
