"""Keys that are pooled over groups of tokens. The pooling stays the model's, on groups that we may gather."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.pytorch.patching import counts, forwards
from tilegate.pytorch.patching.choices import Chosen, Entries

GROUPING, POOLING = "prepare_compression_groups", "compress_kv"
NAMES = {"build_selection_mask": Chosen.of_entries}


def is_compressor(module: nn.Module) -> bool:
    """Whether attention takes its entries beside a window of keys, as in DeepSeek-V4."""
    return forwards.uses(module, [POOLING, *NAMES])


def pooling_with(module: nn.Module, grouping: Callable[..., tuple[Tensor, None]]) -> Callable[..., Any]:
    return forwards.rebound(getattr(sys.modules[type(module).__module__], POOLING), {GROUPING: grouping})


class Compressor(forwards.Forward):
    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Entries, Any]:
        """Without an indexer, a token sees all entries up to some point."""
        rows, seen = self.function(self.module, *arguments, **keywords)
        indices, lengths = (seen.indices, None) if isinstance(seen, Chosen) else (None, seen.sum(2))
        entries = Entries(rows[:, 0], indices, lengths)
        if torch.compiler.is_dynamo_compiling():  # it cannot invert a stand-in, so the mask gets no columns
            return entries, (seen if indices is None else indices)[..., :0].bool()
        return entries, entries


def allow_any_length(module: nn.Module) -> None:
    """Only without a cache. The model's own grouping would hold torch to one remainder of the length."""
    if forwards.uses(module, [GROUPING]):
        forwards.rebind(module, {GROUPING: _groups})
    elif forwards.uses(module, [POOLING]):
        forwards.rebind(module, {POOLING: pooling_with(module, _groups)})


def _groups(
    states: Tensor, mask: Tensor, group_size: int, overlap_groups: int = 0, **_: Any
) -> tuple[Tensor, None]:
    """[batch, groups, tokens of one, d]. There are at least two, as torch traces no axis that may be 1."""
    mask, arange = torch.atleast_2d(mask), partial(torch.arange, device=states.device)
    firsts = arange((mask.shape[1] - 1) // group_size + 2) * group_size
    ranks = firsts[:, None] + arange(-overlap_groups * group_size, group_size)
    rows = counts.rows_of(mask, ranks[None])
    owners = arange(states.shape[0])[:, None, None]
    groups = states[owners, rows.clamp(0, states.shape[1] - 1)]
    return torch.where(rows[..., None] >= 0, groups, 0), None
