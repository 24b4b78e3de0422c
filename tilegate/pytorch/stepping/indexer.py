"""The indexer of sparse attention, with a paged cache of its keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import lightning_indexer, write_mla_cache
from tilegate.pytorch.patching import forwards, indexer
from tilegate.pytorch.stepping import batch


def bind(model: nn.Module) -> None:
    for module in model.modules():
        if terms := indexer.terms_of(module):
            forwards.install(module, partial(_choose_positions, module, terms))


def _choose_positions(
    module: nn.Module, terms: Callable[..., indexer.Terms], *arguments: Any, **keywords: Any
) -> Tensor:
    """[1, T, k] positions within each token's own sequence, filled up with -1."""
    q, keys, weights, budget = terms(*arguments, **keywords)
    step, width = batch.current(), keys.shape[-1]
    cache = step.pages(module, "keys", (1, width), keys.dtype)
    write_mla_cache(cache, keys[0], step.cache_rows(step.positions[:, None])[:, 0])

    table = step.block_table()
    in_order = cache[table.clamp(0, cache.shape[0] - 1)].reshape(-1, width)
    starts = step.owners.clamp(min=0) * (table.shape[1] * step.facts.page_size)
    ends = torch.where(step.owners >= 0, starts + step.positions + 1, starts)
    chosen = lightning_indexer(q[0], in_order, weights[0], budget, ends, starts=starts)[:, 0]
    return torch.where(chosen >= 0, chosen - starts[:, None], -1)[None]
