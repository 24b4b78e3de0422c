"""The GEMM's epilogue: scales, biases, the activation or a fused region, and quantising."""

from collections.abc import Sequence
from dataclasses import replace

from tilegate.dialect.formats import Format
from tilegate.dialect.graph.moe import GATE_CONSTANTS
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.kernels.gemm import numbered, of_product
from tilegate.dialect.kernels.regions import PRODUCT
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.types import is_tile
from tilegate.passes.schedules.activations import activate
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.tiles import TileVariable, WorkTile
from tilegate.passes.schedules.quantization import formats
from tilegate.passes.schedules.quantization.operands import Operand, loaded
from tilegate.passes.schedules.regions import apply_epilogue, argument_windows, load_arguments
from tilegate.passes.schedules.schedule import Buffers


def epilogue_arguments(gemm: GemmSchedule, buffers: Buffers, work: WorkTile) -> dict[str, tl.Value]:
    """What a fused epilogue reads. A small tile has the registers to load them before its mainloop."""
    region = gemm.op.epilogue
    return load_arguments(region, buffers, work.rows, work.columns) if region else {}


def epilogue(
    gemm: GemmSchedule,
    buffers: Buffers,
    work: WorkTile,
    accumulators: Sequence[tl.Value],
    arguments: dict[str, tl.Value] | None = None,
) -> tl.Value:
    """The tile of y as it is stored, from an accumulator for each of `weight_rows`."""
    op = gemm.op
    operands = zip(gemm.part_buffers(buffers), gemm.weights(buffers, work), accumulators, strict=True)
    parts = [scale_and_shift(gemm, own, work, weights, acc) for own, weights, acc in operands]
    if op.interleaved and not gemm.gathers_parts:
        parts = tl.deinterleave(tl.concatenate(parts, tl.COLUMNS), 2, tl.COLUMNS)
    constants = {key: op.options[key] for key in GATE_CONSTANTS if key in op.options}
    constants |= {key: buffers[key].read(work.group).to(f32) for key in GATE_CONSTANTS if key in buffers}
    if region := op.epilogue:
        products = {numbered(PRODUCT, number): part for number, part in enumerate(parts)}
        y = apply_epilogue(region, products | (arguments or epilogue_arguments(gemm, buffers, work)))
    else:
        y = activate(op.activation, *parts, **constants)
    if op.covers_rest:
        y = tl.where(work.group < buffers["w"].extent(0), y, 0.0)
    format = gemm.format_of("y")
    return _quantize(format, gemm.width, buffers, work, y) if format else y.to(buffers["y"].dtype)


def scale_and_shift(
    gemm: GemmSchedule, buffers: Buffers, work: WorkTile, weights: Operand, acc: tl.Value
) -> tl.Value:
    if (scale := gemm.tokens(buffers, work).row_scale()) is not None:
        acc = acc * scale
    scale = weights.row_scale()
    if "w_row_scales_1" in buffers:
        for number, (is_inside, own) in enumerate(gemm.within_results(work)):
            other = gemm.weights(of_product(buffers, number), own)[0].row_scale()
            assert scale is not None and other is not None
            scale = tl.where(is_inside, other, scale)
    if scale is not None:
        acc = acc * (scale.T if is_tile(scale.ir) else scale)
    if "token_scales" in buffers:
        rows = gemm.sources(buffers, work)
        rows = tl.iota(rows.size, tl.ROWS) + rows.start if isinstance(rows, tl.Span) else rows
        acc = acc * buffers["token_scales"][rows].load().to(f32)
    if "bias_1" in buffers:
        for number, (is_inside, own) in enumerate(gemm.within_results(work)):
            bias = buffers[numbered("bias", number)][
                tl.where(is_inside, 0, -1), tl.Span(own.column, own.width)
            ]
            acc = acc + bias.load().to(f32)
    elif "bias" in buffers:
        shift = buffers["bias"][work.group, weights.rows].load().to(f32)
        acc = acc + (shift if isinstance(weights.rows, tl.Span) else shift.T)
    if "row_bias" in buffers:
        acc = acc + buffers["row_bias"][work.rows, weights.rows].load().to(f32)
    return acc


