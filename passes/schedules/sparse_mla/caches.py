"""Where rows lie in a cache, how they reach shared memory, and how new ones are written."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import gcd, inf
from typing import ClassVar, TypeAlias

from tilegate.dialect import kernels
from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import DType, bf16, e4m3, f32, i8, i16, i32
from tilegate.dialect.sizes import Size
from tilegate.passes.schedules.schedule import Schedule

PANEL = 64
"""Channels that are dequantised at a time. A row's last panel is its rotary part, kept in bf16."""
BATCH, BATCHES_AHEAD = 2, 2
NOWHERE = -(2**30)

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
LEAST_SCALE_EXPONENT = EXPONENT_BIAS - 13
"""2^-13 is the least power of two above 1e-4."""

Fetched: TypeAlias = Callable[[], tl.Value]
"""A panel whose loads have started. Calling it waits for them and gives its channels."""


@dataclass(frozen=True)
class Fp8Format(ABC):
    """A row is e4m3 channels, with a scale for each `group` of them, and then a panel of bf16."""

    page_size: int
    channels: ClassVar[int]
    group: ClassVar[int]
    scale_rows_per_token: ClassVar[int]

    @abstractmethod
    def views(self) -> dict[str, tuple[DType, int]]:
        """The type and the bytes to a row of each matrix that the cache is gathered as."""

    @abstractmethod
    def starts(self, token: tl.Value) -> tuple[tl.Value, tl.Value, tl.Value]:
        """The bytes of a page at which a token's e4m3 channels, scales and rotary part start."""

    @abstractmethod
    def scale_bytes(self, exponent: tl.Value) -> tl.Value: ...

    @abstractmethod
    def windows(self, cache: "Fp8Cache", rows: tl.Value) -> list[tl.Matrix]:
        """Windows that touch all the memory of `rows`."""

    @abstractmethod
    def rotary(self, cache: "Fp8Cache", rows: tl.Value) -> list[tl.Matrix]:
        """Windows that make up the rotary panel of `rows`, side by side."""

    @abstractmethod
    def gather(self, cache: "Fp8Cache", rows: tl.Value) -> Callable[[int], Fetched]:
        """What fetches the panel of `rows` that starts at a given channel."""


