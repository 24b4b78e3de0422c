"""The grouped GEMM for every target and shape: one block for each tile."""

from tilegate.dialect import language as tl
from tilegate.dialect.sizes import Size, round_up
from tilegate.passes.schedules.moe.common import GemmBuffers, GemmSchedule
from tilegate.passes.schedules.schedule import MMA_STEP, power_of_two_above


class PortableGemm(GemmSchedule):
    def tiling(self) -> dict[str, int]:
        x = self.types["x"]
        if not self.target.is_gpu:
            depth = min(256, round_up(max(x.extent(1), 1), MMA_STEP))
            return {"columns": min(256 // self.parts, round_up(self.width, MMA_STEP)), "depth": depth}
        return {
            "columns": max(MMA_STEP, min(self.op.row_tile // self.parts, power_of_two_above(self.width))),
            "depth": max(MMA_STEP, min(128 // x.dtype.bytes, power_of_two_above(x.extent(1)))),
            "warps": 256 // self.target.lanes,
        }

    def blocks(self) -> Size:
        return self.most_tiles

    def program(self, **arguments: tl.Buffer) -> None:
        buffers = GemmBuffers(**arguments)
        dtype = self.target.operand_dtype(buffers.x.dtype)
        for work in self.work(buffers):
            rows = self.token_rows(buffers, work)
            sums = [tl.Variable(tl.zeros((self.op.row_tile, self.columns))) for _ in range(self.parts)]
            for start in tl.loop(0, self.steps * self.depth, self.depth, carrying=sums):
                depth = tl.Span(start, self.depth)
                tokens = tl.staged("tokens", buffers.x[rows, depth], dtype)
                weights = [
                    tl.staged("weights", buffers.w[work.group, part, depth], dtype)
                    for part in self.weight_rows(work)
                ]
                for total, part_weights in zip(sums, weights, strict=True):
                    total.set(tl.mma(tokens, part_weights.T, total))
            buffers.y[work.rows, tl.Span(work.column, self.columns)].store(self.epilogue(buffers, work, sums))
