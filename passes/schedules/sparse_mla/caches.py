"""How a cache's rows reach shared memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import TypeAlias

from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.kernels.sparse_mla import ROPE_CHANNELS
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.sparse_mla.formats import Fp8Format, Views

DEQUANTIZING_WARPS = 8
"""Two to a warp scheduler, which fill each other's waits. Their registers hold all the bytes of 64 rows."""


def score_mask(rows: tl.Value) -> tl.Value:
    """A row to add to the scores. Invalid slots gather zeros, so it cannot meet a NaN."""
    return tl.where(rows.T >= 0, 0.0, -inf)


class Masks:
    """The `score_mask` of each block of rows, on its way to the role that scores them."""

    def __init__(self, slots: int) -> None:
        self.pipeline = Pipeline("masks", 4, {"masks": ((1, slots), f32)})

    def put(self, block: tl.Value, rows: tl.Value) -> None:
        with self.pipeline.produce(block) as stage:
            stage["masks"].store(score_mask(rows))

    def take(self, block: tl.Value) -> tl.Value:
        with self.pipeline.consume(block) as stage:
            mask = stage["masks"].load()
        return mask


@dataclass(frozen=True, eq=False)
class Gather:
    """Some channels of some rows, which are one item of a pipeline."""

    pipeline: Pipeline
    item: tl.Value
    rows: tl.Value
    first: int
    destination: tl.Matrix
    mask: tl.Matrix | None = None

    @property
    def width(self) -> int:
        return self.destination.shape[tl.COLUMNS]

    @contextmanager
    def produce(self) -> Iterator[Stage]:
        with self.pipeline.produce(self.item) as stage:
            yield stage
            if self.mask:
                self.mask.store(score_mask(self.rows))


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
        tl.prefetch(self.kv[rows, 0, tl.Span(0, self.kv.extent(2))])

    def fill(self, gathers: Sequence[Gather]) -> None:
        for each in gathers:
            source = self.kv[each.rows, 0, tl.Span(each.first, each.width)]
            with each.produce() as stage:
                stage.copy(source, each.destination)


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
        destination = tl.smem(label, (rows.shape[tl.ROWS], columns.size), dtype)
        fetch = self.format.gather(self.views, rows)
        for first in range(0, self.format.channels, self.format.run):
            destination[:, first : first + self.format.run].store(fetch(first)())
        self._copy_rope(rows, destination, tl.copy)
        return destination

    def prefetch(self, rows: tl.Value) -> None:
        for window in self.format.windows(self.views, rows):
            tl.prefetch(window)

    def fill(self, gathers: Sequence[Gather]) -> None:
        """They are parts of the same rows, whose loads all start before the first wait for room."""
        fetch = self.format.gather(self.views, gathers[0].rows)
        runs = [list(map(fetch, self._channels(each))) for each in gathers]
        for each, fetched in zip(gathers, runs, strict=True):
            with each.produce() as stage:
                if each.first + each.width > self.format.channels:
                    self._copy_rope(each.rows, each.destination, stage.copy)
                for first, channels in zip(count(0, self.format.run), fetched):
                    each.destination[:, first : first + self.format.run].store(channels())

    def _channels(self, gather: Gather) -> range:
        """Where its runs of FP8 start."""
        return range(gather.first, min(gather.first + gather.width, self.format.channels), self.format.run)

    def _copy_rope(
        self, rows: tl.Value, destination: tl.Matrix, copy: Callable[[tl.Matrix, tl.Matrix], None]
    ) -> None:
        windows = self.format.rope(self.views, rows)
        last_panel, width = destination[:, -ROPE_CHANNELS:], ROPE_CHANNELS // len(windows)
        for index, window in enumerate(windows):
            copy(window, last_panel[:, index * width : (index + 1) * width])


Cache: TypeAlias = PlainCache | Fp8Cache
