"""The kernels that quantise whole matrices, and the one that decodes them."""

from tilegate.dialect.formats import FORMATS, LEAST_GROUP
from tilegate.dialect.ir.dtypes import LARGEST, f32, i8
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.quantization import Decode, Encode, EncodeGroups, FindScales
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.quantization import formats
from tilegate.passes.schedules.quantization.decoding import Decoder
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.schedule import OpT, Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rule, Rules, one_of, power_of_two_above

ROWS, COLUMNS = 32, 128


class Regions(Schedule[OpT]):
    """One block for each `rows` by `columns` of a stack of matrices."""

    rows: int
    columns: int
    matrices = "x"

    def rules(self) -> Rules:
        rows = one_of([ROWS, ROWS // 2], "a block's threads hold its whole tile in registers")
        return {"rows": rows, "columns": self.column_rule}

    def column_rule(self, **_: int) -> Rule:
        return Rule([COLUMNS], "a tile spans whole blocks of scales")

    def blocks(self) -> Size:
        stack, rows, columns = self.types[self.matrices].shape
        return stack * ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def place(self, matrices: tl.Buffer) -> tuple[tl.Value, tl.Value, tl.Value]:
        """This block's matrix, and its number down and across it."""
        down, across = ceil_div(matrices.size(1), self.rows), ceil_div(matrices.extent(2), self.columns)
        return tl.block_id() // across // down, tl.block_id() // across % down, tl.block_id() % across


class PortableFindScales(Regions[FindScales]):
    def rules(self) -> Rules:
        sides = zip(("rows", "columns"), self.op.region, strict=True)
        return {key: one_of([side], "a block finds the scale of one region") for key, side in sides}

    def program(self, x: tl.Buffer, divisors: tl.Buffer, rows: tl.Buffer | None = None) -> None:
        matrix, down, across = self.place(x)
        down = rows.read(down) if rows else down
        height = min(ROWS, power_of_two_above(self.rows))
        columns = min(ROWS * COLUMNS // max(height, 4), power_of_two_above(self.columns))
        amax = tl.Variable(tl.zeros((height, columns)))
        for row in tl.loop(down * self.rows, (down + 1) * self.rows, height):
            for column in tl.loop(across * self.columns, (across + 1) * self.columns, columns):
                amax.set(
                    tl.maximum(
                        amax, abs(x[matrix, tl.Span(row, height), tl.Span(column, columns)].load().to(f32))
                    )
                )
        largest = tl.reduce("max", tl.reduce("max", amax, tl.COLUMNS), tl.ROWS)
        divisors[matrix, down, across].store(tl.maximum(largest * (1 / self.op.largest), formats.LEAST_SCALE))


class PortableEncode(Regions[Encode]):
    def column_rule(self, **_: int) -> Rule:
        block = FORMATS[self.op.format].block_size(self.op.sparse)
        return Rule([block or COLUMNS], "each row of a tile has one scale")

    def program(
        self,
        x: tl.Buffer,
        y: tl.Buffer,
        divisors: tl.Buffer | None = None,
        rows: tl.Buffer | None = None,
        y_scales: tl.Buffer | None = None,
        y_metadata: tl.Buffer | None = None,
    ) -> None:
        matrix, down, across = self.place(x)
        format, row = FORMATS[self.op.format], tl.iota(self.rows, tl.ROWS) + down * self.rows
        row = tl.where(row < rows.size(0), rows[row].load(), -1) if rows else row
        own = row if rows else tl.Span(down * self.rows, self.rows)

        def store(buffer: tl.Buffer, tile: tl.Value) -> None:
            width = tile.shape[tl.COLUMNS]
            buffer[matrix, own, tl.Span(across * width, width)].store(tile)

        numbers = x[matrix, own, tl.Span(across * self.columns, self.columns)].load().to(f32)
        if divisors:
            region_rows, region_columns = self.op.region
            region = tl.unsigned(row) // region_rows
            numbers = numbers * (
                1.0 / divisors[matrix, region, across * self.columns // region_columns].load()
            )
        if y_scales:
            stored, scales = formats.encode(format, numbers, y.dtype, self.op.scale_rule)
            store(y_scales, scales)
        else:
            stored = formats.round_to(format, numbers, y.dtype)
        if y_metadata:
            stored, places = formats.prune(format, stored)
            store(y_metadata, places)
        store(y, stored)


class PortableEncodeGroups(Regions[EncodeGroups]):
    """A block reads one group of each of its rows twice: for their range, and to round them."""

    def column_rule(self, **_: int) -> Rule:
        return Rule([self.op.group_size], "a block takes one group of each row")

    def program(
        self, x: tl.Buffer, y: tl.Buffer, y_scales: tl.Buffer, y_zero_points: tl.Buffer | None = None
    ) -> None:
        matrix, down, across = self.place(x)
        format, rows = FORMATS[self.op.format], tl.Span(down * self.rows, self.rows)
        width = min(COLUMNS, power_of_two_above(max(self.columns, LEAST_GROUP)))
        steps = ceil_div(self.columns, width)

        def window(buffer: tl.Buffer, step: tl.Value, size: int) -> tl.Matrix:
            return buffer[matrix, rows, tl.Span((across * steps + step) * size, size)]

        below, above = tl.Variable(tl.zeros((self.rows, 1))), tl.Variable(tl.zeros((self.rows, 1)))
        for step in tl.loop(0, steps):
            numbers = window(x, step, width).load().to(f32)
            below.set(tl.maximum(below, tl.reduce("max", -numbers, tl.COLUMNS)))
            above.set(tl.maximum(above, tl.reduce("max", numbers, tl.COLUMNS)))
        least, largest = (
            (codes[0], codes[-1]) if (codes := format.integers) else (-LARGEST[y.dtype], LARGEST[y.dtype])
        )
        needed = (
            (below + above) * (1 / (largest - least))
            if y_zero_points
            else tl.maximum(above * (1 / largest), below * (-1 / least))
        )
        y_scales[matrix, rows, across].store(scale := needed.to(y_scales.dtype))
        inverse, zero = formats.inverse(scale.to(f32)), None
        if y_zero_points:
            zero = formats.round_to(FORMATS["int8"], tl.minimum(below * inverse + least, float(largest)), i8)
            y_zero_points[matrix, rows, across].store(zero)
        for step in tl.loop(0, steps):
            numbers = window(x, step, width).load().to(f32) * inverse
            stored = formats.round_to(format, numbers if zero is None else numbers + zero.to(f32), y.dtype)
            window(y, step, width // format.per_byte).store(stored)


class PortableDecode(Regions[Decode]):
    matrices = "y"

    def program(self, **buffers: tl.Buffer) -> None:
        matrix, down, across = self.place(buffers["y"])
        rows = tl.Span(down * self.rows, self.rows)
        w = Operand.of(self.op, buffers, "w", matrix, rows=rows)
        assert w.format
        numbers = w.decoded(w.window(across, self.columns).load(), across, Decoder(w.format, f32))
        if (scale := w.row_scale()) is not None:
            numbers = numbers * scale
        buffers["y"][matrix, rows, tl.Span(across * self.columns, self.columns)].store(numbers)


register_schedules(FindScales, PortableFindScales)
register_schedules(Encode, PortableEncode)
register_schedules(EncodeGroups, PortableEncodeGroups)
register_schedules(Decode, PortableDecode)
