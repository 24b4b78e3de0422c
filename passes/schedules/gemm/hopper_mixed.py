"""The mixed-input GEMM on Hopper: 16-bit tokens, and quantised weights that are decoded behind wgmma.

Only wgmma's A operand may lie in registers, so the weights are that, and the tokens the columns of B.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property

from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.gemm.common import DECODING_ROWS, GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.hopper import MOST_ACCUMULATOR_COLUMNS, HopperGemm, TileQueue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization.decoding import Decoder
from tilegate.passes.schedules.quantization.formats import decode_scales
from tilegate.passes.schedules.quantization.operands import Operand, loaded
from tilegate.passes.schedules.regions import argument_windows
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.schedules.work import Work

STAGE_BYTES = 64 * 1024
FEW_ROWS_BYTES = 144 * 1024
"""The stages that keep device memory busy, where it is the limit."""
MOST_SUMS = 256 * 128
"""What two warpgroups accumulate."""
EPILOGUE_ROWS = 64
"""Tokens at a time. More would take a stage's shared memory, and leave no registers for arguments."""
DECODED_FROM = ("weights", "scales", "zero_points")
PAIRS = "w_pairs"
"""Interleaved weights with an axis for the two parts, so that TMA can load one of them."""


class HopperMixedGemm(HopperGemm):
    name = "hopper_mixed"
    ranked = ("rows", "columns")
    is_swapped = True

    @cached_property
    def decoder(self) -> Decoder:
        format = self.format_of("w")
        assert format
        return Decoder(format, self.dtype)

    def why_not_these_formats(self) -> str | None:
        if self.quantised != ["w"] or "w_metadata" in self.types or self.format_of("y"):
            return "it takes dense quantised weights, and 16-bit tokens and results"
        if len(set(self.scale_blocks)) > 1:
            return "its matrices have groups of different sizes"
        if self.op.interleaved and not self.gathers_parts:
            return "with a bias for each row, the parts would have to stay interleaved"
        row_bytes = self.types["w"].extent(2)
        return f"rows of {row_bytes} bytes of weights are no multiple of 16" if row_bytes % 16 else None

    @property
    def least_rows(self) -> int:
        return 2 * FEW_ROWS if self.is_small_variant else WGMMA_ROWS

    def why_not_this_shape(self) -> str | None:
        if self.wanted_rows < self.least_rows:
            return f"for tiles of {self.wanted_rows} rows it has too few warps to decode"
        return self.why_not_these_rows()

    def rules(self) -> Rules:
        return {
            "rows": self._rows,
            "columns": self._columns,
            "depth": self._depth,
            "band": one_of([16, 8], "the operands of a band must stay in L2"),
            "stages": self._stages,
        }

    def _rows(self) -> Rule:
        """Bytes take longest to decode, so more tokens should share them."""
        rule, is_tall = self.row_rule(), self.is_dense and self.parts == self.decoder.format.per_byte == 1
        return rule._replace(values=[256] * is_tall + [n for n in rule.values if n >= self.least_rows])

    def _columns(self, rows: int = 0, **_: int) -> Rule:
        most = min(MOST_ACCUMULATOR_COLUMNS, MOST_SUMS // rows)
        legal = [size for size in (256, 128, 64) if size * self.parts <= most]
        legal.sort(key=lambda size: self.column_tiles(size) * self.rows_read(size * self.parts))
        return Rule(legal, f"one or two warpgroups each take {WGMMA_ROWS} rows of weights, once or twice")

    def _stage_bytes(self, rows: int, columns: int, depth: int) -> int:
        return depth * (rows * self.dtype.bytes + self.parts * columns // self.decoder.format.per_byte)

    def _depth(self, rows: int, columns: int) -> Rule:
        """MMAs pause between stages, so those should be deep."""
        depths = [size * self.decoder.format.per_byte for size in (128, 64)]
        legal = [depth for depth in depths if self._stage_bytes(rows, columns, depth) <= STAGE_BYTES]
        return Rule(legal, f"a stage has 64 or 128 B of each row of weights, and {STAGE_BYTES} B at most")

    def _stages(self, rows: int, columns: int, depth: int, **_: int) -> Stages:
        enough = FEW_ROWS_BYTES // self._stage_bytes(rows, columns, depth)
        return Stages(enough=enough if rows < WGMMA_ROWS else None)

    @property
    def consumer_warps(self) -> int:
        return min(self.columns, 2 * WGMMA_ROWS) // MMA_STEP

    def work_at(self, rows: int) -> Work:
        """A lone warpgroup has no other whose MMAs would fill its pauses."""
        work, share = GemmSchedule.work_at(self, rows), 1.7 if self.columns == WGMMA_ROWS else 1
        flops = int(work.flops * (DECODING_ROWS / self.rows + 7 / 8) * share)
        return work._replace(flops=flops, round_trips=0, resident=1, has_roles=True)

    def reads(self) -> Mapping[str, tuple[str, ArrayType]]:
        w = self.types["w"]
        pairs = replace(w, shape=(w.shape[0], self.width, 2, w.shape[2]))
        return {**super().reads(), **({PAIRS: ("w", pairs)} if self.gathers_parts else {})}

    def stage_buffers(self) -> dict[str, tuple[Shape, DType]]:
        height = self.parts * self.columns
        count = next((self.depth // block for block in self.scale_blocks if self.depth % block == 0), 1)
        buffers = {
            "tokens": ((self.rows, self.depth), self.dtype),
            "weights": ((height, self.depth // self.decoder.format.per_byte), self.types["w"].dtype),
        }
        if scales := self.types.get("w_scales"):
            buffers["scales"] = ((height, count), self.decoder.scale_dtype(scales.dtype))
        if zero_points := self.types.get("w_zero_points"):
            buffers["zero_points"] = ((height, count), zero_points.dtype)
        return buffers

    def load(
        self,
        buffers: Buffers,
        work: WorkTile,
        x: Operand,
        operands: Pipeline,
        iteration: tl.Value,
        multicast: bool,
    ) -> None:
        """Scales narrower than a word pass through registers, and are loaded while a stage is awaited."""
        for own, place in self.products(buffers, work):
            parts = list(zip(self.weights(own, place), self.slices(self.columns), strict=True))
            for k_tile in tl.loop(0, self.k_tiles):
                blocks = [
                    (name, rows, window if window.dtype == f32 else window.load())
                    for w, rows in parts
                    for name, window in w.block_windows(k_tile, self.depth).items()
                ]
                with operands.produce(iteration * self.k_tiles + k_tile) as stage:
                    self.fill(stage, own, place, x, k_tile, multicast)
                    for name, rows, source in blocks:
                        if isinstance(source, tl.Matrix):
                            stage.copy(source, stage[name][rows, :])
                        else:
                            is_widened = source.dtype != stage[name].dtype
                            stage[name][rows, :].store(decode_scales(source) if is_widened else source)

    def fill(
        self, stage: Stage, buffers: Buffers, work: WorkTile, x: Operand, k_tile: tl.Value, multicast: bool
    ) -> None:
        if PAIRS not in buffers:
            return super().fill(stage, buffers, work, x, k_tile, multicast)
        stored = stage["weights"].shape[tl.COLUMNS]
        for part, rows in enumerate(self.slices(self.columns)):
            window = buffers[PAIRS][work.group, work.columns, part, tl.Span(k_tile * stored, stored)]
            stage.copy(window, stage["weights"][rows, :])
        stage.copy(x.window(k_tile, self.depth), "tokens")

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        height, width = min(self.rows, EPILOGUE_ROWS), self.consumer_warps * MMA_STEP
        for _, iteration in round_robin(self.tiles(buffers).count()):
            sums, work = self._sums(operands, iteration), queue.take(iteration)
            for top in range(0, self.rows, height):
                piece = replace(work, start=work.start + top, height=height)
                parts = [sums[rows, top : top + height].T for rows in self.slices(self.columns)]
                y = epilogue(self, buffers, piece, parts, self._arguments(buffers, piece))
                if top == 0:
                    staging = tl.smem("output", (height, width), y.dtype)
                for left in range(0, self.columns, width):
                    staging.store(y[:, left : left + width])
                    for own, place in self.products(buffers, piece):
                        tl.copy(staging, own["y"][place.rows, tl.Span(place.column + left, width)])

    def _sums(self, operands: Pipeline, iteration: tl.Value) -> tl.Value:
        """With a row for each row of weights. ptxas would serialise MMAs that are in flight at a branch."""
        start = iteration * self.k_tiles
        acc = tl.Variable(self._multiply(operands, start, None))
        for item in tl.loop(start + 1, start + self.k_tiles):
            acc.set(self._multiply(operands, item, acc))
        (sums,) = tl.mma_wait(acc)
        operands.release(start + self.k_tiles - 1)
        return sums

    def _multiply(self, operands: Pipeline, item: tl.Value, acc: tl.Value | None) -> tl.Value:
        """Adds one stage. Steps are short, or both warpgroups would decode at once while no MMA runs."""
        stage, step = operands.wait(item), MMA_STEP * (1 if self.rows > WGMMA_ROWS else 2)
        matrices, follows = list(filter(None, map(stage.get, DECODED_FROM))), acc is not None

        @cache
        def part(matrix: tl.Matrix, start: int, size: int) -> tl.Value:
            return matrix[:, start : start + size].load()

        def load(first: int) -> list[tl.Value]:
            counts = ((matrix, matrix.shape[tl.COLUMNS]) for matrix in matrices)
            return [part(m, first * n // self.depth, max(1, step * n // self.depth)) for m, n in counts]

        for first in range(0, self.depth, step):
            stored, _ahead = load(first), load(min(first + step, self.depth - step))
            acc = tl.mma(
                self.decoder(*stored), stage["tokens"][:, first : first + step].T, acc, is_async=True
            )
            tl.mma_wait(pending=1)
            if follows and first == 0:
                operands.release(item - 1)
        assert acc is not None
        return acc

    def _arguments(self, buffers: Buffers, work: WorkTile) -> dict[str, tl.Value]:
        """Those of a fused epilogue. A thread needs columns of them, which shared memory gives far faster."""
        windows = (
            argument_windows(region, buffers, work.rows, work.columns) if (region := self.op.epilogue) else {}
        )
        return loaded(
            {name: tl.staged(name, m, m.dtype) if min(m.shape) > 1 else m for name, m in windows.items()}
        )
