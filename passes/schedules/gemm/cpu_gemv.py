"""Matrix-vector products on a CPU, where each block reads one long run of the weights."""

from collections.abc import Iterator

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.gemm import Gemv
from tilegate.dialect.kernels.regions import PRODUCT
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.epilogue import epilogue, epilogue_arguments, scale_and_shift
from tilegate.passes.schedules.gemm.portable import PortableGemm
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.regions import apply_epilogue
from tilegate.passes.schedules.routing.combine import shared_term
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers
from tilegate.passes.schedules.tiling import Rule, Rules, halving, power_of_two_above

WIDEST, LEAST_TILES = 512, 4
BLOCK_BYTES = 2**19
"""Of weights. Memory is slow at the start of a run, but a core that lags holds up all others."""


class CpuGemv(PortableGemm):
    name = "cpu"
    op: Gemv
    rows = 1
    cpu_depths = (65536, 8192)

    def why_it_cannot_run(self) -> str | None:
        return "it is for a CPU" if self.target.is_gpu else None

    def rules(self) -> Rules:
        return {"columns": self._columns, "depth": self._depth}

    def _columns(self, rows: int = 1) -> Rule:
        best = min(
            WIDEST,
            power_of_two_above(self.width * self.op.top_k // LEAST_TILES),
            power_of_two_above(self.width),
            power_of_two_above(BLOCK_BYTES // self.column_bytes),
        )
        return Rule(
            halving(max(best, MMA_STEP), MMA_STEP), "a tile is whole vectors, and cores share the tiles"
        )

    @property
    def column_bytes(self) -> int:
        return self.parts * self.types["w"].extent(2) * self.types["w"].dtype.bytes

    def work(self) -> None:
        return None

    @property
    def matrices(self) -> int:
        """Those that each row of y reads."""
        return 1

    def blocks(self) -> Size:
        tiles = self.types["y"].shape[0] * self.column_tiles(self.columns)
        each = max(1, BLOCK_BYTES // (self.matrices * self.columns * self.column_bytes))
        return sizes.minimum(tiles, ceil_div(tiles, each * sizes.CORES) * sizes.CORES)

    def own_places(self, buffers: Buffers) -> Iterator[tuple[tl.Value, tl.Value]]:
        """A loop over the row and the first column of this block's tiles, which are neighbours."""
        across = self.column_tiles(self.columns)
        count = buffers["y"].size(0) * across
        each, rest = count // tl.block_count(), count % tl.block_count()
        first, stop = (n * each + tl.minimum(n, rest) for n in (tl.block_id(), tl.block_id() + 1))
        for tile in tl.loop(first, stop):
            yield tl.unsigned(tile) // across, tl.unsigned(tile) % across * self.columns

    def tile(self, buffers: Buffers, row: tl.Value, column: tl.Value, *choice: tl.Operand) -> WorkTile:
        group = self.matrix_of(buffers["ids"].read(*choice)) if "ids" in buffers else tl.as_value(0)
        return WorkTile(group, row, row + 1, column, 1, self.columns)

    def matrix_of(self, expert: tl.Value) -> tl.Value:
        number = tl.as_index(expert) - self.op.expert_offset
        return tl.where((number >= 0) & (number < self.types["w"].extent(0)), number, -1)

    def tokens(self, buffers: Buffers, work: WorkTile) -> Operand:
        return Operand.of(self.op, buffers, "x", rows=tl.Span(work.start // self.op.top_k, 1))

    def program(self, **buffers: tl.Buffer) -> None:
        for row, column in self.own_places(buffers):
            for own, work in self.products(buffers, self.tile(buffers, row, column, row)):
                self.output(own, work).store(epilogue(self, own, work, self.mainloop(own, work)))


class CpuCombiningGemv(CpuGemv):
    """A tile goes through all of its token's experts."""

    @property
    def matrices(self) -> int:
        return self.types["ids"].extent(1)

    def tokens(self, buffers: Buffers, work: WorkTile) -> Operand:
        return Operand.of(self.op, buffers, "x", rows=work.rows)

    def program(self, **buffers: tl.Buffer) -> None:
        for token, column in self.own_places(buffers):
            total = tl.Variable(tl.zeros((1, self.columns)))
            for choice in tl.loop(0, self.matrices):
                work = self.tile(buffers, token * self.matrices + choice, column, token, choice)
                (w,), (acc,) = self.weights(buffers, work), self.mainloop(buffers, work)
                term = scale_and_shift(self, buffers, work, w, acc)
                if "weights" in buffers:
                    term = term * buffers["weights"].read(token, choice).to(f32)
                total += tl.where(work.group >= 0, term, 0.0)
            own = WorkTile(tl.as_value(0), token, token + 1, column, 1, self.columns)
            shared = shared_term(buffers, token, own.columns)
            y = total.get() if shared is None else total + shared
            if region := self.op.epilogue:
                y = apply_epilogue(region, epilogue_arguments(self, buffers, own) | {PRODUCT: y})
            buffers["y"][token, own.columns].store(y)
