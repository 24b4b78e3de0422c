"""Few rows on Hopper: a producer streams the weights, and they are the A operand of `swapped`."""

from functools import reduce
from operator import add

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.epilogue import epilogue, epilogue_arguments
from tilegate.passes.schedules.gemm.hopper import SWIZZLE_BYTES, HopperGemm
from tilegate.passes.schedules.gemm.tile_queue import TileQueue
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.work import Work

STAGE_BYTES = 40 * 1024
PIPELINE_BYTES = 128 * 1024
"""More would gain nothing, and leave the next GEMVs too little L1: overlapping launches keep its size."""
MMA_LATENCY = 64 * 47
"""Waiting for an MMA takes as long as multiplying so many more weights times tokens."""


class HopperSwappedGemm(HopperGemm):
    name = "hopper_swapped"
    ranked = ("rows", "columns")
    per_sm = 1

    def why_not_this_shape(self) -> str | None:
        if self.op.transposed or self.format_of("y"):
            return "it takes weights with K last, and does not quantise"
        row_bytes = self.full_depth * self.dtype.bytes
        return f"rows of {row_bytes} bytes are no multiple of 16" if row_bytes % 16 else None

    def why_it_should_not_run(self) -> str | None:
        return None if self.op.most_rows else "it is for a variant of few rows"

    @property
    def stays_inside(self) -> bool:
        """cp.async fills with zeros for free."""
        return False

    def rules(self) -> Rules:
        return {
            "rows": self._rows,
            "columns": one_of(
                [64, 32, 16], "a tile is one wgmma, or few enough weights to give each SM some"
            ),
            "depth": self._depth,
            "stages": self._stages,
        }

    def _rows(self) -> Rule:
        narrow = [rows for rows in (FEW_ROWS, 2 * FEW_ROWS) if rows in self.row_rule().values]
        return Rule(narrow, "the tokens are the narrow side of an MMA")

    def _column_bytes(self, rows: int, columns: int) -> int:
        """An expert's tile is mostly padding, which must not leave fewer weights in flight."""
        return ((rows if self.is_dense else FEW_ROWS) + self.parts * columns) * self.dtype.bytes

    def _depth(self, rows: int, columns: int) -> Rule:
        step = SWIZZLE_BYTES // self.dtype.bytes
        depths = [
            n * step for n in (8, 4, 2, 1) if n * step * self._column_bytes(rows, columns) <= STAGE_BYTES
        ]
        depths.sort(key=lambda depth: ceil_div(self.full_depth, depth) * (depth + step // 4))
        because = f"a K tile is whole swizzled rows of {SWIZZLE_BYTES} B, and a stage at most {STAGE_BYTES} B"
        return Rule(depths, because)

    def _stages(self, rows: int, columns: int, depth: int) -> Stages:
        return Stages(enough=self._enough_stages(rows, columns, depth))

    def _enough_stages(self, rows: int, columns: int, depth: int) -> int:
        return PIPELINE_BYTES // (depth * self._column_bytes(rows, columns))

    @property
    def round_trips(self) -> float:
        return self.k_tiles / self._enough_stages(self.rows, self.columns, self.depth) * self.is_dense

    def work_at(self, rows: int) -> Work:
        flops = 2 * self.parts * (self.rows * self.columns + MMA_LATENCY) * self.k_tiles * self.depth
        return self.pipelined_work(rows)._replace(flops=flops, round_trips=self.round_trips)

    @property
    def is_brief(self) -> bool:
        return self.is_dense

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
