"""Where a tile's elements live: spread over threads' registers, or swizzled in shared memory."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple, TypeAlias

ROWS, COLUMNS = 0, 1
Shape: TypeAlias = tuple[int, int]
Position: TypeAlias = tuple[int, int]


class Digit(NamedTuple):
    """One mixed-radix digit of a thread's number. Without an axis, its threads hold copies."""

    size: int
    axis: int | None = None
    stride: int = 0

    @property
    def span(self) -> int:
        return self.size * self.stride

    def __str__(self) -> str:
        return f"{self.size}x" if self.axis is None else f"{self.size}{'rc'[self.axis]}{self.stride}"


@dataclass(frozen=True)
class Layout:
    """The digits of a thread's number, lowest first, and how far each moves it in the tile.

    `4c2 8r1 4r16` is Hopper's accumulator: four neighbouring lanes are two columns apart,
    eight such groups are one row apart, and four warps are 16 rows apart. A thread keeps in
    registers whatever the digits leave out, here columns 0, 1, 8, 9, ... of rows 0 and 8,
    counted from its own origin. One layout therefore fits tiles of many shapes, and slicing,
    joining or feeding an accumulator to the next MMA moves nothing.
    """

    digits: tuple[Digit, ...]

    @staticmethod
    def of(digits: Iterable[Digit]) -> Layout:
        """The canonical form, so that equal distributions compare equal."""
        merged: list[Digit] = []
        for digit in digits:
            if merged and (merged[-1].axis, merged[-1].span) == (digit.axis, digit.stride):
                merged[-1] = merged[-1]._replace(size=merged[-1].size * digit.size)
            elif digit.size > 1:
                merged.append(digit)
        return Layout(tuple(merged))

    @staticmethod
    @cache
    def parse(text: str) -> Layout:
        return Layout.of(
            Digit(int(size)) if kind == "x" else Digit(int(size), "rc".index(kind), int(stride))
            for size, kind, stride in re.findall(r"(\d+)([rcx])(\d*)", text)
        )

    @staticmethod
    def blocked(shape: Shape, run: int, lanes: int, warps: int, split_rows: bool = True) -> Layout:
        """Neighbouring lanes hold neighbouring runs of a row, so that memory accesses coalesce.

        A row is shared among warps only if `split_rows`, and then only when rows run out.
        """
        rows, columns = shape
        run = gcd(run, columns)
        across = gcd(columns // run, lanes)
        down = gcd(rows, lanes // across)
        warps_down = gcd(rows // down, warps)
        warps_across = gcd(columns // (run * across), warps // warps_down) if split_rows else 1
        return Layout.of([
            Digit(across, COLUMNS, run),
            Digit(down, ROWS, 1),
            Digit(lanes // (across * down)),
            Digit(warps_down, ROWS, down),
            Digit(warps_across, COLUMNS, run * across),
            Digit(warps // (warps_down * warps_across)),
        ])  # fmt: skip

    @property
    def threads(self) -> int:
        return prod(digit.size for digit in self.digits)

    @property
    def transposed(self) -> Layout:
        return Layout.of(d if d.axis is None else d._replace(axis=1 - d.axis) for d in self.digits)

    def then(self, *higher: Digit) -> Layout:
        return Layout.of([*self.digits, *higher])

    def collapsed(self, axis: int) -> Layout:
        """The layout of a vector that was reduced along `axis`, or will be broadcast along it."""
        return Layout.of(Digit(d.size) if d.axis == axis else d for d in self.digits)

    def stretched(self, axis: int, factor: int) -> Layout:
        """Each element becomes `factor` neighbours along `axis`, in the same thread."""
        return Layout.of(d._replace(stride=d.stride * factor) if d.axis == axis else d for d in self.digits)

    def coarsened(self, axis: int, factor: int) -> Layout:
        """`factor` neighbours along `axis` become one element, in every thread that held any of them."""
        digits = []
        for digit in self.digits:
            if digit.axis == axis:
                within = max(1, min(digit.size, factor // digit.stride))
                digits += [Digit(within), Digit(digit.size // within, axis, max(1, digit.stride // factor))]
            else:
                digits.append(digit)
        return Layout.of(digits)

    def split(self, threads: int) -> tuple[Layout, Layout]:
        """The digits that number the first `threads` threads, and the digits above them."""
        low, high = [], []
        for digit in self.digits:
            taken = gcd(digit.size, threads)
            threads //= taken
            low.append(digit._replace(size=taken))
            high.append(Digit(digit.size // taken, digit.axis, digit.stride * taken))
        return Layout.of(low), Layout.of(high)

    def span(self, axis: int) -> int:
        """The period of the pattern along `axis`."""
        return max((d.span for d in self.digits if d.axis == axis), default=1)

    def fits(self, shape: Shape) -> bool:
        return all(extent % self.span(axis) == 0 for axis, extent in enumerate(shape))

    def run(self, axis: int, extent: int) -> int:
        """How many neighbours along `axis` one thread holds."""
        return min((d.stride for d in self.digits if d.axis == axis), default=extent)

    def offsets(self, axis: int, extent: int) -> list[int]:
        """The distances along `axis` from a thread's origin to the elements that it holds."""
        offsets, covered = [0], 1
        for digit in sorted((d for d in self.digits if d.axis == axis), key=lambda d: d.stride):
            offsets = [step + offset for step in range(0, digit.stride, covered) for offset in offsets]
            covered = digit.span
        return [
            step + offset
            for step in range(0, extent, covered)
            for offset in offsets
            if step + offset < extent
        ]

    def registers(self, shape: Shape) -> list[Position]:
        return list(product(self.offsets(ROWS, shape[0]), self.offsets(COLUMNS, shape[1])))

    def places(self) -> list[tuple[Digit, int]]:
        """Each digit with its place value in the thread's number."""
        return [(d, prod(e.size for e in self.digits[:i])) for i, d in enumerate(self.digits)]

    def origin(self, thread: Any) -> tuple[Any, Any]:
        """The row and column of a thread's first element; `thread` may be a run-time value."""
        origin = [0, 0]
        for digit, place in self.places():
            if digit.axis is not None:
                origin[digit.axis] += thread // place % digit.size * digit.stride
        return origin[ROWS], origin[COLUMNS]

    def __str__(self) -> str:
        return " ".join(map(str, self.digits))


@dataclass(frozen=True)
class SmemLayout:
    """A buffer cut into column panels that are stored one after another, each row by row.

    In a swizzled panel the 16-byte chunks of a row are permuted by an XOR with the row's
    number, so that eight rows of one column fall into different banks. Panels of 32, 64 and
    128 bytes are the three patterns that wgmma and TMA understand.
    """

    shape: Shape
    element_bytes: int
    swizzle_bytes: int

    SWIZZLES = (128, 64, 32)
    PERIOD_ROWS = 8
    VECTOR_BYTES = 16

    @property
    def pitch(self) -> int:
        """Bytes from one row of a panel to the next."""
        return self.swizzle_bytes or self.shape[COLUMNS] * self.element_bytes

    @property
    def panel_columns(self) -> int:
        return self.pitch // self.element_bytes

    @property
    def period_columns(self) -> int:
        """After which the swizzle repeats. The panels of a single row take the place of rows."""
        return self.panel_columns * self.PERIOD_ROWS // gcd(self.shape[ROWS], self.PERIOD_ROWS)

    @property
    def panel_bytes(self) -> int:
        return self.shape[ROWS] * self.pitch

    @property
    def alignment(self) -> int:
        return self.PERIOD_ROWS * self.swizzle_bytes or self.VECTOR_BYTES

    @property
    def bytes(self) -> int:
        """The size of one slot, padded so that the next one is aligned."""
        return -(-prod(self.shape) * self.element_bytes // self.alignment) * self.alignment

    def unswizzled(self, row: Any, column: Any) -> Any:
        within_panel = row * self.pitch + column % self.panel_columns * self.element_bytes
        return column // self.panel_columns * self.panel_bytes + within_panel

    def offset(self, row: Any, column: Any) -> Any:
        """The byte offset of an element; the coordinates may be run-time values."""
        plain = self.unswizzled(row, column)
        if not self.swizzle_bytes:
            return plain
        return plain ^ (plain // self.PERIOD_ROWS & self.swizzle_bytes - self.VECTOR_BYTES)


@dataclass(frozen=True)
class ScaleLayout(SmemLayout):
    """Scale factors as tensor memory takes them: four to a word, with rows 32 apart side by side."""

    CHUNK_ROWS, CHUNK_COLUMNS, CHUNK_BYTES = 128, 4, 512

    @property
    def alignment(self) -> int:
        return self.CHUNK_BYTES

    def offset(self, row: Any, column: Any) -> Any:
        chunk = column // self.CHUNK_COLUMNS * (self.shape[ROWS] // self.CHUNK_ROWS) + row // self.CHUNK_ROWS
        within = row % 32 * self.VECTOR_BYTES + row % self.CHUNK_ROWS // 32 * self.CHUNK_COLUMNS
        return chunk * self.CHUNK_BYTES + within + column % self.CHUNK_COLUMNS
