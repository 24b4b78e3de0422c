"""Latent attention with its expansion absorbed into the queries and the outputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.dialect.graph.attention import WIDEST_HEAD, WIDEST_KEY
from tilegate.frontend.operators.attention import attention
from tilegate.pytorch import masks
from tilegate.pytorch.patching import forwards

_MOST_ABSORBED = 128
"""With more new tokens, the wider heads cost more than expanding the cache."""


def can_absorb(module: nn.Module) -> bool:
    """Whether the expansion is its weight and no more. An adapter or a hook may come or go at any time."""
    expansion = getattr(module, "kv_b_proj", None)
    is_linear = isinstance(expansion, nn.Module) and type(expansion).forward is nn.Linear.forward
    return is_linear and module.kv_b_proj.bias is None and forwards.runs_as_written(module.kv_b_proj)


def keys_and_values(module: nn.Module, latent: Tensor, rotary: Tensor) -> Any:
    """Stands for `expand_kv`: the cached rows as those of a single head, unless they have to be expanded."""
    if not can_absorb(module):
        return type(module).expand_kv(module, latent, rotary)
    return torch.cat([latent, rotary], dim=-1), latent


def absorb(module: nn.Module, queries: Tensor) -> Tensor:
    """[tokens, heads, d] to the width of a cached row."""
    plain, rotary = queries.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    return torch.cat([torch.einsum("thd,hdc->thc", plain, _expansions(module)[0]), rotary], dim=-1)


def expand(module: nn.Module, out: Tensor) -> Tensor:
    return torch.einsum("thc,hdc->thd", out, _expansions(module)[1])


def _expansions(module: nn.Module) -> tuple[Tensor, ...]:
    """Of the keys and of the values, each [heads, d, rank]."""
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    return module.kv_b_proj.weight.unflatten(0, (-1, sum(widths))).split(widths, dim=1)


def attend(
    own: Callable[..., Any],
    module: Any,
    query: Tensor,
    rows: Tensor,
    latent: Tensor,
    mask: Any,
    **options: Any,
) -> Any:
    """Dense attention, given `keys_and_values`. What `tg.attention` cannot mean is left to its `own`."""
    tokens, reach = query.shape[2], _causal_reach(module, query, rows, mask, options)
    expanded = partial(type(module).expand_kv, module)
    if reach is None:
        return own(module, query, *expanded(latent, rows[..., latent.shape[3] :]), mask, **options)
    used, key_mask = reach
    rows, latent, q = rows[:, :, :used], latent[:, :, :used], query.transpose(1, 2)
    scale = options.get("scaling") or q.shape[3] ** -0.5
    softmax = partial(attention, key_mask=key_mask, scale=scale, causal=True, sinks=options.get("s_aux"))
    fits = rows.shape[3] <= WIDEST_KEY and latent.shape[3] <= WIDEST_HEAD
    if not (fits and tokens < used and tokens <= _MOST_ABSORBED):
        k, v = expanded(latent, rows[..., latent.shape[3] :])
        return softmax(q.to(v.dtype), k.transpose(1, 2).to(v.dtype), v.transpose(1, 2)), None
    q = absorb(module, q.flatten(0, 1)).unflatten(0, q.shape[:2])
    out = softmax(q, rows.transpose(1, 2).to(q.dtype), latent.transpose(1, 2).to(q.dtype))
    return expand(module, out.flatten(0, 1)).unflatten(0, q.shape[:2]), None


def _causal_reach(
    module: Any, query: Tensor, rows: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[int, Tensor | None] | None:
    """How many rows are in use, and which are no padding; or None, if the mask says more than that."""
    name, (batch, _, tokens, width), cached = module.config._attn_implementation, query.shape, rows.shape[2]
    wants_weights = options.get("output_attentions", module.config.output_attentions)
    is_plain = not (wants_weights or masks.further_term(options) or options.get("softcap"))
    if name not in ("eager", "sdpa") or not is_plain or max(width, module.v_head_dim) > WIDEST_HEAD:
        return None
    if mask is None:
        is_causal = name == "sdpa" and module.is_causal and options.get("is_causal") is not False
        return (cached, None) if tokens == 1 else (tokens, None) if is_causal else None
    if mask.shape[1:] != (1, tokens, cached):
        return None
    is_seen = (mask if mask.dtype == torch.bool else mask == 0)[:, 0].expand(batch, -1, -1)
    if tokens == 1 and mask.dtype == torch.bool:
        return cached, is_seen[:, 0]
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None  # the rest reads the mask's values
    numbers, key_mask = torch.arange(cached, device=mask.device), is_seen[:, -1]
    used = max(int((key_mask * numbers).max()) + 1, tokens)
    is_right = is_seen == key_mask[:, None] & (numbers <= numbers[used - tokens : used, None])
    if mask.is_floating_point():
        is_right &= is_seen | (mask[:, 0] <= torch.finfo(mask.dtype).min)
    return (used, key_mask[:, :used]) if is_right.all() else None
