"""The lightning indexer, whose keys are those of single tokens or are pooled over groups of them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import lightning_indexer
from tilegate.pytorch.patching import counts, forwards
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.patching.scores import Scores, Scoring


class Terms(NamedTuple):
    """q and weights begin [batch, tokens]. It chooses `budget` keys, each of which stands for a `group`."""

    q: Tensor
    keys: Tensor
    weights: Tensor
    budget: int
    group: int
    gives_groups: bool
    """Or else their tokens."""
    include_tail: bool
    """Whether a token also gets those of its own group, while that is unfinished."""

    def choose(
        self, keys: Tensor, bases: Tensor, first: Any, end: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """[batch, tokens, k] groups or tokens, filled up with -1.

        A token sees those from `first` to `end`, and its sequence's keys start at `bases`.
        """
        complete = end // self.group
        chosen = lightning_indexer(
            self.q.flatten(0, 1),
            keys,
            self.weights.flatten(0, 1),
            self.budget,
            (bases + complete).flatten(),
            starts=(bases + first // self.group).flatten(),
            key_rows=rows,
        ).view(*end.shape, self.budget)
        groups = torch.where(chosen >= 0, chosen - bases[..., None], -1)
        if self.gives_groups or self.group == 1:
            return groups
        offsets = torch.arange(self.group, dtype=groups.dtype, device=groups.device)
        tokens = (groups[..., None] * self.group + offsets).flatten(2).clamp(min=-1)
        if not self.include_tail:
            return tokens
        tail = complete[..., None] * self.group + offsets[:-1]
        return torch.cat([tokens, torch.where(tail < end[..., None], tail, -1)], dim=2)


def names_of(module: nn.Module) -> dict[str, Any] | None:
    """For an indexer, those with which its `forward` returns its `Terms`."""
    if not forwards.uses(module, ["update_compressed_states"]):
        return None
    if forwards.uses(module, ["select_indexer_tokens"]):
        names = {"select_indexer_tokens": partial(_terms, False)}
    elif forwards.uses(module, ["select_compression_indices"]):
        select = sys.modules[type(module).__module__].select_compression_indices
        names = {"select_compression_indices": partial(_terms, _gives_groups(select))}
    else:
        return None
    if not any(forwards.uses(part, ["matmul", "relu"]) for part in (module, *module.children())):
        raise Unsupported("its scores are no weighted sum of rectified products")
    return names


def _gives_groups(select: Callable[..., Tensor]) -> bool:
    """Families mean different things by this function. It is shown 7 tokens in groups of 2."""
    scores, mask = torch.tensor([[[0.0, 2, 1, 3]]], device="cpu"), torch.arange(8, device="cpu")[None]
    chosen = set(select(scores, mask, 2, group_size=2).flatten().tolist())
    if chosen not in ({1, 2}, {2, 3, 6}):
        raise Unsupported("it chooses neither finished groups nor their tokens")
    return chosen == {1, 2}


def _terms(
    gives_groups: bool,
    scores: Scores,
    mask: Tensor,
    budget: int,
    group_size: int = 1,
    include_tail: bool = True,
    **_: Any,
) -> Terms:
    if scores.steps != ["matmul", "relu", "sum"]:
        raise Unsupported("its scores are no weighted sum of rectified products")
    weights = scores.q.new_ones(scores.q.shape[:3]) if scores.weights is None else scores.weights
    budget = budget if gives_groups else budget // group_size
    return Terms(scores.q, scores.keys, weights, budget, group_size, gives_groups, include_tail)


def prepare(module: nn.Module) -> Callable[[], None] | None:
    names = names_of(module)
    return partial(forwards.install, module, _Indexer(module, names)) if names else None


class _Indexer(Scoring):
    @torch.no_grad()
    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        """The cache of keys holds no padding, while that of the attention does."""
        terms, mask = self.run(arguments, keywords)
        mask, (batch, keys, _) = torch.atleast_2d(mask), terms.keys.shape
        bases = keys * torch.arange(batch, device=mask.device)[:, None]
        chosen: Tensor = terms.choose(terms.keys.flatten(0, 1), bases, *counts.ranges(mask, terms.q.shape[1]))
        return chosen if terms.gives_groups else counts.rows_of(mask, chosen)
