"""A weight whose rows come from several of a checkpoint's matrices, as those of stacked experts do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tilegate.dialect.formats import BLOCK_ROWS
from tilegate.frontend.operators.quantized import Quantized
from tilegate.pytorch.quantization.lazy import Lazy
from tilegate.pytorch.quantization.matrices import Matrix
from tilegate.runtime.quantized import spread


class CannotPack(Exception):
    """Says why a weight has to be decoded."""


class Joined(NamedTuple):
    sources: Sequence[Matrix]
    rows: Callable[[], Tensor]
    """For each row of the weight, its number among those of all sources."""

    def matrix(self) -> Matrix:
        first, rows = self.sources[0].quantized, self.rows()
        parts = [spread({"values": source.quantized}) for source in self.sources]
        kinds = {
            (source.quantized.format, *((name, part.dtype, part.shape[-1]) for name, part in own.items()))
            for source, own in zip(self.sources, parts, strict=True)
        }
        if len(kinds) > 1:
            raise CannotPack("its parts are quantised in different ways")
        arrays = {
            name.removeprefix("values_"): self._part(name, [own[name] for own in parts], rows)
            for name in parts[0]
        }
        is_by_row = (
            first.format == "fp8" and arrays["scales"].shape[-1] == 1 and arrays["scales"].shape[-2] > 1
        )
        return Matrix(Quantized("fp8_row" if is_by_row else first.format, **arrays), self._order(rows))

    def with_units_in(self, order: Tensor, is_interleaved: bool) -> Joined:
        """With the rows of each expert's gate, and those of its linear part, in that expert's `order`."""

        def rows() -> Tensor:
            own, (experts, units) = self.rows(), order.shape
            halves = own.view(experts, units, -1).mT if is_interleaved else own.view(experts, -1, units)
            moved = halves.take_along_dim(order[:, None].long(), 2)
            return (moved.mT if is_interleaved else moved).flatten(1)

        return Joined(self.sources, rows)

    def _part(self, name: str, parts: Sequence[Lazy], rows: Tensor) -> Lazy:
        """Rows that shared an entry still do, as far as the format lets them."""
        format, (*stack, count) = self.sources[0].quantized.format, rows.shape
        runs = [1]
        if name == "values_tensor_scale" or (name, format) == ("values_scales", "fp8"):
            runs = [count, *[count // 2] * (count % 2 == 0 and count > 2), 1]
        elif (name, format) == ("values_scales", "fp8_block"):
            runs = [BLOCK_ROWS, 1]
        entries = self._entries(parts)[rows] if len(runs) > 1 else rows
        run = next(run for run in runs if _repeats(entries, run))

        def read() -> Tensor:
            whole = torch.cat([part.read().flatten(0, -2) for part in parts])
            chosen = self._entries(parts)[self.rows()[..., ::run]]
            return whole.view(torch.uint8).index_select(0, chosen.flatten()).view(whole.dtype).view(shape)

        shape = (
            (*stack, 2)
            if 2 * run == count and name != "values" and len(runs) > 2
            else (*stack, -(-count // run), parts[0].shape[-1])
        )
        return Lazy(shape, parts[0].dtype, read)

    def _entries(self, parts: Sequence[Lazy]) -> Tensor:
        """For each row of all sources, its entry among those of all `parts`."""
        numbers = row_numbers([part.shape for part in parts])
        return torch.cat(
            [
                own.repeat_interleave(source.rows_to_an_entry(part), -1)[..., : source.shape[-2]].flatten()
                for source, part, own in zip(self.sources, parts, numbers, strict=True)
            ]
        )

    def _order(self, rows: Tensor) -> Tensor | None:
        """One for each matrix of the weight."""
        if all(source.order is None for source in self.sources):
            return None
        natural = torch.arange(self.sources[0].shape[-1], dtype=torch.int32)
        orders = torch.stack([natural if source.order is None else source.order for source in self.sources])
        distinct, kinds = orders.unique(dim=0, return_inverse=True)
        of_rows = kinds.repeat_interleave(torch.tensor([prod(source.shape[:-1]) for source in self.sources]))[
            rows
        ]
        if not _repeats(of_rows, rows.shape[-1]):
            raise CannotPack("its parts have different activation orders")
        return distinct[of_rows[..., 0]]


def row_numbers(shapes: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """Of each array's rows, counting on from the one before."""
    start = 0
    for *rows, _ in shapes:
        yield torch.arange(start, start := start + prod(rows)).view(rows)


def _repeats(entries: Tensor, run: int) -> bool:
    return run == 1 or torch.equal(
        entries[..., ::run].repeat_interleave(run, -1)[..., : entries.shape[-1]], entries
    )
