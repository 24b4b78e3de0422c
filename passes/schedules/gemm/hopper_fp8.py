"""The grouped GEMM on Hopper where both operands are FP8, and stay so.

wgmma keeps few bits of an FP8 sum, so each K tile's partial sum is scaled and promoted to an f32 accumulator.
"""

from math import gcd

from tilegate.dialect.formats import BLOCK_ROWS
from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.gemm.epilogue import DeferredStore, TransposedStore, epilogue
from tilegate.passes.schedules.gemm.hopper import HopperGemm
from tilegate.passes.schedules.gemm.tile_queue import TileQueue
from tilegate.passes.schedules.gemm.tiles import SplitTailTiles, Tiles, WorkTile
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization.formats import decode_scales
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin

WIDEST_MMA = 192
"""Its partial sums and the accumulators fill the registers. A wider tile takes two."""
STAGED_ROWS = 32
"""Of a low tile, whose sums change their layout in shared memory. More would cost a stage."""


class HopperFp8Gemm(HopperGemm):
    name = "hopper_fp8"
    COLUMNS = (256, 192, 128)
    STAGED = (192, *HopperGemm.STAGED)
    PRODUCER_REGISTERS = 56
    """All that the accumulators and the partial sums leave."""

    def why_not_these_formats(self) -> str | None:
        is_sparse = any(f"{name}_metadata" in self.types for name in "xw")
        if is_sparse or not all(format and format.scale == "f32" for format in map(self.format_of, "xw")):
            return "x and w are not both dense FP8 with f32 scales"
        if (scales := self.types.get("w_scales")) is None:
            return None
        is_square = scales.extent(1) == ceil_div(self.types["w"].extent(1), BLOCK_ROWS)
        return None if is_square else f"{BLOCK_ROWS} rows of an MMA would not share a scale"

    def rows_read(self, weight_rows: int) -> int:
        return weight_rows + WGMMA_ROWS * ceil_div(weight_rows, WIDEST_MMA)

    def overlaps_store(self, output: DeferredStore) -> bool:
        """The accumulators and the partial sums leave it no registers to wait in."""
        return False

    @property
    def scaled_rows(self) -> int:
        """Rows of weights that share a scale, wherever the tile starts."""
        linear_start = self.width if self.parts == 2 and not self.op.interleaved else 0
        return gcd(self.parts * self.columns, BLOCK_ROWS, linear_start)

    def stage_buffers(self) -> dict[str, tuple[Shape, DType]]:
        heights = {"x_scales": self.rows, "w_scales": len(self.slices(self.scaled_rows))}
        scales = {name: ((height, 1), f32) for name, height in heights.items() if name in self.types}
        return super().stage_buffers() | scales

    def fill(
        self, stage: Stage, buffers: Buffers, work: WorkTile, x: Operand, k_tile: tl.Value, multicast: bool
    ) -> None:
        """A K tile's scales go with it."""
        super().fill(stage, buffers, work, x, k_tile, multicast)
        if (window := x.scale_window(k_tile, self.depth)) is not None:
            _load_scales(window, stage, stage["x_scales"][: work.height, :])
        if "w_scales" in buffers:
            rows = tl.iota(len(self.slices(self.scaled_rows)), tl.ROWS) * self.scaled_rows
            if self.parts == 2 and not self.op.interleaved:
                rows = tl.where(rows < self.columns, rows, rows + (self.width - self.columns))
            blocks = (rows + work.column * (2 if self.op.interleaved else 1)) // BLOCK_ROWS
            window = buffers["w_scales"][work.group, blocks, tl.Span(k_tile, 1)]
            _load_scales(window, stage, stage["w_scales"])

    @property
    def has_low_tiles(self) -> bool:
        """A gated tile is too wide to fill a few waves, and cannot be narrower than a block of scales."""
        return self.is_routed and self.parts == 2 and self.rows == 2 * WGMMA_ROWS

    def tiles(self, buffers: Buffers) -> Tiles:
        tiles = super().tiles(buffers)
        return SplitTailTiles(**vars(tiles)) if self.has_low_tiles else tiles

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        if not self.has_low_tiles:
            return super().consume(buffers, operands, queue)
        for _, iteration in round_robin(self.tiles(buffers).count(), cluster=self.cluster):
            for work in queue.peek(iteration).shortened([WGMMA_ROWS, self.rows]):
                if work.height < self.rows:
                    self._store_low(buffers, work, self.swapped_sums(operands, iteration, work.height))
                else:
                    output = DeferredStore(self, buffers, self.staged)
                    parts = self.mainloop(operands, queue, iteration, output)
                    output.hold(epilogue(self, buffers, work, parts), work)
                    output.store_all()
            queue.release(iteration)

    def _store_low(self, buffers: Buffers, tile: WorkTile, parts: list[tl.Value]) -> None:
        for top in range(0, tile.height, STAGED_ROWS):
            some = [part[:, top : top + STAGED_ROWS] for part in parts]
            TransposedStore(self, buffers, STAGED_ROWS).store(tile, top, some)

    def mainloop(
        self, operands: Pipeline, queue: TileQueue, iteration: tl.Value, output: DeferredStore
    ) -> list[tl.Value]:
        operands.wait(iteration * self.k_tiles)
        if self.parts * self.columns <= WIDEST_MMA:
            sums = self._in_one_mma(operands, iteration)
        else:
            sums = self._in_halves(operands, queue, iteration)
        return [sums[:, part] for part in self.slices(self.columns)]

    def _in_one_mma(self, operands: Pipeline, iteration: tl.Value) -> tl.Value:
        width, stop = self.parts * self.columns, (iteration + 1) * self.k_tiles
        acc = tl.Variable(tl.zeros((self.rows, width)))
        for item in tl.loop(iteration * self.k_tiles, stop):
            stage = operands[item]
            partial = tl.mma(stage["tokens"], stage["weights"].T, is_async=True)
            operands.wait(tl.minimum(item + 1, stop - 1))
            scales = self._scales(stage, 0, width)
            (partial,) = tl.mma_wait(partial)
            operands.release(item)
            acc += _scaled(partial, scales)
        return acc.get()

    def _in_halves(self, operands: Pipeline, queue: TileQueue, iteration: tl.Value) -> tl.Value:
        """Registers have room for one MMA's sums, and only a wait keeps ptxas from starting the next early.

        An MMA's scales are read while the one before it is promoted, so that nothing holds up its start.
        """
        first, stop = iteration * self.k_tiles, (iteration + 1) * self.k_tiles
        halves = [tl.Variable(tl.zeros((self.rows, BLOCK_ROWS))) for _ in range(2)]
        next_scales = list(map(tl.Variable, self._scales(operands[first], 0, BLOCK_ROWS)))
        for item in tl.loop(first, stop):
            stage, following = operands[item], tl.minimum(item + 1, stop - 1)
            for half, (acc, rows) in enumerate(zip(halves, self.slices(BLOCK_ROWS), strict=True)):
                if half:
                    operands.wait(following)
                else:
                    queue.wait(iteration)  # the cheapest: it is long over, and never moves
                partial = tl.mma(stage["tokens"], stage["weights"][rows, :].T)
                scales, ahead = [scale.get() for scale in next_scales], operands[following if half else item]
                for scale, new in zip(
                    next_scales, self._scales(ahead, (1 - half) * BLOCK_ROWS, BLOCK_ROWS), strict=True
                ):
                    scale.set(new)
                if half:
                    operands.release(item)
                acc.set(*tl.mma_wait(acc + _scaled(partial, scales)))
        return tl.concatenate(halves, tl.COLUMNS)

    def swapped_sums(self, operands: Pipeline, iteration: tl.Value, height: int) -> list[tl.Value]:
        """With the weights as A, so that all warps share a low tile's work."""
        acc = tl.Variable(tl.zeros((self.parts * self.columns, height)))
        for item in tl.loop(iteration * self.k_tiles, (iteration + 1) * self.k_tiles):
            with operands.consume(item) as stage:
                partial = tl.mma(stage["weights"], stage["tokens"][:height, :].T, is_async=True)
                x, w = stage.get("x_scales"), stage.get("w_scales")
                scales = x[:height, :].load().T if x else tl.full((1, height), 1.0)
                scales = scales * tl.broadcast(w.load(), acc.shape) if w else scales
                (partial,) = tl.mma_wait(partial)
            acc += partial * scales
        return [acc[part, :] for part in self.slices(self.columns)]

    def _scales(self, stage: Stage, first: int, count: int) -> list[tl.Value]:
        """A column of the tokens' scales for each `scaled_rows` of `count` rows of weights."""
        x, w = stage.get("x_scales"), stage.get("w_scales")
        of_tokens = x.load() if x else tl.full((self.rows, 1), 1.0)
        runs = range(first // self.scaled_rows, (first + count) // self.scaled_rows)
        return [of_tokens * w[run : run + 1, :].load() for run in runs] if w else [of_tokens]


def _scaled(partial: tl.Value, scales: list[tl.Value]) -> tl.Value:
    run = partial.shape[tl.COLUMNS] // len(scales)
    return tl.concatenate([partial[:, i * run : (i + 1) * run] * s for i, s in enumerate(scales)], tl.COLUMNS)


def _load_scales(scales: tl.Matrix, stage: Stage, destination: tl.Matrix) -> None:
    if scales.dtype == f32:
        stage.copy(scales, destination)
    else:
        destination.store(decode_scales(scales.load()))
