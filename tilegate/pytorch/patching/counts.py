"""Transformers' compression mask: how many tokens precede each cached row, and then how many there are.

It stands still at padding, jumps where a packed sequence begins, and starts below 0 by a static cache's
free rows. A token's rank is its place among those that are no padding.
"""

import torch
from torch import Tensor


def ranges(counts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """[batch, tokens]: the first rank that each of the last tokens sees, and the end. Padding sees none."""
    ends, steps = counts[:, -tokens:], counts[:, -tokens - 1 :].diff()
    return torch.where(steps > 1, ends - 1, 0).cummax(dim=1).values, torch.where(steps > 0, ends, 0)


def rows_of(counts: Tensor, ranks: Tensor) -> Tensor:
    """The cached rows of ranks [batch, m, n], and -1 for those that are negative."""
    every = torch.arange(counts.shape[1] - 1, device=counts.device).repeat(counts.shape[0], 1)
    rows = torch.searchsorted(counts, every, right=True, out_int32=True) - 1 + counts[0, 0]
    owners = torch.arange(counts.shape[0], device=counts.device)[:, None, None]
    return torch.where(ranks >= 0, rows[owners, ranks.clamp(0, rows.shape[1] - 1)], -1)
