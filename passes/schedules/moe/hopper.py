"""The grouped GEMM on Hopper: persistent blocks, one role loading and one multiplying."""

from tilegate.dialect import language as tl
from tilegate.dialect import sizes
from tilegate.dialect.sizes import Size, ceil_div
from tilegate.passes.schedules.moe.common import GemmBuffers, GemmSchedule
from tilegate.passes.schedules.schedule import why_not_hopper

PANEL = 64
"""Columns of 16-bit elements in the widest swizzle."""
BARRIER_ALLOWANCE = 1024


class HopperGemm(GemmSchedule):
    name = "hopper"
    stages: int

    def why_it_cannot_run(self) -> str | None:
        x = self.types["x"]
        if reason := why_not_hopper(self.target, x.dtype.bits):
            return reason
        if x.extent(1) % 8 or self.width % 8 or not x.extent(1):
            return f"rows of {x.extent(1)} and {self.width} elements are not both multiples of 16 bytes"
        return None

    def tiling(self) -> dict[str, int]:
        # Wide tiles load less per product, unless they would mostly multiply padding.
        choices = [columns for columns in (256, 192, 128, 64) if columns * self.parts <= 256]
        columns = min(choices, key=lambda c: ceil_div(self.width, c) * (c * self.parts + PANEL))
        element_bytes, rows = self.types["x"].dtype.bytes, self.op.row_tile
        room = self.target.shared_bytes - BARRIER_ALLOWANCE - rows * self.staged(columns) * element_bytes
        stages = room // ((rows + columns * self.parts) * PANEL * element_bytes)
        return {"columns": columns, "depth": PANEL, "stages": stages}

    @staticmethod
    def staged(columns: int) -> int:
        """Columns that leave at a time. Staging a whole wide tile would cost a stage of loads."""
        return PANEL if columns % (2 * PANEL) else 2 * PANEL

    def blocks(self) -> Size:
        return sizes.minimum(self.most_tiles, sizes.CORES)

    def program(self, **arguments: tl.Buffer) -> None:
        buffers = GemmBuffers(**arguments)
        dtype, rows, columns = buffers.x.dtype, self.op.row_tile, self.columns
        tokens = tl.Ring("tokens", self.stages, (rows, self.depth), dtype)
        weights = tl.Ring("weights", self.stages, (self.parts * columns, self.depth), dtype)
        loaded = tl.Channel("loaded", self.stages)
        parts = [slice(part * columns, (part + 1) * columns) for part in range(self.parts)]

        with tl.role("load", warps=4):
            for work in self.work(buffers):
                token_rows = self.token_rows(buffers, work)
                for step in tl.loop(0, self.steps):
                    item, depth = work.turn * self.steps + step, tl.Span(step * self.depth, self.depth)
                    with loaded.filling(item):
                        for part, weight_rows in zip(parts, self.weight_rows(work), strict=True):
                            loaded.copy(
                                item, buffers.w[work.group, weight_rows, depth], weights[item][part, :]
                            )
                        loaded.copy(item, buffers.x[token_rows, depth], tokens[item])

        with tl.role("multiply", warps=8):
            staging = tl.shared("output", (rows, self.staged(columns)), dtype)

            def multiply(item: tl.Value, total: tl.Value | None) -> tl.Value:
                loaded.wait(item)
                return tl.mma(tokens[item], weights[item].T, total, is_async=True)

            for work in self.work(buffers):
                first = work.turn * self.steps
                total = tl.Variable(multiply(first, None))
                for item in tl.loop(first + 1, first + self.steps, carrying=[total]):
                    total.set(multiply(item, total))
                    tl.finish(pending=1)
                    loaded.release(item - 1)
                (sums,) = tl.finish(total)
                loaded.release(first + self.steps - 1)

                y = self.epilogue(buffers, work, [sums[:, part] for part in parts]).to(dtype)
                width = self.staged(columns)
                for start in range(0, columns, width):
                    staging.store(y[:, start : start + width])
                    tl.copy(staging, buffers.y[work.rows, tl.Span(work.column + start, width)])
