"""Python views of the MLIR types in use. Each has `.of(value)` to read and `.mlir` to build."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, cast

from iree.compiler import ir

from tilegate.dialect import dtypes, sizes
from tilegate.dialect.dtypes import DType
from tilegate.dialect.layout import Layout, Shape
from tilegate.dialect.sizes import Formula, Size

CHANNEL = "!tile.channel"


@lru_cache(maxsize=512)  # few, as each type keeps its context alive
def _parts(kind: ir.Type) -> tuple[tuple[int | None, ...], DType, str]:
    """Extents, element type and trailing attribute of a scalar, tensor or memref type."""
    text = str(kind)
    match = re.fullmatch(r"(?:\w+<)?((?:[\d?]+x)*)(\w+)(?:, (.*))?>?", text.removesuffix(">"))
    if not match or match[2] not in dtypes.BY_NAME:
        raise ValueError(f"{text} is not made of one of {', '.join(dtypes.BY_NAME)}")
    extents = tuple(None if extent == "?" else int(extent) for extent in match[1].split("x")[:-1])
    return extents, dtypes.BY_NAME[match[2]], match[3] or ""


def _spell(kind: str, extents: tuple[object, ...], dtype: DType, attribute: str) -> ir.Type:
    prefix = "".join(f"{extent if isinstance(extent, int) else '?'}x" for extent in extents)
    return ir.Type.parse(f"{kind}<{prefix}{dtype}{', ' + attribute if attribute else ''}>")


def dtype_of(value: ir.Value) -> DType:
    return _parts(value.type)[1]


def is_tile(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def is_memory(value: ir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)


def shape_of(value: ir.Value) -> Shape:
    """Rows and columns of a tile, a window or a view of shared memory."""
    return cast(Shape, _parts(value.type)[0][-2:])


@dataclass(frozen=True)
class ArrayType:
    """A whole row-major array in the main function: `tensor<?x64xbf16, ["T * 8"]>`.

    The encoding lists the formulas of the dynamic extents.
    """

    shape: tuple[Size, ...]
    dtype: DType

    @staticmethod
    def of(value: ir.Value) -> ArrayType:
        extents, dtype, encoding = _parts(value.type)
        formulas = json.loads(encoding or "[]")
        if len(formulas) != extents.count(None):
            raise ValueError(f'{value.type} must name each dynamic size, as in tensor<?x8xf32, ["T"]>')
        return ArrayType(tuple(sizes.parse(formulas.pop(0)) if e is None else e for e in extents), dtype)

    @property
    def formulas(self) -> list[Formula]:
        return [size for size in self.shape if isinstance(size, Formula)]

    @property
    def mlir(self) -> ir.Type:
        encoding = json.dumps(list(map(str, self.formulas))) if self.formulas else ""
        return _spell("tensor", self.shape, self.dtype, encoding)

    @property
    def plain(self) -> ir.Type:
        """The type by which upstream ops know this array."""
        return _spell("tensor", self.shape, self.dtype, "")

    @property
    def buffer(self) -> ir.Type:
        """The type by which a kernel receives this array."""
        return _spell("memref", self.shape, self.dtype, "")

    def extent(self, axis: int) -> int:
        """A size that must be known when compiling."""
        size = self.shape[axis]
        if not isinstance(size, int):
            raise ValueError(f"axis {axis} of {self} must have a fixed size")
        return size

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class TileType:
    """A matrix in registers: `tensor<64x128xf32>`, which gains a layout as its encoding."""

    shape: Shape
    dtype: DType
    layout: Layout | None = None

    @staticmethod
    def of(value: ir.Value) -> TileType:
        extents, dtype, encoding = _parts(value.type)
        return TileType(cast(Shape, extents), dtype, Layout.parse(encoding) if encoding else None)

    @property
    def mlir(self) -> ir.Type:
        encoding = f'#tile.layout<"{self.layout}">' if self.layout else ""
        return _spell("tensor", self.shape, self.dtype, encoding)


Space = Literal["buffer", "window", "shared", "tensor"]


@dataclass(frozen=True)
class MemoryType:
    """A kernel's argument ("buffer"), a matrix within one ("window"), or a block's own memory."""

    extents: tuple[int | None, ...]
    dtype: DType
    space: Space

    @staticmethod
    def of(value: ir.Value) -> MemoryType:
        extents, dtype, space = _parts(value.type)
        return MemoryType(extents, dtype, cast(Space, space.strip('"') or "buffer"))

    @property
    def mlir(self) -> ir.Type:
        return _spell("memref", self.extents, self.dtype, "" if self.space == "buffer" else f'"{self.space}"')


def space_of(value: ir.Value) -> Space | None:
    return MemoryType.of(value).space if is_memory(value) else None


def layout_of(value: ir.Value) -> Layout:
    layout = TileType.of(value).layout
    if layout is None:
        raise ValueError(f"{value.type} has no layout yet")
    return layout
