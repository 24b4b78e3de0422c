"""The grouped GEMM with its operands swapped ("swap AB"): the weights are A, and the tokens the columns of B.

An MMA's N can be as small as eight, so a handful of tokens wastes little of it. And only A may lie in
registers, which is where quantised weights are decoded.
"""

from dataclasses import replace
from typing import Self

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import DECODING_ROWS, GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS, SM_THREADS
from tilegate.passes.schedules.quantization.decoding import Decoder
from tilegate.passes.schedules.quantization.operands import loaded
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.tiling import Rule, Rules, Tiling
from tilegate.passes.work import Work

DEPTHS = (256, 128, 64)
DECODED_DEPTH = 64
"""Columns of weights that are decoded at a time."""
LANE_RUN = 16
"""Those of them that a lane has in one row."""
K_TILE_BYTES = 36 * 1024
"""What an iteration should load, so that several double-buffered blocks share an SM."""
MOST_ACCUMULATORS = 128
"""Registers of a thread."""


class SwappedGemm(GemmSchedule):
    name = "swapped"
    may_not_fit = is_swapped = True
    ranked = ("rows", "columns")

    def why_it_cannot_run(self) -> str | None:
        if not self.target.is_gpu:
            return "a CPU's matmul has no narrow side"
        return None if self.dtype.bits == 16 else "f32 weights would not fit into registers"

    def why_it_should_not_run(self) -> str | None:
        if self.wanted_rows > 2 * FEW_ROWS and "w" not in self.quantised:
            return f"tiles of {self.wanted_rows} rows fill an MMA, and the weights need no decoding"
        return None

    def rules(self) -> Rules:
        return {"rows": self.row_rule, "columns": self._columns, "warps": self._warps, "depth": self._depth}

    @property
    def decoder(self) -> Decoder | None:
        """Few tokens pass through registers, where their columns can follow the weights'."""
        if (format := self.format_of("w")) is None:
            return None
        return Decoder(format, self.dtype, is_shuffled=self.rows <= 2 * FEW_ROWS)

    def tiled(self, tiling: Tiling) -> Self:
        """Unless told how many blocks will fit, ptxas may spill to make room for more."""
        tiled = super().tiled(tiling)
        if tiled.decoder and tiled.decoder.is_shuffled:
            tiled.per_sm = SM_THREADS // (tiled.warps * self.target.lanes)
        return tiled

    def _columns(self, rows: int) -> Rule:
        legal = [size for size in (64, 128) if size >= self.output_block]
        prefers_wide = self.parts == 1 and self.width > 64 and (rows > FEW_ROWS or "w" in self.quantised)
        because = "four or eight warps take 16 weights each, in whole blocks"
        return Rule(legal[::-1] if prefers_wide else legal, because)

    def _warps(self, rows: int, columns: int) -> Rule:
        registers = self.parts * columns * rows // self.target.lanes
        legal = [n for n in (4, 8) if n * MMA_STEP <= columns and registers <= n * MOST_ACCUMULATORS]
        because = (
            f"each warp takes at least 16 of {columns} columns, and has registers for their accumulators"
        )
        return Rule(legal, because)

    def _depth(self, rows: int, columns: int, **_: int) -> Rule:
        w = self.types["w"]
        weight_bytes = w.dtype.bytes * (w.extent(2) / self.full_depth if "w" in self.quantised else 1)
        loaded_per_column = self.parts * columns * weight_bytes + rows * self.dtype.bytes
        light = [depth for depth in DEPTHS if depth * loaded_per_column <= K_TILE_BYTES] or DEPTHS[-1:]
        best = min(light, key=lambda depth: ceil_div(self.full_depth, depth) * (depth + MMA_STEP))
        return Rule([best, *(depth for depth in DEPTHS if depth != best)], "a K tile is 64, 128 or 256 deep")

    def work_at(self, rows: int) -> Work:
        """The same warps decode and multiply, by turns."""
        work, height = (
            super().work_at(rows),
            self.rows // (2 if self.has_half_tiles and 2 * rows <= self.rows else 1),
        )
        return (
            work._replace(flops=work.flops * (DECODING_ROWS + 2 * height) // self.rows)
            if self.decoder
            else work
        )

    def blocks(self) -> Size:
        return self.most_tiles

    def program(self, **buffers: tl.Buffer) -> None:
        for work, _ in self.own_tiles(buffers):
            for own, place in self.products(buffers, work):
                y = epilogue(self, own, place, self.live_sums(own, place, 0, self.live_k_tiles(own)))
                staging = tl.smem("output", y.shape, y.dtype)
                staging.store(y)
                tl.copy(staging, self.output(own, place))

    @property
    def has_half_tiles(self) -> bool:
        """Decoding leaves no time for idle MMAs, so a tile that is half empty gets a loop of its own."""
        is_shuffled = self.decoder is not None and self.decoder.is_shuffled
        return is_shuffled and self.rows >= 2 * self.target.mma_instruction(self.dtype).n

    def live_sums(
        self, buffers: Buffers, work: WorkTile, first: tl.Operand, stop: tl.Operand
    ) -> list[tl.Value]:
        if not self.has_half_tiles:
            return self.mainloop(buffers, work, first, stop)
        half = self.rows // 2
        sums = [tl.Variable(tl.zeros((self.rows, self.columns))) for _ in range(self.parts)]
        is_half = work.stop - work.start <= half
        with tl.when(is_half):
            for total, part in zip(
                sums, self.mainloop(buffers, replace(work, height=half), first, stop), strict=True
            ):
                total.set(tl.concatenate([part, tl.zeros(part.shape)], tl.ROWS))
        with tl.when(~is_half):
            for total, part in zip(sums, self.mainloop(buffers, work, first, stop), strict=True):
                total.set(part)
        return [total.get() for total in sums]

    def mainloop(
        self, buffers: Buffers, work: WorkTile, first: tl.Operand, stop: tl.Operand
    ) -> list[tl.Value]:
        """The accumulators over the K tiles from `first` up to `stop`, with the tokens as rows again."""
        x, weights = self.tokens(buffers, work), self.weights(buffers, work)
        accumulators = [tl.Variable(tl.zeros((self.columns, work.height))) for _ in weights]
        for k_tile in tl.loop(first, stop):
            tokens = x.staged("tokens", k_tile, self.depth, self.dtype)
            parts = [tl.staged("weights", w.window(k_tile, self.depth), w.values.dtype) for w in weights]
            if decoder := self.decoder:
                blocks = [w.staged_blocks(k_tile, self.depth, decoder) for w in weights]
                stages = zip(weights, parts, blocks, strict=True)
                numbers = [w.decoded(part.load(), k_tile, decoder, loaded(own)) for w, part, own in stages]
                self._mma_decoded(decoder, numbers, tokens, accumulators)
            else:
                for acc, w, part in zip(accumulators, weights, parts, strict=True):
                    acc.set(tl.mma(w.k_major(part), tokens.T, acc))
        return [acc.T for acc in accumulators]

    def _mma_decoded(
        self, decoder: Decoder, weights: list[tl.Value], tokens: tl.Matrix, accumulators: list[tl.Variable]
    ) -> None:
        for first in range(0, self.depth, DECODED_DEPTH):
            some = slice(first, first + DECODED_DEPTH)
            x, run = tokens[:, some], LANE_RUN if decoder.is_shuffled else None
            rhs = decoder.ordered(x.load()) if run else x
            for acc, w in zip(accumulators, weights, strict=True):
                acc.set(tl.mma(w[:, some], rhs.T, acc, run=run))
