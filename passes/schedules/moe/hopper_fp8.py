"""The grouped GEMM on Hopper where both factors are FP8, and stay so.

wgmma keeps few bits of an FP8 sum, so each step's product is scaled and added up in f32.
"""

from dataclasses import replace

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import f32
from tilegate.dialect.formats import BLOCK_ROWS, FORMATS
from tilegate.dialect.sizes import ceil_div
from tilegate.passes.schedules.moe.common import Buffers, Work
from tilegate.passes.schedules.moe.factors import Factor
from tilegate.passes.schedules.moe.hopper import Feed, HopperGemm
from tilegate.passes.schedules.moe.tiling import Rule


class HopperFp8Gemm(HopperGemm):
    name = "hopper_fp8"
    CLUSTERS = (1, 2)
    """Keeping two blocks in step costs more here than sharing their loads saves."""
    SCALE_BYTES = 528

    def why_not_these_formats(self) -> str | None:
        formats = [FORMATS.get(self.op.options.get(f"{name}_format", "")) for name in ("x", "w")]
        is_sparse = any(f"{name}_metadata" in self.types for name in ("x", "w"))
        if is_sparse or not all(format and format.scale == "f32" for format in formats):
            return "x and w are not both dense FP8 with f32 scales"
        if (scales := self.types.get("w_scales")) is None:
            return None
        is_square = scales.extent(1) == ceil_div(self.types["w"].extent(1), BLOCK_ROWS)
        is_aligned = self.parts == 1 or self.op.interleaved or self.width % BLOCK_ROWS == 0
        return None if is_square and is_aligned else f"{BLOCK_ROWS} rows of a product would not share a scale"

    def column_rule(self, choices: tuple[int, ...] = (2 * BLOCK_ROWS, BLOCK_ROWS)) -> Rule:
        return super().column_rule(choices)

    def feed(self, buffers: Buffers) -> Feed:
        shapes = {"token scales": (self.op.row_tile, 1), "weight scales": (len(self.slices(BLOCK_ROWS)), 1)}
        scales = tuple(tl.Ring(label, self.stages, shape, f32) for label, shape in shapes.items())
        return replace(super().feed(buffers), scales=scales)

    def load(self, buffers: Buffers, work: Work, feed: Feed, x: Factor, is_shared: bool) -> None:
        """A step's scales go with it. They are read a step ahead, so that no copy waits for them."""
        first = self.weight_rows(work)[0]
        distance = self.width // BLOCK_ROWS if self.parts == 2 and not self.op.interleaved else 1
        blocks = tl.iota(len(self.slices(BLOCK_ROWS)), tl.ROWS) * distance + first.start // BLOCK_ROWS

        def read_scales(step: tl.Operand) -> list[tl.Value]:
            x_scales, w_scales = x.block_scales(step, self.depth), buffers.get("w_scales")
            return [
                tl.full((work.height, 1), 1.0) if x_scales is None else x_scales,
                w_scales[work.group, blocks, step].load() if w_scales else tl.full(blocks.shape, 1.0),
            ]

        ahead = list(map(tl.Variable, read_scales(0)))
        for step in tl.loop(0, self.steps, carrying=ahead):
            item = work.turn * self.steps + step
            with feed.loaded.filling(item):
                self.copy_factors(buffers, work, feed, x, step, is_shared)
                for ring, scales in zip(feed.scales, ahead, strict=True):
                    ring[item].store(scales)
            for scales, following in zip(ahead, read_scales(step + 1), strict=True):
                scales.set(following)

    def multiply(self, work: Work, feed: Feed) -> list[tl.Value]:
        x_scales, w_scales = feed.scales
        parts = self.slices(BLOCK_ROWS)
        sums = [tl.Variable(tl.zeros((work.height, BLOCK_ROWS))) for _ in parts]
        for item in tl.loop(work.turn * self.steps, (work.turn + 1) * self.steps, carrying=sums):
            for number, (total, part) in enumerate(zip(sums, parts, strict=True)):
                # Waiting and finishing keep the products apart: registers have room for only one.
                feed.loaded.wait(item)
                scales = x_scales[item].load() * w_scales[item][number : number + 1, :].load()
                product = tl.mma(feed.tokens[item], feed.weights[item][part, :].T)
                if part == parts[-1]:
                    feed.loaded.release(item)
                total.set(*tl.finish(total + product * scales))
        return list(sums) if len(sums) == self.parts else [tl.concatenate(sums, tl.COLUMNS)]
