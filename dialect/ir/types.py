"""The type of a whole array, and how any shaped type is read and spelled."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from iree.compiler import ir

from tilegate.dialect.ir import dtypes, sizes
from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.ir.sizes import Formula, Size

F = TypeVar("F", bound=Callable[..., Any])
_remembering: list[Any] = []


def remembered(function: F) -> F:
    """Caches a function of MLIR's types and attributes, until `forget_contexts`."""
    _remembering.append(lru_cache(maxsize=4096)(function))
    return _remembering[-1]


def forget_contexts() -> None:
    """A type or an attribute keeps its context alive, at 3 MB each."""
    for function in _remembering:
        function.cache_clear()


@remembered
def parse_type(kind: ir.Type) -> tuple[tuple[int | None, ...], DType, str]:
    """Extents, element type and trailing attribute of a scalar, tensor or memref type."""
    text = str(kind)
    match = re.fullmatch(r"(?:\w+<)?((?:[\d?]+x)*)(\w+)(?:, (.*))?>?", text.removesuffix(">"))
    if not match or match[2] not in dtypes.BY_NAME:
        raise ValueError(f"{text} is not made of one of {', '.join(dtypes.BY_NAME)}")
    extents = tuple(None if extent == "?" else int(extent) for extent in match[1].split("x")[:-1])
    return extents, dtypes.BY_NAME[match[2]], match[3] or ""


def spell_type(kind: str, extents: tuple[object, ...], dtype: DType, attribute: str) -> ir.Type:
    prefix = "".join(f"{extent if isinstance(extent, int) else '?'}x" for extent in extents)
    return ir.Type.parse(f"{kind}<{prefix}{dtype}{', ' + attribute if attribute else ''}>")


def dtype_of(value: ir.Value) -> DType:
    return parse_type(value.type)[1]


@dataclass(frozen=True)
class ArrayType:
    """A whole row-major array in the main function: `tensor<?x64xbf16, ["T * 8"]>`.

    The encoding lists the formulas of the dynamic extents.
    """

    shape: tuple[Size, ...]
    dtype: DType

    @staticmethod
    def of(value: ir.Value) -> ArrayType:
        return ArrayType.parse(value.type)

    @staticmethod
    @remembered
    def parse(kind: ir.Type) -> ArrayType:
        extents, dtype, encoding = parse_type(kind)
        formulas = json.loads(encoding or "[]")
        if len(formulas) != extents.count(None):
            raise ValueError(f'{kind} must name each dynamic size, as in tensor<?x8xf32, ["T"]>')
        return ArrayType(tuple(sizes.parse(formulas.pop(0)) if e is None else e for e in extents), dtype)

    @property
    def formulas(self) -> list[Formula]:
        return [size for size in self.shape if isinstance(size, Formula)]

    @property
    def mlir(self) -> ir.Type:
        encoding = json.dumps(list(map(str, self.formulas))) if self.formulas else ""
        return spell_type("tensor", self.shape, self.dtype, encoding)

    @property
    def plain(self) -> ir.Type:
        """The type by which upstream ops know this array."""
        return spell_type("tensor", self.shape, self.dtype, "")

    @property
    def buffer(self) -> ir.Type:
        """The type by which a kernel receives this array."""
        return spell_type("memref", self.shape, self.dtype, "")

    @property
    def is_fixed(self) -> bool:
        """Whether it has elements, and their number is known when compiling."""
        return all(isinstance(size, int) and size for size in self.shape)

    def extent(self, axis: int) -> int:
        """A size that must be known when compiling."""
        size = self.shape[axis]
        if not isinstance(size, int):
            raise ValueError(f"axis {axis} of {self} must have a fixed size")
        return size

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"
