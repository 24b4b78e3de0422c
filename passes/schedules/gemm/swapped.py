"""The grouped GEMM with its operands swapped ("swap AB"): the weights are A, and the tokens the columns of B.

An MMA's N can be as small as eight, so a handful of tokens wastes little of it. And only A may lie in
registers, which is where quantised weights are decoded.
"""

from typing import Self

from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS, SM_THREADS
from tilegate.passes.schedules.quantization import formats
from tilegate.passes.schedules.quantization.operands import Operand, loaded
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.tiling import Rule, Rules, Tiling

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

    def tiled(self, tiling: Tiling) -> Self:
        """Unless told how many blocks will fit, ptxas may spill to make room for more."""
        tiled = super().tiled(tiling)
        if "w" in self.quantised and tiled.rows <= 2 * FEW_ROWS:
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

    def blocks(self) -> Size:
        return self.most_tiles

    def program(self, **buffers: tl.Buffer) -> None:
        for work, _ in self.own_tiles(buffers):
            for own, place in self.products(buffers, work):
                y = epilogue(self, own, place, self.mainloop(own, place, 0, self.live_k_tiles(own)))
                staging = tl.smem("output", y.shape, y.dtype)
                staging.store(y)
                tl.copy(staging, self.output(own, place))

    def mainloop(
        self, buffers: Buffers, work: WorkTile, first: tl.Operand, stop: tl.Operand
    ) -> list[tl.Value]:
        """The accumulators over the K tiles from `first` up to `stop`, with the tokens as rows again."""
        x, weights = self.tokens(buffers, work), self.weights(buffers, work)
        accumulators = [tl.Variable(tl.zeros((self.columns, self.rows))) for _ in weights]
        for k_tile in tl.loop(first, stop):
            tokens = x.staged("tokens", k_tile, self.depth, self.dtype)
            parts = [tl.staged("weights", w.window(k_tile, self.depth), w.values.dtype) for w in weights]
            staged = [w.staged_blocks(k_tile, self.depth, self.dtype) if w.format else {} for w in weights]
            blocks = list(map(loaded, staged))
            if weights[0].format and self.rows <= 2 * FEW_ROWS:
                stages = zip(weights, parts, blocks, strict=True)
                decoded = [
                    w.decoded(own.load(), k_tile, self.dtype, scales, True, self.unit)
                    for w, own, scales in stages
                ]
                self._mma_dealt(decoded, formats.shuffled(weights[0].format, tokens.load()), accumulators)
                continue
            for acc, w, stored, scales in zip(accumulators, weights, parts, blocks, strict=True):
                acc.set(self._mma(w, stored, scales, tokens, k_tile, acc))
        return [acc.T * self.unit for acc in accumulators]

    def _mma_dealt(self, weights: list[tl.Value], tokens: tl.Value, accumulators: list[tl.Variable]) -> None:
        """A sum's order is free, so a lane loads one run of both operands, and deals it to several MMAs."""
        held = self.target.mma_instruction(self.dtype).lhs.run(tl.COLUMNS, MMA_STEP)

        def dealt(tile: tl.Value) -> tl.Value:
            columns = tl.deinterleave(tile, LANE_RUN, tl.COLUMNS)
            runs = [tl.interleave(columns[i : i + held], tl.COLUMNS) for i in range(0, LANE_RUN, held)]
            return tl.concatenate(runs, tl.COLUMNS)

        for first in range(0, self.depth, DECODED_DEPTH):
            some = slice(first, first + DECODED_DEPTH)
            x = dealt(tokens[:, some]).T
            for acc, w in zip(accumulators, weights, strict=True):
                acc.set(tl.mma(dealt(w[:, some]), x, acc))

    def _mma(
        self,
        w: Operand,
        stored: tl.Matrix,
        blocks: dict[str, tl.Value],
        tokens: tl.Matrix,
        k_tile: tl.Value,
        acc: tl.Value,
    ) -> tl.Value:
        if w.format is None:
            return tl.mma(w.k_major(stored), tokens.T, acc)
        decoded = w.decoded(stored.load(), k_tile, self.dtype, blocks, unit=self.unit)
        for first in range(0, self.depth, DECODED_DEPTH):
            some = slice(first, first + DECODED_DEPTH)
            acc = tl.mma(decoded[:, some], tokens[:, some].T, acc)
        return acc