def _quantize(format: Format, width: int, buffers: Buffers, work: WorkTile, y: tl.Value) -> tl.Value:
    if given := buffers.get("output_scale"):
        scale = given.read(tl.minimum(work.group, given.extent(0) - 1)).to(f32)
        y = y * (1.0 / scale)
    if format.name == "fp8_row":
        with tl.when(work.column == 0):
            buffers["y_scales"][work.rows, 0].store(scale)
    if not format.block:
        return formats.round_to(format, y, buffers["y"].dtype)
    if width % format.block:
        y = tl.where(tl.iota(work.width, tl.COLUMNS) + work.column < width, y, 0.0)
    blocks = []
    for first in range(0, work.width, format.block):
        stored, scales = formats.encode(format, y[:, first : first + format.block], buffers["y"].dtype)
        buffers["y_scales"][work.rows, (work.column + first) // format.block].store(scales)
        blocks.append(stored)
    return tl.concatenate(blocks, tl.COLUMNS) if len(blocks) > 1 else blocks[0]


class DeferredStore:
    """A finished tile of y in registers, which leaves a subtile at a time."""

    def __init__(self, gemm: GemmSchedule, buffers: Buffers, subtile_width: int) -> None:
        y, height, width = buffers["y"], gemm.rows, gemm.stored_columns(gemm.columns)
        self.gemm, self.buffers, self.y, self.subtiles = gemm, buffers, y, width // subtile_width
        self.staging = tl.smem("output", (height, subtile_width), y.dtype)
        self.tile, self.place = tl.Variable(tl.zeros((height, width)).to(y.dtype)), TileVariable()

    def hold(self, tile: tl.Value, work: WorkTile) -> None:
        self.tile.set(tile)
        self.place.set(work)

    def store(self, subtile: int) -> None:
        width = self.staging.shape[tl.COLUMNS]
        self.staging.store(self.tile[:, subtile * width : (subtile + 1) * width])
        work = self.place.subtile(self.staging.shape, across=subtile, of=self.subtiles)
        for own, place in self.gemm.products(self.buffers, work):
            tl.copy(self.staging, own["y"][place.rows, place.columns])

    def store_all(self) -> None:
        for subtile in range(self.subtiles):
            self.store(subtile)


class TransposedStore:
    """The epilogue of sums that have a column for each token, some tokens at a time.

    A thread needs columns of a fused epilogue's arguments, which shared memory gives far faster.
    """

    def __init__(self, gemm: GemmSchedule, buffers: Buffers, height: int, *, in_place: bool = False) -> None:
        """If `in_place`, an argument comes through the same memory as the result leaves by."""
        self.gemm, self.buffers, shape = gemm, buffers, (height, gemm.columns)
        windows = self._arguments(*(tl.Span(0, size) for size in shape))
        dtypes, own = {name: m.dtype for name, m in windows.items() if m.shape == shape}, buffers["y"].dtype
        shared = next((name for name, dtype in dtypes.items() if in_place and dtype == own), None)
        self.staged = {name: tl.smem(name, shape, dtype) for name, dtype in dtypes.items()}
        stored = height, gemm.stored_columns(gemm.columns)
        self.output = self.staged[shared] if shared else tl.smem("output", stored, own)

    def _arguments(self, rows: tl.Span, columns: tl.Span) -> dict[str, tl.Matrix]:
        region = self.gemm.op.epilogue
        return argument_windows(region, self.buffers, rows, columns) if region else {}

    def store(self, tile: WorkTile, top: int, parts: Sequence[tl.Value]) -> None:
        """The tile's tokens from `top` on."""
        work = replace(tile, start=tile.start + top, height=parts[0].shape[tl.COLUMNS])
        self.write(work, self.finished(work, parts))

    def finished(self, work: WorkTile, parts: Sequence[tl.Value]) -> tl.Value:
        arguments = self._arguments(work.rows, work.columns)
        for name, staging in self.staged.items():
            window, arguments[name] = arguments[name], staging[: work.height, :]
            tl.copy(window, arguments[name])
        return epilogue(self.gemm, self.buffers, work, [part.T for part in parts], loaded(arguments))

    def write(self, work: WorkTile, y: tl.Value) -> None:
        output = self.output[: work.height, :]
        output.store(y)
        for own, place in self.gemm.products(self.buffers, work):
            tl.copy(output, self.gemm.output(own, place))
