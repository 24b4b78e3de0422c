"""The operators. On data they compile, cache and run; under `compile` they build IR."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilegate import eager
from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError

Array = Any
"""A NumPy array, a torch tensor, another DLPack array, or an array that is being traced."""


def route(
    logits: Array,
    top_k: int,
    method: str = "renormalize",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Each token's `top_k` experts, best first: ids int32 [T, k] and weights f32 [T, k].

    logits is [T, E]. "softmax" weighs by the probability among all experts, and "renormalize"
    by the probability among the chosen. Ties go to the lower id.
    """
    if _name(method) in ("deepseek_v3", "llama4"):
        raise InputError(f"method: {method!r} is not supported yet; use 'softmax' or 'renormalize'")
    _not_yet(bias=(bias, None), groups=(groups, 1), top_groups=(top_groups, 1), scale=(scale, 1.0))
    return _call("Route", {"logits": logits}, {}, top_k=_integer(top_k), method=_name(method))


def moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    ids: Array,
    weights: Array,
    activation: str = "swiglu",
    alpha: float | None = None,
    beta: float | None = None,
    limit: float | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    expert_offset: int = 0,
    weights_on_input: bool = False,
    activation_format: str | None = None,
) -> Array:
    """A mixture-of-experts layer: each token's experts, summed by `weights`, as [T, H].

    x is [T, H]; w_gate_up [E, 2I, H], gate rows first, or [E, I, H] for an activation without a
    gate; w_down [E, H, I]; ids and weights [T, k]. The weights are those of experts
    `expert_offset` to `expert_offset + E - 1`, and any other id adds nothing.
    """
    _not_yet(weights_on_input=(weights_on_input, False), activation_format=(activation_format, None))
    return _call(
        "Moe",
        {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "ids": ids, "weights": weights},
        {"gate_up_bias": gate_up_bias, "down_bias": down_bias},
        activation=_name(activation),
        alpha=_real(alpha),
        beta=_real(beta),
        limit=None if _real(limit) == float("inf") else _real(limit),
        expert_offset=_integer(expert_offset),
    )


def gated_gemm(
    x: Array,
    w: Array,
    group_sizes: Array,
    activation: str | None = "swiglu",
    route_map: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Multiplies each group of rows by its own matrix, then applies `activation`.

    x is [T, K], sorted by group; w [E, W, K], gate rows first; group_sizes [E]; bias [E, W]. The
    result is W / 2 wide under a gated activation, or else W. With `route_map`, it has that many
    rows, and row p reads x[route_map[p]]. Rows past the last group are zero.
    """
    return _call(
        "GatedGemm",
        {"x": x, "w": w, "group_sizes": group_sizes},
        {"route_map": route_map, "bias": bias},
        activation=_name(activation),
    )


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    log_gate: Array | None = None,
    beta: Array | None = None,
    delta: bool = False,
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    scale: float | None = None,
    l2norm: bool = False,
) -> tuple[Array, Array]:
    """Causal linear attention over packed sequences: o [T, H, dv] and state f32 [N, H, dk, dv].

    q is [T, Hq, dk], k [T, Hk, dk] and v [T, Hv, dv], with H = max(Hq, Hv). log_gate and beta
    are [T, H]. cu_seqlens [N + 1] holds where each sequence starts, and then the end of the last.
    `delta` turns on the delta rule, `l2norm` normalises q and k, and `scale` defaults to dk ** -0.5.
    """
    if scale is None:
        shape = q.shape if hasattr(q, "shape") else arrays.adopt("q", q).shape
        scale = shape[-1] ** -0.5 if shape and isinstance(shape[-1], int) and shape[-1] else 1.0
    return _call(
        "LinearAttention",
        {"q": q, "k": k, "v": v},
        {"log_gate": log_gate, "beta": beta, "cu_seqlens": cu_seqlens, "initial_state": initial_state},
        delta=_flag(delta),
        scale=_real(scale),
        l2norm=_flag(l2norm),
    )


def sparse_mla(
    q: Array,
    kv: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Attention over chosen rows of a latent cache: out [s_q, h_q, d_v], max_logits and lse.

    q is [s_q, h_q, d_qk], kv [s_kv, 1, d_qk] and indices [s_q, 1, topk]. A row of kv is a key,
    and its first `d_v` entries are the value. Indices out of range, or past a token's
    topk_length [s_q], are skipped. attn_sink [h_q] takes a share of each head's attention.
    """
    return _call(
        "SparseMla",
        {"q": q, "kv": kv, "indices": indices},
        {"attn_sink": attn_sink, "topk_length": topk_length},
        sm_scale=_real(sm_scale),
        d_v=_integer(d_v),
    )


def _call(op_name: str, required: Mapping[str, Any], optional: Mapping[str, Any], **options: Any) -> Any:
    inputs = {**required, **{name: array for name, array in optional.items() if array is not None}}
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in options.items():
        if not isinstance(value, str | int | float):
            raise InputError(f"{name}: got a {type(value).__name__}; expected one plain Python value")
    tracing = sys.modules.get("tilegate.tracing")
    if tracing and tracing.Traced in map(type, inputs.values()):
        results = tracing.apply(op_name, inputs, options)
        return tuple(results) if len(results) > 1 else results[0]
    return eager.run(op_name, inputs, options)


def _not_yet(**arguments: tuple[Any, Any]) -> None:
    for name, (value, default) in arguments.items():
        if value is not default and not (isinstance(value, numbers.Real) and value == default):
            got = repr(value) if isinstance(value, str | numbers.Real) else f"a {type(value).__name__}"
            raise InputError(f"{name}: got {got}, which is not supported yet; leave it at {default!r}")


# Each gives an option its plain Python type, and leaves a wrong one for the op to describe.


def _name(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _integer(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value


def _real(value: Any) -> Any:
    return float(value) if isinstance(value, int | np.integer | np.floating) else value


def _flag(value: Any) -> Any:
    return bool(value) if isinstance(value, np.bool_ | int) and value in (0, 1) else value
