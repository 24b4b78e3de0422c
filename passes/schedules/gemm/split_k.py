"""Split-K, for a GEMM with too few tiles to fill the GPU. Partial sums are added in a fixed order."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.hopper import HopperGemm
from tilegate.passes.schedules.gemm.portable import PortableGemm
from tilegate.passes.schedules.gemm.swapped import SwappedGemm
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rule, Rules
from tilegate.passes.work import Work

REDUCE_BLOCKS_PER_SM = 4


class HopperSplitK(HopperGemm):
    """Persistent blocks, whose work tiles are the splits of the GEMM's. The last may run past K's end."""

    def why_it_should_not_run(self) -> str | None:
        return (
            None
            if self.is_small_variant
            else "a call that pins its splits pins the swapped schedule's tiling"
        )

    def rules(self) -> Rules:
        return {
            key: rule for key, rule in super().rules().items() if key not in ("staged", "cluster", "band")
        }

    def blocks(self) -> Size:
        return persistent_blocks(self.most_tiles * self.splits)

    def program(self, **buffers: tl.Buffer) -> None:
        operands, tiles = Pipeline("operands", self.stages, self.stage_buffers()), self.tiles(buffers)
        with tl.role("producer", warps=4):
            for number, iteration in round_robin(tiles.count() * self.splits):
                work, first = tiles[number // self.splits], number % self.splits * self.k_tiles
                x = self.tokens(buffers, work)
                for k_tile in tl.loop(0, self.k_tiles):
                    with operands.produce(iteration * self.k_tiles + k_tile) as stage:
                        self.fill(stage, buffers, work, x, first + k_tile, multicast=False)
            tl.launch_dependents()
        with tl.role("consumer", warps=self.rows // MMA_STEP):
            for number, iteration in round_robin(tiles.count() * self.splits):
                acc = self.accumulate(operands, iteration * self.k_tiles, (iteration + 1) * self.k_tiles)
                work = tiles[number // self.splits]
                buffers["y"][work.rows, number % self.splits, tl.Span(work.column, self.columns)].store(acc)


class SwappedSplitK(SwappedGemm):
    """One block for each tile and each split of its K tiles."""

    def why_it_should_not_run(self) -> str | None:
        return None

    def blocks(self) -> Size:
        return self.most_tiles * self.splits

    def program(self, **buffers: tl.Buffer) -> None:
        tiles, splits = self.tiles(buffers), self.splits
        number, split = tl.block_id() // splits, tl.block_id() % splits
        with tl.when(number < tiles.count()):
            work = tiles[number]
            k_tiles = ceil_div(self.full_depth, self.depth)
            first, stop = split * k_tiles // splits, (split + 1) * k_tiles // splits
            for own, place in self.products(buffers, work):
                (acc,) = self.live_sums(own, place, first, stop)
                own["y"][place.rows, split, place.columns].store(acc)


class PortableReduce(PortableGemm):
    def rules(self) -> Rules:
        return {key: rule for key, rule in super().rules().items() if key != "depth"}

    def _columns(self, rows: int) -> Rule:
        rule = super()._columns(rows)
        return rule._replace(values=[64]) if self.is_small_variant else rule

    def work_at(self, rows: int) -> Work:
        elements = min(rows, self.rows) * self.columns
        element_bytes = self.parts * self.types["partials"].extent(1) * f32.bytes
        return Work(
            sizes=f"{rows} rows",
            tiles=ceil_div(rows, self.rows) * ceil_div(self.width, self.columns),
            memory_bytes=2 * rows * self.width * element_bytes,  # written, and then read
            loaded_bytes=elements * element_bytes,
            stored_bytes=elements * self.types["y"].dtype.bytes,
            round_trips=0,
            resident=REDUCE_BLOCKS_PER_SM,
        )

    def mainloop(self, buffers: Buffers, work: WorkTile) -> Sequence[tl.Value]:
        splits = range(buffers["partials"].extent(1))
        return [
            reduce(add, (own["partials"][work.rows, split, columns].load() for split in splits))
            for own, columns in zip(self.part_buffers(buffers), self.weight_rows(work), strict=True)
        ]
