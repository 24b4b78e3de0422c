"""An operand of a GEMM as it lies in memory, quantised or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias, cast

from tilegate.dialect.formats import BLOCK_ROWS, FORMATS, LEAST_GROUP, Format
from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.types import MemoryType
from tilegate.passes.schedules.quantization import formats
from tilegate.passes.schedules.quantization.decoding import Decoder

Rows: TypeAlias = tl.Span | tl.Value
"""A run of rows, or a column of row numbers."""


@dataclass(frozen=True, eq=False)
class Operand:
    """Some rows of one matrix. See `dialect.kernels.quantization` for the buffers."""

    format: Format | None
    values: tl.Buffer
    scales: tl.Buffer | None
    row_scales: tl.Buffer | None
    metadata: tl.Buffer | None
    zero_points: tl.Buffer | None
    matrix: tuple[tl.Operand, ...]
    """Its index, if the buffers hold a stack."""
    rows: Rows
    is_transposed: bool = False
    """Whether its rows are stored as columns."""

    @staticmethod
    def of(
        op: KernelOp, buffers: Mapping[str, tl.Buffer], name: str, *matrix: tl.Operand, rows: Rows
    ) -> "Operand":
        scales, row_scales, metadata, zero_points = (
            buffers.get(f"{name}_{part}") for part in ("scales", "row_scales", "metadata", "zero_points")
        )
        format = FORMATS.get(op.options.get(f"{name}_format", ""))
        is_transposed = name == "w" and op.options.get("transposed", False)
        return Operand(
            format, buffers[name], scales, row_scales, metadata, zero_points, matrix, rows, is_transposed
        )

    def window(self, k_tile: tl.Operand, depth: int) -> tl.Matrix:
        """What is stored of the K tile of `depth` columns."""
        stored = depth // self._columns_per_stored
        axes = (self.rows, tl.Span(k_tile * stored, stored))
        return self.values[(*self.matrix, *(axes[::-1] if self.is_transposed else axes))]

    def k_major(self, matrix: tl.Matrix) -> tl.Matrix:
        """A view of shared memory that lies like a `window` as one with K last, or the reverse."""
        return matrix.T if self.is_transposed else matrix

    def staged(self, label: str, k_tile: tl.Operand, depth: int, dtype: DType) -> tl.Matrix:
        """The K tile of `depth` columns, decoded, in new shared memory."""
        if self.format is None:
            return self.k_major(tl.staged(label, self.window(k_tile, depth), dtype))
        decoded = self.decoded(self.window(k_tile, depth).load(), k_tile, Decoder(self.format, dtype))
        destination = tl.smem(label, decoded.shape, dtype)
        destination.store(decoded)
        return destination

    def decoded(
        self,
        stored: tl.Value,
        k_tile: tl.Operand,
        decoder: Decoder,
        blocks: Mapping[str, tl.Value] | None = None,
    ) -> tl.Value:
        """The tile that was loaded from a `window`, as numbers. It still lacks `row_scale`.

        `blocks` are its `block_windows`, if those are loaded already.
        """
        depth = stored.shape[tl.COLUMNS] * self._columns_per_stored
        numbers = decoder(self._dense(stored, k_tile), **blocks or loaded(self.block_windows(k_tile, depth)))
        has_endless_scale = self.zero_points and _width(self.zero_points) == 1 and self._block % depth
        if not has_endless_scale:
            return numbers
        return tl.where(
            decoder.ordered(tl.iota(depth, tl.COLUMNS)) + k_tile * depth < self._block, numbers, 0.0
        )

    def dequantized(self, k_tile: tl.Operand, depth: int, dtype: DType) -> tl.Value:
        """The same for a CPU, whose matmul decodes the K tile as it goes."""
        assert self.format
        stored = self._dense(self.window(k_tile, depth).load(), k_tile)
        given = loaded(self.block_windows(k_tile, depth))
        scales = formats.decode_scales(given["scales"]) if given else tl.full((1, 1), 1.0)
        zero_points = given["zero_points"].to(f32) if self.zero_points else None
        return tl.dequantize(self.format.element, stored, scales, zero_points, dtype)

    def _dense(self, stored: tl.Value, k_tile: tl.Operand) -> tl.Value:
        if not self.metadata:
            return stored
        count = stored.shape[tl.COLUMNS] // 4
        places = self.metadata[(*self.matrix, self.rows, tl.Span(k_tile * count, count))].load()
        return formats.expand(stored, places)

    def block_windows(self, k_tile: tl.Operand, depth: int) -> dict[str, tl.Matrix]:
        """The scales and the zero points of a K tile, where there are any."""
        buffers = {"scales": self.scales, "zero_points": self.zero_points}
        return {name: self._of_blocks(buffer, k_tile, depth) for name, buffer in buffers.items() if buffer}

    def staged_blocks(self, k_tile: tl.Operand, depth: int, decoder: Decoder) -> dict[str, tl.Matrix]:
        """The `block_windows` in new shared memory, where a loop prefetches them."""
        blocks = self.block_windows(k_tile, depth)
        for name, window in blocks.items():
            dtype = decoder.scale_dtype(window.dtype) if name == "scales" else window.dtype
            blocks[name] = tl.smem(name, window.shape, dtype)
            if dtype == window.dtype:
                tl.copy(window, blocks[name])
            else:
                blocks[name].store(formats.decode_scales(window.load()))
        return blocks

    def block_scales(self, k_tile: tl.Operand, depth: int) -> tl.Value | None:
        window = self.scale_window(k_tile, depth)
        return None if window is None else window.load()

    def scale_window(self, k_tile: tl.Operand, depth: int) -> tl.Matrix | None:
        return self._of_blocks(self.scales, k_tile, depth) if self.format and self.scales else None

    def _of_blocks(self, buffer: tl.Buffer, k_tile: tl.Operand, depth: int) -> tl.Matrix:
        """The window of a K tile in a buffer with an entry for each block."""
        block, columns = self._block, cast(tl.Span | tl.Operand, 0)
        if depth % block == 0 and block >= LEAST_GROUP:
            columns = tl.Span(k_tile * (depth // block), depth // block)
        elif block % depth == 0:
            columns = k_tile // (block // depth)
        else:
            assert _width(buffer) == 1, "a K tile lies in one block, or holds whole ones"
        rows = self.rows if _height(buffer) == _height(self.values) else self._row_numbers() // BLOCK_ROWS
        return buffer[(*self.matrix, rows, columns)]

    @property
    def _block(self) -> int:
        assert self.format and self.scales
        if self.format.is_grouped:
            return _width(self.values) * self.format.per_byte // _width(self.scales)
        return self.format.block_size(self.metadata is not None)

    def row_scale(self) -> tl.Value | None:
        """A column of scales, or one for all rows. The matrices of a stack may share them."""
        if (scales := self.row_scales) is None:
            return None
        matrix = [index if scales.extent(0) > 1 else 0 for index in self.matrix]
        count, rows = _height(scales), _height(self.values)
        if count == 1:
            return scales.read(*matrix, 0, 0).to(f32)
        index = self._row_numbers() // (rows // count) if rows and count and count != rows else self.rows
        return scales[(*matrix, index, 0)].load().to(f32)

    @property
    def _columns_per_stored(self) -> int:
        return (self.format.per_byte if self.format else 1) * (2 if self.metadata else 1)

    def _row_numbers(self) -> tl.Value:
        return (
            tl.iota(self.rows.size, tl.ROWS) + self.rows.start
            if isinstance(self.rows, tl.Span)
            else self.rows
        )


def loaded(matrices: Mapping[str, tl.Matrix]) -> dict[str, tl.Value]:
    return {name: matrix.load() for name, matrix in matrices.items()}


def _height(buffer: tl.Buffer) -> int | None:
    return MemoryType.of(buffer.ir).extents[-2]


def _width(buffer: tl.Buffer) -> int:
    return buffer.extent(len(MemoryType.of(buffer.ir).extents) - 1)
