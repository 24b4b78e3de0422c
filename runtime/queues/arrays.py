"""Arrays in a queue's memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class Allocation:
    """It is freed once no array or recording refers to it."""

    owner: object


class DeviceArray:
    """Row-major, like a NumPy array of which the host sees no element."""

    __slots__ = ("address", "allocation", "dtype", "nbytes", "shape")

    def __init__(
        self, allocation: Allocation, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.allocation, self.address, self.shape, self.dtype = allocation, address, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> DeviceArray:
        """A view."""
        if not self.shape or not isinstance(rows, slice) or rows.step not in (None, 1):
            raise InputError(f"rows: got {rows!r} of {arrays.type_of(self)}; expected a slice such as 2:5")
        start, stop, _ = rows.indices(self.shape[0])
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceArray(self.allocation, address, (max(stop - start, 0), *self.shape[1:]), self.dtype)

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view. The shape is given as to NumPy."""
        try:
            shape = np.broadcast_to(False, self.shape).reshape(*shape).shape
        except ValueError:
            raise InputError(f"shape: got {shape}; expected one that {arrays.type_of(self)} fills") from None
        return DeviceArray(self.allocation, self.address, shape, self.dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {arrays.type_of(self)}>"
