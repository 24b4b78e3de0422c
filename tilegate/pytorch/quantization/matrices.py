"""A checkpoint's quantised matrix, or a stack of them, in one of our formats. No number is changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor

from tilegate.dialect.formats import BLOCK_ROWS, FORMATS, LEAST_GROUP
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.frontend.operators.quantized import Quantized
from tilegate.pytorch.quantization.lazy import BYTES, FLOATS, Lazy
from tilegate.runtime.quantized import arrays_in, gather
from tilegate.runtime.spec import describe, dtype_name

Block = tuple[int, int]
"""The rows and columns that share a scale. 0 stands for all."""
TENSOR, CHANNEL = (0, 0), (1, 0)


class Tensors(dict[str, Lazy]):
    """A checkpoint's, by their keys. What does not fit raises a ValueError that names it."""

    def __missing__(self, key: str) -> Lazy:
        raise ValueError(f"it lacks {key}")

    def first_of(self, *keys: str) -> str:
        return next((key for key in keys if key in self), keys[0])

    def checked(self, key: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]) -> Lazy:
        """It has one of `shapes`, in which None is any size."""
        own = self[key]
        if own.dtype not in dtypes or (shapes and not any(_fits(own.shape, shape) for shape in shapes)):
            sizes = (", ".join("n" if size is None else str(size) for size in shape) for shape in shapes)
            expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            expected += " of the shape " * bool(shapes) + " or ".join(
                f"[{each}]" for each in dict.fromkeys(sizes)
            )
            raise ValueError(f"{key} is {describe(own.shape, dtype_name(own.dtype))}; expected {expected}")
        return own

    def matrices(self, key: str, dtypes: Sequence[torch.dtype]) -> Lazy:
        return self.checked(key, dtypes, [None] * 2, [None] * 3)

    def scales(
        self, key: str, shape: Sequence[int], blocks: Sequence[Block], dtypes: Sequence[torch.dtype] = FLOATS
    ) -> tuple[Lazy, Block]:
        """As a grid over matrices of `shape`, with the first of `blocks` that it fits."""
        *stack, rows, depth = shape
        meanings: dict[tuple[int, ...], tuple[tuple[int, ...], Block]] = {}
        for block in blocks:
            grid = (*stack, ceil_div(rows, block[0] or rows), ceil_div(depth, block[1] or depth))
            shorter = {TENSOR: [grid[:-1], grid[:-2], (1,), ()], CHANNEL: [grid[:-1]]}.get(block, [])
            meanings = dict.fromkeys([grid, *shorter], (grid, block)) | meanings
        own = self.checked(key, dtypes, *meanings).as_bytes()
        grid, block = meanings[own.shape]
        return own.map(lambda each: each.expand(grid) if prod(own.shape) == 1 else each, grid), block


def _fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(
        b in (a, None) and a for a, b in zip(shape, pattern, strict=True)
    )


class Matrix(NamedTuple):
    quantized: Quantized
    """Of `Lazy` arrays. Each has the rank of the values, and an entry for a row or for a run of rows."""
    order: Tensor | None = None
    """The input that each column multiplies, if they have been sorted by group."""

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, stored = self.quantized.values.shape
        return *rows, stored * FORMATS[self.quantized.format].per_byte

    def rows_to_an_entry(self, array: Lazy) -> int:
        rows, entries = self.shape[-2], array.shape[-2]
        return BLOCK_ROWS if self.quantized.format == "fp8_block" and entries != rows else rows // entries

    def transposed(self) -> Matrix | None:
        """None unless its scales treat rows and columns alike."""
        own = self.quantized
        is_square = own.format == "fp8_block" and self.rows_to_an_entry(own.scales) == BLOCK_ROWS
        if own.format != "fp8" and not is_square:
            return None
        return Matrix(replace(own, values=own.values.mT, scales=own.scales.mT))

    def decoded(self) -> Lazy:
        def read() -> Tensor:
            arrays = (array.read().contiguous() for array in arrays_in([self.quantized]))
            numbers = gather({"w": self.quantized}, arrays)[0].dequantize()
            return numbers if self.order is None else numbers[..., self.order.argsort()]

        return Lazy(self.shape, torch.float32, read)