class ScalesInRows(Fp8Format):
    """656 bytes a token: 512 e4m3, four f32 scales and 64 bf16."""

    channels, group, scale_rows_per_token = 512, 128, 1
    ROW_BYTES, SCALES, ROTARY = 656, 512, 528

    def views(self) -> dict[str, tuple[DType, int]]:
        dtypes = {"kv": e4m3, "kv_scales": f32, "kv_rotary": bf16}
        return {name: (dtype, self.ROW_BYTES) for name, dtype in dtypes.items()}

    def starts(self, token: tl.Value) -> tuple[tl.Value, tl.Value, tl.Value]:
        start = token * self.ROW_BYTES
        return start, start + self.SCALES, start + self.ROTARY

    def scale_bytes(self, exponent: tl.Value) -> tl.Value:
        return _as_bytes(exponent << MANTISSA_BITS)

    def windows(self, cache: "Fp8Cache", rows: tl.Value) -> list[tl.Matrix]:
        return [cache.kv[rows, tl.Span(0, self.ROW_BYTES)]]

    def rotary(self, cache: "Fp8Cache", rows: tl.Value) -> list[tl.Matrix]:
        return [cache.rotary[rows, tl.Span(self.ROTARY // bf16.bytes, PANEL)]]

    def gather(self, cache: "Fp8Cache", rows: tl.Value) -> Callable[[int], Fetched]:
        scales: dict[int, tl.Value] = {}

        def fetch(channel: int) -> Fetched:
            group = channel // self.group
            if group not in scales:
                scales[group] = cache.scales[rows, self.SCALES // f32.bytes + group].load()
            codes = cache.kv[rows, tl.Span(channel, PANEL)].load()
            return lambda: (codes.to(f32) * scales[group]).to(bf16)

        return fetch


class ScalesAfterRows(Fp8Format):
    """584 bytes a token: a page has each token's 448 e4m3 and 64 bf16, then each one's seven e8m0 scales."""

    channels, group, scale_rows_per_token = 448, 64, 584 // 8
    DATA_BYTES, SCALE_BYTES = 576, 8

    @property
    def page_bytes(self) -> int:
        return self.page_size * (self.DATA_BYTES + self.SCALE_BYTES)

    @property
    def unit(self) -> int:
        """The tokens are not evenly spaced, so they are gathered in units that divide every distance."""
        return gcd(self.page_bytes, PANEL)

    def views(self) -> dict[str, tuple[DType, int]]:
        return {"kv": (e4m3, self.unit), "kv_scales": (i8, self.SCALE_BYTES), "kv_rotary": (bf16, self.unit)}

    def starts(self, token: tl.Value) -> tuple[tl.Value, tl.Value, tl.Value]:
        start = token * self.DATA_BYTES
        return start, token * self.SCALE_BYTES + self.page_size * self.DATA_BYTES, start + self.channels

    def scale_bytes(self, exponent: tl.Value) -> tl.Value:
        return exponent.to(i8)

    def locate(self, rows: tl.Value) -> list[tl.Value]:
        """Each token's first unit, and its row of scales."""
        page, (data, scales, _) = rows // self.page_size, self.starts(rows % self.page_size)
        return [
            tl.where(rows >= 0, page * (self.page_bytes // unit) + start // unit, NOWHERE)
            for start, unit in ((data, self.unit), (scales, self.SCALE_BYTES))
        ]

    def windows(self, cache: "Fp8Cache", rows: tl.Value) -> list[tl.Matrix]:
        first_unit, scale_row = self.locate(rows)
        data = [cache.kv[first_unit + byte // self.unit, 0] for byte in range(0, self.DATA_BYTES, 2 * PANEL)]
        return [*data, cache.scales[scale_row, 0]]

    def gather(self, cache: "Fp8Cache", rows: tl.Value) -> Callable[[int], Fetched]:
        first_unit, scale_row = self.locate(rows)

        def fetch(channel: int) -> Fetched:
            first, *others = (window.load() for window in self.units(cache.kv, first_unit, channel))
            codes = tl.concatenate([first, *others], tl.COLUMNS) if others else first
            exponent = cache.scales[scale_row, channel // self.group].load()
            return lambda: (codes.to(f32) * _power_of_two(exponent.to(i32, unsigned=True))).to(bf16)

        return fetch

    def rotary(self, cache: "Fp8Cache", rows: tl.Value) -> list[tl.Matrix]:
        return self.units(cache.rotary, self.locate(rows)[0], self.channels)

    def units(self, view: tl.Buffer, first_unit: tl.Value, byte: int) -> list[tl.Matrix]:
        """Those of the panel that starts at `byte`."""
        first, width = byte // self.unit, view.extent(1)
        return [view[first_unit + (first + i), tl.Span(0, width)] for i in range(PANEL // width)]


FORMATS: dict[int, type[Fp8Format]] = {576: ScalesInRows, 512: ScalesAfterRows}
"""By the width of a row."""


def _power_of_two(biased_exponent: tl.Value) -> tl.Value:
    return tl.maximum(biased_exponent << MANTISSA_BITS, 1 << MANTISSA_BITS - 1).bitcast(f32)


def _as_bytes(words: tl.Value) -> tl.Value:
    return tl.interleave([(words >> bit).to(i8) for bit in range(0, words.dtype.bits, 8)], tl.COLUMNS)


def score_mask(rows: tl.Value) -> tl.Value:
    """A row to add to the scores. Invalid slots gather zeros, so it cannot meet a NaN."""
    return tl.where(rows.T >= 0, 0.0, -inf)


@dataclass(frozen=True, eq=False)
class Delivery:
    """Some channels of some rows, which are one item of a channel between roles."""

    channel: tl.Channel
    item: tl.Value
    rows: tl.Matrix
    first: int
    destination: tl.Matrix
    mask: tl.Matrix | None = None

    @property
    def width(self) -> int:
        return self.destination.shape[tl.COLUMNS]

    def commit(self) -> None:
        if self.mask:
            self.mask.store(score_mask(self.rows.load()))
        self.channel.commit(self.item)


@dataclass(frozen=True, eq=False)
class PlainCache:
    """Rows in the type of the queries. A negative row gathers zeros."""

    kv: tl.Buffer

    @property
    def size(self) -> tl.Value:
        return self.kv.size(0)

    def staged(self, label: str, rows: tl.Value, columns: tl.Span, dtype: DType) -> tl.Matrix:
        return tl.staged(label, self.kv[rows, 0, columns], dtype)

    def prefetch(self, rows: tl.Value) -> None:
        """Background copies hide the wait already, and asking twice slows them."""

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        for each in deliveries:
            source = self.kv[each.rows.load(), 0, tl.Span(each.first, each.width)]
            each.channel.acquire(each.item)
            each.channel.copy(each.item, source, each.destination)
            each.commit()


@dataclass(frozen=True, eq=False)
class Fp8Cache:
    """Rows that pass through registers to be dequantised."""

    kv: tl.Buffer
    scales: tl.Buffer
    rotary: tl.Buffer
    format: Fp8Format

    @property
    def size(self) -> tl.Value:
        return self.scales.size(0) // self.format.scale_rows_per_token

    def staged(self, label: str, rows: tl.Value, columns: tl.Span, dtype: DType) -> tl.Matrix:
        """`columns` are those of whole rows."""
        destination = tl.shared(label, (rows.shape[tl.ROWS], columns.size), dtype)
        fetch = self.format.gather(self, rows)
        for first in range(0, self.format.channels, PANEL):
            destination[:, first : first + PANEL].store(fetch(first)())
        self._copy_rotary(rows, destination, tl.copy)
        return destination

    def prefetch(self, rows: tl.Value) -> None:
        for window in self.format.windows(self, rows):
            tl.prefetch(window)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        """Panels go in batches, and each batch is loaded while the one before it is converted.

        Acquiring before each batch keeps the assembler from moving its successor's loads past it.
        """
        batches = [(each, batch) for each in deliveries for batch in self._batches(each)]
        coming = (list(map(self.format.gather(self, each.rows.load()), batch)) for each, batch in batches)
        started = deque(islice(coming, BATCHES_AHEAD))
        for each, batch in batches:
            is_last = batch == self._batches(each)[-1]
            each.channel.acquire(each.item)
            if is_last and each.first + each.width > self.format.channels:
                self._copy_rotary(each.rows.load(), each.destination, partial(each.channel.copy, each.item))
            for channel, fetched in zip(batch, started.popleft(), strict=True):
                each.destination[:, channel - each.first : channel - each.first + PANEL].store(fetched())
            if is_last:
                each.commit()  # before further loads start, as it waits for them all
            started.extend(islice(coming, 1))

    def _batches(self, delivery: Delivery) -> list[range]:
        channels = range(delivery.first, min(delivery.first + delivery.width, self.format.channels), PANEL)
        return [channels[index : index + BATCH] for index in range(0, len(channels), BATCH)]

    def _copy_rotary(
        self, rows: tl.Value, destination: tl.Matrix, copy: Callable[[tl.Matrix, tl.Matrix], None]
    ) -> None:
        windows = self.format.rotary(self, rows)
        last_panel, width = destination[:, -PANEL:], PANEL // len(windows)
        for index, window in enumerate(windows):
            copy(window, last_panel[:, index * width : (index + 1) * width])


Cache: TypeAlias = PlainCache | Fp8Cache


class WriteCache(Schedule[kernels.WriteCache]):
    warps = 1

    def blocks(self) -> Size:
        return self.types["rows"].shape[0]

    def program(self, cache: tl.Buffer, rows: tl.Buffer, slots: tl.Buffer) -> None:
        slot, width = tl.as_index(slots.read(tl.block_id())), rows.extent(1)
        page, token = tl.where(slot >= 0, slot // self.op.page_size, -1), slot % self.op.page_size

        def channels(first: int, count: int) -> tl.Value:
            return rows[tl.block_id(), tl.Span(first, count)].load()

        def write(start: tl.Value, elements: tl.Value) -> None:
            cache[page, tl.Span(start, elements.shape[tl.COLUMNS])].store(elements)

        if cache.dtype != i8:
            write(token * width, channels(0, width))
            return
        layout = FORMATS[width](self.op.page_size)
        codes, scales, rotary = layout.starts(token)
        groups = [channels(first, layout.group).to(f32) for first in range(0, layout.channels, layout.group)]
        for index, group in enumerate(groups):
            exponent = _scale_exponent(tl.reduce("max", abs(group), tl.COLUMNS))
            scaled = group * _power_of_two(2 * EXPONENT_BIAS - exponent)
            write(codes + index * layout.group, scaled.to(e4m3).bitcast(i8))
            scale = layout.scale_bytes(exponent)
            write(scales + index * scale.shape[tl.COLUMNS], scale)
        write(rotary, _as_bytes(channels(layout.channels, PANEL).to(bf16).bitcast(i16)))


def _scale_exponent(largest: tl.Value) -> tl.Value:
    """Of the least power of two that brings `largest` within 448, which is 1.75 * 2^8."""
    carries_above_seven_quarters = (1 << MANTISSA_BITS - 2) - 1
    exponent = ((largest.bitcast(i32) + carries_above_seven_quarters) >> MANTISSA_BITS) - 8
    return tl.maximum(exponent, LEAST_SCALE_EXPONENT)
