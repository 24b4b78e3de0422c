"""Few rows to an expert on Hopper, where both operands are FP8: the weights are A, as in `swapped`.

Promoting the sums of a tile's padding would leave an SM hardly faster than its share of device memory. A last
wave of a few tiles would then take as long as a full one.
"""

from typing import Any

from tilegate.dialect.formats import BLOCK_ROWS
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.hopper_fp8 import HopperFp8Gemm
from tilegate.passes.schedules.gemm.tile_queue import TileQueue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, one_of


class HopperSwappedFp8Gemm(HopperFp8Gemm):
    name = "hopper_swapped_fp8"
    HEIGHTS = (FEW_ROWS, WGMMA_ROWS)

    def why_it_should_not_run(self) -> str | None:
        return None if self.streams_experts else "it is for a variant of few rows to an expert"

    def rules(self) -> Rules:
        rules = {key: rule for key, rule in super().rules().items() if key not in ("staged", "cluster")}
        return rules | {"rows": one_of([WGMMA_ROWS], "the tokens are the narrow side of an MMA")}

    def _columns(self, **_: int) -> Rule:
        """Narrow tiles fill the last wave, unless each would be a single stage."""
        legal = [BLOCK_ROWS, 2 * BLOCK_ROWS] if self.parts == 1 else [BLOCK_ROWS]
        because = f"two warpgroups hold the sums of {BLOCK_ROWS} rows of weights, or of twice as many"
        return Rule(legal if self.full_depth > BLOCK_ROWS else legal[::-1], because)

    @property
    def consumer_warps(self) -> int:
        return BLOCK_ROWS // MMA_STEP

    def load(self, buffers: Buffers, work: WorkTile, x: Operand, *rest: Any) -> None:
        for short in work.shortened(self.HEIGHTS):
            super().load(buffers, short, self.tokens(buffers, short), *rest)

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        staging = tl.smem("output", (self.rows, self.stored_columns(self.columns)), buffers["y"].dtype)
        for _, iteration in round_robin(self.tiles(buffers).count()):
            for work in queue.take(iteration).shortened(self.HEIGHTS):
                parts, output = self.swapped_sums(operands, iteration, work.height), staging[: work.height, :]
                output.store(epilogue(self, buffers, work, [part.T for part in parts]))
                self.output(buffers, work).store(output.load())
