"""The indexer whose heads each rank blocks of keys by their best product, as in MiniMax-M3."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import block_maxima, top_k_indices
from tilegate.pytorch.patching import forwards
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.patching.scores import Scores, Scoring

_STEPS = ("update_compressed_states", "matmul", "amax", "select_topk_indices")
_SETTINGS = ("block_size", "topk_blocks", "local_blocks")


def is_one(module: nn.Module) -> bool:
    return forwards.uses(module, _STEPS + _SETTINGS)


def choose(
    module: Any, scores: Scores, keys: Tensor, key_rows: Tensor, owners: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The blocks, and their positions up to the token's own: [batch * tokens, heads, k], filled up with -1.

    The last four arguments are as those of `tg.block_maxima`.
    """
    if not isinstance(scores, Scores) or scores.steps != ["matmul"]:
        raise Unsupported("its scores are no plain products")
    q, size = scores.q.transpose(1, 2).flatten(0, 1), module.block_size
    key_rows = nn.functional.pad(key_rows, (0, size), value=-1)  # torch traces no axis that may be 1
    maxima = block_maxima(q, keys, key_rows, owners, positions + 1, size)
    own, numbers = (positions // size)[:, None, None], torch.arange(maxima.shape[2], device=q.device)
    maxima = torch.where((own - numbers < module.local_blocks) & (maxima > -torch.inf), torch.inf, maxima)
    ends = (own + 1).expand(-1, q.shape[1], 1).flatten()
    blocks = top_k_indices(maxima.flatten(0, 1), module.topk_blocks, ends).unflatten(0, q.shape[:2])
    chosen = (blocks[..., None] * size + torch.arange(size, dtype=blocks.dtype, device=q.device)).flatten(2)
    return blocks, torch.where((chosen >= 0) & (chosen <= positions[:, None, None]), chosen, -1)


def prepare(module: nn.Module) -> Callable[[], None] | None:
    return partial(forwards.install, module, _BlockIndexer(module, {})) if is_one(module) else None


class _BlockIndexer(Scoring):
    @torch.no_grad()
    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
        """Each is [batch, heads, tokens, k]. Blocks are those of the cache's rows, padding included."""
        scores, counts = self.run(arguments, keywords)
        (batch, rows, _), tokens, device = scores.keys.shape, scores.q.shape[2], counts.device
        numbers, owners = torch.arange(rows, device=device), torch.arange(batch, device=device)[:, None]
        steps = counts.diff()
        is_key = steps.gather(1, (numbers - counts[:, :1]).clamp(0, steps.shape[1] - 1)) > 0
        positions = torch.arange(tokens, device=device) + (steps.shape[1] - tokens) + counts[:, :1]
        key_rows = torch.where(is_key, owners * rows + numbers, -1)
        places = owners.expand(batch, tokens).flatten(), positions.flatten()
        blocks, chosen = choose(self.module, scores, scores.keys.flatten(0, 1), key_rows, *places)
        is_seen = is_key.gather(1, chosen.view(batch, -1).long().clamp(0, rows - 1)).view(chosen.shape)
        results = blocks, torch.where(is_seen, chosen, -1)
        return tuple(result.unflatten(0, (batch, tokens)).transpose(1, 2) for result in results)
