"""Tensors whose types are known before they are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BYTES = (torch.int8, torch.uint8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


@dataclass(frozen=True)
class Lazy:
    shape: tuple[Any, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def map(
        self, function: Callable[[Tensor], Tensor], shape: Sequence[int], dtype: torch.dtype | None = None
    ) -> Lazy:
        """`function` gives as many elements as `shape` has."""
        return Lazy(tuple(shape), dtype or self.dtype, lambda: function(self.read()).reshape(tuple(shape)))

    def reshape(self, *shape: int) -> Lazy:
        return self.map(Tensor.detach, shape)

    def as_bytes(self) -> Lazy:
        """In the one type of bytes that kernels take."""
        return (
            self.map(lambda own: own.view(torch.int8), self.shape, torch.int8)
            if self.dtype in BYTES
            else self
        )

    @property
    def mT(self) -> Lazy:
        return self.map(lambda own: own.mT.contiguous(), (*self.shape[:-2], *self.shape[:-3:-1]))
