"""What the GEMM schedules share: the problem's shape, and the operands of a tile."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from math import expm1
from typing import Any, ClassVar

from tilegate.dialect.formats import FORMATS, Format
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME, DType
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.kernels.gemm import GroupedGemm, SplitKGemm, count_products, numbered, of_product
from tilegate.dialect.kernels.quantization import decoded_depth
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.tiles import Tiles, WorkTile
from tilegate.passes.schedules.gemm.tiling import row_rule
from tilegate.passes.schedules.quantization.operands import Operand, Rows
from tilegate.passes.schedules.schedule import Buffers, Schedule
from tilegate.passes.schedules.tile_scheduler import round_robin
from tilegate.passes.schedules.tiling import Rule
from tilegate.passes.work import PROMPT, Work, typical

TYPICAL_SIZE = 1024
"""What tilings are chosen for, in place of an N or K that is known only at run time."""
GROUPS = (32, 64, 128, 256, 512, 1024)
"""The rows of an expert that tilings are ranked for, where they have no bound."""
DECODING_ROWS = 64
"""Decoding a weight takes as long as multiplying it by so many tokens."""


class GemmSchedule(Schedule[GroupedGemm]):
    """A tile is `rows` x `columns` x `depth`: M, N and K."""

    rows: int
    columns: int
    """Of the output. A gated tile multiplies by twice as many rows of weights."""
    depth: int
    band = 8
    """Row tiles that sweep the weights together, so that both operands are reused from L2."""
    is_swapped: ClassVar[bool] = False
    """Whether neighbouring rows of weights go to different threads."""

    @property
    def wanted_rows(self) -> int:
        """What selection goes by, as it comes before the tiling."""
        rows = self.op.table_rows or self.op.tiling.get("rows")
        return rows if isinstance(rows, int) else row_rule(self.dtype, self.target).values[0]

    def row_rule(self) -> Rule:
        if rows := self.op.table_rows:
            return Rule([rows], "route-experts has built the tile table for that; edit an earlier dump")
        return row_rule(self.dtype, self.target)

    @property
    def is_routed(self) -> bool:
        return "groups" in self.types or "tiles" in self.types

    @property
    def is_dense(self) -> bool:
        """Whether all rows meet one matrix, whose shape is known."""
        w = self.types["w"]
        return not self.is_routed and w.shape[0] == 1 and self.has_fixed_weights and 0 not in w.shape

    @cached_property
    def is_small_variant(self) -> bool:
        """Whether it is a dense GEMM's variant for a bounded number of rows."""
        return self.op.most_rows is not None and self.is_dense

    @cached_property
    def dtype(self) -> DType:
        return BY_NAME[self.op.dtype]

    @cached_property
    def splits(self) -> int:
        return self.types["y"].extent(1) if isinstance(self.op, SplitKGemm) else 1

    @cached_property
    def parts(self) -> int:
        """The gate and the linear part, or just one."""
        return 2 if self.op.is_gated else 1

    @property
    def gathers_parts(self) -> bool:
        """Whether it takes interleaved rows apart as it loads them, so that a thread has both parts."""
        return (
            self.is_swapped and self.op.interleaved and not ("row_bias" in self.types or self.op.transposed)
        )

    def format_of(self, array: str) -> Format | None:
        return FORMATS.get(self.op.options.get(f"{array}_format", ""))

    @cached_property
    def quantised(self) -> list[str]:
        return [name for name in ("x", "w") if self.format_of(name)]

    @cached_property
    def scale_blocks(self) -> list[int]:
        """For each product's weights with scales in blocks, the columns that share one."""
        names = (numbered("w_scales", number) for number in range(count_products(self.types)))
        counts = [self.types[name].extent(2) for name in names if name in self.types]
        if (format := self.format_of("w")) is None:
            return []
        fixed = format.block_size("w_metadata" in self.types)
        return [self.full_depth // count if format.is_grouped else fixed for count in counts]

    @property
    def has_fixed_weights(self) -> bool:
        """Whether each matrix has a shape that is known when compiling."""
        return all(isinstance(size, int) for size in self.types["w"].shape[1:])

    @property
    def weight_count(self) -> Size:
        """The rows of a matrix of w, were it not transposed, and those of any other products."""
        others = (self.types[numbered("w", n)].extent(1) for n in range(1, count_products(self.types)))
        return sum(others, self.types["w"].shape[2 if self.op.transposed else 1])

    @cached_property
    def widths(self) -> list[int]:
        """Of each result."""
        count = 1 if self.op.paired else count_products(self.types)
        return [self.types[numbered("y", n)].extent(-1) for n in range(count)] if count > 1 else [self.width]

    def column_tiles(self, columns: int) -> int:
        """No tile spans two results."""
        return sum(ceil_div(width, columns) for width in self.widths)

    @cached_property
    def width(self) -> int:
        return _planned(self.weight_count) // self.parts

    @cached_property
    def full_depth(self) -> int:
        if "w" in self.quantised:
            return decoded_depth("w", self.types, self.op.options)
        return _planned(self.types["w"].shape[1 if self.op.transposed else 2])

    @property
    def k_tiles(self) -> int:
        """Of K, or of its longest split."""
        return ceil_div(self.full_depth, self.depth * self.splits)

    def live_k_tiles(self, buffers: Buffers) -> tl.Operand:
        return self.k_tiles if self.has_fixed_weights else ceil_div(buffers["x"].size(1), self.depth)

    @cached_property
    def output_block(self) -> int:
        """Columns that share a scale, and so must lie in one tile."""
        format = self.format_of("y")
        return format.block or 1 if format else 1

    def stored_columns(self, columns: Any) -> Any:
        format = self.format_of("y")
        return columns // (format.per_byte if format else 1)

    @property
    def most_tiles(self) -> Size:
        table, groups, rows = self.types.get("tiles"), self.types["w"].shape[0], self.types["y"].shape[0]
        equal_tiles = groups * ceil_div(rows // sizes.maximum(groups, 1), self.rows)
        width = self.weight_count // self.parts
        across = self.column_tiles(self.columns) if self.has_fixed_weights else ceil_div(width, self.columns)
        return (table.shape[0] if table else equal_tiles) * across

    def work(self) -> Work | None:
        """At the most rows that it takes."""
        w, y = self.types["w"], self.types["y"]
        if not w.is_fixed:
            return None
        return self.work_of_groups(
            typical(y.shape[0], self.op.most_rows or max(PROMPT, GROUPS[-2] * w.extent(0)))
        )

    def workloads(self) -> list[Work]:
        """Of experts, whose tiles' rows their tables have settled. `dense_variants` ranks a dense GEMM's."""
        w = self.types["w"]
        if not (self.is_routed and w.is_fixed) or self.quantised or self.rows != self.wanted_rows:
            return []
        rows, most, groups = self.types["y"].shape[0], self.op.most_rows, w.extent(0)
        usual = [most // share for share in (1, 4, 16)] if most else [each * groups for each in GROUPS]
        return [self.work_of_groups(count) for count in ([rows] if isinstance(rows, int) else usual)]

    def work_of_groups(self, rows: int) -> Work:
        """Where rows choose their groups at random, some get none, and the others end in half a tile."""
        groups = self.types["w"].extent(0)
        if self.is_routed:
            groups = max(round(groups * -expm1(-rows / groups)), 1)
            runs = max(groups, rows // self.rows + groups // 2)
            work = self.work_at(min(ceil_div(rows, runs), self.rows))
        else:
            groups = runs = max(min(groups, rows), 1)
            work = self.work_at(ceil_div(rows, groups))
        return work._replace(
            sizes=f"{rows} rows", tiles=runs * work.tiles, memory_bytes=groups * work.memory_bytes
        )

    @cached_property
    def weight_bytes(self) -> float:
        """Of one weight, as it is stored."""
        w = self.types["w"]
        return w.extent(2) * w.dtype.bytes / self.full_depth

    def work_at(self, rows: int) -> Work:
        """For one block to a tile, whose loop is double-buffered."""
        x, w, y = (self.types[name] for name in "xwy")
        weight_rows, depth, splits = self.parts * self.columns, self.k_tiles * self.depth, self.splits
        live_rows, row_tiles = min(rows, self.rows), ceil_div(rows, self.rows)
        stage_bytes = self.depth * (self.rows * x.dtype.bytes + weight_rows * self.weight_bytes)
        return Work(
            sizes=f"{rows} rows",
            tiles=row_tiles * self.column_tiles(self.columns) * splits,
            memory_bytes=self.parts * self.width * w.extent(2) * w.dtype.bytes,
            loaded_bytes=int(depth * (live_rows * x.dtype.bytes + weight_rows * self.weight_bytes)),
            stored_bytes=live_rows * self.columns * y.dtype.bytes,
            flops=2 * self.rows * weight_rows * depth,
            round_trips=self.k_tiles,
            resident=max(1, int(self.target.smem_bytes / (2 * stage_bytes))),
        )

    @property
    def stays_inside(self) -> bool:
        """Whether tiles overlap rather than reach past the last row."""
        return False

    def strip(self, rows: tl.Value, height: tl.Operand) -> tl.Operand:
        """See `Tiles`. More than one needs weights of a fixed shape."""
        return 1

    def tile_height(self, rows: tl.Value) -> tl.Operand:
        return self.rows

    def tiles(self, buffers: Buffers) -> Tiles:
        across = self.column_tiles(self.columns) if self.has_fixed_weights else None
        kind = self.types["w"].shape[0] == 1, self.cluster > 1, self.stays_inside
        height = self.tile_height(rows := buffers["y"].size(0))
        strip = self.strip(rows, height)
        return Tiles(buffers, height, self.rows, self.columns, self.band, across, *kind, strip)

    def products(self, buffers: Buffers, work: WorkTile) -> Iterator[tuple[Buffers, WorkTile]]:
        """A branch for each result. The one that the tile lies in runs, as if it were the only one."""
        if "y_1" not in buffers:
            yield buffers, work
            return
        for number, (is_inside, own) in enumerate(self.within_results(work)):
            with tl.when(is_inside):
                yield of_product(buffers, number), own

    def within_results(self, work: WorkTile) -> Iterator[tuple[tl.Value, WorkTile]]:
        """For each of several results, whether the tile lies in it, and where. The last has no end."""
        starts = [0, *accumulate(round_up(width, self.columns) for width in self.widths[:-1])]
        for start, stop in zip(starts, [*starts[1:], 2**31 - 1], strict=True):
            column = tl.unsigned(work.column // work.width - start // work.width) * work.width
            yield (work.column >= start) & (work.column < stop), replace(work, column=column)

    def own_tiles(self, buffers: Buffers) -> Iterator[tuple[WorkTile, tl.Value]]:
        """A loop over this block's tiles, each with the count of its earlier ones."""
        tiles = self.tiles(buffers)
        for number, iteration in round_robin(tiles.count(), cluster=self.cluster):
            yield tiles[number], iteration

    def sources(self, buffers: Buffers, work: WorkTile) -> Rows:
        """The tile's part of the route map, with -1 past its group's end."""
        if "route_map" not in buffers:
            return work.rows
        row = tl.iota(work.height, tl.ROWS) + work.start
        is_live = row < work.stop
        return tl.where(is_live, tl.as_index(buffers["route_map"][tl.where(is_live, row, -1)].load()), -1)

    def tokens(self, buffers: Buffers, work: WorkTile) -> Operand:
        """The rows of x that a tile multiplies."""
        rows = self.sources(buffers, work)
        if isinstance(rows, tl.Value) and self.op.top_k > 1:
            rows = tl.where(rows < 0, -1, tl.unsigned(rows) // self.op.top_k)
        if isinstance(rows, tl.Span) and self.stays_inside:
            rows = tl.Span(rows.start, rows.size)
        return Operand.of(self.op, buffers, "x", rows=rows)

    def weight_rows(self, work: WorkTile) -> list[Rows]:
        """The gate's rows, then the linear ones; or, if they stay interleaved, the two halves of both."""
        if self.op.paired:
            return [tl.Span(work.column, work.width)] * 2
        if self.gathers_parts:
            return [2 * (tl.iota(work.width, tl.ROWS) + work.column) + part for part in range(2)]
        if self.op.interleaved:
            return [tl.Span(2 * work.column + part * work.width, work.width) for part in range(2)]
        return [tl.Span(work.column + part * self.width, work.width) for part in range(self.parts)]

    def weights(self, buffers: Buffers, work: WorkTile) -> list[Operand]:
        pairs = zip(self.part_buffers(buffers), self.weight_rows(work), strict=True)
        return [Operand.of(self.op, own, "w", work.group, rows=rows) for own, rows in pairs]

    def part_buffers(self, buffers: Buffers) -> list[Buffers]:
        return [of_product(buffers, part) if self.op.paired else buffers for part in range(self.parts)]

    def output(self, buffers: Buffers, work: WorkTile) -> tl.Matrix:
        columns = tl.Span(self.stored_columns(work.column), self.stored_columns(work.width))
        return buffers["y"][work.rows, columns]


def _planned(size: Size) -> int:
    return max(size, 1) if isinstance(size, int) else TYPICAL_SIZE
