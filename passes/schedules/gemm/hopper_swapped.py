"""Few rows on Hopper: the TMA producer streams the weights, which are the A operand as in `swapped`."""

from functools import reduce
from operator import add

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue, epilogue_arguments
from tilegate.passes.schedules.gemm.hopper import SWIZZLE_BYTES, HopperGemm, TileQueue
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.schedules.work import Work

STAGE_BYTES = 40 * 1024


class HopperSwappedGemm(HopperGemm):
    name = "hopper_swapped"
    ranked = ("rows", "columns")
    ROWS = (FEW_ROWS, 32, 64)

    def why_not_this_shape(self) -> str | None:
        if self.op.transposed or self.format_of("y"):
            return "it takes weights with K last, and does not quantise"
        return None if self.wanted_rows in self.ROWS else f"tiles of {self.wanted_rows} rows are not few"

    @property
    def wanted_rows(self) -> int:
        is_open = self.is_small_variant and "rows" not in self.op.tiling
        return FEW_ROWS if is_open else super().wanted_rows

    def why_it_should_not_run(self) -> str | None:
        return None if self.is_small_variant else "only the cost model chooses it, for a dense GEMM"

    def rules(self) -> Rules:
        return {
            "rows": self._rows,
            "columns": one_of([64, 32, 16, 48, 128], "a tile is whole MMAs of 16 weights, or wgmmas of 64"),
            "depth": self._depth,
            "stages": lambda **_: Stages(),
        }

    def _rows(self) -> Rule:
        rule = self.row_rule()
        return rule._replace(values=sorted(rows for rows in rule.values if rows in self.ROWS))

    def _depth(self, rows: int, columns: int) -> Rule:
        step = SWIZZLE_BYTES // self.dtype.bytes
        room = STAGE_BYTES // ((rows + self.parts * columns) * SWIZZLE_BYTES)
        depths = [count * step for count in (8, 4, 2, 1) if count <= room or count == 1]
        depths.sort(key=lambda depth: ceil_div(self.full_depth, depth) * (depth + step // 4))
        because = f"a K tile is whole swizzled rows of {SWIZZLE_BYTES} B, and a stage at most {STAGE_BYTES} B"
        return Rule(depths, because)

    def work_at(self, rows: int) -> Work:
        return GemmSchedule.work_at(self, rows)._replace(round_trips=1, resident=1)

    @property
    def consumer_warps(self) -> int:
        return 4

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        for _, iteration in round_robin(self.tiles(buffers).count()):
            work = queue.take(iteration)
            arguments = epilogue_arguments(self, buffers, work)
            y = epilogue(self, buffers, work, self._sums(operands, iteration), arguments)
            for own, place in self.products(buffers, work):
                self.output(own, place).store(y)

    def _sums(self, operands: Pipeline, iteration: tl.Value) -> list[tl.Value]:
        """A narrow tile has few MMAs that do not wait for each other, so it sums parts of K apart."""
        step = self.depth // ceil_div(WGMMA_ROWS, self.columns)
        chains = [slice(first, first + step) for first in range(0, self.depth, step)]
        parts = self.slices(self.columns)
        sums = [[tl.Variable(tl.zeros((self.columns, self.rows))) for _ in chains] for _ in parts]
        for item in tl.loop(iteration * self.k_tiles, (iteration + 1) * self.k_tiles):
            with operands.consume(item) as stage:
                for part, accumulators in zip(parts, sums, strict=True):
                    for some, acc in zip(chains, accumulators, strict=True):
                        acc.set(tl.mma(stage["weights"][part, some], stage["tokens"][:, some].T, acc))
        return [reduce(add, (acc.get() for acc in accumulators)).T for accumulators in sums]
