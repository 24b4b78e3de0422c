"""How a cache's rows reach shared memory."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf
from typing import TypeAlias

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import DType
from tilegate.passes.schedules.sparse_mla.formats import PANEL, Fp8Format, Views

BATCH, BATCHES_AHEAD = 2, 2
"""Panels to a batch, and how many batches wait in registers."""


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

    views: Views
    format: Fp8Format

    @property
    def size(self) -> tl.Value:
        scales = self.views.scales
        rows_of_a_page = self.format.page_bytes // (scales.extent(1) * scales.dtype.bytes)
        return scales.size(0) // rows_of_a_page * self.format.page_size

    def staged(self, label: str, rows: tl.Value, columns: tl.Span, dtype: DType) -> tl.Matrix:
        """`columns` are those of whole rows."""
        destination = tl.shared(label, (rows.shape[tl.ROWS], columns.size), dtype)
        fetch = self.format.gather(self.views, rows)
        for first in range(0, self.format.channels, PANEL):
            destination[:, first : first + PANEL].store(fetch(first)())
        self._copy_rotary(rows, destination, tl.copy)
        return destination

    def prefetch(self, rows: tl.Value) -> None:
        for window in self.format.windows(self.views, rows):
            tl.prefetch(window)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        """Panels go in batches, and each batch is loaded while the one before it is converted.

        Acquiring before each batch keeps the assembler from moving its successor's loads past it.
        """
        batches = [(each, batch) for each in deliveries for batch in self._batches(each)]
        coming = (
            list(map(self.format.gather(self.views, each.rows.load()), batch)) for each, batch in batches
        )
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
        windows = self.format.rotary(self.views, rows)
        last_panel, width = destination[:, -PANEL:], PANEL // len(windows)
        for index, window in enumerate(windows):
            copy(window, last_panel[:, index * width : (index + 1) * width])


Cache: TypeAlias = PlainCache | Fp8Cache
