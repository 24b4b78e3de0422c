"""Few rows to an expert on Hopper, with quantised weights: a producer feeds the warps of `swapped`.

A block has its SM alone. Blocks that shared one would pile up on the SMs that the launch before leaves first.
"""

from collections.abc import Mapping
from functools import cached_property

from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.gemm.epilogue import epilogue
from tilegate.passes.schedules.gemm.hopper_mixed import HopperMixedGemm, fill_blocks, source_of
from tilegate.passes.schedules.gemm.swapped import LANE_RUN
from tilegate.passes.schedules.gemm.tile_queue import TileQueue
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization.decoding import Decoder
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, halving, one_of

WEIGHT_ROWS, ROW_BYTES = 128, 256
"""Of a stage. Fewer rows would leave too few warps to decode, and more a last wave too long."""
DECODED_DEPTH = 128


class HopperSwappedMixedGemm(HopperMixedGemm):
    name = "hopper_swapped_mixed"
    PRODUCER_REGISTERS = 96

    @cached_property
    def decoder(self) -> Decoder:
        format = self.format_of("w")
        assert format
        return Decoder(format, self.dtype, is_shuffled=True, may_fold=True)

    def why_not_this_shape(self) -> str | None:
        is_few = self.streams_experts and self.wanted_rows == FEW_ROWS
        return self.why_not_these_rows() if is_few else "it is for a variant of few rows to an expert"

    def rules(self) -> Rules:
        return {
            "rows": one_of([FEW_ROWS], "the tokens are the narrow side of an MMA"),
            "columns": one_of([WEIGHT_ROWS // self.parts], "eight warps take 16 rows of weights each"),
            "depth": self._depth,
            "stages": lambda **_: Stages(enough=4),
        }

    def _depth(self, rows: int, columns: int) -> Rule:
        depths = halving(ROW_BYTES * self.decoder.format.per_byte, DECODED_DEPTH)
        depths.sort(key=lambda depth: ceil_div(self.full_depth, depth) * (depth + DECODED_DEPTH // 4))
        return Rule(depths, f"a K tile is at least {DECODED_DEPTH} deep, and at most {ROW_BYTES} B")

    def stage_buffers(self) -> dict[str, tuple[Shape, DType]]:
        units = {"units": ((WEIGHT_ROWS, 1), f32)} if self.decoder.is_folded else {}
        return super().stage_buffers() | units

    def load_tile(
        self, buffers: Buffers, work: WorkTile, operands: Pipeline, iteration: tl.Value, multicast: bool
    ) -> None:
        """The weights set out first, as the scales come from device memory too."""
        x, weights = self.tokens(buffers, work), self.weights(buffers, work)
        for k_tile in tl.loop(0, self.k_tiles):
            with operands.produce(iteration * self.k_tiles + k_tile) as stage:
                self.fill(stage, buffers, work, x, k_tile, multicast)
                blocks = [self._blocks(w.block_windows(k_tile, self.depth)) for w in weights]
                for sources, rows in zip(blocks, self.slices(self.columns), strict=True):
                    for name, source in sources.items():
                        fill_blocks(stage, source, stage[name][rows, :])

    def _blocks(self, windows: dict[str, tl.Matrix]) -> Mapping[str, tl.Matrix | tl.Value]:
        if self.decoder.is_folded:
            return self.decoder.folded(windows["scales"].load(run=8))
        return {name: source_of(window) for name, window in windows.items()}

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        """Decoding leaves no time for idle MMAs, so a tile that is half empty gets a loop of its own."""
        for _, iteration in round_robin(self.tiles(buffers).count()):
            for work in queue.take(iteration).shortened([self.rows // 2, self.rows]):
                acc = tl.Variable(tl.zeros((WEIGHT_ROWS, work.height)))
                for item in tl.loop(iteration * self.k_tiles, (iteration + 1) * self.k_tiles):
                    with operands.consume(item) as stage:
                        acc += self._products(stage, work.height)
                sums = [part.T for part in self.parted(acc.get())]
                self.output(buffers, work).store(epilogue(self, buffers, work, sums))

    def _products(self, stage: Stage, height: int) -> tl.Value:
        load, products = self.stored(stage, DECODED_DEPTH), tl.zeros((WEIGHT_ROWS, height))
        for first in range(0, self.depth, DECODED_DEPTH):
            weights = self.decoder(*load(first))
            tokens = self.decoder.ordered(stage["tokens"][:height, first : first + DECODED_DEPTH].load())
            products = tl.mma(weights, tokens.T, products, run=LANE_RUN)
        return products * self.joined(units) if (units := stage.get("units")) else products
