"""The type of an array argument: its shape, some of it symbolic, and its element type."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilegate.runtime import formulas
from tilegate.runtime.errors import InputError

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "i16": np.dtype(np.int16),
    "i8": np.dtype(np.int8),
    "i1": np.dtype(np.bool_),
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
VECTOR_BYTES = 16
"""The widest access of a GPU's thread, and what TMA demands. No kernel gains by more alignment."""
_RAW_BYTES = ("bytes", "uint8", "e8m0", "float8_e8m0fnu", "e2m1", "float4_e2m1fn_x2")
"""Kernels take these as the bits that they are."""
_SHORT_NAMES = {
    **dict.fromkeys(_RAW_BYTES, "i8"),
    "e4m3": "f8E4M3FN",
    "e4m3fn": "f8E4M3FN",
    "e5m2": "f8E5M2",
    **{name: short for short, dtype in NUMPY_DTYPES.items() for name in (short.lower(), dtype.name)},
}
EXPECTED_DTYPES = "f32, bf16, f16, e4m3 or e5m2 for numbers, i32 or i64 for indices, or i16, bytes or bool"


def dtype_name(dtype: Any) -> str:
    """Our name for a NumPy, torch or spelled-out type; its own name if we have none."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    name = name.lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def describe(shape: Sequence[object], dtype: str) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


class Strides(NamedTuple):
    """The axes that may have any stride, and the bytes that divide those strides and the address."""

    axes: tuple[int, ...]
    alignment: int


def best_alignment(shape: Sequence[int | str], itemsize: int, axes: Sequence[int]) -> int:
    """That of a row-major array, which thus fits any `Strides` whose alignment divides this."""
    fixed = math.prod(size for size in shape[max(axes) + 1 :] if isinstance(size, int))
    return math.gcd(fixed * itemsize, VECTOR_BYTES)


@dataclass(frozen=True, init=False)
class Spec:
    """An argument of `compile`, such as `Spec(("T", 2048), "bf16")`.

    A string names a size that is chosen at each call. It may be a formula, like "N + 1".
    The axes in `strided` may have any stride. Those strides and the address are multiples of
    `alignment` bytes; an array that lies some other way is copied.
    """

    shape: tuple[int | str, ...]
    dtype: str
    strides: Strides | None
    is_unsigned: bool
    """Whether it was given as uint8, which a torch model then sees."""

    def __init__(
        self,
        shape: Sequence[int | str],
        dtype: Any,
        strided: Sequence[int] = (),
        alignment: int = VECTOR_BYTES,
    ) -> None:
        if not isinstance(shape, tuple | list):
            raise InputError(f'shape: got {shape!r}; expected a tuple, such as ("T", 2048)')
        if dtype_name(dtype) not in NUMPY_DTYPES:
            raise InputError(f"dtype: got {dtype!r}; expected {EXPECTED_DTYPES}")
        object.__setattr__(self, "shape", tuple(map(_size, shape)))
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "is_unsigned", "uint8" in str(dtype))
        object.__setattr__(self, "strides", self._strides(strided, alignment))

    def _strides(self, axes: Sequence[int], alignment: int) -> Strides | None:
        itemsize, outer = NUMPY_DTYPES[self.dtype].itemsize, range(len(self.shape) - 1)
        if not isinstance(axes, tuple | list) or any(axis not in outer for axis in axes):
            raise InputError(f"strided: got {axes!r}; expected a list of axes of {self}, other than the last")
        if not isinstance(alignment, int) or alignment < itemsize or alignment.bit_count() != 1:
            raise InputError(f"alignment: got {alignment!r}; expected a power of two from {itemsize} up")
        if not (ordered := tuple(axis for axis in outer if axis in axes)):
            return None
        return Strides(ordered, min(alignment, best_alignment(self.shape, itemsize, ordered)))

    def __str__(self) -> str:
        return describe(self.shape, self.dtype)


def _size(size: Any) -> int | str:
    if isinstance(size, str) and formulas.is_valid(size):
        return int(size) if size.isdigit() else size
    if hasattr(size, "__index__") and operator.index(size) >= 0:
        return operator.index(size)
    raise InputError(f'shape: got the size {size!r}; expected an integer from 0 up, or a name such as "T"')
