"""The grouped GEMM on Blackwell. One tile accumulates in tmem while the epilogue finishes the last."""

from dataclasses import replace

from tilegate.dialect import tile
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.pipeline import Pipeline
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.tile_scheduler import persistent_blocks
from tilegate.passes.schedules.tiling import Rules, Stages, one_of
from tilegate.passes.work import Work

ROWS = tile.TmemAlloc.ROWS
SWIZZLE_BYTES = 128
ACCUMULATOR_STAGES = 2
SUBTILE_COLUMNS = 64
"""Output columns that pass through the epilogue's registers at a time."""


class BlackwellGemm(GemmSchedule):
    name = "blackwell"
    may_not_fit = True
    stages: int

    def why_it_cannot_run(self) -> str | None:
        x, w, y = (self.types[name] for name in "xwy")
        if not self.target.tmem_columns:
            return f"{self.target.name} has no tensor memory"
        if self.wanted_rows != ROWS or self.dtype.bits != 16:
            return f"it takes tiles of {ROWS} rows, and no f32"
        if self.op.transposed or not self.has_fixed_weights:
            return "it takes only K-major weights of a fixed shape"
        formats = {self.op.options.get(f"{name}_format") for name in "xw"}
        is_native = formats <= {"fp8", "fp8_row"} or formats in ({None}, {"mxfp8"}, {"mxfp4"}, {"nvfp4"})
        if not is_native or x.dtype != w.dtype or "w_metadata" in self.types:
            return "the tensor cores do not take this pair of formats"
        if SUBTILE_COLUMNS % self.output_block:
            return f"{self.output_block} columns share a scale, and an epilogue subtile has {SUBTILE_COLUMNS}"
        if any(array.extent(1) * array.dtype.bytes % 16 for array in (x, y)):
            return "the rows of x and y are not both multiples of 16 bytes"
        return None

    def rules(self) -> Rules:
        format = self.format_of("w")
        depth = SWIZZLE_BYTES // self.types["w"].dtype.bytes * (format.per_byte if format else 1)
        widths = [256, 128] if self.width * self.parts > 128 else [128, 256]
        return {
            "rows": one_of([ROWS], f"tensor memory has {ROWS} rows"),
            "columns": one_of([width // self.parts for width in widths], "an MMA takes 128 or 256 weights"),
            "depth": one_of([depth], f"a K tile is one swizzled row of {SWIZZLE_BYTES} B"),
            "stages": lambda **_: Stages(),
        }

    def work_at(self, rows: int) -> Work:
        return super().work_at(rows)._replace(round_trips=1, resident=1)

    def blocks(self) -> Size:
        return persistent_blocks(self.most_tiles)

    def program(self, **buffers: tl.Buffer) -> None:
        heights, dtype, format = (
            {"x": ROWS, "w": self.parts * self.columns},
            buffers["w"].dtype,
            self.format_of("w"),
        )
        stage = {name: ((rows, SWIZZLE_BYTES // dtype.bytes), dtype) for name, rows in heights.items()}
        if blocks := self.depth // format.block if format and format.block else 0:
            stage |= {
                f"{n}_scales": ((rows, blocks), buffers[f"{n}_scales"].dtype) for n, rows in heights.items()
            }
        operands = Pipeline("operands", self.stages, stage)
        acc = tl.TmemAccumulator("accumulators", ACCUMULATOR_STAGES, (ROWS, heights["w"]))
        accumulated = Pipeline("accumulators", ACCUMULATOR_STAGES)
        with tl.role("epilogue", warps=4):
            for work, iteration in self.own_tiles(buffers):
                self._store(buffers, work, iteration, acc, accumulated)
        with tl.role("producer", warps=4 if blocks else 1):
            for work, iteration in self.own_tiles(buffers):
                for own, place in self.products(buffers, work):
                    self._load(own, place, iteration, operands)
        with tl.role("mma", warps=1):
            for _, iteration in self.own_tiles(buffers):
                with accumulated.produce(iteration):
                    self._mainloop(iteration, operands, acc)

    def _load(self, buffers: Buffers, work: WorkTile, iteration: tl.Value, operands: Pipeline) -> None:
        parts = [(self.tokens(buffers, work), "x", slice(None))]
        for number, weights in enumerate(self.weights(buffers, work)):
            parts.append((weights, "w", slice(number * self.columns, (number + 1) * self.columns)))
        for k_tile in tl.loop(0, self.k_tiles):
            with operands.produce(iteration * self.k_tiles + k_tile) as stage:
                for operand, name, rows in parts:
                    stage.copy(operand.window(k_tile, self.depth), stage[name][rows, :])
                    if (scales := operand.block_scales(k_tile, self.depth)) is not None:
                        stage[f"{name}_scales"][rows, :].store(scales)

    def _mainloop(self, iteration: tl.Value, operands: Pipeline, acc: tl.TmemAccumulator) -> None:
        for k_tile in tl.loop(0, self.k_tiles):
            with operands.consume(iteration * self.k_tiles + k_tile) as stage:
                scales = filter(None, map(stage.get, ("x_scales", "w_scales")))
                acc.accumulate(iteration, stage["x"], stage["w"].T, *scales, is_first=k_tile == 0)

    def _store(
        self,
        buffers: Buffers,
        work: WorkTile,
        iteration: tl.Value,
        acc: tl.TmemAccumulator,
        accumulated: Pipeline,
    ) -> None:
        size = SUBTILE_COLUMNS
        accumulated.wait(iteration)
        for first in range(0, self.columns, size):
            starts = [2 * first, 2 * first + size] if self.op.interleaved else [first, first + self.columns]
            parts = [acc.load(iteration, start, size) for start in starts[: self.parts]]
            if first + size == self.columns:
                accumulated.release(iteration)
            subtile = replace(work, column=work.column + first, width=size)
            y = epilogue(self, buffers, subtile, parts)
            staging = tl.smem("output", y.shape, buffers["y"].dtype)
            staging.store(y)
            for own, place in self.products(buffers, subtile):
                tl.copy(staging, self.output(own, place))
