"""The step's tables, and the pools that its layers ask for as they are traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import write_mla_cache
from tilegate.generation import interface
from tilegate.pytorch.importer import argument
from tilegate.runtime.spec import Spec

_SPARE = 2
"""torch traces no axis that may be 0 or 1."""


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
        self,
        layer: nn.Module,
        role: str,
        row: Sequence[int],
        dtype: torch.dtype,
        window: int | None = None,
        group: int = 1,
    ) -> Tensor:
        """A new paged cache, with a `row` for each `group` of tokens, in the page of its last."""
        shape: tuple[int | str, ...] = (
            interface.pages_symbol(self._reach(window)),
            self._page_rows(group),
            *row,
        )
        return argument(self._name(layer, role), Spec(shape, dtype))

    def states(self, layer: nn.Module, role: str, row: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new pool with a `row` for each sequence, which starts as zeros."""
        return argument(self._name(layer, role), Spec((interface.SLOTS, *row), dtype))

    def block_table(self, window: int | None = None) -> Tensor:
        reach = self._reach(window)
        return argument(interface.block_table(reach), Spec(("N", f"M{reach}"), "i32"))

    def cache_rows(
        self, numbers: Tensor, owners: Tensor | None = None, window: int | None = None, group: int = 1
    ) -> Tensor:
        """Where a cache holds the tokens or groups [n, ...] of the sequences `owners` [n], or -1.

        Those are the sequences of the step's tokens, unless given.
        """
        table, size = self.block_table(window), self.facts.page_size
        owners = (self.owners if owners is None else owners).view(-1, *[1] * (numbers.ndim - 1))
        last = numbers * group + (group - 1)
        pages = table[owners.clamp(0, table.shape[0] - 1), (last // size).clamp(0, table.shape[1] - 1)]
        rows = pages * self._page_rows(group) + last % size // group
        return torch.where((owners >= 0) & (numbers >= 0) & (pages >= 0), rows, -1)

    def all_rows(self, group: int = 1) -> Tensor:
        """[N, n]: the `cache_rows` of each sequence, in order, and some more."""
        sequences, pages = self.block_table().shape
        numbers = _arange(pages * self.facts.page_size // group + _SPARE, self.owners)
        return self.cache_rows(numbers[None], _arange(sequences, self.owners), group=group)

    def append(self, layer: nn.Module, role: str, rows: Tensor, window: int | None = None) -> Tensor:
        """A new cache [P, page, 1, d], which holds the step's rows [T, d]."""
        cache = self.pages(layer, role, (1, rows.shape[1]), rows.dtype, window)
        return write_mla_cache(cache, rows, self.cache_rows(self.positions, window=window))

    def finished_groups(self, size: int) -> tuple[Tensor, Tensor]:
        """The owners and the numbers of the groups of tokens that end within this step.

        Sequence i has room for its own from `cu_seqlens[i] // size + i` on. What it leaves has the owner -1.
        """
        sequences = self.seq_lens.shape[0]
        firsts = self.cu_seqlens[:-1] // size + _arange(sequences, self.owners)
        places = _arange(self.owners.shape[0] // size + sequences, self.owners)
        owners = ((firsts <= places[:, None]).sum(1, dtype=torch.int32) - 1).clamp(0, sequences - 1)
        numbers = ((self.seq_lens - self.cu_seqlens.diff()) // size - firsts)[owners] + places
        return torch.where((numbers + 1) * size <= self.seq_lens[owners], owners, -1), numbers

    def _page_rows(self, group: int) -> int:
        return -(-self.facts.page_size // group)

    def _reach(self, window: int | None) -> int:
        return min(window or self.facts.context, self.facts.context)

    def _name(self, layer: nn.Module, role: str) -> str:
        """A layer that runs twice in a pass has two states."""
        self._names[name := f"{self.paths[layer]}.{role}"] += 1
        return name if self._names[name] == 1 else f"{name}.{self._names[name]}"


def _arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype, device=like.device)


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
