"""Short convolutions and recurrences, bound to a slot for each sequence.

Transformers gives these functions the same names in every family, so that kernels can replace them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tilegate.frontend.operators.convolution import causal_conv
from tilegate.frontend.operators.linear_attention import linear_attention
from tilegate.pytorch.patching import forwards
from tilegate.pytorch.stepping import batch


def bind(model: nn.Module) -> None:
    for module in model.modules():
        if used := [name for name in _FUNCTIONS if forwards.uses(module, [name])]:
            names = {name: partial(_FUNCTIONS[name], module) for name in used}
            forwards.install(module, forwards.Forward(module, names))


def _convolve(
    layer: nn.Module,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """hidden_states is [1, channels, tokens], and weight [channels, width]."""
    step, x, (channels, width) = batch.current(), hidden_states[0].T, weight.shape
    tails = step.states(layer, "tails", (width - 1, channels), x.dtype)
    fused = "silu" if activation in ("silu", "swish") else None
    y = causal_conv(x, weight, bias, step.cu_seqlens, tails, step.slots, fused)[0]
    return (y if fused or activation is None else ACT2FN[activation](y)).T[None]


def _convolve_by_module(
    layer: nn.Module,
    conv1d: nn.Module,
    hidden_states: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    return _convolve(layer, hidden_states, conv1d.weight.squeeze(1), conv1d.bias, activation)


def _delta_rule(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule or KDA, by whether `g` has a gate for each channel. Tensors begin [1, tokens]."""
    tensors = (tensor[0] for tensor in (query, key, value, g, beta))
    return _recur(layer, *tensors, delta=True, l2norm=use_qk_l2norm_in_kernel)[None], None


def _mamba2(
    layer: nn.Module, mixer: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, *_: Any, **__: Any
) -> Tensor:
    x = hidden_states[0].unflatten(1, (mixer.num_heads, mixer.head_dim))
    q, k = (tensor[0].unflatten(1, (mixer.n_groups, mixer.ssm_state_size)) for tensor in (C, B))
    steps = nn.functional.softplus(dt[0].float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    y = _recur(layer, q, k, x, -mixer.A_log.float().exp() * steps, steps, scale=1.0)
    return (y.float() + mixer.D[:, None] * x.float()).flatten(1)[None]


def _recur(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor, **options: Any) -> Tensor:
    step, heads = batch.current(), max(q.shape[1], v.shape[1])
    pool = step.states(layer, "states", (heads, k.shape[2], v.shape[2]), torch.float32)
    options |= {"cu_seqlens": step.cu_seqlens, "pool": pool, "slots": step.slots}
    return linear_attention(q.to(v.dtype), k.to(v.dtype), v, *gates, **options)[0]


_FUNCTIONS: dict[str, Any] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_forward": _convolve_by_module,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
}
