"""Stand-ins for the masks that a model would make of its indexer's choices, which reach our attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tilegate.pytorch.patching.forwards import Unsupported


class Chosen:
    def __init__(self, indices: Tensor) -> None:
        """They are [batch, tokens, k] or [batch, kv heads, tokens, k], and -1 is skipped."""
        self.indices = indices

    @staticmethod
    def of_rows(config: Any, topk_indices: Tensor, *_: Any, **__: Any) -> Chosen:
        return Chosen(topk_indices)

    @staticmethod
    def of_entries(topk_indices: Tensor, *_: Any, **__: Any) -> Chosen:
        return Chosen(topk_indices)

    def repeat_interleave(self, *_: Any, **__: Any) -> Chosen:
        return self

    def by_head(self, heads: int) -> Tensor:
        """[batch, tokens, heads, k]."""
        indices = self.indices[:, :, None] if self.indices.ndim == 3 else self.indices.transpose(1, 2)
        return indices.expand(-1, -1, heads, -1)


class Entries:
    """A compressor's rows, of which each token sees some `indices` or the first `lengths`.

    It stands for them and for their mask. Joined to the window's keys or mask, it holds those `beside` it.
    """

    def __init__(
        self, rows: Tensor, indices: Tensor | None, lengths: Tensor | None, beside: Any = None
    ) -> None:
        self.rows, self.indices, self.lengths, self.beside = rows, indices, lengths, beside

    def _itself(self, *_: Any) -> Entries:
        return self

    masked_fill = unsqueeze = __invert__ = _itself

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any = (), keywords: Any = None) -> Any:
        if function is torch.zeros_like:
            return operands[0]
        if function is not torch.cat:
            raise Unsupported(f"its compressed keys go through {function.__name__}")
        beside, entries = operands[0]
        return Entries(entries.rows, entries.indices, entries.lengths, beside)


NAMES = {"build_attention_mask_from_topk": Chosen.of_rows}


def as_latent(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Grouped attention as latent attention, in which each token's kv head counts as a token of its own.

    A row is a value and then its key, so a query begins with zeros. All are [tokens, heads, d].
    """
    grouped = q.unflatten(1, (k.shape[1], -1)).flatten(0, 1)
    return nn.functional.pad(grouped, (v.shape[2], 0)), torch.cat([v, k], dim=2).flatten(0, 1)[:, None]


def latent_rows(rows: Tensor) -> Tensor:
    """[tokens, kv heads, k] rows of keys as the indices of that."""
    heads = torch.arange(rows.shape[1], dtype=rows.dtype, device=rows.device)[:, None]
    return torch.where(rows >= 0, rows * rows.shape[1] + heads, -1).flatten(0, 1)[:, None]


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """They differ by kv head, and so come afterwards. out is [..., heads, d] and lse [..., heads, 1]."""
    return out if sinks is None else (out * (lse - sinks[:, None]).sigmoid()).to(out.dtype)
