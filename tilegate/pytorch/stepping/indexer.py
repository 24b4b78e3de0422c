"""The indexers of sparse attention, which score their keys on the pages of a cache."""

from typing import Any

import torch
from torch import Tensor, nn

from tilegate.pytorch.patching import block_indexer, forwards, indexer
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.patching.scores import Scoring
from tilegate.pytorch.stepping import batch, compression
from tilegate.pytorch.stepping.mixing import refusal


def bind(model: nn.Module) -> None:
    for path, module in model.named_modules():
        try:
            names = indexer.names_of(module)
        except Unsupported as reason:
            raise refusal(model, path, str(reason)) from None
        if names:
            names |= compression.names_for(module) | {"prepare_indexer_keys": lambda keys, *_, **__: keys}
            forwards.install(module, _Indexer(module, names))
        elif block_indexer.is_one(module):
            forwards.install(module, _BlockIndexer(module, {}))


class _Indexer(Scoring):
    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        """[1, T, k] positions or groups within each token's own sequence, filled up with -1."""
        terms: indexer.Terms = self.run(arguments, keywords)[0]
        step = batch.current()
        if any(forwards.uses(self.module, [name]) for name in compression.names_for(self.module)):
            cache = compression.append(self.module, terms.keys, terms.group)
        else:
            cache = step.append(self.module, "keys", terms.keys[0])
        rows = step.all_rows(terms.group)
        bases, end = (
            step.owners.clamp(min=0) * rows.shape[1],
            torch.where(step.owners >= 0, step.positions + 1, 0),
        )
        return terms.choose(cache.flatten(0, 2), bases[None], 0, end[None], rows.flatten())


class _BlockIndexer(Scoring):
    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
        """The blocks and their positions, each [1, heads, T, k]."""
        scores, step = self.run(arguments, keywords)[0], batch.current()
        keys = step.append(self.module, "keys", scores.keys[0]).flatten(0, 2)
        chosen = block_indexer.choose(self.module, scores, keys, step.all_rows(), step.owners, step.positions)
        return tuple(each.transpose(0, 1)[None] for each in chosen)
