"""The tiles of a grouped GEMM's output, and the order in which they are numbered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.schedule import Buffers, table_row


@dataclass(frozen=True, eq=False)
class WorkTile:
    group: tl.Value
    start: tl.Value
    stop: tl.Value
    """Where its group's rows end."""
    column: tl.Value
    height: int
    width: int
    readers: tl.Operand = 1
    """The tiles that read its weights at about the same time."""

    @property
    def rows(self) -> tl.Span:
        return tl.Span(self.start, self.height, self.stop)

    @property
    def columns(self) -> tl.Span:
        return tl.Span(self.column, self.width)

    def shortened(self, heights: Sequence[int]) -> Iterator["WorkTile"]:
        """A branch for each of the rising `heights`. The first that holds all its rows runs."""
        if len(heights) == 1:
            yield self
            return
        rows = tl.clamp(self.stop - self.start, 1, heights[-1])
        for lower, height in pairwise([0, *heights]):
            with tl.when((rows > lower) & (rows <= height)):
                yield replace(self, height=height)


class TileVariable:
    """Carries a work tile's place into the next iteration. At first it has no rows."""

    def __init__(self) -> None:
        self.start, self.stop, self.column_tile = tl.Variable(0), tl.Variable(0), tl.Variable(0)

    def set(self, work: WorkTile) -> None:
        self.start.set(work.start)
        self.stop.set(work.stop)
        self.column_tile.set(work.column // work.width)

    def subtile(self, shape: Shape, down: int = 0, across: int = 0, of: int = 1) -> WorkTile:
        """Where the tile is `of` subtiles wide."""
        height, width = shape
        column = tl.unsigned(self.column_tile * of + across) * width
        return WorkTile(tl.as_value(0), self.start + down * height, self.stop.get(), column, height, width)


@dataclass(frozen=True, eq=False)
class Tiles:
    """They are numbered down the strips of each band of row tiles, and no band spans two groups."""

    buffers: Buffers
    height: tl.Operand
    """From one tile to the next."""
    most_height: int
    width: int
    band: int
    column_tiles: int | None
    """If that is known when compiling."""
    is_one_group: bool
    may_overrun: bool
    """Whether a cluster can ask for a tile past the last. That one repeats the last, without rows."""
    stays_inside: bool
    """Whether the last tile moves up to end with the rows. The one before it then stops early."""
    strip: tl.Operand = 1
    """The tiles that are numbered across before the next row's."""

    def count(self) -> tl.Value:
        return self._row_tiles() * self._column_tiles()

    def __getitem__(self, number: tl.Value) -> WorkTile:
        row_tiles, column_tiles = self._row_tiles(), self._column_tiles()
        last = row_tiles * column_tiles - 1
        is_live, number = number <= last, tl.unsigned(tl.minimum(number, tl.maximum(last, 0)))
        row_tile = number // column_tiles
        group, start, stop, place = self._row_tile(row_tile)
        above = place % self.band
        top = tl.unsigned(start - above * self.height)
        within_band = tl.unsigned(number - (row_tile - above) * column_tiles)
        if "tiles" in self.buffers:
            band_tiles = tl.clamp(ceil_div(tl.unsigned(stop - top), self.height), 1, self.band)
            strips = within_band // self.strip // band_tiles
        else:  # so that every divisor is a size, which is far cheaper
            each = self._group_tiles()
            lowest, is_whole = tl.unsigned(each - 1) % self.band + 1, place - above + self.band < each
            band_tiles = tl.where(is_whole, self.band, lowest)
            strips = tl.where(is_whole, *(within_band // self.strip // n for n in (self.band, lowest)))
        down, across = self._within_strip(within_band - strips * self.strip * band_tiles, strips)
        start, column = top + down * self.height, across * self.width
        if self.stays_inside:
            latest = tl.maximum(stop - self.height, 0)
            start, stop = tl.unsigned(tl.minimum(start, latest)), tl.where(start < latest, latest, stop)
        stop = tl.where(is_live, stop, 0) if self.may_overrun else stop
        return WorkTile(group, start, stop, column, self.most_height, self.width, band_tiles)

    def _within_strip(self, number: tl.Value, strip: tl.Value) -> tuple[tl.Value, tl.Value]:
        """A tile's row and column in its band. The last strip may be narrower."""
        left, rest = strip * self.strip, tl.unsigned(number)
        down, across = rest // self.strip, rest % self.strip
        if self.column_tiles and (isinstance(self.strip, tl.Value) or self.column_tiles % self.strip):
            narrow = tl.maximum(tl.as_value(self.column_tiles) % self.strip, 1)
            is_last = left + self.strip > self.column_tiles
            down, across = tl.where(is_last, rest // narrow, down), tl.where(is_last, rest % narrow, across)
        return tl.unsigned(down), tl.unsigned(left + across)

    def _row_tile(self, number: tl.Value) -> Sequence[tl.Value]:
        """A row of the tile table; see `PlanTiles`. Equal groups need none in memory."""
        if table := self.buffers.get("tiles"):
            return table_row(table, number)
        rows, each = self._group_rows(), self._group_tiles()
        group, place = (tl.as_value(0), number) if self.is_one_group else (number // each, number % each)
        return group, group * rows + place * self.height, (group + 1) * rows, place

    def _row_tiles(self) -> tl.Value:
        if table := self.buffers.get("tiles"):
            return tl.clamp(self.buffers["live"].read(0), 0, table.size(0))
        return self.buffers["w"].size(0) * ceil_div(self._group_rows(), self.height)

    def _column_tiles(self) -> tl.Operand:
        return self.column_tiles or ceil_div(self.buffers["y"].size(1), self.width)

    def _group_tiles(self) -> tl.Value:
        return tl.maximum(ceil_div(self._group_rows(), self.height), 1)

    def _group_rows(self) -> tl.Value:
        return self.buffers["y"].size(0) // tl.maximum(self.buffers["w"].size(0), 1)


class HalvedTiles(Tiles):
    """The left and the right half of each, in turn."""

    def count(self) -> tl.Value:
        return 2 * super().count()

    def __getitem__(self, number: tl.Value) -> WorkTile:
        whole, width = super().__getitem__(number // 2), self.width // 2
        return replace(whole, column=whole.column + number % 2 * width, width=width)


class SplitTailTiles(Tiles):
    """Where the last wave would leave half of the blocks idle, two blocks share each of its tiles' rows."""

    def count(self) -> tl.Value:
        return super().count() + self._split()

    def __getitem__(self, number: tl.Value) -> WorkTile:
        whole, half = super().count() - self._split(), self.most_height // 2
        past = tl.unsigned(tl.maximum(number - whole, 0))
        work = super().__getitem__(tl.unsigned(number - past + past // 2))
        start = work.start + past % 2 * half
        stop = tl.where(number < whole, work.stop, tl.minimum(work.stop, start + half))
        return replace(work, start=start, stop=stop)

    def _split(self) -> tl.Value:
        tail = tl.unsigned(super().count()) % tl.block_count()
        return tl.where(2 * tail <= tl.block_count(), tail, 0)
