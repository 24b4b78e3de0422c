"""What the GEMM schedules share: the order of tiles, their operands and the epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import DType, f32
from tilegate.dialect.kernels import GroupedGemm
from tilegate.dialect.sizes import Size, ceil_div
from tilegate.dialect.targets import Target
from tilegate.passes.schedules.moe.activations import activate
from tilegate.passes.schedules.schedule import Schedule

BAND_ROW_TILES = 8
"""Row tiles that sweep the weights together, so that both factors are reused from the cache."""


def choose_row_tile(dtype: DType, target: Target) -> int:
    """The rows of a tile. It is chosen first, as the tile table and every GEMM must agree on it."""
    if not target.is_gpu:
        return 96
    return 128 if dtype.bits == 16 else 64


@dataclass(frozen=True)
class GemmBuffers:
    x: tl.Buffer
    w: tl.Buffer
    y: tl.Buffer
    tiles: tl.Buffer | None = None
    live: tl.Buffer | None = None
    route_map: tl.Buffer | None = None
    bias: tl.Buffer | None = None


@dataclass(frozen=True, eq=False)
class Work:
    """One tile of the output."""

    turn: tl.Value
    """How many tiles this block has done before."""
    group: tl.Operand
    rows: tl.Span
    column: tl.Value


class GemmSchedule(Schedule[GroupedGemm]):
    columns: int
    """Output columns of a tile. A gated tile multiplies by twice as many rows of weights."""
    depth: int

    @property
    def parts(self) -> int:
        return 2 if self.op.is_gated else 1

    @property
    def width(self) -> int:
        return self.types["y"].extent(1)

    @property
    def steps(self) -> int:
        return ceil_div(self.types["x"].extent(1), self.depth)

    @property
    def most_tiles(self) -> Size:
        table = self.types.get("tiles")
        row_tiles = table.shape[0] if table else ceil_div(self.types["y"].shape[0], self.op.row_tile)
        return row_tiles * ceil_div(self.width, self.columns)

    def work(self, buffers: GemmBuffers) -> Iterator[Work]:
        """Loops over this block's tiles."""
        row_tile, column_tiles = self.op.row_tile, ceil_div(self.width, self.columns)
        tiles, rows = buffers.tiles, buffers.y.size(0)
        live = tl.clamp(buffers.live.read(0), 0, tiles.size(0)) if tiles and buffers.live else None
        live = ceil_div(rows, row_tile) if live is None else live
        turn = tl.Variable(0)
        for number in tl.loop(tl.block_id(), live * column_tiles, tl.block_count(), carrying=[turn]):
            band = number // (BAND_ROW_TILES * column_tiles) * BAND_ROW_TILES
            height = tl.minimum(live - band, BAND_ROW_TILES)
            within = number - band * column_tiles
            entry, column = band + within % height, within // height * self.columns
            if tiles:
                group, start, stop = (tiles.read(entry, field) for field in range(3))
                yield Work(turn.get(), group, tl.Span(start, row_tile, stop), column)
            else:
                yield Work(turn.get(), 0, tl.Span(entry * row_tile, row_tile), column)
            turn.set(turn + 1)

    def token_rows(self, buffers: GemmBuffers, work: Work) -> tl.Span | tl.Value:
        """The rows of x that a tile multiplies."""
        start, size, stop = work.rows.start, work.rows.size, work.rows.stop
        if self.op.covers_rest and stop is not None:
            # The rest's weights read as zero; its rows must too, or a NaN would survive.
            stop = tl.where(tl.as_value(work.group) < buffers.w.extent(0), stop, start)
        if buffers.route_map is None or stop is None:
            return tl.Span(start, size, stop)
        row = tl.iota(size, tl.ROWS) + start
        return tl.where(row < stop, tl.as_index(buffers.route_map[tl.where(row < stop, row, -1)].load()), -1)

    def weight_rows(self, work: Work) -> list[tl.Span]:
        """The rows of the group's weights that a tile multiplies: the gate's, then the linear ones."""
        return [tl.Span(work.column + part * self.width, self.columns) for part in range(self.parts)]

    def epilogue(self, buffers: GemmBuffers, work: Work, sums: Sequence[tl.Value]) -> tl.Value:
        if buffers.bias:
            biases = [buffers.bias[work.group, rows].load().to(f32) for rows in self.weight_rows(work)]
            sums = [total + bias for total, bias in zip(sums, biases, strict=True)]
        return activate(self.op, *sums)