def of_fp8(values: Lazy, scales: Lazy, block: Block) -> Matrix:
    (height, width), depth = block, values.shape[-1]
    is_mx = scales.dtype in BYTES and width == FORMATS["mxfp8"].block and depth % width == 0
    if block == (BLOCK_ROWS, FORMATS["fp8_block"].block):
        return Matrix(Quantized("fp8_block", values, scales))
    if scales.dtype in BYTES and not is_mx:
        scales = scales.map(lambda own: own.view(torch.float8_e8m0fnu).float(), scales.shape, torch.float32)
    if block == TENSOR:
        return Matrix(Quantized("fp8", values, scales))
    if width and width % FORMATS["fp8_block"].block == 0:
        return Matrix(
            Quantized("fp8_block", values, _spread(scales, block, values.shape, FORMATS["fp8_block"].block))
        )
    format = "mxfp8" if is_mx else "fp8_group" if width else "fp8_row"
    return Matrix(
        Quantized(format, values, _spread(scales, (height, width), values.shape, _group(width, depth)))
    )


def of_fp4(tensors: Tensors, values: Lazy, scales: str, tensor_scale: Lazy | None = None) -> Matrix:
    """With a tensor scale it is NVFP4, and without one MXFP4."""
    format, dtypes = ("nvfp4", [torch.float8_e4m3fn]) if tensor_scale else ("mxfp4", BYTES)
    grid = (*values.shape[:-1], 2 * values.shape[-1] // FORMATS[format].block)
    own = tensors.checked(scales, dtypes, grid)
    return Matrix(Quantized(format, values.as_bytes(), own.as_bytes(), tensor_scale))


def of_integers(
    bits: int,
    values: Lazy,
    scales: Lazy,
    block: Block,
    zero_points: Lazy | None = None,
    order: Tensor | None = None,
) -> Matrix:
    """`values` are two's complement in the order of the inputs."""
    shape = (*values.shape[:-1], values.shape[-1] * 8 // bits)
    size = _group(block[1], shape[-1])
    parts: Mapping[str, Lazy | None] = {"scales": scales, "zero_points": zero_points}
    grids = {name: _spread(part, block, shape, size) for name, part in parts.items() if part}
    if order is not None:
        values = values.map(lambda own: to_bytes(codes_in(own, bits)[..., order], bits), values.shape)
    return Matrix(Quantized(f"int{bits}", values, **grids), order)


def sorted_by_group(tensors: Tensors, key: str, depth: int) -> tuple[int, Tensor | None]:
    """From each input's group: how many a group has, and their order unless they are sorted already."""
    groups = tensors.checked(key, [torch.int32, torch.int64], [depth]).read()
    size = int((groups == 0).sum())
    ascending, order = groups.sort(stable=True)
    if not size or not torch.equal(ascending.long(), torch.arange(depth) // size):
        raise ValueError(f"{key} does not put the inputs into groups of one size")
    return size, None if torch.equal(groups, ascending) else order.int()


def codes_in(words: Tensor, bits: int) -> Tensor:
    """One to a byte, along the last axis and from the lowest bits."""
    stored = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return stored if bits == 8 else torch.stack([stored & 15, stored >> 4], -1).flatten(-2)


def to_bytes(codes: Tensor, bits: int) -> Tensor:
    return (codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8)


def without_offset(words: Tensor, bits: int) -> Tensor:
    """Packed integers from which half their range is to be subtracted, as two's complement."""
    return (codes_in(words, 8) ^ (0x88 if bits == 4 else 0x80)).view(torch.int8)


def signed(codes: Tensor, bits: int) -> Tensor:
    return (codes.int() - 2 ** (bits - 1)).to(torch.int8)


def _group(width: int, depth: int) -> int:
    """The longest that kernels take of which a block of `width` columns is a whole number."""
    if not 0 < width < depth:
        return depth
    if (size := gcd(width, depth, 2**30)) < LEAST_GROUP:
        raise ValueError(f"its rows of {depth} have groups of {width}; expected multiples of {LEAST_GROUP}")
    return size


def _spread(grid: Lazy, block: Block, shape: Sequence[int], size: int) -> Lazy:
    """With an entry for each `size` columns of each row."""
    *stack, rows, depth = shape
    wanted = (*stack, rows, ceil_div(depth, size))
    if grid.shape == wanted:
        return grid

    def repeated(own: Tensor) -> Tensor:
        down, across = (
            torch.arange(rows) // (block[0] or rows),
            torch.arange(0, depth, size) // (block[1] or depth),
        )
        return own[..., down[:, None], across]

    return grid.map(repeated, wanted)
