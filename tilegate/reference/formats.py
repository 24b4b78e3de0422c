"""Quantised formats, as the numbers that they stand for."""

from typing import Any

import ml_dtypes
import numpy as np

from tilegate.reference.arrays import as_array

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_INT4 = np.array([*range(8), *range(-8, 0)], np.float64)
_BLOCKS = {"fp8_block": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def _bytes(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):
        import torch

        array = array.view(torch.uint8).cpu()
    return np.asarray(array).view(np.uint8)


def _nibbles(array: np.ndarray) -> np.ndarray:
    return np.stack([array & 15, array >> 4], axis=-1).reshape(*array.shape[:-1], 2 * array.shape[-1])


def _with_zeros(kept: np.ndarray, metadata: np.ndarray) -> np.ndarray:
    """Each nibble of `metadata` names the two of four places that hold the next two of `kept`."""
    nibbles = _nibbles(metadata)
    dense = np.zeros((*nibbles.shape, 4), kept.dtype)
    np.put_along_axis(dense, np.stack([nibbles & 3, nibbles >> 2], -1), kept.reshape(*nibbles.shape, 2), -1)
    return dense.reshape(*kept.shape[:-1], -1)


def _per_row(scales: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Scales for everything, or for each matrix, each half of one or each row."""
    scales = as_array(scales)
    if scales.size == 1:
        return scales.reshape(())
    scales = scales.reshape(*shape[:-2], -1, 1)
    return scales.repeat(shape[-2] // max(scales.shape[-2], 1), axis=-2)


def dequantize(w: Any, index: Any = ...) -> np.ndarray:
    """The matrices at `index` of an array, or of a `tilegate.Quantized`."""
    if not hasattr(w, "format"):
        return as_array(w[index])
    shape = w.shape if index is ... else w.shape[1:]

    def part(array: Any) -> Any:
        return array[index] if array.shape and len(array) == w.shape[0] else array

    is_fp8 = "fp8" in w.format
    stored = as_array(part(w.values)) if is_fp8 else _bytes(part(w.values))
    stored = stored.reshape(
        *shape[:-1], shape[-1] // (2 if "4" in w.format else 1) // (1 if w.metadata is None else 2)
    )
    if w.metadata is not None:
        stored = _with_zeros(stored, _bytes(part(w.metadata)))
    if "4" in w.format:
        numbers = (_INT4 if "int" in w.format else _E2M1)[_nibbles(stored)]
    else:
        numbers = stored if is_fp8 else stored.view(np.int8).astype(np.float64)
    if w.format in ("fp8", "fp8_row"):
        return numbers * _per_row(part(w.scales), shape)
    are_exponents = w.format != "nvfp4" and w.scales.itemsize == 1
    scales = 2.0 ** (_bytes(part(w.scales)) - 127.0) if are_exponents else as_array(part(w.scales))
    if scales.shape[-2] != shape[-2]:
        scales = scales.repeat(128, axis=-2)[..., : shape[-2], :]
    block = 128 if w.format == "fp8_block" else shape[-1] // scales.shape[-1]
    if w.zero_points is not None:
        numbers = numbers - _bytes(part(w.zero_points)).view(np.int8).repeat(block, axis=-1)
    numbers = numbers * scales.repeat(block, axis=-1)[..., : shape[-1]]
    return numbers if w.tensor_scale is None else numbers * _per_row(part(w.tensor_scale), shape)


def _nearest(values: np.ndarray, dtype: Any) -> np.ndarray:
    largest = float(ml_dtypes.finfo(dtype).max)
    return values.clip(-largest, largest).astype(dtype).astype(np.float64)


def round_activations(x: Any, format: str | None) -> np.ndarray:
    """What is left of x [T, K] once it is quantised, with scales for each row, or in "fp8" with none."""
    x = as_array(x)
    if format is None:
        return x
    if format.lower() == "fp8":
        return _nearest(x, ml_dtypes.float8_e4m3fn)
    block = _BLOCKS.get(format.lower(), x.shape[1])
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)])
    blocks = padded.reshape(-1, block)
    element = ml_dtypes.float4_e2m1fn if "fp4" in format.lower() else ml_dtypes.float8_e4m3fn
    scales = np.maximum(
        abs(blocks).max(axis=1, keepdims=True) / float(ml_dtypes.finfo(element).max), 2.0**-126
    )
    if format.lower() == "nvfp4":
        scales = _nearest(scales, ml_dtypes.float8_e4m3fn)
    elif format.lower().startswith("mx"):
        scales = 2.0 ** np.ceil(np.log2(scales))
    rounded = (
        _nearest(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0), element) * scales
    )
    return rounded.reshape(padded.shape)[:, : x.shape[1]]
