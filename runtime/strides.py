"""Arrays whose rows lie apart: which strides one has, and whether a program can take it as it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilegate.runtime.arrays import ALIGNMENT
from tilegate.runtime.spec import Strides, best_alignment

STATE = frozenset({"pool", "checkpoints", "cache", "extra_cache", "k_cache", "v_cache"})
"""The operators' inputs of which a call touches little, so that any way of using them beats a copy."""
_STRIDE_LIMIT = 2**30
"""In units of the alignment. A kernel takes a stride as an i32, and a ragged tensor map wraps at 2**34."""


def address_of(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def byte_strides(array: Any) -> tuple[int, ...]:
    return array.strides if isinstance(array, np.ndarray) else (*map(array.itemsize.__mul__, array.stride()),)


def strides_of(array: Any, shape: tuple[int | str, ...], is_state: bool = False) -> Strides | None:
    """What to compile for, to use `array` in place; None if it is row-major or had better be copied.

    `shape` names the axes that vary between calls. State is used however it lies, and any other
    array if it is a slice that a kernel reads as fast as a copy of it.
    """
    strides = byte_strides(array)
    axes = _strided_axes(array.shape, strides, array.itemsize, shape, is_state)
    if axes == () and is_state and not isinstance(array, np.ndarray) and address_of(array) % ALIGNMENT:
        axes = (0,)  # on a GPU, only a strided buffer may start there
    if not axes:
        return None
    best = best_alignment(shape, array.itemsize, axes)
    found = Strides(axes, math.gcd(best, address_of(array), *(strides[axis] for axis in axes)))
    is_worthwhile = found.alignment >= (array.itemsize if is_state else best)
    return found if is_worthwhile and steps_of(array, found) else None


@lru_cache(maxsize=1024)
def _strided_axes(
    extents: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    shape: Sequence[int | str],
    may_permute: bool,
) -> tuple[int, ...] | None:
    """Those that do not step over just the whole of the next axis; None if no kernel should follow them."""
    if len(extents) < 2 or 0 in extents[1:] or (extents[-1] > 1 and strides[-1] != itemsize):
        return None
    axes: tuple[int, ...] = ()
    packed = itemsize * extents[-1]
    for axis in reversed(range(len(extents) - 1)):
        # One page of a pool compiles as many would.
        may_grow = isinstance(shape[axis], str) and all(isinstance(size, int) for size in shape[axis + 1 :])
        if strides[axis] != packed and (extents[axis] > 1 or (may_grow and strides[axis] > packed)):
            if strides[axis] < packed and not may_permute:
                return None
            axes, packed = (axis, *axes), strides[axis]
        packed *= extents[axis]
    return axes


def steps_of(array: Any, allowed: Strides) -> list[int] | None:
    """The strides of the allowed axes in units of the alignment; None if `array` lies some other way."""
    strides, packed = byte_strides(array), array.itemsize
    steps: list[int] = []
    for axis in reversed(range(array.ndim)):
        step, rest = divmod(strides[axis], allowed.alignment)
        if axis in allowed.axes and not rest and 0 < step < _STRIDE_LIMIT:
            packed = strides[axis]
        if array.shape[axis] > 1 and strides[axis] != packed:
            return None
        if axis in allowed.axes:
            steps.insert(0, packed // allowed.alignment)
        packed *= array.shape[axis]
    return None if address_of(array) % allowed.alignment else steps


def overlaps_itself(array: Any) -> bool:
    """Whether some axis steps by less than what the finer ones cover."""
    if array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous():
        return False
    covered = array.itemsize
    for stride, extent in sorted(zip(map(abs, byte_strides(array)), array.shape, strict=True)):
        if extent > 1 and stride < covered:
            return 0 not in array.shape
        covered += (extent - 1) * stride
    return False


def overlapping_pairs(arrays: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The numbers of those that have an element in common. They must all be on one device."""
    spans = {number: _span(array) for number, array in enumerate(arrays) if 0 not in array.shape}
    still_open: list[int] = []
    for number in sorted(spans, key=spans.__getitem__):
        still_open = [other for other in still_open if spans[other][1] > spans[number][0]]
        for other in still_open:
            if np.shares_memory(_outline(arrays[other]), _outline(arrays[number])):
                yield other, number
        still_open.append(number)


def _span(array: Any) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, byte_strides(array), strict=True)]
    first = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return first, first + sum(map(abs, reaches)) + array.itemsize


def _outline(array: Any) -> np.ndarray:
    """An array at the same addresses, which may be a GPU's and so must not be read."""
    layout = {"shape": (*array.shape,), "strides": byte_strides(array), "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address_of(array), True)}))
