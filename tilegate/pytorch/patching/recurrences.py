"""The gated delta rule, KDA, Mamba-2 and lightning attention.

Transformers gives their functions the same names in every family, so that kernels can replace them.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.linear_attention import linear_attention, linear_attention_step
from tilegate.pytorch import gradients
from tilegate.pytorch.patching import forwards

Recur = Callable[..., tuple[Tensor, Any]]
"""As `recur`, which keeps no state of its own."""
_DELTA_RULES = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
)
_LIGHTNING = ("act_fn", "qkv_proj", "slope_rate", "norm", "output_gate", "out_proj", "get_linear_cache")


def prepare(module: nn.Module) -> Callable[[], None] | None:
    forward = forward_of(module, recur, {})
    return partial(forwards.install, module, forward) if forward else None


def forward_of(module: nn.Module, recur: Recur, others: dict[str, Any]) -> Callable[..., Any] | None:
    """`others` are further functions to replace. None if the module calls none of all these."""
    if forwards.uses(module, _LIGHTNING):
        return partial(_lightning, module, recur)
    functions = others | dict.fromkeys(_DELTA_RULES, partial(_delta_rule, recur))
    functions["mamba2_scan_forward"] = partial(_mamba2, recur)
    used = {name: function for name, function in functions.items() if forwards.uses(module, [name])}
    return forwards.Forward(module, used) if used else None


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Tensors begin [batch, tokens], but for a gate that is the same for all. Padding is already zeros."""
    batch, tokens = q.shape[:2]
    given = [t for t in (q, k, v, log_gate, beta, state) if t is not None]
    q, k, v = (tensor.flatten(0, 1).to(v.dtype) for tensor in (q, k, v))
    log_gate, beta = (t if t is None or t.ndim == 1 else t.flatten(0, 1) for t in (log_gate, beta))
    if state is not None and tokens == 1 and not gradients.are_recorded(given):
        pool = state.clone()  # a cache that can roll back still needs the old state
        o, state = linear_attention_step(q, k, v, pool, None, log_gate, beta, **options)
    else:
        if cu_seqlens is None:
            cu_seqlens = tokens * torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        o, state = linear_attention(
            q, k, v, log_gate, beta, cu_seqlens=cu_seqlens, initial_state=state, **options
        )
    return o.unflatten(0, (batch, tokens)), state


def _delta_rule(
    recur: Recur,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """KDA has a gate for each channel."""
    return recur(
        query, key, value, g, beta, initial_state, cu_seqlens, delta=True, l2norm=use_qk_l2norm_in_kernel
    )


def _mamba2(
    recur: Recur,
    mixer: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: Any,
    **others: Any,
) -> Tensor:
    if cache is not None and cache.get_recurrent_states_to_keep(mixer.layer_idx):  # to roll back to
        own = sys.modules[type(mixer).__module__].mamba2_scan_forward
        return own(mixer, hidden_states, B, C, dt, cache, **others)
    state = None if cache is None else cache.get_recurrent_state(mixer.layer_idx, state_idx=0)
    x = hidden_states.unflatten(2, (mixer.num_heads, mixer.head_dim))
    q, k = (tensor.unflatten(2, (mixer.n_groups, mixer.ssm_state_size)) for tensor in (C, B))
    steps = nn.functional.softplus(dt.float() + mixer.dt_bias)
    if state is None or x.shape[1] > 1:  # Transformers' decoding step has no limit
        steps = steps.clamp(*mixer.time_step_limit)
    y, state = recur(q, k, x, -mixer.A_log.float().exp() * steps, steps, state, scale=1.0, state_layout="vk")
    if cache is not None:
        cache.update_recurrent_state(state, mixer.layer_idx)
    return (y.float() + mixer.D[:, None] * x.float()).flatten(2).to(x.dtype)


def _lightning(
    layer: Any,
    recur: Recur,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The layer's `forward`, whose recurrence is a loop of its own."""
    projected = layer.act_fn(layer.qkv_proj(hidden_states))
    if isinstance(attention_mask, Tensor):
        projected = projected * attention_mask[:, :, None].to(projected.dtype)
    q, k, v = projected.unflatten(2, (-1, 3 * layer.head_dim)).split(layer.head_dim, dim=3)
    state = None if cache is None else cache.get_linear_cache(layer.layer_idx)
    o, state = recur(q, k, v, -layer.slope_rate.flatten(), None, state, scale=1.0)
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
    return layer.out_proj(layer.output_gate(hidden_states).sigmoid() * layer.norm(o.flatten(2))), state
