"""Tensors whose types are known before they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lazy:
    shape: tuple[Any, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")
