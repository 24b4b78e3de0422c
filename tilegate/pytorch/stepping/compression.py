"""Keys that are pooled over groups of tokens.

The tokens' own states lie in pages with a window, from which each step gathers the groups that it finishes.
The model's code pools those as a batch, and the results go to pages of their own. So nothing is kept by slot.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import write_mla_cache
from tilegate.pytorch.patching import compression, forwards
from tilegate.pytorch.patching.choices import Chosen, Entries
from tilegate.pytorch.stepping import batch


def bind(model: nn.Module) -> None:
    for module in filter(compression.is_compressor, model.modules()):
        forwards.install(module, _Compressor(module, compression.NAMES | names_for(module)))


def names_for(module: nn.Module) -> dict[str, Any]:
    return {compression.GROUPING: partial(_groups, module), compression.POOLING: partial(_pool, module)}


def append(layer: nn.Module, rows: Tensor, group: int) -> Tensor:
    """A new cache, which holds the rows of the finished groups."""
    step = batch.current()
    owners, numbers = step.finished_groups(group)
    cache = step.pages(layer, "entries", (1, rows.shape[-1]), rows.dtype, group=group)
    return write_mla_cache(cache, rows.flatten(0, -2), step.cache_rows(numbers, owners, group=group))


def _groups(
    layer: nn.Module, states: Tensor, mask: Any, group_size: int, overlap_groups: int = 0, **_: Any
) -> tuple[Tensor, None]:
    """From states [1, T, d], a batch of one group each: [groups, 1, its tokens, d]."""
    step, window = batch.current(), (1 + overlap_groups) * group_size
    held = step.append(layer, "states", states[0], window).flatten(0, 2)
    owners, numbers = step.finished_groups(group_size)
    offsets = torch.arange(group_size - window, group_size, dtype=numbers.dtype, device=states.device)
    rows = step.cache_rows(numbers[:, None] * group_size + offsets, owners, window)
    return torch.where(rows[..., None] >= 0, held[rows.clamp(0, held.shape[0] - 1)], 0)[:, None], None


def _pool(layer: nn.Module, kv: Tensor, gate: Tensor, bias: Tensor, mask: Any, **options: Any) -> Any:
    """It reads from its mask how many tokens came before each of the batch."""
    firsts = batch.current().finished_groups(len(bias))[1] * len(bias)
    pool = compression.pooling_with(layer, partial(_groups, layer))
    return pool(kv, gate, bias, firsts[:, None].expand(-1, kv.shape[1] + 1), **options)


class _Compressor(forwards.Forward):
    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Entries, Entries]:
        """Without an indexer, a token sees all the groups that are finished."""
        rows, seen = self.function(self.module, *arguments, **keywords)
        step, group = batch.current(), len(self.module.position_bias)
        if isinstance(seen, Chosen):
            numbers, lengths = seen.indices[0], None
        else:
            numbers = torch.arange(step.facts.context // group + 1, dtype=torch.int32, device=rows.device)[
                None
            ]
            lengths = torch.where(step.owners >= 0, (step.positions + 1) // group, 0)
        entries = Entries(append(self.module, rows, group), step.cache_rows(numbers, group=group), lengths)
        return entries, entries
