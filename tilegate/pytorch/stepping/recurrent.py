"""Short convolutions and recurrences, bound to a slot for each sequence."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tilegate.frontend.operators.convolution import causal_conv
from tilegate.frontend.operators.linear_attention import linear_attention
from tilegate.pytorch.patching import forwards, recurrences
from tilegate.pytorch.stepping import batch


def bind(model: nn.Module) -> None:
    for module in model.modules():
        own = {
            "causal_conv1d_fn": partial(_convolve, module),
            "causal_conv1d_forward": partial(_convolve_by_module, module),
        }
        if forward := recurrences.forward_of(module, partial(_recur, module), own):
            forwards.install(module, forward)


def _convolve(
    layer: nn.Module,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    """hidden_states is [1, channels, tokens], and weight [channels, width]."""
    if others.get("dilation", 1) != 1:
        raise forwards.Unsupported("its convolution is dilated")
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


def _recur(
    layer: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    beta: Tensor | None,
    *_: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """`recurrences.recur` for a batch of one, with the states in a pool."""
    q, k, v = (tensor[0].to(v.dtype) for tensor in (q, k, v))
    log_gate, beta = (gate if gate is None or gate.ndim == 1 else gate[0] for gate in (log_gate, beta))
    step, heads = batch.current(), max(q.shape[1], v.shape[1])
    pool = step.states(layer, "states", (heads, v.shape[2], k.shape[2]), torch.float32)
    options |= {"cu_seqlens": step.cu_seqlens, "pool": pool, "slots": step.slots, "state_layout": "vk"}
    return linear_attention(q, k, v, log_gate, beta, **options)[0][None], None
