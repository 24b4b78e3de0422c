"""The sparse attention of DeepSeek-V3.2 and GLM-5.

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
    lightning_indexer,
    lightning_scores,
    sparse_mla,
    top_k_indices,
)
from tilegate.pytorch.patching import forwards, latent

_ATTENTIONS = ("DeepseekV32Attention", "GlmMoeDsaAttention")
_INDEXER_ROTATIONS = {
    "DeepseekV32Indexer": "apply_rotary_pos_emb",
    "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave",
}


def prepare_attention(module: nn.Module) -> Callable[[], None] | None:
    if type(module).__name__ not in _ATTENTIONS:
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


def prepare_indexer(module: nn.Module) -> Callable[[], None] | None:
    rotation = _INDEXER_ROTATIONS.get(type(module).__name__)
    if not rotation or not forwards.uses(module, [rotation, "prepare_indexer_keys", "select_indexer_tokens"]):
        return None  # an older indexer works on dense masks, and `_attend` can read those
    model = sys.modules[type(module).__module__]
    choose = partial(_choose_rows, module, getattr(model, rotation), model.prepare_indexer_keys)
    return partial(forwards.install, module, choose)


def replace_dense_indexer(module: nn.Module) -> None:
    """Only without a cache. The older indexer chooses `min(k, tokens)` rows, which no kernel takes."""
    if (rotate := rotation_of(module)) and not forwards.is_installed(module):
        forwards.install(module, partial(_choose_unmasked_rows, module, rotate))


def rotation_of(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The form of RoPE in an indexer that we know."""
    name = _INDEXER_ROTATIONS.get(type(module).__name__)
    return getattr(sys.modules[type(module).__module__], name) if name else None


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
    out = sparse_mla(q, kv, indices.flatten(0, 1)[:, None], scaling, d_v=module.kv_lora_rank)[0]
    return latent.expand(module, out).unflatten(0, (batch, tokens)), None


def _unmasked(mask: Tensor, k: int) -> Tensor:
    """The at most `k` rows that a mask [batch, 1, tokens, rows] leaves each token."""
    is_allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    allowed, rows = nn.functional.pad(is_allowed.half(), (0, k)).topk(k)
    return torch.where(allowed > 0, rows, -1)


@torch.no_grad()
def _choose_rows(
    module: nn.Module,
    rotate: Callable[..., tuple[Tensor, Tensor]],
    drop_padding: Callable[..., Tensor],
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **keywords: Any,
) -> Tensor:
    """The indexer's `forward`, without its scores for every token, head and row."""
    q, keys, weights = project(module, rotate, hidden_states, q_resid, position_embeddings)
    keys = drop_padding(keys, attention_mask, **keywords)
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, attention_mask, q.shape[1])
    return _best_rows(q, keys, weights, torch.atleast_2d(attention_mask), module.index_topk)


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
    q, keys, weights = project(module, rotate, hidden_states, q_resid, position_embeddings)
    batch, tokens = q.shape[:2]
    scores = lightning_scores(q.flatten(0, 1), keys.flatten(0, 1), weights.flatten(0, 1))
    own = torch.arange(batch * tokens, device=q.device).view(batch, 1, tokens).expand(batch, tokens, tokens)
    is_allowed = (attention_mask == 0).flatten(0, 1)
    scores = torch.where(is_allowed, scores.gather(1, own.flatten(0, 1)), -torch.inf)
    rows = top_k_indices(scores, module.index_topk)
    return torch.where(is_allowed.gather(1, rows.clamp(min=0).long()), rows, -1).view(batch, tokens, -1)


def project(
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
