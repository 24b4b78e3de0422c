"""The indexers of Transformers 5.17, which take a dense mask."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import lightning_scores, top_k_indices
from tilegate.pytorch.patching import forwards

_INDEXER_ROTATIONS = {
    "DeepseekV32Indexer": "apply_rotary_pos_emb",
    "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave",
}


def replace_dense_indexer(module: nn.Module) -> None:
    """Only without a cache. The older indexer chooses `min(k, tokens)` rows, which no kernel takes."""
    if (rotation := _INDEXER_ROTATIONS.get(type(module).__name__)) and not forwards.is_installed(module):
        rotate = getattr(sys.modules[type(module).__module__], rotation)
        forwards.install(module, partial(_choose_unmasked_rows, module, rotate))
        forwards.leave(module, None)


def _choose_unmasked_rows(
    module: nn.Module,
    rotate: Callable[..., tuple[Tensor, Tensor]],
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """The mask is [batch, tokens, tokens], and 0 where a row may be chosen."""
    q, keys, weights = _project(module, rotate, hidden_states, q_resid, position_embeddings)
    batch, tokens = q.shape[:2]
    scores = lightning_scores(q.flatten(0, 1), keys.flatten(0, 1), weights.flatten(0, 1))
    own = torch.arange(batch * tokens, device=q.device).view(batch, 1, tokens).expand(batch, tokens, tokens)
    is_allowed = (attention_mask == 0).flatten(0, 1)
    scores = torch.where(is_allowed, scores.gather(1, own.flatten(0, 1)), -torch.inf)
    rows = top_k_indices(scores, module.index_topk)
    return torch.where(is_allowed.gather(1, rows.clamp(min=0).long()), rows, -1).view(batch, tokens, -1)


def _project(
    module: nn.Module,
    rotate: Callable[..., tuple[Tensor, Tensor]],
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and weights. The model's two scales are positive, and so change no choice."""
    rotary = module.qk_rope_head_dim
    q = module.wq_b(q_resid).unflatten(2, (module.n_heads, module.head_dim))
    keys = module.k_norm(module.wk(hidden_states))[:, :, None].to(q.dtype)
    q[..., :rotary], keys[..., :rotary] = rotate(
        q[..., :rotary], keys[..., :rotary], *position_embeddings, unsqueeze_dim=2
    )
    return q, keys[:, :, 0], module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype))
