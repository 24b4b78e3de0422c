"""Latent attention with its expansion absorbed into the queries and the outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from tilegate.pytorch.patching import forwards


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
