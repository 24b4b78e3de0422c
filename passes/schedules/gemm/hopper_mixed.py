"""The mixed-input GEMM on Hopper: 16-bit tokens, and quantised weights that are decoded behind wgmma.

Only wgmma's A operand may lie in registers, so the weights are that, and the tokens the columns of B.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property

from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.gemm.common import DECODING_ROWS
from tilegate.passes.schedules.gemm.epilogue import TransposedStore
from tilegate.passes.schedules.gemm.hopper import SWIZZLE_BYTES, HopperGemm
from tilegate.passes.schedules.gemm.tile_queue import TileQueue
from tilegate.passes.schedules.gemm.tiles import HalvedTiles, Tiles, WorkTile
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization.decoding import Decoder
from tilegate.passes.schedules.quantization.formats import decode_scales
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.work import Work

STAGE_BYTES, GATHERED_STAGE_BYTES = 60 * 1024, 72 * 1024
"""A producer that gathers takes long over a stage, whatever its depth."""
PIPELINE_BYTES = 144 * 1024
"""The stages that keep device memory busy, or hide L2's latency."""
STAGES_AND_STAGING_BYTES = 222 * 1024
"""The rest of an SM's shared memory holds scales, barriers and tensor maps."""
TALLEST, SHORT_DEPTH = 256, 1536
MOST_SUMS = 192 * 192
"""What the warpgroups' registers hold beside the weights that they decode."""
DECODED_FROM = ("weights", "scales", "zero_points")
PAIRS = "w_pairs"
"""Interleaved weights with an axis for the two parts, so that TMA can load one of them."""


