"""The tiles of a grouped GEMM's output, and the order in which they are numbered."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.tile import language as tl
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

    @property
    def rows(self) -> tl.Span:
        return tl.Span(self.start, self.height, self.stop)

    @property
    def columns(self) -> tl.Span:
        return tl.Span(self.column, self.width)


@dataclass(frozen=True, eq=False)
class Tiles:
    """They are numbered down the columns of each band of row tiles, and no band spans two groups."""

    buffers: Buffers
    height: int
    width: int
    band: int
    column_tiles: int | None
    """If that is known when compiling."""
    is_one_group: bool
    may_overrun: bool
    """Whether a cluster can ask for a tile past the last. That one has no rows."""
    abreast: int
    """So many tiles in a row have consecutive numbers. They divide `column_tiles`."""

    def count(self) -> tl.Value:
        return self._row_tiles() * self._column_tiles()

    def __getitem__(self, number: tl.Value) -> WorkTile:
        row_tiles, column_tiles = self._row_tiles(), self._column_tiles()
        row_tile = tl.unsigned(tl.minimum(number // column_tiles, row_tiles - 1))
        group, start, stop, place = self._row_tile(row_tile)
        above = place % self.band
        top, within_band = (
            tl.unsigned(start - above * self.height),
            tl.unsigned(number - (row_tile - above) * column_tiles),
        )
        within_band, aside = within_band // self.abreast, within_band % self.abreast
        band_tiles = tl.clamp(ceil_div(tl.unsigned(stop - top), self.height), 1, self.band)
        stop = tl.where(number < row_tiles * column_tiles, stop, 0) if self.may_overrun else stop
        first_row, first_column = (
            top + within_band % band_tiles * self.height,
            (within_band // band_tiles * self.abreast + aside) * self.width,
        )
        return WorkTile(group, first_row, stop, first_column, self.height, self.width)

    def _row_tile(self, number: tl.Value) -> Sequence[tl.Value]:
        """A row of the tile table; see `PlanTiles`. Equal groups need none in memory."""
        if table := self.buffers.get("tiles"):
            return table_row(table, number)
        rows = self._group_rows()
        each = tl.maximum(ceil_div(rows, self.height), 1)
        group, place = (tl.as_value(0), number) if self.is_one_group else (number // each, number % each)
        return group, group * rows + place * self.height, (group + 1) * rows, place

    def _row_tiles(self) -> tl.Value:
        if table := self.buffers.get("tiles"):
            return tl.clamp(self.buffers["live"].read(0), 0, table.size(0))
        return self.buffers["w"].size(0) * ceil_div(self._group_rows(), self.height)

    def _column_tiles(self) -> tl.Operand:
        return self.column_tiles or ceil_div(self.buffers["y"].size(1), self.width)

    def _group_rows(self) -> tl.Value:
        return self.buffers["y"].size(0) // tl.maximum(self.buffers["w"].size(0), 1)
