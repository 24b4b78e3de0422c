"""What each recurrent layer does between its projections, for prompts, single tokens and both at once.

Each fills `out`. `tails` and `pool` are vLLM's states of the convolution and the recurrence.
"""

from typing import Any

import numpy as np

from tilegate.compat.vllm.compiled import compiled
from tilegate.frontend.dispatch import Array
from tilegate.frontend.operators.convolution import causal_conv
from tilegate.frontend.operators.linear_attention import linear_attention

NULL_BLOCK_ID = 0
"""vLLM's slot for padding."""
_POOLS = ("tails", "pool")
_SIZES = {"cu_seqlens": "N+1", "slots": "N", "tails": "S", "pool": "S", "out": "T"}


class Sequences:
    """A batch on its pools, which this keeps up to date."""

    def __init__(self, cu_seqlens: Array, slots: Array, tails: Array, pool: Array) -> None:
        self.cu_seqlens, self.tails, self.pool = cu_seqlens, tails, pool
        self.slots = np.where(slots == NULL_BLOCK_ID, -1, slots)
        self.heads, self.value_width, self.key_width = pool.shape[1:]

    def convolve(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        taps = weight.reshape(x.shape[1], -1)
        y, self.tails = causal_conv(x, taps, bias, self.cu_seqlens, self.tails, self.slots, "silu")
        return y

    def recur(self, q: Array, k: Array, v: Array, log_gate: Array, beta: Array, **options: Any) -> Array:
        q, k, v = _heads(q, self.key_width), _heads(k, self.key_width), _heads(v, self.value_width)
        options |= {"cu_seqlens": self.cu_seqlens, "pool": self.pool, "slots": self.slots}
        o, self.pool = linear_attention(q, k, v, log_gate, beta, state_layout="vk", **options)
        return o.astype("f32")

    def finish(self, out: Array, result: Array) -> tuple[Array, ...]:
        out[...] = result.reshape(out.shape)
        return out, self.tails, self.pool


@compiled(strided=_POOLS, qkvz="T", ba="T", **_SIZES)
def gated_delta_rule(
    cu_seqlens: Array,
    slots: Array,
    tails: Array,
    pool: Array,
    out: Array,
    qkvz: Array,
    ba: Array,
    conv_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    *,
    is_interleaved: bool,
    first_head: int,
    beta_activation: str,
    output_gate: str,
    eps: float,
) -> tuple[Array, ...]:
    """The projections' parts lie side by side, or `is_interleaved`, do so within each key head."""
    batch = Sequences(cu_seqlens, slots, tails, pool)
    values = batch.heads * batch.value_width
    keys = qkvz.shape[1] // 2 - values
    if is_interleaved:
        *qkv, z = _split(qkvz, keys, keys, values, values, groups=keys // batch.key_width)
        mixed = np.concatenate(qkv, 1)
        b, a = _split(ba, batch.heads, batch.heads, groups=keys // batch.key_width)
    else:
        mixed, z = _split(qkvz, 2 * keys + values, values)
        b, a = (
            half[:, first_head : first_head + batch.heads] for half in _split(ba, *[ba.shape[1] // 2] * 2)
        )
    q, k, v = _split(batch.convolve(mixed, conv_weight), keys, keys, values)
    gates = {"gate": "softplus", "A_log": A_log, "dt_bias": dt_bias, "beta_activation": beta_activation}
    o = batch.recur(q, k, v, a, b, delta=True, l2norm=True, **gates)
    return batch.finish(out, _gated_norm(o, z, norm_weight, output_gate, eps))


@compiled(strided=(*_POOLS, "qkv", "beta", "z"), qkv="T", gate="T", beta="T", z="T", **_SIZES)
def kda(
    cu_seqlens: Array,
    slots: Array,
    tails: Array,
    pool: Array,
    out: Array,
    qkv: Array,
    gate: Array,
    beta: Array,
    z: Array,
    conv_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    *,
    gate_bound: float | None,
    output_gate: str,
    eps: float,
) -> tuple[Array, ...]:
    batch = Sequences(cu_seqlens, slots, tails, pool)
    q, k, v = _split(batch.convolve(qkv, conv_weight), *[qkv.shape[1] // 3] * 3)
    gates = {"A_log": A_log, "dt_bias": dt_bias.reshape(batch.heads, -1), "beta_activation": "sigmoid"}
    gates |= {"gate": "softplus"} if gate_bound is None else {"gate": "sigmoid", "gate_bound": gate_bound}
    o = batch.recur(q, k, v, gate, beta, delta=True, l2norm=True, **gates)
    return batch.finish(out, _gated_norm(o, z, norm_weight, output_gate, eps))


@compiled(strided=_POOLS, projected="T", **_SIZES)
def mamba2(
    cu_seqlens: Array,
    slots: Array,
    tails: Array,
    pool: Array,
    out: Array,
    projected: Array,
    conv_weight: Array,
    conv_bias: Array | None,
    A: Array,
    D: Array,
    dt_bias: Array,
) -> tuple[Array, ...]:
    batch, width, channels = Sequences(cu_seqlens, slots, tails, pool), out.shape[1], tails.shape[2]
    _, mixed, dt = _split(projected, width, channels, batch.heads)
    x, B, C = _split(batch.convolve(mixed, conv_weight, conv_bias), width, *[(channels - width) // 2] * 2)
    steps = _softplus(dt.astype("f32") + dt_bias)
    y = batch.recur(C, B, x, A * steps, steps, scale=1.0)
    return batch.finish(out, y + D[:, None] * _heads(x, batch.value_width).astype("f32"))


def _split(x: Array, *widths: int, groups: int = 1) -> list[Array]:
    """Columns of x [T, C], each of whose `groups` has its share of every part."""
    grouped, ends = _heads(x, x.shape[1] // groups), np.cumsum(widths).tolist()
    return [
        grouped[:, :, (end - width) // groups : end // groups].reshape(x.shape[0], width)
        for width, end in zip(widths, ends, strict=True)
    ]


def _heads(x: Array, width: int) -> Array:
    return x.reshape(x.shape[0], x.shape[1] // width, width)


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _gated_norm(o: Array, z: Array, weight: Array, activation: str, eps: float) -> Array:
    z = z.reshape(o.shape).astype("f32")
    gate = (1 if activation == "sigmoid" else z) / (1 + np.exp(-z))
    return o / np.sqrt((o * o).mean(-1, keepdims=True) + eps) * weight * gate
