"""The step's tables, and the pools that its layers ask for as they are traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tilegate.generation import interface
from tilegate.pytorch.importer import argument
from tilegate.runtime.spec import Spec


@dataclass
class Batch:
    facts: interface.Facts
    paths: dict[nn.Module, str]
    positions: Tensor
    owners: Tensor
    cu_seqlens: Tensor
    seq_lens: Tensor
    slots: Tensor
    _names: Counter[str] = field(default_factory=Counter)

    def pages(
        self, layer: nn.Module, role: str, row: Sequence[int], dtype: torch.dtype, window: int | None = None
    ) -> Tensor:
        """A new paged cache, with a `row` for each token."""
        shape: tuple[int | str, ...] = interface.pages_symbol(self._reach(window)), self.facts.page_size, *row
        return argument(self._name(layer, role), Spec(shape, dtype))

    def states(self, layer: nn.Module, role: str, row: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new pool with a `row` for each sequence, which starts as zeros."""
        return argument(self._name(layer, role), Spec((interface.SLOTS, *row), dtype))

    def block_table(self, window: int | None = None) -> Tensor:
        reach = self._reach(window)
        return argument(interface.block_table(reach), Spec(("N", f"M{reach}"), "i32"))

    def cache_rows(self, positions: Tensor) -> Tensor:
        """Where a cache without a window holds these positions [T, k] of each token's sequence, or -1."""
        table, size, owners = self.block_table(), self.facts.page_size, self.owners[:, None]
        pages = table[owners.clamp(0, table.shape[0] - 1), (positions // size).clamp(0, table.shape[1] - 1)]
        return torch.where((owners >= 0) & (positions >= 0), pages * size + positions % size, -1)

    def _reach(self, window: int | None) -> int:
        return min(window or self.facts.context, self.facts.context)

    def _name(self, layer: nn.Module, role: str) -> str:
        """A layer that runs twice in a pass has two states."""
        self._names[name := f"{self.paths[layer]}.{role}"] += 1
        return name if self._names[name] == 1 else f"{name}.{self._names[name]}"


_current: ContextVar[Batch] = ContextVar("batch")


def current() -> Batch:
    return _current.get()


@contextmanager
def tracing(batch: Batch) -> Iterator[None]:
    token = _current.set(batch)
    try:
        yield
    finally:
        _current.reset(token)
