"""The grouped GEMM for every target, shape and format: one block for each tile."""

from collections.abc import Sequence

from tilegate.dialect.ir.dtypes import DType, bf16
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.tiling import Rule, Rules, halving, one_of, power_of_two_above

LARGEST_SIDE = 256
LEAST_QUANTISED_DEPTH = 32
GPU_K_TILE_BYTES = 128
CPU_DYNAMIC_SIDE = 128


class PortableGemm(GemmSchedule):
    cpu_depths = (8192, 1024)
    """The deeper a K tile, the longer the runs in which few rows read their weights."""

    def rules(self) -> Rules:
        rules: Rules = {"rows": self.row_rule, "columns": self._columns, "depth": self._depth}
        warps = {"warps": one_of([256 // self.target.lanes], "a block has 256 threads")}
        return {**rules, **warps} if self.target.is_gpu else rules

    def _columns(self, rows: int) -> Rule:
        least = max(MMA_STEP, self.output_block)
        if self.target.is_gpu:
            most = max(least, min(rows // self.parts, power_of_two_above(self.width)))
        else:
            most = min(LARGEST_SIDE // self.parts, round_up(self.width, least))
        because = f"a tile is whole steps of {least} columns, no wider than its accumulators or y allow"
        return Rule(self._ranked(halving(most, least), self.weight_count), because)

    def _depth(self, **_: int) -> Rule:
        least = LEAST_QUANTISED_DEPTH if self.quantised else MMA_STEP
        deepest = GPU_K_TILE_BYTES // self.dtype.bytes if self.target.is_gpu else LARGEST_SIDE
        best = [max(least, min(deepest, power_of_two_above(self.full_depth)))]
        if not (self.target.is_gpu or "x" in self.quantised or "w_metadata" in self.types):
            k_tiles = sorted({ceil_div(self.full_depth, most) for most in self.cpu_depths})
            best = [round_up(ceil_div(self.full_depth, count), self._depth_step) for count in k_tiles]
        smaller = [depth for depth in halving(LARGEST_SIDE, least) if depth < best[-1]]
        because = f"a K tile is a power of two from {least}, no deeper than fast memory or the operands allow"
        return Rule(self._ranked([*best, *smaller], self.types["x"].shape[1]), because)

    def _ranked(self, sides: list[int], size: Size) -> list[int]:
        """A CPU multiplies all of a tile's padding, so a size that varies takes a short side."""
        if self.target.is_gpu or isinstance(size, int):
            return sides
        return sorted(sides, key=lambda side: side != CPU_DYNAMIC_SIDE)

    @property
    def _depth_step(self) -> int:
        """A K tile holds whole blocks of scales, unless a row has only one."""
        scales, format = self.types.get("w_scales"), self.format_of("w")
        if not (format and format.is_grouped and scales):
            return max(format.block if format else 0, MMA_STEP)
        return self.full_depth // scales.extent(2) if scales.extent(2) > 1 else MMA_STEP

    def blocks(self) -> Size:
        return self.most_tiles

    def program(self, **buffers: tl.Buffer) -> None:
        for work, _ in self.own_tiles(buffers):
            for own, place in self.products(buffers, work):
                y = epilogue(self, own, place, self.mainloop(own, place))
                self.output(own, place).store(y)

    def mainloop(self, buffers: Buffers, work: WorkTile) -> Sequence[tl.Value]:
        x, weights = self.tokens(buffers, work), self.weights(buffers, work)
        accumulators = [tl.Variable(tl.zeros((self.rows, self.columns))) for _ in weights]
        for k_tile in tl.loop(0, self.live_k_tiles(buffers)):
            tokens = x.staged("tokens", k_tile, self.depth, self.operand_dtype)
            parts = [self.staged_weights(w, k_tile) for w in weights]
            for acc, part in zip(accumulators, parts, strict=True):
                acc.set(tl.mma(tokens, part.T, acc))
        return accumulators

    @property
    def operand_dtype(self) -> DType:
        is_native = self.target.has_bf16_dot and self.types["x"].dtype == self.dtype == bf16
        return bf16 if is_native else self.target.operand_dtype(self.dtype)

    def staged_weights(self, w: Operand, k_tile: tl.Operand) -> tl.Matrix | tl.Value:
        if w.format and not self.target.is_gpu:
            return w.dequantized(k_tile, self.depth, self.operand_dtype)
        return w.staged("weights", k_tile, self.depth, self.operand_dtype)
