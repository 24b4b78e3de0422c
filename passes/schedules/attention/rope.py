"""RMS norm and rotary position embedding, applied to heads of q and k as they are loaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import add

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.kernels.attention import AttentionKernel
from tilegate.dialect.kernels.paged_attention import AppendKv
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import WGMMA_ROWS, Buffers
from tilegate.passes.schedules.tiling import power_of_two_above

ELEMENTS_AT_ONCE = 4096
RUN = 8
"""Elements that a thread loads together where rows are many, so that the norm and the rotation share them."""
Read = Callable[[tl.Operand, int], tl.Value]
"""So many columns from a first, in f32."""


@dataclass(frozen=True)
class Heads:
    """Rows of the array `name`. They are normalised and rotated if the kernel has the arrays for that."""

    op: AttentionKernel | AppendKv
    buffers: Buffers
    name: str
    window: Callable[[tl.Span], tl.Matrix]
    """Some columns of them, as they are in memory."""
    tokens: tl.Value | tl.Span

    @property
    def are_plain(self) -> bool:
        return "cos" not in self.buffers

    def load(self, columns: tl.Span) -> tl.Value:
        return self.window(columns).load() if self.are_plain else next(self._turned(self._read, [columns]))

    def copy_to(self, destination: tl.Matrix, first: int = 0) -> None:
        if self.are_plain:
            return tl.copy(self.window(tl.Span(first, destination.shape[tl.COLUMNS])), destination)
        runs = self._runs(destination.shape[tl.COLUMNS])
        read = cache(partial(self._read, run=RUN if destination.shape[tl.ROWS] >= WGMMA_ROWS else None))
        parts = self._turned(read, [tl.Span(first + start, size) for start, size in runs])
        for (start, size), part in zip(runs, parts, strict=True):
            destination[:, start : start + size].store(part)

    def _read(self, start: tl.Operand, size: int, run: int | None = None) -> tl.Value:
        return self.window(tl.Span(start, size)).load(run=run).to(f32)

    def _turned(self, read: Read, runs: list[tl.Span]) -> Iterator[tl.Value]:
        """The norm's factor commutes with the rotation, so the first loads need not wait for the sum."""
        factor = cache(partial(self._factor, read))
        for columns in runs:
            yield (self._rotated(read, columns) * factor()).to(self.buffers[self.name].dtype)

    def _rotated(self, read: Read, columns: tl.Span) -> tl.Value:
        width = self.buffers["cos"].extent(1)
        # Latent attention's values come first in a key, and are not rotated.
        start = columns.start - (0 if "v_cache" in self.buffers else self._width - width)
        if isinstance(start, int) and not -columns.size < start < width:
            return self._weighted(read, columns)
        cos, sin = (self.buffers[n][self.tokens, tl.Span(start, columns.size)].load() for n in ("cos", "sin"))
        before, x, after = (
            self._weighted(read, tl.Span(columns.start + shift, columns.size))
            for shift in (-width // 2, 0, width // 2)
        )
        number = tl.iota(columns.size, tl.COLUMNS) + start
        turned = x * cos.to(f32) + tl.where(number < width // 2, -after, before) * sin.to(f32)
        return tl.where((number >= 0) & (number < width), turned, x)

    def _weighted(self, read: Read, columns: tl.Span) -> tl.Value:
        x, weights = read(columns.start, columns.size), self.buffers.get(f"{self.name}_norm")
        return x * weights[columns].load().to(f32) if weights else x

    def _factor(self, read: Read) -> tl.Operand:
        if f"{self.name}_norm" not in self.buffers:
            return 1.0
        runs = (read(*run) for run in self._runs(power_of_two_above(self._width)))
        squares = tl.reduce("sum", reduce(add, (x * x for x in runs)), tl.COLUMNS)
        return tl.rsqrt(squares * (1 / self._width) + self.op.options["norm_eps"])

    def _runs(self, width: int) -> list[tuple[int, int]]:
        step = ELEMENTS_AT_ONCE // power_of_two_above(self.window(tl.Span(0, 1)).shape[tl.ROWS])
        return [(start, min(step, width - start)) for start in range(0, width, step)]

    @property
    def _width(self) -> int:
        return self.op.input_types[self.name].extent(-1)
