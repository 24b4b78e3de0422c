"""Sparse latent attention, as in DeepSeek-V3.2.

Transformers expands every cached row into each head's key and value, and masks dense attention.
Here the expansion is absorbed into the queries and the outputs, and only the chosen rows are read.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sparse_mla import (
    lightning_scores,
    sparse_mla,
    top_k_indices,
)
from tilegate.pytorch.patching import forwards, latent

_INDEXER_ROTATIONS = {
    "DeepseekV32Indexer": "apply_rotary_pos_emb",
    "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave",
}


def prepare(module: nn.Module) -> Callable[[], None] | None:
    if not (forwards.uses(module, ["indexer"]) and hasattr(module, "kv_b_proj")):
        return None
    forwards.require_use(module, ["expand_kv", "ALL_ATTENTION_FUNCTIONS"])
    expansion = module.kv_b_proj
    if not latent.can_absorb(module) or type(expansion.weight.data) is not Tensor:
        kind = type(expansion).__name__
        raise forwards.Unsupported(f"kv_b_proj ({kind}) is adapted, hooked, quantised or offloaded")
    names = {"ALL_ATTENTION_FUNCTIONS": _OnlyOurs, "build_attention_mask_from_topk": _no_mask}

    def change() -> None:
        module.expand_kv = partial(latent.keys_and_values, module)
        forwards.install(module, _AttentionForward(module, names))

    return change


def replace_dense_indexer(module: nn.Module) -> None:
    """Only without a cache. The older indexer chooses `min(k, tokens)` rows, which no kernel takes."""
    if (rotation := _INDEXER_ROTATIONS.get(type(module).__name__)) and not forwards.is_installed(module):
        rotate = getattr(sys.modules[type(module).__module__], rotation)
        forwards.install(module, partial(_choose_unmasked_rows, module, rotate))


class _AttentionForward(forwards.Forward):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.function if latent.can_absorb(self.module) else type(self.module).forward
        return forward(self.module, *arguments, **keywords)


def _no_mask(*_: Any, **__: Any) -> None:
    return None


class _OnlyOurs:
    @staticmethod
    def get_interface(*_: Any) -> Callable[..., tuple[Tensor, None]]:
        return _attend


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    indices: Tensor | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query is [batch, heads, tokens, d], key [batch, 1, rows, d_qk] and indices [batch, tokens, k]."""
    batch, tokens, rows = query.shape[0], query.shape[2], key.shape[2]
    if indices is None:
        indices = _unmasked(mask, module.config.index_topk)
    first_rows = rows * torch.arange(batch, dtype=indices.dtype, device=indices.device)
    indices = torch.where(indices >= 0, indices + first_rows[:, None, None], -1)

    q = latent.absorb(module, query.transpose(1, 2).flatten(0, 1))
    kv = key.reshape(batch * rows, 1, -1).to(q.dtype)
    out = sparse_mla(q, kv, indices.flatten(0, 1)[:, None], scaling, module.kv_lora_rank, s_aux)[0]
    return latent.expand(module, out).unflatten(0, (batch, tokens)), None


def _unmasked(mask: Tensor, k: int) -> Tensor:
    """The at most `k` rows that a mask [batch, 1, tokens, rows] leaves each token."""
    is_allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    allowed, rows = nn.functional.pad(is_allowed.half(), (0, k)).topk(k)
    return torch.where(allowed > 0, rows, -1)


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
