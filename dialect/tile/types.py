"""The types of a tile program's values. Each has `.of(value)` to read and `.mlir` to build."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, cast

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.ir.types import parse_type, remembered, spell_type
from tilegate.dialect.tile.layout import Layout, Shape
from tilegate.dialect.tile.strides import Strides

CHANNEL = "!tile.channel"


def is_tile(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def is_memory(value: ir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)


def shape_of(value: ir.Value) -> Shape:
    """Rows and columns of a tile, a window or a view of shared memory."""
    return cast(Shape, parse_type(value.type)[0][-2:])


@dataclass(frozen=True)
class TileType:
    """A matrix in registers: `tensor<64x128xf32>`, which gains a layout as its encoding."""

    shape: Shape
    dtype: DType
    layout: Layout | None = None

    @staticmethod
    def of(value: ir.Value) -> TileType:
        return TileType.parse(value.type)

    @staticmethod
    @remembered
    def parse(kind: ir.Type) -> TileType:
        extents, dtype, encoding = parse_type(kind)
        return TileType(cast(Shape, extents), dtype, Layout.parse(encoding) if encoding else None)

    @property
    def mlir(self) -> ir.Type:
        encoding = f'#tile.layout<"{self.layout}">' if self.layout else ""
        return spell_type("tensor", self.shape, self.dtype, encoding)


Space = Literal["buffer", "window", "smem", "tmem"]


@dataclass(frozen=True)
class MemoryType:
    """A kernel's argument ("buffer"), a matrix within one ("window"), or a block's own memory.

    A buffer is row-major unless it has strides: `memref<?x64xf32, {alignment = 16, axes = [0]}>`.
    """

    extents: tuple[int | None, ...]
    dtype: DType
    space: Space
    strides: Strides | None = None

    @staticmethod
    def of(value: ir.Value) -> MemoryType:
        return MemoryType.parse(value.type)

    @staticmethod
    @remembered
    def parse(kind: ir.Type) -> MemoryType:
        extents, dtype, space = parse_type(kind)
        if space.startswith("{"):
            return MemoryType(extents, dtype, "buffer", Strides.parse(kind.memory_space, len(extents)))
        return MemoryType(extents, dtype, cast(Space, space.strip('"') or "buffer"))

    @property
    def strided_axes(self) -> tuple[int, ...]:
        return self.strides.axes if self.strides else ()

    @property
    def constants(self) -> int:
        """How many extents and strides a launch gives for it."""
        return self.extents.count(None) + len(self.strided_axes)

    @property
    def mlir(self) -> ir.Type:
        space = "" if self.space == "buffer" else f'"{self.space}"'
        return spell_type(
            "memref", self.extents, self.dtype, str(self.strides.mlir) if self.strides else space
        )


def space_of(value: ir.Value) -> Space | None:
    return MemoryType.of(value).space if is_memory(value) else None


def layout_of(value: ir.Value) -> Layout:
    layout = TileType.of(value).layout
    if layout is None:
        raise ValueError(f"{value.type} has no layout yet")
    return layout
