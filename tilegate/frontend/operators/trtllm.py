"""Weights and scales as TensorRT-LLM's batched GEMM kernels take them."""

from math import prod
from typing import Any

import numpy as np

from tilegate.dialect.formats import BLOCK_ROWS, FORMATS
from tilegate.frontend.dispatch import Array, as_name
from tilegate.frontend.operators.quantized import Quantized
from tilegate.runtime.errors import InputError

_RANKS = {"majork": (2, 3), "majormn": (3,), "blockmajork": (4,)}
_SCALE_TILE_ROWS = {"linear": 1, "r8c4": 8, "r128c4": 128}


def from_trtllm(
    values: Array,
    format: str | None = None,
    scales: Array | None = None,
    tensor_scale: Array | None = None,
    metadata: Array | None = None,
    *,
    gated: bool = False,
    shuffle: int | None = None,
    layout: str = "MajorK",
    scale_layout: str = "Linear",
) -> Array | Quantized:
    """Undoes TensorRT-LLM's preparation of weights, or of a bias [E, W]. Call it once, when loading.

    `values` is [E, W, K] in the `layout` "MajorK", [E, K, W] in "MajorMn" and [E, K / blockK, W,
    blockK] in "BlockMajorK". `gated` undoes the gated reorder and puts the gate first, and `shuffle`
    is 16 or 32, the rows that were shuffled together. With a `format` the result is a `Quantized`,
    whose block scales came in the `scale_layout` "Linear", "R8c4" or "R128c4".
    """
    layout, scale_layout, format = map(as_name, (layout, scale_layout, format))
    _expect(layout in _RANKS, "layout", layout, "'MajorK', 'MajorMn' or 'BlockMajorK'")
    _expect(scale_layout in _SCALE_TILE_ROWS, "scale_layout", scale_layout, "'Linear', 'R8c4' or 'R128c4'")
    _expect(shuffle in (None, 16, 32), "shuffle", shuffle, "None, 16 or 32")
    known = [name for name, each in FORMATS.items() if not each.is_grouped]
    _expect(format is None or format in known, "format", format, f"None or one of {', '.join(known)}")
    _expect((format is None) == (scales is None), "format", format, "a format and scales, or neither")
    _expect(
        values.ndim in _RANKS[layout],
        "values",
        tuple(values.shape),
        f"{_RANKS[layout][-1]} axes in this layout",
    )
    if layout == "majormn":
        _expect(
            format is None or FORMATS[format].per_byte == 1, "layout", "MajorMn", "another for 4-bit elements"
        )
    if layout != "majork":
        values = values.swapaxes(1, 2)
        values = values.reshape(-1).reshape(*values.shape[:2], -1)
    experts, rows = values.shape[:2]
    unit = shuffle or (2 if gated else 1)
    _expect(rows % unit == 0, "values", tuple(values.shape), f"a multiple of {unit} rows")

    def restore(array: Array) -> Array:
        array = _unshuffled(array, shuffle) if shuffle else array
        return _gate_first(array, is_interleaved=format != "fp8_block") if gated else array

    if format is None or scales is None:
        return restore(values)
    if format == "fp8_block" and gated:
        _expect(
            rows % (2 * BLOCK_ROWS) == 0,
            "values",
            tuple(values.shape),
            f"a multiple of {2 * BLOCK_ROWS} rows",
        )
        scales = _gate_first(scales, is_interleaved=False)
    elif format == "fp8_row":
        scales = restore(_untiled(scales, experts * rows, 1, "linear").reshape(experts, rows))
    elif FORMATS[format].scale != "f32":
        columns = values.shape[2] * FORMATS[format].per_byte // FORMATS[format].block
        scales = restore(
            _untiled(scales, experts * rows, columns, scale_layout).reshape(experts, rows, columns)
        )
    return Quantized(
        format, restore(values), scales, tensor_scale, None if metadata is None else restore(metadata)
    )


def to_trtllm_scales(scales: Array, scale_layout: str) -> Array:
    """Block scales [..., rows, blocks] as a flat copy in the layout "R8c4" or "R128c4", padded with zeros."""
    layout = as_name(scale_layout)
    _expect(layout in ("r8c4", "r128c4"), "scale_layout", scale_layout, "'R8c4' or 'R128c4'")
    _expect(
        len(getattr(scales, "shape", ())) > 1, "scales", getattr(scales, "shape", scales), "two or more axes"
    )
    rows, columns, tile_rows = prod(scales.shape[:-1]), scales.shape[-1], _SCALE_TILE_ROWS[layout]
    down, across = -(-rows // tile_rows), -(-columns // 4)
    shape = (down * tile_rows, across * 4)
    padded = scales.new_zeros(shape) if hasattr(scales, "new_zeros") else np.zeros(shape, scales.dtype)
    padded[:rows, :columns] = scales.reshape(rows, columns)
    tiles = padded.reshape(down, max(tile_rows // 32, 1), min(tile_rows, 32), across, 4)
    return tiles.swapaxes(1, 3).reshape(-1)


def _unshuffled(array: Array, rows: int) -> Array:
    return (
        array.reshape(len(array), array.shape[1] // rows, rows // 8, 8, -1)
        .swapaxes(2, 3)
        .reshape(array.shape)
    )


def _gate_first(array: Array, *, is_interleaved: bool) -> Array:
    """TensorRT-LLM puts the linear row first. Its DeepSeek kernels take halves, and its others pairs."""
    experts, half = len(array), array.shape[1] // 2
    halves = (
        array.reshape(experts, half, 2, -1).swapaxes(1, 2)
        if is_interleaved
        else array.reshape(experts, 2, half, -1)
    )
    return halves[:, [1, 0]].reshape(array.shape)


def _untiled(scales: Array, rows: int, columns: int, layout: str) -> Array:
    """As [rows, columns]. A tile is four columns wide; in "R128c4", rows 32 apart are neighbours."""
    tile_rows, tile_columns = _SCALE_TILE_ROWS[layout], 1 if layout == "linear" else 4
    down, across = -(-rows // tile_rows), -(-columns // tile_columns)
    count = down * tile_rows * across * tile_columns
    _expect(prod(scales.shape) == count, "scales", tuple(scales.shape), f"{count} of them in this layout")
    tiles = scales.reshape(down, across, min(tile_rows, 32), -1, tile_columns).swapaxes(1, 3)
    return tiles.reshape(down * tile_rows, across * tile_columns)[:rows, :columns]


def _expect(holds: bool, argument: str, got: Any, expected: str) -> None:
    if not holds:
        raise InputError(f"{argument}: got {got!r}; expected {expected}")
