"""The mixed-input GEMM on Hopper: 16-bit tokens, and quantised weights that are decoded behind wgmma.

Only wgmma's A operand may lie in registers, so the weights are that, and the tokens the columns of B.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from tilegate.dialect.formats import Format
from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.gemm import count_products
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.hopper import MOST_ACCUMULATOR_COLUMNS, HopperGemm, TileQueue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization import formats
from tilegate.passes.schedules.quantization.operands import Operand, fill_blocks, loaded
from tilegate.passes.schedules.regions import argument_windows
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.schedules.work import Work

STORED_BYTES = 64
"""Of a row of weights in a stage."""
STEP = 32
"""The columns of weights that are decoded while those before them are multiplied."""
EPILOGUE_ROWS = 64
"""Tokens at a time, for whose arguments the accumulators leave registers."""
PAIRS = "w_pairs"
"""Interleaved weights with an axis for the two parts, so that TMA can load one of them."""


class HopperMixedGemm(HopperGemm):
    name = "hopper_mixed"
    ranked = ("rows", "columns")
    is_swapped = True

    @cached_property
    def format(self) -> Format:
        format = self.format_of("w")
        assert format
        return format

    def why_not_these_formats(self) -> str | None:
        if self.quantised != ["w"] or "w_metadata" in self.types or self.format_of("y"):
            return "it takes dense quantised weights, and 16-bit tokens and results"
        if len(set(self.scale_blocks)) > 1 or 0 < len(self.scale_blocks) < count_products(self.types):
            return "its matrices have groups of different sizes"
        if self.op.interleaved and not self.gathers_parts:
            return "with a bias for each row, the parts would have to stay interleaved"
        row_bytes = self.types["w"].extent(2)
        return f"rows of {row_bytes} bytes of weights are no multiple of 16" if row_bytes % 16 else None

    def rules(self) -> Rules:
        depth = STORED_BYTES * self.format.per_byte
        return {
            "rows": self._rows,
            "columns": self._columns,
            "depth": one_of([depth, 2 * depth], f"a stage has {STORED_BYTES} B of each row, or twice that"),
            "band": one_of([16, 8], "the operands of a band must stay in L2"),
            "stages": lambda **_: Stages(),
        }

    def _columns(self, **_: int) -> Rule:
        legal = [size for size in (256, 128, 64) if size * self.parts <= MOST_ACCUMULATOR_COLUMNS]
        legal.sort(key=lambda size: self.column_tiles(size) * self.rows_read(size * self.parts))
        return Rule(legal, f"one or two warpgroups each take {WGMMA_ROWS} rows of weights, once or twice")

    @property
    def consumer_warps(self) -> int:
        return min(self.columns, 2 * WGMMA_ROWS) // MMA_STEP

    def work_at(self, rows: int) -> Work:
        """A lone warpgroup has no other whose MMAs would fill its pauses."""
        work = GemmSchedule.work_at(self, rows)
        flops = work.flops * 3 // 2 if self.columns == WGMMA_ROWS else work.flops
        return work._replace(flops=flops, round_trips=1, resident=1, has_tensor_maps=True)

    def reads(self) -> Mapping[str, tuple[str, ArrayType]]:
        w = self.types["w"]
        pairs = replace(w, shape=(w.shape[0], self.width, 2, w.shape[2]))
        return {**super().reads(), **({PAIRS: ("w", pairs)} if self.gathers_parts else {})}

    def stage_buffers(self) -> dict[str, tuple[Shape, DType]]:
        height, count = self.parts * self.columns, max([1, *(self.depth // b for b in self.scale_blocks)])
        buffers = {
            "tokens": ((self.rows, self.depth), self.dtype),
            "weights": ((height, self.depth // self.format.per_byte), self.types["w"].dtype),
        }
        if scales := self.types.get("w_scales"):
            buffers["scales"] = (
                (height, count),
                formats.widened_dtype(self.format, scales.dtype, self.dtype),
            )
        if zero_points := self.types.get("w_zero_points"):
            buffers["zero_points"] = ((height, count), zero_points.dtype)
        return buffers

    def fill(
        self, stage: Stage, buffers: Buffers, work: WorkTile, x: Operand, k_tile: tl.Value, multicast: bool
    ) -> None:
        """The scales come last, since they may pass through registers."""
        parts = list(zip(self.weights(buffers, work), self.slices(self.columns), strict=True))
        stored = stage["weights"].shape[tl.COLUMNS]
        for part, (w, rows) in enumerate(parts):
            window = (
                buffers[PAIRS][work.group, work.columns, part, tl.Span(k_tile * stored, stored)]
                if PAIRS in buffers
                else w.window(k_tile, self.depth)
            )
            stage.copy(window, stage["weights"][rows, :])
        stage.copy(x.window(k_tile, self.depth), "tokens")
        for w, rows in parts:
            for name, window in w.block_windows(k_tile, self.depth).items():
                fill_blocks(window, stage[name][rows, :], stage.copy)

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        for _, iteration in round_robin(self.tiles(buffers).count()):
            sums, work = self._sums(operands, iteration), queue.take(iteration)
            pieces = []
            for first in range(0, self.rows, EPILOGUE_ROWS):
                piece = replace(work, start=work.start + first, height=EPILOGUE_ROWS)
                parts = [sums[rows, first : first + EPILOGUE_ROWS].T for rows in self.slices(self.columns)]
                pieces.append(epilogue(self, buffers, piece, parts, self._arguments(buffers, piece)))
            self._store(buffers, work, tl.concatenate(pieces, tl.ROWS))

    def _sums(self, operands: Pipeline, iteration: tl.Value) -> tl.Value:
        """With a row for each row of weights."""
        start, acc = iteration * self.k_tiles, tl.Variable(tl.zeros((self.parts * self.columns, self.rows)))
        for item in tl.loop(start, start + self.k_tiles):
            stage = operands.wait(item)
            for first in range(0, self.depth, STEP):
                weights = self._decoded(stage, first)
                if first == 0:  # ptxas serialises all MMAs if one is in flight at a branch
                    tl.mma_wait()
                    with tl.when(item > start):
                        operands.release(item - 1)
                acc.set(tl.mma(weights, stage["tokens"][:, first : first + STEP].T, acc, is_async=True))
                tl.mma_wait(pending=1)
        (sums,) = tl.mma_wait(acc)
        operands.release(start + self.k_tiles - 1)
        return sums * self.unit

    def _decoded(self, stage: Stage, first: int) -> tl.Value:
        def step_of(name: str) -> tl.Value | None:
            if (matrix := stage.get(name)) is None:
                return None
            count = matrix.shape[tl.COLUMNS]
            start = first * count // self.depth
            return matrix[:, start : start + max(1, STEP * count // self.depth)].load()

        stored = step_of("weights")
        assert stored is not None
        return formats.decode(
            self.format, stored, step_of("scales"), self.dtype, step_of("zero_points"), unit=self.unit
        )

    def _arguments(self, buffers: Buffers, work: WorkTile) -> dict[str, tl.Value]:
        """Those of a fused epilogue. A thread needs columns of them, which shared memory gives far faster."""
        windows = (
            argument_windows(region, buffers, work.rows, work.columns) if (region := self.op.epilogue) else {}
        )
        return loaded(
            {name: tl.staged(name, m, m.dtype) if min(m.shape) > 1 else m for name, m in windows.items()}
        )

    def _store(self, buffers: Buffers, work: WorkTile, y: tl.Value) -> None:
        width = self.consumer_warps * MMA_STEP
        staging = tl.smem("output", (self.rows, width), y.dtype)
        for first in range(0, self.columns, width):
            staging.store(y[:, first : first + width])
            for own, place in self.products(buffers, work):
                tl.copy(staging, own["y"][place.rows, tl.Span(place.column + first, width)])
