"""The device's memory: separate arrays, far enough apart that a stray address hits none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilegate.simulator.threads.faults import SimulationError, require
from tilegate.simulator.threads.registers import Array

_SPACING_BITS = 42
_WIDEST_ACCESS = 128


@dataclass
class Allocation:
    name: str
    address: int
    size: int
    data: Array
    is_written: Array
    is_complete: bool = False
    """Whether every byte is known to be written, which saves looking."""
    is_writable: bool = True
    writer: int | None = None
    """The launch that writes it, if it is no input and no other launch does."""
    start: int = 0
    """The byte at which the array's first element lies."""
    strides: tuple[int, ...] | None = None
    """If it has any, the bytes that are not written belong to others, and no kernel may touch them."""

    def view(self, shape: Sequence[int], dtype: np.dtype[Any], memory: Array | None = None) -> Array:
        """The array's elements, or their part of another `memory` of this size."""
        return np.ndarray(
            shape, dtype, (self.data if memory is None else memory).data, self.start, self.strides
        )

    def seal(self) -> None:
        self.is_writable = False
        self.is_complete = self.strides is not None or bool(self.is_written[: self.size].all())


@dataclass
class GlobalMemory:
    allocations: list[Allocation] = field(default_factory=list)
    visible: list[Allocation] = field(default_factory=list)
    """The arrays of the running launch."""
    settled: set[int] = field(default_factory=set)
    """The addresses of those that its kernel takes for settled, and that indeed no launch writes."""
    launch: int = 0
    is_early: bool = False

    def before_wait(self) -> GlobalMemory:
        """The memory as a kernel may use it while the one before it can still be running."""
        return replace(self, is_early=True)

    def allocate(self, name: str, size: int) -> Allocation:
        padded = -(-size // _WIDEST_ACCESS) * _WIDEST_ACCESS
        address = (len(self.allocations) + 1) << _SPACING_BITS
        self.allocations.append(
            Allocation(name, address, size, np.zeros(padded, np.uint8), np.zeros(padded, bool))
        )
        return self.allocations[-1]

    def upload(self, name: str, array: Array) -> Allocation:
        allocation = self.allocate(name, array.nbytes)
        allocation.data[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        allocation.is_written[:] = True
        allocation.seal()
        return allocation

    def upload_strided(self, name: str, array: Array, alignment: int) -> Allocation:
        """It is aligned no better than is promised."""
        last = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
        allocation = self.allocate(name, alignment + last + array.itemsize)
        allocation.start, allocation.strides, bits = alignment, array.strides, np.dtype(f"u{array.itemsize}")
        allocation.view(array.shape, array.dtype)[...] = array
        allocation.view(array.shape, bits, allocation.is_written)[...] = np.ones(array.itemsize, bool).view(
            bits
        )
        allocation.seal()
        return allocation

    def read(self, addresses: Array, width: int) -> Array:
        """One row of `width` bytes per address."""
        data = np.empty((len(addresses), width), np.uint8)
        for allocation, which, rows in self._locate(addresses, width, "reads"):
            if not allocation.is_complete:
                is_written = allocation.is_written.reshape(-1, width).take(rows, axis=0)
                if not is_written.all():
                    offset = rows[is_written.all(axis=1).argmin()] * width
                    message = f"reads byte {offset} of {allocation.name}, which nothing has written"
                    raise SimulationError("unwritten", message)
            data[which] = allocation.data.reshape(-1, width).take(rows, axis=0)
        return data

    def write(self, addresses: Array, data: Array) -> None:
        width = data.shape[1]
        for allocation, which, rows in self._locate(addresses, width, "writes"):
            require(allocation.is_writable, "illegal", f"writes to {allocation.name}, which is an input")
            allocation.data.reshape(-1, width)[rows] = data[which]
            allocation.is_written.reshape(-1, width)[rows] = True

    def _locate(
        self, addresses: Array, width: int, verb: str
    ) -> list[tuple[Allocation, Array | slice, Array]]:
        """For each array touched: which of the addresses lie in it, and at which rows of `width`."""
        if not len(addresses):
            return []
        low, high = int(addresses.min()), int(addresses.max())
        if _nearest(low) != _nearest(high):
            numbers = (addresses + (1 << _SPACING_BITS - 1)) >> _SPACING_BITS
            parts = [numbers == number for number in np.unique(numbers)]
            return [
                (a, part, rows) for part in parts for a, _, rows in self._locate(addresses[part], width, verb)
            ]
        allocation = next((a for a in self.visible if a.address == _nearest(low)), None)
        if allocation is None:
            raise SimulationError("out of bounds", f"{verb} address {low:#x}, which is in none of its arrays")
        if self.is_early and allocation.writer != self.launch and allocation.address not in self.settled:
            raise SimulationError("race", f"{verb} {allocation.name} before griddepcontrol.wait")
        offsets = addresses - allocation.address
        if low < allocation.address or high + width > allocation.address + allocation.size:
            offset = (low if low < allocation.address else high) - allocation.address
            message = (
                f"{verb} {width} bytes at byte {offset} of {allocation.name}, which has {allocation.size}"
            )
            raise SimulationError("out of bounds", message)
        check_alignment(offsets, width, allocation.name)
        if allocation.strides is not None:
            is_own = allocation.is_written.reshape(-1, width).take(offsets // width, axis=0).all(axis=1)
            place = f"byte {offsets[is_own.argmin()] - allocation.start} of {allocation.name}"
            require(is_own.all(), "out of bounds", f"{verb} {place}, which lies between its rows")
        return [(allocation, slice(None), offsets // width)]


def _nearest(address: int) -> int:
    return (address + (1 << _SPACING_BITS - 1)) >> _SPACING_BITS << _SPACING_BITS


def check_alignment(addresses: Array, alignment: int, memory: str, start: int = 0) -> None:
    if np.bitwise_or.reduce(addresses) & (alignment - 1):
        offset = addresses[(addresses % alignment).argmax()] - start
        raise SimulationError("misaligned", f"byte {offset} of {memory} is not aligned to {alignment} bytes")
