"""Rotary position embedding, applied to queries and keys as they are loaded."""

from collections.abc import Callable
from dataclasses import dataclass

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import Buffers

COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Heads:
    """Rows of q or k. If the kernel has `cos` and `sin`, those rotate them."""

    buffers: Buffers
    window: Callable[[tl.Span], tl.Matrix]
    """Some columns of them, as they are in memory."""
    tokens: tl.Value | tl.Span

    def load(self, columns: tl.Span) -> tl.Value:
        x = self.window(columns).load()
        if "cos" not in self.buffers:
            return x
        width = self.buffers["cos"].extent(1)
        # Latent attention's values come first in a key, and are not rotated.
        start = columns.start - (
            0 if "v_cache" in self.buffers else self.buffers["k_cache"].extent(-1) - width
        )
        cos, sin = (self.buffers[n][self.tokens, tl.Span(start, columns.size)].load() for n in ("cos", "sin"))
        before, after = (
            self.window(tl.Span(columns.start + shift, columns.size)).load().to(f32)
            for shift in (-width // 2, width // 2)
        )
        number = tl.iota(columns.size, tl.COLUMNS) + start
        turned = x.to(f32) * cos.to(f32) + tl.where(number < width // 2, -after, before) * sin.to(f32)
        return tl.where((number >= 0) & (number < width), turned.to(x.dtype), x)

    def copy_to(self, destination: tl.Matrix, first: tl.Operand = 0) -> None:
        width = destination.shape[tl.COLUMNS]
        if "cos" not in self.buffers:
            return tl.copy(self.window(tl.Span(first, width)), destination)
        for column in range(0, width, COLUMNS_AT_ONCE):
            part = destination[:, column : column + COLUMNS_AT_ONCE]
            part.store(self.load(tl.Span(first + column, part.shape[tl.COLUMNS])))
