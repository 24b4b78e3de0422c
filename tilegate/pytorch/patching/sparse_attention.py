"""Attention over the rows that each token has chosen, in a padded batch.

Transformers masks dense attention, and first expands every latent. Here only the chosen rows are read.
Queries and keys are [batch, heads, tokens, d], and results [batch, tokens, heads, d].
"""

from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.dispatch import call
from tilegate.frontend.operators.sparse_mla import sparse_mla
from tilegate.pytorch import masks
from tilegate.pytorch.patching import choices, forwards, latent
from tilegate.pytorch.patching.choices import Chosen, Entries


def chosen_latents(module: nn.Module, mask: Any, given: Tensor | None) -> Tensor | None:
    """[batch, tokens, k], unless the layer is dense. Older versions put them into a mask themselves."""
    if isinstance(mask, Chosen):
        return mask.indices
    if given is None and forwards.uses(module, ["indexer"]) and not forwards.uses(module, choices.NAMES):
        return _unmasked(mask, module.config.index_topk)
    return given


def over_latents(
    module: nn.Module, query: Tensor, key: Tensor, indices: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    q = latent.absorb(module, _by_token(query))
    rows = _across_batch(indices, key.shape[2])[:, None]
    out = sparse_mla(q, _by_token(key).to(q.dtype), rows, scale, module.kv_lora_rank, sinks)[0]
    return latent.expand(module, out).unflatten(0, indices.shape[:2])


def over_keys(
    query: Tensor, key: Tensor, value: Tensor, chosen: Chosen, scale: float, sinks: Tensor | None
) -> Tensor:
    q, kv = choices.as_latent(*(_by_token(tensor).to(value.dtype) for tensor in (query, key, value)))
    rows = choices.latent_rows(_across_batch(chosen.by_head(key.shape[1]), key.shape[2]))
    out, lse = _over_any_number(q, kv, rows, scale, value.shape[3])
    shape = query.shape[0], query.shape[2], query.shape[1], -1
    return choices.with_sinks(out.view(shape), lse.view(shape), sinks)


def over_window_and_entries(
    query: Tensor, entries: Entries, mask: Tensor, window: int, scale: float, sinks: Tensor | None
) -> Tensor:
    """A row of either is both key and value."""
    recent, far, lengths = entries.beside[:, 0], entries.indices, None
    if far is None:
        assert entries.lengths is not None
        far = torch.arange(entries.rows.shape[1], device=query.device).expand(*entries.lengths.shape, -1)
        lengths = entries.lengths.flatten() + window
    kv = torch.cat([recent, entries.rows.to(recent.dtype)], dim=1)
    indices = torch.cat([_window(mask, window), torch.where(far >= 0, far + recent.shape[1], -1)], dim=2)
    q, rows = _by_token(query).to(kv.dtype), _across_batch(indices.int(), kv.shape[1])[:, None]
    given = {"attn_sink": sinks, "topk_length": lengths}
    out = _over_any_number(q, kv.flatten(0, 1)[:, None], rows, scale, kv.shape[2], **given)[0]
    return out.unflatten(0, indices.shape[:2])


def _over_any_number(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, d_v: int, **optional: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The out and lse of `tg.sparse_mla`, for lists that may grow with the cache and compile only once."""
    dynamic = {"q": "s_q", "kv": "s_kv", "indices": "s_q 1 topk", "topk_length": "s_q"}
    required = {"q": q, "kv": kv, "indices": indices}
    out, _, lse = call("SparseMla", required, optional, dynamic, sm_scale=float(scale), d_v=d_v)
    return out, lse


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _across_batch(indices: Tensor, rows: int) -> Tensor:
    """[batch, tokens, ...] of each sequence's `rows`, as [batch * tokens, ...] of all of them."""
    firsts = rows * torch.arange(indices.shape[0], dtype=indices.dtype, device=indices.device)
    return torch.where(indices >= 0, indices + firsts.view(-1, *[1] * (indices.ndim - 1)), -1).flatten(0, 1)


def _window(mask: Tensor, size: int) -> Tensor:
    if (meaning := masks.meaning_of(mask)) is None:
        return _unmasked(mask, size)
    batch, _, tokens, _ = mask.shape
    rows = torch.arange(tokens, device=mask.device)[:, None] - torch.arange(size, device=mask.device)
    if (key_mask := meaning["key_mask"]) is None:
        return rows.expand(batch, -1, -1)
    return torch.where(key_mask[:, rows.clamp(0, key_mask.shape[1] - 1)], rows, -1)


def _unmasked(mask: Tensor, k: int) -> Tensor:
    """The at most `k` rows that a mask [batch, 1, tokens, rows] leaves each token."""
    is_allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    allowed, rows = nn.functional.pad(is_allowed.half(), (0, k)).topk(k)
    return torch.where(allowed > 0, rows, -1)
