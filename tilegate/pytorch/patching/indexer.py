"""The lightning indexer. Its own `forward` runs, on a stand-in for the scores of all tokens and keys."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import lightning_indexer
from tilegate.pytorch.patching import forwards
from tilegate.pytorch.patching.forwards import Unsupported


class Terms(NamedTuple):
    """They begin [batch, tokens]. A positive scale changes no choice, so there is none."""

    q: Tensor
    keys: Tensor
    weights: Tensor
    budget: int


class _Scores:
    """It follows `matmul(weights, relu(matmul(q, keys)))`, and notes the operands."""

    def __init__(self, keys: Tensor, *_: Any, **__: Any) -> None:
        self.keys = keys
        self.steps: list[Tensor | None] = []

    def _itself(self, *_: Any) -> _Scores:
        return self

    transpose = float = squeeze = unsqueeze = _itself

    def __mul__(self, scale: Any) -> _Scores:
        if isinstance(scale, Tensor) or scale <= 0:
            raise Unsupported("its scores have a scale that is no positive number")
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any = (), keywords: Any = None) -> _Scores:
        if function not in (torch.matmul, nn.functional.relu) or not isinstance(scores := operands[-1], cls):
            raise Unsupported(f"its scores go through {function.__name__}")
        scores.steps.append(operands[0] if function is torch.matmul else None)
        return scores


def _terms(scores: _Scores, mask: Any, budget: int, **_: Any) -> Terms:
    if [step is None for step in scores.steps] != [False, True, False]:
        raise Unsupported("its scores are no weighted sum of rectified products")
    q, _relu, weights = scores.steps
    assert q is not None and weights is not None
    return Terms(q.to(scores.keys.dtype), scores.keys, weights[..., 0, :], budget)


_NAMES = {"prepare_indexer_keys": _Scores, "select_indexer_tokens": _terms}


def terms_of(module: nn.Module) -> Callable[..., Terms] | None:
    """For an indexer, a function of its arguments without a cache."""
    is_indexer = forwards.uses(module, [*_NAMES, "matmul", "relu", "update_compressed_states"])
    return forwards.Forward(module, _NAMES) if is_indexer else None


def prepare(module: nn.Module) -> Callable[[], None] | None:
    if not (terms := terms_of(module)):
        return None
    drop_padding = sys.modules[type(module).__module__].prepare_indexer_keys
    return partial(forwards.install, module, partial(_choose_rows, module, terms, drop_padding))


@torch.no_grad()
def _choose_rows(
    module: nn.Module,
    terms: Callable[..., Terms],
    drop_padding: Callable[..., Tensor],
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **keywords: Any,
) -> Tensor:
    q, keys, weights, budget = terms(hidden_states, q_resid, position_embeddings, attention_mask)
    keys = drop_padding(keys, attention_mask, **keywords)
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, attention_mask, q.shape[1])
    return _best_rows(q, keys, weights, torch.atleast_2d(attention_mask), budget)


def _best_rows(q: Tensor, keys: Tensor, weights: Tensor, counts: Tensor, k: int) -> Tensor:
    """[batch, tokens, k] rows of the latent cache, which holds padding while `keys` does not.

    `counts` says how many keys precede each cached row, and then how many there are. It stands still
    at padding, jumps where a packed sequence begins, and starts below 0 by a static cache's free rows.
    """
    batch, tokens = q.shape[:2]
    ends, steps = counts[:, -tokens:], counts[:, -tokens - 1 :].diff()
    starts = torch.where(steps > 1, ends - 1, 0).cummax(dim=1).values
    first_keys = keys.shape[1] * torch.arange(batch, device=q.device)[:, None]
    chosen = lightning_indexer(
        q.flatten(0, 1),
        keys.flatten(0, 1),
        weights.flatten(0, 1),
        k,
        (first_keys + torch.where(steps > 0, ends, 0)).flatten(),
        starts=(first_keys + starts).flatten(),
    ).view(batch, tokens * k)
    rows = torch.searchsorted(counts, chosen - first_keys, right=True, out_int32=True) - 1 + counts[0, 0]
    return torch.where(chosen >= 0, rows, -1).view(batch, tokens, k)
