"""Copies between NumPy and the device, through a ring of pinned memory, so that neither side waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilegate.runtime import checks
from tilegate.runtime.arrays import ALIGNMENT
from tilegate.runtime.plan import IndexCheck
from tilegate.runtime.queues.backends import Backend
from tilegate.runtime.queues.memory import bytes_at

PIECE_BYTES, _PIECES = 8 << 20, 4


class _Arrival(NamedTuple):
    mark: int
    staged: np.ndarray
    destination: np.ndarray


class Download:
    def __init__(self, transfers: Transfers, mark: int, array: np.ndarray) -> None:
        self._transfers, self._mark, self._array = transfers, mark, array

    def result(self) -> np.ndarray:
        """Waits for this copy, and for nothing that came after it."""
        self._transfers.wait(self._mark)
        self._transfers.verify()
        return self._array


class Transfers:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._address = backend.memory.allocate(_PIECES * PIECE_BYTES, is_pinned=True)
        self._ring = bytes_at(self._address, _PIECES * PIECE_BYTES)
        self._piece, self._filled = 0, 0
        self._last_uses = [0] * _PIECES
        self._arrivals: deque[_Arrival] = deque()
        self._reached = 0
        self._checks: deque[tuple[int, IndexCheck, np.ndarray]] = deque()

    def upload(self, address: int, values: np.ndarray) -> None:
        """`values` may have any strides."""
        for part in _parts(values):
            start = self._reserve(size := part.nbytes)
            np.ndarray(part.shape, part.dtype, self._ring.data, start)[...] = part
            self._backend.copy(address, self._address + start, size, True)
            address += size

    def download(self, address: int, array: np.ndarray) -> Download:
        mark = 0
        for part in _parts(array.reshape(-1).view(np.uint8)):
            start = self._reserve(size := part.nbytes)
            self._backend.copy(self._address + start, address, size, False)
            mark = self._backend.mark()
            self._arrivals.append(_Arrival(mark, self._ring[start : start + size], part))
            address += size
        return Download(self, mark, array)

    def check(self, check: IndexCheck, address: int) -> None:
        self.download(address, noted := np.empty(1, np.int64))
        self._checks.append((self._arrivals[-1].mark, check, noted))

    def verify(self) -> None:
        """The checks that have arrived. Each raises at most once."""
        while self._checks and self._checks[0][0] <= self._reached:
            checks.verify(*self._checks.popleft()[1:])

    def wait(self, mark: int) -> None:
        """Ctrl-C at any point leaves the rest for the next wait."""
        if mark > self._reached:
            self._backend.wait(mark)
            while self._arrivals and (arrival := self._arrivals[0]).mark <= mark:
                arrival.destination[...] = arrival.staged
                self._arrivals.popleft()
            self._reached = mark

    def close(self) -> None:
        self._arrivals.clear()
        self._backend.memory.free(self._address, is_pinned=True)

    def _reserve(self, size: int) -> int:
        if self._filled + size > PIECE_BYTES:
            following = (self._piece + 1) % _PIECES
            self._last_uses[self._piece] = self._backend.mark()
            self.wait(self._last_uses[following])
            self._piece, self._filled = following, 0
        start = self._piece * PIECE_BYTES + self._filled
        self._filled += size + -size % ALIGNMENT
        return start


def _parts(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views that each fit in a piece of the ring, in row-major order."""
    if array.nbytes <= PIECE_BYTES:
        if array.size:
            yield array
    elif rows := PIECE_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _parts(row)