class HopperMixedGemm(HopperGemm):
    name = "hopper_mixed"
    ranked = ("rows", "columns")
    is_swapped = True
    PRODUCER_REGISTERS = 64
    """For its tallest gather. The estimate would add up those of all heights."""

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
            "cluster": self._cluster,
            "band": one_of([8, 16], "the operands of a band must stay in L2"),
            "stages": lambda rows, columns, depth, **_: Stages(
                enough=self._enough_stages(rows, columns, depth)
            ),
        }

    def _rows(self) -> Rule:
        """Decoding slows the MMAs beside it, so many tokens should share it. Too many are slow to gather."""
        rule = self.row_rule()
        tall = [] if self.op.table_rows else [TALLEST, 192] if self.is_dense else [192]
        return rule._replace(values=tall + [rows for rows in rule.values if rows >= self.least_rows])

    def _columns(self, rows: int = 0, **_: int) -> Rule:
        legal = [size // self.parts for size in (256, 192, 128, 64) if size * rows <= MOST_SUMS]
        legal.sort(key=lambda size: self.column_tiles(size) * self.rows_read(size * self.parts))
        return Rule(legal, f"up to four warpgroups each hold the sums of {WGMMA_ROWS} rows of weights")

    def _stage_bytes(self, rows: int, columns: int, depth: int) -> int:
        return depth * (rows * self.dtype.bytes + self.parts * columns // self.decoder.format.per_byte)

    def _depth(self, rows: int, columns: int) -> Rule:
        """MMAs pause between stages, so those should be as deep as one swizzled row of weights.

        Short tiles of nibbles gain more from many stages, which carry the producer over to the next tile.
        """
        most = GATHERED_STAGE_BYTES if "route_map" in self.types else STAGE_BYTES
        legal = [depth for depth in (256, 128, 64) if self._stage_bytes(rows, columns, depth) <= most]
        per_byte, is_down = self.decoder.format.per_byte, self.is_routed and "route_map" not in self.types
        is_short = is_down and per_byte == 2 and rows > 128 and self.full_depth <= SHORT_DEPTH
        legal.sort(key=lambda depth: depth > (64 if is_short else SWIZZLE_BYTES * per_byte))
        return Rule(legal, f"a K tile is 64, 128 or 256 deep, and a stage at most {most} B")

    def _cluster(self, columns: int, **_: int) -> Rule:
        """Tokens are most of what a tile loads, and under the power limit every byte from L2 counts."""
        can_share = self.is_dense and not self.is_small_variant and self.column_tiles(columns) % 2 == 0
        return Rule([2, 1] if can_share else [1], "two blocks of a large dense GEMM can share their tokens")

    def _enough_stages(self, rows: int, columns: int, depth: int) -> int:
        return max(3, ceil_div(PIPELINE_BYTES, self._stage_bytes(rows, columns, depth)))

    @property
    def consumer_warps(self) -> int:
        return self.parts * self.columns // MMA_STEP

    @property
    def staged_rows(self) -> int:
        """The tokens that pass through the epilogue at a time: as many as leave room for enough stages."""
        tile = self.rows, self.columns, self.depth
        room = STAGES_AND_STAGING_BYTES - self._enough_stages(*tile) * self._stage_bytes(*tile)
        arrays = 2 if self.op.epilogue and not self.op.is_gated else 1
        row_bytes = arrays * self.columns * self.types["y"].dtype.bytes
        return next((n for n in (self.rows, 128, 64, 32) if n <= min(self.rows, room // row_bytes)), MMA_STEP)

    def work_at(self, rows: int) -> Work:
        """A lone warpgroup has no other whose MMAs would fill its pauses."""
        work, share = self.pipelined_work(rows), 1.7 if self.consumer_warps == 4 else 1
        decoding_rows = DECODING_ROWS * (1 + self.weight_bytes) * 3 / 4
        return work._replace(flops=int(work.flops * (decoding_rows / self.rows + 0.8) * share))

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

    def tiles(self, buffers: Buffers) -> Tiles:
        tiles = super().tiles(buffers)
        if self.cluster == 1:
            return tiles
        pairs = replace(tiles, width=2 * self.columns, column_tiles=self.column_tiles(self.columns) // 2)
        return HalvedTiles(**vars(pairs))

    def sharing(self, tiles: Tiles, number: tl.Value, work: WorkTile) -> Iterator[bool]:
        yield self.cluster > 1

    def shortened(self, work: WorkTile) -> Iterator[WorkTile]:
        """A branch for each height of MMA, so that a group's last tile multiplies little padding."""
        lower = () if self.is_dense else range(WGMMA_ROWS, self.rows, WGMMA_ROWS)
        return work.shortened([*lower, self.rows])

    def load(
        self,
        buffers: Buffers,
        work: WorkTile,
        x: Operand,
        operands: Pipeline,
        iteration: tl.Value,
        multicast: bool,
    ) -> None:
        for short in self.shortened(work):
            for own, place in self.products(buffers, short):
                self.load_tile(own, place, operands, iteration, multicast)

    def load_tile(
        self, buffers: Buffers, work: WorkTile, operands: Pipeline, iteration: tl.Value, multicast: bool
    ) -> None:
        """Scales are loaded while a stage is awaited."""
        x, weights = self.tokens(buffers, work), self.weights(buffers, work)
        for w in weights:
            if w.scales and w.scales.dtype != f32:
                tl.prefetch(w.scales[work.group, w.rows, tl.Span(0, w.scales.extent(2))])
        for k_tile in tl.loop(0, self.k_tiles):
            blocks = [
                (name, rows, source_of(window))
                for w, rows in zip(weights, self.slices(self.columns), strict=True)
                for name, window in w.block_windows(k_tile, self.depth).items()
            ]
            with operands.produce(iteration * self.k_tiles + k_tile) as stage:
                self.fill(stage, buffers, work, x, k_tile, multicast)
                for name, rows, source in blocks:
                    fill_blocks(stage, source, stage[name][rows, :])

    def fill(
        self, stage: Stage, buffers: Buffers, work: WorkTile, x: Operand, k_tile: tl.Value, multicast: bool
    ) -> None:
        windows = [w.window(k_tile, self.depth) for w in self.weights(buffers, work)]
        if pairs := buffers.get(PAIRS):
            stored = windows[0].shape[tl.COLUMNS]
            windows = [pairs[work.group, work.columns, i, tl.Span(k_tile * stored, stored)] for i in (0, 1)]
        for window, rows in zip(windows, self.slices(self.columns), strict=True):
            stage.copy(window, stage["weights"][rows, :], evict_first=self.streams_experts)
        hints = {"multicast": multicast, "without_tma": self.streams_experts}
        stage.copy(x.window(k_tile, self.depth), stage["tokens"][: work.height, :], **hints)

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        output = TransposedStore(self, buffers, self.staged_rows)
        for _, iteration in round_robin(self.tiles(buffers).count()):
            for work in self.shortened(queue.take(iteration)):
                sums = self._sums(operands, iteration, work.height)
                for top in range(0, work.height, self.staged_rows):
                    piece = sums[:, top : min(top + self.staged_rows, work.height)]
                    output.store(work, top, self.parted(piece))

    def joined(self, matrix: tl.Matrix) -> tl.Value:
        """The parts' rows alternate, so that a thread has the gate for its linear sums."""
        parts = [matrix[rows, :].load() for rows in self.slices(self.columns)]
        return tl.interleave(parts, tl.ROWS) if self.parts == 2 else parts[0]

    def parted(self, sums: tl.Value) -> list[tl.Value]:
        return tl.deinterleave(sums, 2, tl.ROWS) if self.parts == 2 else [sums]

    def stored(self, stage: Stage, step: int) -> Callable[[int], list[tl.Value]]:
        """Loads the decoder's arguments for `step` columns from the given one on."""
        matrices = list(filter(None, map(stage.get, DECODED_FROM)))

        @cache
        def columns(matrix: tl.Matrix, start: int, size: int) -> tl.Value:
            return self.joined(matrix[:, start : start + size])

        def load(first: int) -> list[tl.Value]:
            counts = ((matrix, matrix.shape[tl.COLUMNS]) for matrix in matrices)
            return [columns(m, first * n // self.depth, max(1, step * n // self.depth)) for m, n in counts]

        return load

    def _sums(self, operands: Pipeline, iteration: tl.Value, height: int) -> tl.Value:
        """With a row for each row of weights.

        ptxas would serialise MMAs that are in flight at a branch, so stages overlap only if the first has
        code of its own. That gains a few percent, but is slow to compile, most of all for nibbles.
        """
        start, stop = iteration * self.k_tiles, (iteration + 1) * self.k_tiles
        if height == self.rows and (self.decoder.format.per_byte == 1 or height == TALLEST):
            acc = tl.Variable(self._multiply(operands.wait(start), height, None))
            for item in tl.loop(start + 1, stop):
                acc.set(self._multiply(operands.wait(item), height, acc, releases_previous=True))
            (sums,) = tl.mma_wait(acc)
            operands.release(stop - 1)
            return sums
        acc = tl.Variable(tl.zeros((self.parts * self.columns, height)))
        for item in tl.loop(start, stop):
            with operands.consume(item) as stage:
                acc.set(*tl.mma_wait(self._multiply(stage, height, acc)))
        return acc.get()

    def _multiply(
        self, stage: Stage, height: int, acc: tl.Value | None, *, releases_previous: bool = False
    ) -> tl.Value:
        """Adds one stage."""
        step = MMA_STEP * (1 if height == self.rows > WGMMA_ROWS else 2)
        load = self.stored(stage, step)
        for first in range(0, self.depth, step):
            stored, _ahead = load(first), load(min(first + step, self.depth - step))
            weights = self.decoder(*stored)
            acc = tl.mma(weights, stage["tokens"][:height, first : first + step].T, acc, is_async=True)
            tl.mma_wait(pending=1)
            if releases_previous and first == 0:
                stage.pipeline.release(stage.item - 1)
        assert acc is not None
        return acc


def source_of(blocks: tl.Matrix) -> tl.Matrix | tl.Value:
    """Scales or zero points narrower than a word pass through registers."""
    return blocks if blocks.dtype == f32 else blocks.load()


def fill_blocks(stage: Stage, source: tl.Matrix | tl.Value, destination: tl.Matrix) -> None:
    if isinstance(source, tl.Matrix):
        stage.copy(source, destination)
    else:
        destination.store(source if source.dtype == destination.dtype else decode_scales(source))
